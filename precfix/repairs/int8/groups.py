"""Describe the layers that can run in INT8: their weights, their work, and whether they gain."""

import math

import numpy as np

from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.model.precision.fusion import FUSED_ACTIVATIONS
from precfix.targets.formats import INT8_STEPS

QUANTIZABLE = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# DLA needs a separate layer for each change of format, so there these run in INT8 too.
ALSO_ON_DLA = frozenset(
    {"Add", "Sub", "Mul", "Max", "Min", "BatchNormalization", "Sigmoid", "Tanh"}
    | {"MaxPool", "AveragePool", "Concat", "Resize", *FUSED_ACTIVATIONS}
)
_WIDE, _ALIGNED = 16, 8  # channels, for tensor cores


def weight_axis(model: Model, node: Node) -> int | None:
    """Return the output-channel axis of a layer that applies constant weights to an activation."""
    axis = output_channel_axis(model, node)
    return None if axis is None or node.inputs[0] in model.weights else axis


def output_channel_axis(model: Model, node: Node) -> int | None:
    """Return the output-channel axis of a Conv or GEMM layer's constant weights, if it has any."""
    weight = model.weights.get(node.inputs[1]) if node.kind in QUANTIZABLE else None
    if weight is None or not weight.size:
        return None
    if node.op == "Conv":
        return 0
    if node.op == "ConvTranspose":
        return 1 if node.attribute("group", 1) == 1 else None
    return 1 - node.attribute("transB", 0) if len(weight.shape) == 2 else None


def channel_peaks(values: Array, axis: int) -> Array:
    """Return the largest magnitude in each channel along the axis."""
    peaks: Array = np.abs(np.moveaxis(values, axis, 0)).reshape(values.shape[axis], -1).max(axis=1)
    return peaks


def channel_steps(weights: Array, axis: int) -> Array:
    """Return each output channel's INT8 step.

    A channel's largest weight is 127 steps, which is what TensorRT chooses without Q/DQ.
    """
    peaks = channel_peaks(weights, axis)
    steps: Array = np.where(peaks > 0, np.maximum(peaks / INT8_STEPS, 1e-30), 1)
    return steps.astype(np.float32)


def gains_on_gpu(model: Model, node: Node, results: int) -> bool:
    """Whether a Conv or GEMM layer with `results` output values is faster in INT8 on the GPU.

    The limits are the same as ModelOpt's.
    """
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
    """Count a layer's multiply-adds, given the sizes of its input (`read`) and output (`made`)."""
    shape = model.weights[node.inputs[1]].shape
    if node.op == "ConvTranspose":
        return read * math.prod(shape[1:])
    return made * math.prod(shape) / shape[weight_axis(model, node) or 0]


def is_depthwise(model: Model, node: Node) -> bool:
    kernel = model.weights.get(node.inputs[1]) if node.kind == "Conv" else None
    return kernel is not None and node.attribute("group", 1) > 1 and kernel.shape[1] == 1
