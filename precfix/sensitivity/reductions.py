"""The gradients of reductions, norms and Softmax."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from precfix.model.graph.operators import FIRST_WITH_ONE_SOFTMAX_AXIS
from precfix.model.graph.weights import Array
from precfix.sensitivity.call import Call, NoGradient, Rule

# Each takes the input and the result, with the reduced axes kept.
_DERIVATIVES: dict[str, Callable[[Array, Array], Any]] = {
    "GlobalAveragePool": lambda x, y: y.size / x.size,
    "GlobalMaxPool": np.equal,
    "ReduceL1": lambda x, y: np.sign(x),
    "ReduceL2": lambda x, y: x / np.where(y == 0, 1, y),
    "ReduceLogSumExp": lambda x, y: np.exp(x - y),
    "ReduceMax": np.equal,
    "ReduceMean": lambda x, y: y.size / x.size,
    "ReduceMin": np.equal,
    "ReduceSum": lambda x, y: 1,
    "ReduceSumSquare": lambda x, y: 2 * x,
}


def _reduction(c: Call, slot: int, g: Array) -> Array:
    x, y = c.x, c.y
    if y.ndim < x.ndim:
        given = c.node.attribute("axes", c.input(1, ()))
        axes = tuple(given) or tuple(range(x.ndim))
        y, g = np.expand_dims(y, axes), np.expand_dims(g, axes)
    return np.broadcast_to(g * _DERIVATIVES[c.node.kind](x, y), x.shape)


def _softmax(c: Call, slot: int, g: Array) -> Array:
    y, one_axis = c.y, c.tape.model.opset >= FIRST_WITH_ONE_SOFTMAX_AXIS
    first = c.node.attribute("axis", -1 if one_axis else 1) % y.ndim
    axes = tuple(range(first, first + 1 if one_axis else y.ndim))
    if c.node.kind == "LogSoftmax":
        return np.asarray(g - np.exp(y) * g.sum(axes, keepdims=True))
    weighted: Array = g * y
    weighted -= y * weighted.sum(axes, keepdims=True)
    return weighted


def _norm(c: Call, slot: int, g: Array) -> Array:
    """Compute the gradient of a normalization, by reshaping the tensor so that it works on rows."""
    x, scale, kind = c.x, np.asarray(c.input(1)), c.node.kind
    if slot:
        raise NoGradient
    if kind in ("LayerNormalization", "RMSNormalization"):
        width = math.prod(x.shape[c.node.attribute("axis", -1) :])
    else:
        width = x[0].size // c.node.attribute("num_groups", x.shape[1])
        scale = scale.repeat(x.shape[1] // scale.size).reshape(-1, *[1] * (x.ndim - 2))
    rows, g = x.reshape(-1, width), (g * scale).reshape(-1, width)
    if kind != "RMSNormalization":
        rows, g = rows - rows.mean(1, keepdims=True), g - g.mean(1, keepdims=True)
    variance = np.square(rows).mean(1, keepdims=True) + c.node.attribute("epsilon", 1e-5)
    along = (g * rows).mean(1, keepdims=True) / variance
    return np.asarray((g - rows * along) / np.sqrt(variance)).reshape(x.shape)


def _batch_norm(c: Call, slot: int, g: Array) -> Array:
    if slot or c.node.attribute("training_mode"):
        raise NoGradient
    gain = c.input(1) / np.sqrt(c.input(4) + c.node.attribute("epsilon", 1e-5))
    return np.asarray(g * gain.reshape(-1, *[1] * (g.ndim - 2)))


RULES: dict[str, Rule] = {
    **dict.fromkeys(_DERIVATIVES, _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _norm),
    **dict.fromkeys(("InstanceNormalization", "GroupNormalization"), _norm),
    "BatchNormalization": _batch_norm,
}
