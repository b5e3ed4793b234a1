"""Rules that compute an operator, which a parser lacks, from older ones."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from precfix.model.graph.model import Model
from precfix.model.legalize.surgery import LegalizationRule, Surgery, Tensor


def _hard_swish(cut: Surgery) -> Model:
    """x * HardSigmoid(x), with a slope of 1/6."""
    return cut.end("Mul", cut.x, cut.add("HardSigmoid", cut.x, alpha=1 / 6, beta=0.5))


def _swish(cut: Surgery) -> Model:
    """x * Sigmoid(alpha * x)."""
    alpha = cut.node.attribute("alpha", 1.0)
    gate = cut.add("Sigmoid", cut.x if alpha == 1 else cut.add("Mul", cut.x, alpha))
    return cut.end("Mul", cut.x, gate)


def _mish(cut: Surgery) -> Model:
    """x * Tanh(Softplus(x))."""
    return cut.end("Mul", cut.x, cut.add("Tanh", cut.add("Softplus", cut.x)))


def _gelu(cut: Surgery) -> Model:
    """x * (1 + Erf(x / sqrt(2))) / 2, or with Tanh(sqrt(2 / pi) * (x + 0.044715 x^3)) for Erf.

    The gate is halved before x meets it, so that no product exceeds x.
    """
    x = cut.x
    if cut.node.attribute("approximate") == b"tanh":
        slope = math.sqrt(2 / math.pi)
        factor = cut.add("Add", cut.add("Mul", cut.add("Mul", x, 0.044715 * slope), x), slope)
        odd = cut.add("Tanh", cut.add("Mul", x, factor))
    else:
        odd = cut.add("Erf", cut.add("Div", x, math.sqrt(2)))
    return cut.end("Mul", x, cut.add("Mul", cut.add("Add", odd, 1.0), 0.5))


def _deviation(cut: Surgery, values: Tensor, axes: list[int]) -> Tensor:
    variance = cut.reduce("ReduceMean", cut.add("Pow", values, 2.0), axes)
    return cut.add("Sqrt", cut.add("Add", variance, cut.node.attribute("epsilon", 1e-5)))


def _over_deviation(cut: Surgery, values: Tensor, axes: list[int]) -> Tensor:
    return cut.add("Div", values, _deviation(cut, values, axes))


def _last_axes(cut: Surgery) -> list[int]:
    axis = cut.node.attribute("axis", -1)
    return list(range(axis if axis < 0 else axis - cut.rank, 0))


def _rms_norm(cut: Surgery) -> Model:
    """Compute x / sqrt(mean(x^2) + epsilon) * scale."""
    return cut.end("Mul", _over_deviation(cut, cut.x, _last_axes(cut)), cut.inputs[1])


def _layer_norm(cut: Surgery) -> Model:
    """Compute the RMS norm of x - mean(x), plus the bias.

    Centring first keeps the variance from cancelling.
    """
    axes, outputs = _last_axes(cut), cut.node.outputs
    centred = cut.add("Sub", cut.x, mean := cut.reduce("ReduceMean", cut.x, axes))
    normal = cut.add("Div", centred, deviation := _deviation(cut, centred, axes))
    bias = cut.input(2)
    last = ("Mul", normal, cut.inputs[1])
    if bias is not None:
        last = ("Add", cut.add(*last), bias)
    if not any(outputs[1:]):
        return cut.end(*last)
    results = cut.add(*last), mean, cut.add("Reciprocal", deviation)
    return cut.end_with(*(result for result, name in zip(results, outputs, strict=False) if name))


def _group_norm(cut: Surgery) -> Model:
    """A LayerNormalization of each group. Scale and bias go by channel, or by group before 21."""
    grouped = cut.add("Reshape", cut.x, [0, cut.node.attribute("num_groups"), -1])
    normal = _over_deviation(
        cut, cut.add("Sub", grouped, cut.reduce("ReduceMean", grouped, [2])), [2]
    )
    shape = cut.add("Shape", cut.x)
    if cut.model.opset < 21:
        scale, bias = (cut.add("Reshape", each, [-1, 1]) for each in cut.inputs[1:])
        return cut.end("Reshape", cut.add("Add", cut.add("Mul", normal, scale), bias), shape)
    scale, bias = (cut.add("Reshape", each, [-1] + [1] * (cut.rank - 2)) for each in cut.inputs[1:])
    return cut.end("Add", cut.add("Mul", cut.add("Reshape", normal, shape), scale), bias)


def _trilu(cut: Surgery) -> Model:
    """Keep the elements with column - row >= k, or <= k for the lower triangle."""
    shape, (zero, one) = cut.add("Shape", cut.x), (np.array(n, np.int64) for n in (0, 1))
    rows, columns = (
        cut.add("Range", zero, cut.add("Gather", shape, np.array(axis, np.int64)), one)
        for axis in (cut.rank - 2, cut.rank - 1)
    )
    diagonal = cut.add("Sub", columns, cut.add("Reshape", rows, [-1, 1]))
    compare = "GreaterOrEqual" if cut.node.attribute("upper", 1) else "LessOrEqual"
    kept = cut.add(compare, diagonal, cut.input(1) or zero)
    if cut.model.dtype(cut.node.inputs[0]) == TensorProto.BOOL:
        return cut.end("And", kept, cut.x)
    return cut.end("Where", kept, cut.x, 0.0)


def _mod(cut: Surgery) -> Model:
    """x - y * q, where q is x / y rounded towards 0 with fmod, and down without."""
    x, y = cut.inputs
    quotient, truncates = cut.add("Div", x, y), cut.node.attribute("fmod", 0)
    if cut.model.is_float(cut.node.inputs[0]):
        down, negative = cut.add("Floor", quotient), cut.add("Less", quotient, 0.0)
        quotient = (
            cut.add("Where", negative, cut.add("Ceil", quotient), down) if truncates else down
        )
    elif not truncates:  # integers divide towards 0, which leaves the remainder on x's side
        rest = cut.add("Sub", x, cut.add("Mul", quotient, y))
        below = cut.add("And", cut.add("Less", rest, 0.0), cut.add("Greater", y, 0.0))
        above = cut.add("And", cut.add("Greater", rest, 0.0), cut.add("Less", y, 0.0))
        return cut.end("Where", cut.add("Or", below, above), cut.add("Add", rest, y), rest)
    return cut.end("Sub", x, cut.add("Mul", quotient, y))


def _xor(cut: Surgery) -> Model:
    """Either, and not both."""
    return cut.end("And", cut.add("Or", *cut.inputs), cut.add("Not", cut.add("And", *cut.inputs)))


def _is_inf(cut: Surgery) -> Model:
    """x equals an infinity of a sign that is asked for."""
    above, below = (cut.node.attribute(f"detect_{side}", 1) for side in ("positive", "negative"))
    if above and below:
        return cut.end("Equal", cut.add("Abs", cut.x), math.inf)
    return cut.end("Equal", cut.x, math.inf if above else -math.inf if below else math.nan)


_DEFINED_BY_ONNX = (
    *("Attention", "RotaryEmbedding", "CenterCropPad", "GeGLU", "SwiGLU"),
    *("MeanVarianceNormalization", "Shrink"),
)
LOWERINGS: Mapping[str, LegalizationRule] = {
    "HardSwish": _hard_swish,
    "Swish": _swish,
    "Mish": _mish,
    "Gelu": _gelu,
    "RMSNormalization": _rms_norm,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "Trilu": _trilu,
    "Mod": _mod,
    "Xor": _xor,
    "IsInf": _is_inf,
    **dict.fromkeys(_DEFINED_BY_ONNX, Surgery.by_definition),
}
# What these become keeps the range of the operator: an overflow only saturates a gate.
RANGE_KEEPING = frozenset({"HardSwish", "Swish", "Mish", "Gelu", "Trilu", "IsInf"})
