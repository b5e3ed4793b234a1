"""Keep TensorRT from scrambling a transformer's scaled skip connection.

Given `c * x + MatMul(...)`, where nothing else reads either, TensorRT 8.5 may read `c * x` with
its batch and sequence axes swapped, and says nothing. It builds `MatMul(...) - (-c) * x` rightly,
which is the same to the last bit, and as fast. Other releases are unknown, so they get it too.
"""

from dataclasses import replace

import numpy as np

from precfix.model.graph.edit import Edit
from precfix.model.graph.model import SHAPE_READERS, Model, Node

_PRODUCTS = ("MatMul", "Gemm", "Einsum")
# What a product's kernel may take in, if the other operand is a constant.
_FUSED = ("Add", "Mul", "Div", "Reshape")


def with_skips_subtracted(model: Model) -> Model:
    """Change the signs of such factors, and their Adds to Subs. Every node keeps its name."""
    edit, changed = Edit(model), dict[str, list[Node]]()
    for node in model.nodes.values():
        if node.kind != "Add" or not model.is_float(node.outputs[0]):
            continue
        for skip, product in node.inputs, node.inputs[::-1]:
            scale = model.producers.get(skip)
            if not scale or (slot := _factor_slot(model, scale)) is None:
                continue
            if _ends_product(model, product) and _are_sequences(model, skip, product):
                factor = model.weights[name := scale.inputs[slot]]
                inputs = list(scale.inputs)
                inputs[slot] = edit.weight(name, factor.through(np.negative, "-", factor.shape))
                changed[scale.name] = [replace(scale, inputs=tuple(inputs))]
                changed[node.name] = [replace(node, op="Sub", inputs=(product, skip))]
                break
    return edit.finish(lambda node: changed.get(node.name))


def _factor_slot(model: Model, node: Node) -> int | None:
    """Where the constant is, if the node scales a tensor for one reader alone."""
    if node.kind not in ("Mul", "Div") or _is_shared(model, node.outputs[0]):
        return None
    return next((slot for slot in (1, 0) if node.inputs[slot] in model.weights), None)


def _ends_product(model: Model, tensor: str) -> bool:
    """Whether a product's kernel can end in the sum. In a Gelu it cannot: others read it too."""
    node = model.producers.get(tensor)
    if not node or _is_shared(model, tensor):
        return False
    if node.kind not in _FUSED:
        return node.kind in _PRODUCTS
    computed = node.inputs[:1] if node.kind == "Reshape" else model.computed_inputs(node)
    return len(computed) == 1 and _ends_product(model, computed[0])


def _is_shared(model: Model, tensor: str) -> bool:
    readers = [node for node, _ in model.uses(tensor) if node.kind not in SHAPE_READERS]
    return tensor in model.interface or len(readers) > 1


def _are_sequences(model: Model, first: str, second: str) -> bool:
    """Whether both may have a batch and a sequence axis, and neither is broadcast, as masks are."""
    one, other = model.value(first).shape, model.value(second).shape
    if one is None or other is None:
        return True
    return len(one) >= 3 and [size == 1 for size in one] == [size == 1 for size in other]
