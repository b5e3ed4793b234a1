"""Keep FP32 accuracy in a Conv or GEMM layer whose kernel rounds its inputs to TF32 (3xTF32).

TensorRT-RTX uses TF32 regardless of the builder's flags, and TF32 has no more mantissa bits than
FP16. Each input is split into a head with its leading bits and a remainder, a = A + r and b = B +
s, and the layer accumulates three times as many terms:

    a b ≈ [A r A] [B B s] = AB + rB + As

The heads are exact in TF32, and the rounding errors of the remainders are negligible.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from precfix.model.graph.edit import Edit, Steps
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import CONVS
from precfix.model.graph.weights import Array, Weight

_COARSENER = np.array(2.0**14, np.float32)
_FIRST_OPSET_WITH_NEGATIVE_AXES = 11


@dataclass(frozen=True)
class Sum:
    """The number of terms that a layer accumulates, and their axis in each input, from the end."""

    terms: int
    axes: tuple[int, int]


def sum_in(model: Model, node: Node) -> Sum | None:
    """Describe what a node accumulates. Return None if the node cannot use 3xTF32."""
    is_conv = node.kind in CONVS and node.attribute("group", 1) == 1
    if not (is_conv or node.kind in ("Gemm", "MatMul")):
        return None
    right = model.value(node.inputs[1]).shape
    if not right or model.opset < _FIRST_OPSET_WITH_NEGATIVE_AXES:
        return None
    if is_conv:
        axes = 1 - len(right), (node.kind == "Conv") - len(right)
    else:
        axes = -1 - node.attribute("transA", 0), node.attribute("transB", 0) - min(len(right), 2)
    terms = right[axes[1]]
    return Sum(terms, axes) if isinstance(terms, int) and terms else None


def _is_rest(operand: int, terms: int, axis: int) -> Array:
    """Return a mask of the terms in a tripled input that are remainders."""
    return np.repeat(np.arange(3) == operand + 1, terms).reshape(-1, *[1] * (-axis - 1))


def _tripled(weight: Weight, operand: int, axis: int) -> Weight:
    """Split a weight lazily, so that each candidate does not store three copies of the model."""

    def split(values: Array) -> Array:
        whole = np.concatenate([values] * 3, axis)
        head = (whole + whole * _COARSENER) - whole * _COARSENER
        is_rest = _is_rest(operand, values.shape[axis], axis)
        return np.asarray(np.where(is_rest, whole - head, head))

    shape = list(weight.shape)
    shape[axis] *= 3
    return weight.through(split, f"split {operand} along {axis}", tuple(shape))


def _head_of(steps: Steps, tensor: str) -> str:
    """Write nodes that keep only a tensor's leading bits.

    Adding and then subtracting 2**n times a number leaves 24 - n of its bits. A Cast to a narrower
    type and back would be simpler, but TensorRT-RTX drops such pairs.
    """
    large = steps.add("Mul", tensor, steps.constant("coarsener", _COARSENER))
    return steps.add("Sub", steps.add("Add", tensor, large), large)


def with_split_products(original: Model, typed: Model, names: Collection[str]) -> Model:
    """Rewrite the named FP32 nodes of `typed` to use 3xTF32."""
    sums = {name: found for name in names if (found := sum_in(original, original.nodes[name]))}
    return _split(_with_sums_apart(typed, sums), sums) if sums else typed


def _split(model: Model, sums: Mapping[str, Sum]) -> Model:
    edit = Edit(model)

    def tripled(steps: Steps, index: int) -> str:
        tensor, found = steps.node.inputs[index], sums[steps.node.name]
        axis = found.axes[index]
        if tensor in model.weights:
            return steps.constant("kernel", _tripled(model.weights[tensor], index, axis))
        # The Concat comes first, so that the arithmetic is not fused into the Conv before it.
        joined = steps.add("Concat", tensor, tensor, tensor, axis=axis)
        head = _head_of(steps, joined)
        is_rest = steps.constant("is_rest", _is_rest(index, found.terms, axis))
        return steps.add("Where", is_rest, steps.add("Sub", joined, head), head)

    def replacement(node: Node) -> list[Node] | None:
        if node.name not in sums:
            return None
        steps = Steps(edit, node)
        inputs = (tripled(steps, 0), tripled(steps, 1), *node.inputs[2:])
        return [*steps.nodes, replace(node, inputs=inputs)]

    return edit.finish(replacement)


def _with_sums_apart(model: Model, changed: Collection[str]) -> Model:
    """Rewrite each Add of two Convs, of which one has changed, so that it cannot be fused.

    TensorRT-RTX 1.4 fuses the Add into the later Conv, which then races with the earlier one.
    """
    edit = Edit(model)

    def replacement(node: Node) -> list[Node] | None:
        if not _adds_convs(model, node, changed):
            return None
        steps, (first, second) = Steps(edit, node), node.inputs
        if not all(model.value(name).static_shape for name in node.inputs):
            first = steps.add("Expand", first, steps.add("Shape", second))
            second = steps.add("Expand", second, steps.add("Shape", first))
        both = [steps.along("Unsqueeze", name, 0) for name in (first, second)]
        stack = steps.add("Concat", *both, axis=0)
        return steps.end("Identity", steps.along("ReduceSum", stack, 0, keepdims=0))

    return edit.finish(replacement)


def _adds_convs(model: Model, node: Node, changed: Collection[str]) -> bool:
    """Whether the node adds a changed Conv's result to another's, and their shapes may be equal."""
    makers = (model.producers.get(name) for name in node.inputs if node.kind == "Add")
    convs = [maker.name for maker in makers if maker and maker.kind in CONVS]
    if len(convs) != 2 or not any(name in changed for name in convs):
        return False
    first, second = (model.value(name).shape or () for name in node.inputs)
    return len(first) == len(second) and all(
        a == b or 1 not in (a, b) for a, b in zip(first, second, strict=True)
    )
