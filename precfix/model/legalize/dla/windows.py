"""Rules that compute reductions, large pools and padding with DLA's own pools and convolutions."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

import numpy as np

from precfix.model.graph.edit import NotApplicable, Steps
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.model.legalize.dla.limits import MOST_WINDOW
from precfix.model.legalize.rounds import LegalizationRule

_FIRST_WITH_SLICE_INPUTS = 10


def conv(steps: Steps, x: str, kernel: Array, *bias: Array, **attributes: object) -> str:
    """Add a Conv with these FP32 weights, and return its output."""
    weights = (each.astype(np.float32) for each in (kernel, *bias))
    return steps.add("Conv", x, *weights, kernel_shape=list(kernel.shape[2:]), **attributes)


def _depthwise(steps: Steps, x: str, kernel_size: Array, **attributes: object) -> str:
    channels = steps.shape[1]
    return conv(steps, x, np.tile(kernel_size, (channels, 1, 1, 1)), group=channels, **attributes)


def _divisor(size: int) -> int:
    return max(d for d in range(1, MOST_WINDOW + 1) if size % d == 0)


def _tilings(size: int) -> Iterator[tuple[int, int]]:
    """Yield the windows that reduce an axis to 1, each with the padding it needs on either side."""
    while size > 1:
        window = _divisor(size) if _divisor(size) > 1 else MOST_WINDOW
        yield window, (-size % window + 1) // 2
        size = math.ceil(size / window)


def _pooled(steps: Steps, op: str, height: int, width: int) -> str:
    """Add a chain of pools that reduces this height and width to 1.

    Zero padding adds nothing to a sum, so a single factor corrects the average.
    """
    x, covered = steps.x, 1
    counts = {"count_include_pad": 1} if op == "AveragePool" else {}
    for (rows, top), (columns, left) in zip_longest(
        _tilings(height), _tilings(width), fillvalue=(1, 0)
    ):
        window, covered = [rows, columns], covered * rows * columns
        x = steps.add(op, x, kernel_shape=window, strides=window, pads=[top, left] * 2, **counts)
    factor = covered / (height * width)
    return steps.add("Mul", x, factor) if counts and factor != 1 else x


def _reduction(steps: Steps) -> list[Node]:
    """Replace a reduction.

    Over height and width it is a pool, and a mean over channels is a 1x1 Conv.
    """
    node, (_, channels, height, width) = steps.node, steps.shape
    given = steps.input_integers(1) if steps.input(1) else node.attribute("axes", [])
    axes = {2, 3} if node.op.startswith("Global") else {axis % 4 for axis in given}
    op = "MaxPool" if "Max" in node.op else "AveragePool"
    if not axes or 0 in axes or (1 in axes and op == "MaxPool"):
        raise NotApplicable("no pool reduces these axes")
    x = _pooled(steps, op, height if 2 in axes else 1, width if 3 in axes else 1)
    if 1 in axes:
        x = conv(steps, x, np.full((1, channels, 1, 1), 1 / channels))
    return steps.end_with(x) if node.attribute("keepdims", 1) else steps.end_reshaped(x)


def _geometry(steps: Steps) -> tuple[list[int], list[int], list[int]]:
    """Return a pool's window, strides and pads."""
    node = steps.node
    dilated = max(node.attribute("dilations", [1])) > 1
    if dilated or node.attribute("ceil_mode") or b"SAME" in node.attribute("auto_pad", b""):
        raise NotApplicable("it has dilation, ceil_mode or automatic padding")
    strides, pads = node.attribute("strides", [1, 1]), node.attribute("pads", [0] * 4)
    return node.attribute("kernel_shape"), strides, pads


def _peeled(steps: Steps, op: str) -> tuple[str, list[int], list[int], list[int]]:
    """pool(k, s) = pool(k / d, s / d) after pool(d, d), where d divides both and none is padded."""
    x, (window, strides, pads) = steps.x, _geometry(steps)
    while not any(pads) and max(window) > MOST_WINDOW:
        common = [_divisor(math.gcd(k, s)) for k, s in zip(window, strides, strict=True)]
        if max(common) == 1:
            break
        x = steps.add(op, x, kernel_shape=common, strides=common)
        window, strides = (np.floor_divide(each, common).tolist() for each in (window, strides))
    return x, window, strides, pads


def _is_global(steps: Steps) -> bool:
    window, _, pads = _geometry(steps)
    return tuple(window) == steps.shape[2:] and not any(pads)


def _average_pool(steps: Steps) -> list[Node]:
    """Replace a large AveragePool by smaller ones, or else by a uniform depthwise Conv."""
    if _is_global(steps):
        return steps.end_with(_pooled(steps, "AveragePool", *steps.shape[2:]))
    x, window, strides, pads = _peeled(steps, "AveragePool")
    if any(pads) and not steps.node.attribute("count_include_pad"):
        raise NotApplicable("it leaves its padding out of the average")
    if max(window) <= MOST_WINDOW:
        return steps.end_alike(x, kernel_shape=window, strides=strides)
    kernel_size = np.full(window, 1 / math.prod(window))
    return steps.end_with(_depthwise(steps, x, kernel_size, strides=strides, pads=pads))


def _max_pool(steps: Steps) -> list[Node]:
    """Replace a large MaxPool by a chain of smaller ones, of which the last has the stride.

    A window of k after a window of 5 spans k + 4.
    """
    if _is_global(steps):
        return steps.end_with(_pooled(steps, "MaxPool", *steps.shape[2:]))
    x, window, strides, pads = _peeled(steps, "MaxPool")
    while max(window) > MOST_WINDOW:
        reach = [4 * (size > MOST_WINDOW) for size in window]
        part = [
            math.ceil(pad * step / max(1, size - 1))
            for pad, step, size in zip(pads, reach * 2, window * 2, strict=True)
        ]
        x = steps.add("MaxPool", x, kernel_shape=[step + 1 for step in reach], pads=part)
        window, pads = np.subtract(window, reach).tolist(), np.subtract(pads, part).tolist()
    return steps.end("MaxPool", x, kernel_shape=window, strides=strides, pads=pads)


def padding_of(model: Model, pad: Node) -> Array:
    """Read what a 4-D Pad adds before each axis and after it, as two rows."""
    _, amounts, _, axes = (*pad.inputs, "", "", "")[:4]
    if not all(name in model.weights for name in (amounts, axes) if name):
        raise NotApplicable("its padding is not constant")
    sizes = np.zeros((2, 4), int)
    given = model.weights[amounts].array() if amounts else pad.attribute("pads")
    sizes[:, model.weights[axes].array() if axes else slice(None)] = np.reshape(given, (2, -1))
    return sizes


def zeros_added(model: Model, pad: Node | None) -> Array:
    """Read a node's padding, provided that it is a Pad with zeros."""
    if not pad or pad.kind != "Pad" or pad.attribute("mode", b"constant") != b"constant":
        raise NotApplicable("it is not a constant Pad")
    value = (*pad.inputs, "", "")[2]
    if (model.scalar(value) if value else pad.attribute("value", 0)) != 0:
        raise NotApplicable("it pads with other values than zeros")
    return padding_of(model, pad)


def _zeros_around(steps: Steps, name: str) -> Sequence[int]:
    """Return the top, left, bottom and right padding of the Pad that produces this tensor."""
    sizes = zeros_added(steps.model, steps.model.producers.get(name))
    if sizes[:, :2].any() or sizes.min() < 0:
        raise NotApplicable("it pads other axes than height and width, or crops")
    return list(map(int, sizes[:, 2:].flat))


def _pad(steps: Steps) -> list[Node]:
    """Replace a Pad by a padded depthwise Conv whose kernel contains a single 1."""
    top, left, bottom, right = _zeros_around(steps, steps.node.outputs[0])
    kernel_size = np.zeros((top + bottom + 1, left + right + 1))
    kernel_size[bottom, right] = 1
    return steps.end_with(
        _depthwise(steps, steps.x, kernel_size, pads=[top + bottom, left + right] * 2)
    )


def padded_conv(steps: Steps) -> list[Node]:
    """Move the zeros of a Pad into the Conv after it."""
    node = steps.node
    if b"SAME" in node.attribute("auto_pad", b""):
        raise NotApplicable("its own padding is implied")
    pads = np.add(_zeros_around(steps, node.inputs[0]), node.attribute("pads", 0)).tolist()
    source = steps.model.producers[node.inputs[0]].inputs[0]
    return steps.end_alike(source, *steps.inputs[1:], without="auto_pad", pads=pads)


def require_croppable(node: Node) -> None:
    """Require that a ConvTranspose's output can be cropped from that of an unpadded one."""
    pads = node.attribute("pads", [0] * 4)
    implied = "output_shape" in node.attributes or b"SAME" in node.attribute("auto_pad", b"")
    if implied or np.greater(node.attribute("output_padding", 0), pads[2:]).any():
        raise NotApplicable("its result reaches beyond that of the unpadded layer")


def _conv_transpose(steps: Steps) -> list[Node]:
    """Write a padded ConvTranspose as an unpadded one and a Slice."""
    node, pads = steps.node, steps.node.attribute("pads", [0] * 4)
    require_croppable(node)
    kept = {k: node.attribute(k) for k in node.attributes if k not in ("pads", "output_padding")}
    whole = steps.add("ConvTranspose", *steps.inputs, **kept)
    ends = np.add(pads[:2], steps.shape_of(node.outputs[0])[2:]).tolist()
    if steps.model.opset < _FIRST_WITH_SLICE_INPUTS:
        return steps.end("Slice", whole, starts=pads[:2], ends=ends, axes=[2, 3])
    return steps.end("Slice", whole, pads[:2], ends, [2, 3])


WINDOWS: Mapping[str, LegalizationRule] = {
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "ReduceMean", "ReduceMax"), _reduction),
    "AveragePool": _average_pool,
    "MaxPool": _max_pool,
    "Pad": _pad,
    "ConvTranspose": _conv_transpose,
}
