"""Divide a narrow product's long sum into parts that run side by side, and add them up in FP32.

The parts are further channels of one result. Each takes a share of the bias, without which
TensorRT-RTX would round it to FP16.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from precfix.graph.edit import Steps
from precfix.graph.weights import Array
from precfix.repairs.narrow.choice import parts_for
from precfix.repairs.narrow.product import Product, channel_parts

_ROWS = 3
_RESIZING = ("output_padding", "output_shape")


def summed(steps: Steps, product: Product, shape: Sequence[int] | None) -> str:
    """The product in FP32. It is divided only if its result has a known and small `shape`."""
    count = parts_for(shape, product.kernel.shape) if shape else 1
    if count == 1 or product.bias is None:
        return product.in_fp32(steps)
    count = _ROWS if _has_rows(product) else count
    shared = replace(product, bias=np.tile(product.bias / count, count))
    parts = _by_rows(steps, shared) if _has_rows(product) else _by_groups(steps, shared, count)
    return reduce(partial(steps.add, "Add"), parts)


def _by_groups(steps: Steps, product: Product, count: int) -> list[str]:
    grouped = replace(product, attributes={**product.attributes, "group": count})
    return channel_parts(steps, grouped.in_fp32(steps), count, product.kernel.shape[1])


def _has_rows(product: Product) -> bool:
    """Whether the kernel has three adjacent rows, and keeps the operand's height."""
    taps, given = product.kernel.shape[2:], product.attributes
    steps = (*given.get("strides", ()), *given.get("dilations", ()))
    plain = all(step == 1 for step in steps) and given.keys().isdisjoint(_RESIZING)
    return plain and len(taps) == 2 and taps[0] == _ROWS and given.get("pads", [])[::2] == [1, 1]


def _by_rows(steps: Steps, product: Product) -> list[str]:
    """Each row of the kernel reads all rows of the operand. That is faster than groups."""
    terms, results, _, width = product.kernel.shape
    shape = (terms, _ROWS * results, 1, width)

    def side_by_side(values: Array) -> Array:
        return values[:, :, ::-1].swapaxes(1, 2).reshape(shape)

    _, left, _, right = product.attributes["pads"]
    # Padding the result would part the Cast from the Conv. The Transposes cost nothing: they keep
    # the Pad in the layout that TensorRT gives the Convs around it.
    padded = steps.add("Transpose", product.operand, perm=[0, 2, 3, 1])
    padded = steps.add("Pad", padded, steps.integers("pads", 0, 1, 0, 0, 0, 1, 0, 0))
    padded = steps.add("Transpose", padded, perm=[0, 3, 1, 2])
    kernel = product.kernel.through(side_by_side, "rows", shape)
    whole = Product(padded, kernel, product.bias, {"pads": [0, left, 0, right]}).in_fp32(steps)
    cuts = (
        {1: slice(row * results, (row + 1) * results), 2: slice(row, row + 1 - _ROWS)}
        for row in range(_ROWS)
    )
    return [steps.cut(whole, cut) for cut in cuts]
