"""Keep FP32's digits in a Conv or MatMul whose kernel rounds its operands to TF32.

TensorRT-RTX does so whatever it is told, and TF32 has no more digits than FP16. Each operand is
cut into a short head and the rest, a = A + r and b = B + s, and the sum gets three times the terms:

    a b ≈ [A r A] [B B s] = AB + rB + As

The heads pass the rounding unchanged, and what the rests lose is small.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from precfix.graph.model import Model, Names, Node, Value, make_node
from precfix.graph.rules import CONVS
from precfix.graph.weights import FLOAT, Array, Weight

# Adding and taking away so large a multiple leaves 10 of a number's 24 bits. Casts would be
# simpler, but with them TensorRT-RTX's results are no better than the narrow type's.
_COARSENER = np.array(2.0**14, np.float32)
_FIRST_OPSET_WITH_NEGATIVE_AXES, _FIRST_OPSET_WITH_AXES_INPUT = 11, 13


@dataclass(frozen=True)
class Sum:
    """How many terms a product adds up, and along which axis of each operand, from the end."""

    terms: int
    axes: tuple[int, int]


def sum_in(model: Model, node: Node) -> Sum | None:
    """None if the node is no product that can be split."""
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
    """Which of a tripled operand's terms are rests."""
    return np.repeat(np.arange(3) == operand + 1, terms).reshape(-1, *[1] * (-axis - 1))


def _tripled(weight: Weight, operand: int, axis: int) -> Weight:
    """Computed on demand, or each candidate would hold three times the model."""

    def split(values: Array) -> Array:
        whole = np.concatenate([values] * 3, axis)
        head = (whole + whole * _COARSENER) - whole * _COARSENER
        is_rest = _is_rest(operand, values.shape[axis], axis)
        return np.asarray(np.where(is_rest, whole - head, head))

    shape = list(weight.shape)
    shape[axis] *= 3
    return weight.through(split, f"split {operand} along {axis}", tuple(shape))


def _joins_convs(model: Model, node: Node, split: Collection[str]) -> bool:
    """Whether the node adds a split Conv's result to that of another Conv, of the same shape."""
    if node.kind != "Add" or model.opset < _FIRST_OPSET_WITH_AXES_INPUT:
        return False
    makers = (model.producers.get(name) for name in node.inputs)
    convs = [maker.name for maker in makers if maker and maker.kind in CONVS]
    first, second = (model.value(name).static_shape for name in node.inputs)
    return len(convs) == 2 and any(c in split for c in convs) and bool(first) and first == second


def with_split_products(model: Model, sums: Mapping[str, Sum]) -> Model:
    """`sums` are those of the nodes to split, which are in FP32."""
    names, values, weights = Names.beside(model), dict(model.values), dict(model.weights)

    def constant(wish: str, held: Array | Weight) -> str:
        weights[name := names.fresh(wish)] = held if isinstance(held, Weight) else Weight.of(held)
        return name

    coarsener = constant("precfix/coarsener", _COARSENER)

    def rule(node: Node) -> Iterator[Node]:
        made: list[Node] = []

        def add(op: str, *inputs: str, **attributes: int) -> str:
            values[name := names.fresh(f"{node.name}/split/{op}")] = Value(FLOAT)
            made.append(make_node(op, inputs, name, name, **attributes))
            return name

        def tripled(index: int) -> str:
            tensor, axis = node.inputs[index], sums[node.name].axes[index]
            if tensor in model.weights:
                return constant(f"{tensor}/split", _tripled(model.weights[tensor], index, axis))
            # The Concat comes first, so that the arithmetic is not fused into the Conv before it.
            joined = add("Concat", tensor, tensor, tensor, axis=axis)
            large = add("Mul", joined, coarsener)
            head = add("Sub", add("Add", joined, large), large)
            rest = add("Sub", joined, head)
            is_rest = _is_rest(index, sums[node.name].terms, axis)
            return add("Where", constant(f"{node.name}/is_rest", is_rest), rest, head)

        if node.name in sums:
            node = replace(node, inputs=(tripled(0), tripled(1), *node.inputs[2:]))
        elif _joins_convs(model, node, sums):
            # Fused into the later Conv, the Add races with the earlier one in TensorRT-RTX 1.4.
            axes = constant(f"{node.name}/axes", np.zeros(1, np.int64))
            both = add("Concat", *(add("Unsqueeze", name, axes) for name in node.inputs), axis=0)
            node = make_node("ReduceSum", (both, axes), node.outputs[0], node.name, keepdims=0)
        yield from (*made, node)

    graph = model.graph.expand(rule)
    return replace(model, graph=graph, values=values, weights=weights).pruned()
