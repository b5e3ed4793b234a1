"""Which nodes TensorRT runs as one INT8 kernel, and for which that is no faster than FP16."""

import math
from collections.abc import Collection, Iterator

import numpy as np

from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.repairs.int8.bounds import least_bound
from precfix.repairs.rewrites.channels import channel_peaks
from precfix.targets.formats import INT8_STEPS

QUANTIZABLE = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_ACTIVATIONS = ("Relu", "LeakyRelu", "Clip")
# DLA converts between its formats in layers of their own, so there these are INT8 too.
ALSO_ON_DLA = frozenset(
    {"Add", "Sub", "Mul", "Max", "Min", "BatchNormalization", "Sigmoid", "Tanh", *_ACTIVATIONS}
    | {"MaxPool", "AveragePool", "Concat", "Resize"}
)
_WIDE, _ALIGNED = 16, 8  # channels, for tensor cores


def weight_axis(model: Model, node: Node) -> int | None:
    """The axis of a product's constant weights that runs along its results."""
    weight = model.weights.get(node.inputs[1]) if node.kind in QUANTIZABLE else None
    if weight is None or not weight.size or node.inputs[0] in model.weights:
        return None
    if node.op == "Conv":
        return 0
    if node.op == "ConvTranspose":
        return 1 if node.attribute("group", 1) == 1 else None
    return 1 - node.attribute("transB", 0) if len(weight.shape) == 2 else None


def channel_steps(weights: Array, axis: int) -> Array:
    """Give each output channel's INT8 step.

    Each result's largest weight is 127 steps, as TensorRT itself has it without Q/DQ.
    """
    peaks = channel_peaks(weights, axis)
    steps: Array = np.where(peaks > 0, np.maximum(peaks / INT8_STEPS, 1e-30), 1)
    return steps.astype(np.float32)


def gains_on_gpu(model: Model, node: Node, results: int) -> bool:
    """Whether INT8 kernels suit a product that makes so many values. The limits are ModelOpt's."""
    shape, axis = model.weights[node.inputs[1]].shape, weight_axis(model, node) or 0
    groups, kernel = node.attribute("group", 1), shape[2:]
    made, read = shape[axis], shape[1 - axis] * groups
    if results <= made:  # a single row is bound by reading the weights
        return False
    if groups > 1 and groups == read:
        return not read % _ALIGNED and min(kernel) >= 3
    if min(made, read) >= _WIDE or not kernel:
        return min(made, read) >= _WIDE
    return len(set(kernel)) == 1 and max(made, read) >= _WIDE and not max(made, read) % _ALIGNED


def multiply_adds(model: Model, node: Node, read: int, made: int) -> float:
    """Count the work of a layer with constant weights that reads and makes so many values."""
    shape = model.weights[node.inputs[1]].shape
    if node.op == "ConvTranspose":
        return read * math.prod(shape[1:])
    return made * math.prod(shape) / shape[weight_axis(model, node) or 0]


def fused_groups(model: Model, names: Collection[str], *, on_dla: bool) -> list[list[Node]]:
    """Each of these nodes in one group, in order. No tensor within a group is quantized.

    Of two Convs that meet in an Add the later one takes it, and the other's result is its shortcut.
    """
    nodes = [node for node in model.nodes.values() if node.name in names]
    free, tails = set(names), dict[str, list[Node]]()
    for head in reversed(nodes):
        if head.kind in QUANTIZABLE or (on_dla and head.kind == "Add"):
            tails[head.name] = list(_epilogue(model, head, free, on_dla))
            free -= {head.name, *(node.name for node in tails[head.name])}
    heads = (node for node in nodes if node.name in free or node.name in tails)
    return [[head, *tails.get(head.name, ())] for head in heads]


def _epilogue(model: Model, last: Node, free: Collection[str], on_dla: bool) -> Iterator[Node]:
    """A product's bias, then a Conv's shortcut, then an activation. DLA fuses fewer."""

    def readers(*ops: str) -> list[Node]:
        found = [node for node, _ in model.uses(last.outputs[0])]
        fused = all(node.name in free and node.kind in ops for node in found)
        return found if fused and last.outputs[0] not in model.interface else []

    takes_shortcut = last.kind == "Conv" and not on_dla
    while len(found := readers("Add", "Mul", "BatchNormalization")) == 1:
        if len(given := model.computed_inputs(found[0])) > 1:
            alike = len({model.value(name).static_shape for name in given}) == 1
            if not (takes_shortcut and alike and found[0].op == "Add"):
                return
            yield (last := found[0])
            break
        yield (last := found[0])
    if len(found := readers(*_ACTIVATIONS)) == 1:
        yield (last := found[0])
        # The Q behind such a Min does its work.
        if not on_dla and len(found := readers("Min")) == 1 and least_bound(model, found[0]):
            yield found[0]
    elif not on_dla and [node.op for node in readers("Sigmoid", "Mul")] == ["Sigmoid", "Mul"]:
        gate, product = readers("Sigmoid", "Mul")
        if [node for node, _ in model.uses(gate.outputs[0])] == [product]:
            yield from (gate, product)


def boundary(model: Model, group: list[Node]) -> Iterator[tuple[Node, int]]:
    """Where a group reads a float tensor that is computed outside it."""
    inner = {name for node in group for name in node.outputs}
    for node in group:
        for slot, name in enumerate(node.inputs):
            if model.is_float(name) and name not in model.weights and name not in inner:
                yield node, slot


def is_depthwise(model: Model, node: Node) -> bool:
    kernel = model.weights.get(node.inputs[1]) if node.kind == "Conv" else None
    return kernel is not None and node.attribute("group", 1) > 1 and kernel.shape[1] == 1
