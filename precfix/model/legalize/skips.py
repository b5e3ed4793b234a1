"""Work around a TensorRT bug that corrupts a transformer's scaled skip connection.

Given `c * x + MatMul(...)`, where nothing else reads either term, TensorRT 8.5 may silently read `c
* x` with its batch and sequence axes swapped. It builds `MatMul(...) - (-c) * x` correctly, which
is bit-identical and just as fast. It is not known which other releases have the bug, so the
workaround is applied to all of them.
"""

from dataclasses import replace

import numpy as np

from precfix.model.graph.edit import Edit
from precfix.model.graph.model import SHAPE_READERS, Model, Node
from precfix.model.graph.operators import MATRIX_PRODUCTS

# The operators that may be fused into a GEMM kernel, if their other input is a constant.
_FUSED = ("Add", "Mul", "Div", "Reshape")


def with_skips_subtracted(model: Model) -> Model:
    """Negate the factor of each such connection and change its Add to a Sub, keeping all names."""
    edit, changed = Edit(model), dict[str, list[Node]]()
    for node in model.nodes.values():
        if node.kind != "Add" or not model.is_float(node.outputs[0]):
            continue
        for skip, branch in node.inputs, node.inputs[::-1]:
            scale = model.producers.get(skip)
            if not scale or (slot := _factor_slot(model, scale)) is None:
                continue
            if _comes_from_gemm(model, branch) and _are_sequences(model, skip, branch):
                factor = model.weights[name := scale.inputs[slot]]
                inputs = list(scale.inputs)
                inputs[slot] = edit.weight(name, factor.through(np.negative, "-", factor.shape))
                changed[scale.name] = [replace(scale, inputs=tuple(inputs))]
                changed[node.name] = [replace(node, op="Sub", inputs=(branch, skip))]
                break
    return edit.finish(lambda node: changed.get(node.name))


def _factor_slot(model: Model, node: Node) -> int | None:
    """Return the index of the constant, if the node scales a tensor for a single reader."""
    if node.kind not in ("Mul", "Div") or _is_shared(model, node.outputs[0]):
        return None
    return next((slot for slot in (1, 0) if node.inputs[slot] in model.weights), None)


def _comes_from_gemm(model: Model, tensor: str) -> bool:
    """Whether the tensor comes from a GEMM layer into which the Add could be fused.

    That is not the case in a Gelu, where other nodes read the GEMM's output too.
    """
    node = model.producers.get(tensor)
    if not node or _is_shared(model, tensor):
        return False
    if node.kind not in _FUSED:
        return node.kind in MATRIX_PRODUCTS
    computed = node.inputs[:1] if node.kind == "Reshape" else model.computed_inputs(node)
    return len(computed) == 1 and _comes_from_gemm(model, computed[0])


def _is_shared(model: Model, tensor: str) -> bool:
    readers = [node for node, _ in model.uses(tensor) if node.kind not in SHAPE_READERS]
    return tensor in model.interface or len(readers) > 1


def _are_sequences(model: Model, first: str, second: str) -> bool:
    """Whether both may have a batch and a sequence axis, and neither is broadcast, as masks are."""
    one, other = model.value(first).shape, model.value(second).shape
    if one is None or other is None:
        return True
    return len(one) >= 3 and [size == 1 for size in one] == [size == 1 for size in other]
