"""Rules that compute an operator from older ones, for parsers that lack it."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from precfix.model.graph.edit import Steps
from precfix.model.graph.model import Node
from precfix.model.legalize.definitions import by_definition
from precfix.model.legalize.rounds import LegalizationRule


def _hard_swish(steps: Steps) -> list[Node]:
    """x * HardSigmoid(x), with a slope of 1/6."""
    return steps.end("Mul", steps.x, steps.add("HardSigmoid", steps.x, alpha=1 / 6, beta=0.5))


def _swish(steps: Steps) -> list[Node]:
    """x * Sigmoid(alpha * x)."""
    alpha = steps.node.attribute("alpha", 1.0)
    gate = steps.add("Sigmoid", steps.x if alpha == 1 else steps.add("Mul", steps.x, alpha))
    return steps.end("Mul", steps.x, gate)


def _mish(steps: Steps) -> list[Node]:
    """x * Tanh(Softplus(x))."""
    return steps.end("Mul", steps.x, steps.add("Tanh", steps.add("Softplus", steps.x)))


def _gelu(steps: Steps) -> list[Node]:
    """x * (1 + Erf(x / sqrt(2))) / 2, or with Tanh(sqrt(2 / pi) * (x + 0.044715 x^3)) for Erf.

    The gate is halved before it multiplies x, so that the result never exceeds x.
    """
    x = steps.x
    if steps.node.attribute("approximate") == b"tanh":
        slope = math.sqrt(2 / math.pi)
        factor = steps.add("Add", steps.add("Mul", steps.add("Mul", x, 0.044715 * slope), x), slope)
        odd = steps.add("Tanh", steps.add("Mul", x, factor))
    else:
        odd = steps.add("Erf", steps.add("Div", x, math.sqrt(2)))
    return steps.end("Mul", x, steps.add("Mul", steps.add("Add", odd, 1.0), 0.5))


def _deviation(steps: Steps, values: str, axes: list[int]) -> str:
    variance = steps.reduce("ReduceMean", steps.add("Pow", values, 2.0), axes)
    return steps.add("Sqrt", steps.add("Add", variance, steps.node.attribute("epsilon", 1e-5)))


def _over_deviation(steps: Steps, values: str, axes: list[int]) -> str:
    return steps.add("Div", values, _deviation(steps, values, axes))


def _last_axes(steps: Steps) -> list[int]:
    axis = steps.node.attribute("axis", -1)
    return list(range(axis if axis < 0 else axis - steps.rank, 0))


def _rms_norm(steps: Steps) -> list[Node]:
    """Compute x / sqrt(mean(x^2) + epsilon) * scale."""
    return steps.end("Mul", _over_deviation(steps, steps.x, _last_axes(steps)), steps.inputs[1])


def _layer_norm(steps: Steps) -> list[Node]:
    """Compute the RMS norm of x - mean(x), plus the bias.

    Subtracting the mean first avoids cancellation in the variance.
    """
    axes, outputs = _last_axes(steps), steps.node.outputs
    centred = steps.add("Sub", steps.x, mean := steps.reduce("ReduceMean", steps.x, axes))
    normal = steps.add("Div", centred, deviation := _deviation(steps, centred, axes))
    last = ("Mul", normal, steps.inputs[1])
    if bias := steps.input(2):
        last = ("Add", steps.add(*last), bias)
    if not any(outputs[1:]):
        return steps.end(*last)
    results = steps.add(*last), mean, steps.add("Reciprocal", deviation)
    return steps.end_with(*(result for result, name in zip(results, outputs, strict=False) if name))


def _group_norm(steps: Steps) -> list[Node]:
    """Normalize each group as LayerNormalization does.

    Scale and bias are per channel from opset 21 on, and per group before that.
    """
    grouped = steps.add("Reshape", steps.x, [0, steps.node.attribute("num_groups"), -1])
    normal = _over_deviation(
        steps, steps.add("Sub", grouped, steps.reduce("ReduceMean", grouped, [2])), [2]
    )
    shape = steps.add("Shape", steps.x)
    if steps.model.opset < 21:
        scale, bias = (steps.add("Reshape", each, [-1, 1]) for each in steps.inputs[1:])
        return steps.end("Reshape", steps.add("Add", steps.add("Mul", normal, scale), bias), shape)
    scale, bias = (
        steps.add("Reshape", each, [-1] + [1] * (steps.rank - 2)) for each in steps.inputs[1:]
    )
    return steps.end("Add", steps.add("Mul", steps.add("Reshape", normal, shape), scale), bias)


def _trilu(steps: Steps) -> list[Node]:
    """Keep the elements with column - row >= k, or <= k for the lower triangle."""
    shape, (zero, one) = steps.add("Shape", steps.x), (np.array(n, np.int64) for n in (0, 1))
    rows, columns = (
        steps.add("Range", zero, steps.add("Gather", shape, np.array(axis, np.int64)), one)
        for axis in (steps.rank - 2, steps.rank - 1)
    )
    diagonal = steps.add("Sub", columns, steps.add("Reshape", rows, [-1, 1]))
    compare = "GreaterOrEqual" if steps.node.attribute("upper", 1) else "LessOrEqual"
    kept = steps.add(compare, diagonal, steps.input(1) or zero)
    if steps.model.dtype(steps.x) == TensorProto.BOOL:
        return steps.end("And", kept, steps.x)
    return steps.end("Where", kept, steps.x, 0.0)


def _mod(steps: Steps) -> list[Node]:
    """x - y * q, where q is x / y rounded towards 0 with fmod, and down without."""
    x, y = steps.inputs
    quotient, truncates = steps.add("Div", x, y), steps.node.attribute("fmod", 0)
    if steps.model.is_float(steps.x):
        down, negative = steps.add("Floor", quotient), steps.add("Less", quotient, 0.0)
        quotient = (
            steps.add("Where", negative, steps.add("Ceil", quotient), down) if truncates else down
        )
    elif not truncates:  # integer division truncates, so the remainder has the sign of x
        rest = steps.add("Sub", x, steps.add("Mul", quotient, y))
        below = steps.add("And", steps.add("Less", rest, 0.0), steps.add("Greater", y, 0.0))
        above = steps.add("And", steps.add("Greater", rest, 0.0), steps.add("Less", y, 0.0))
        return steps.end("Where", steps.add("Or", below, above), steps.add("Add", rest, y), rest)
    return steps.end("Sub", x, steps.add("Mul", quotient, y))


def _xor(steps: Steps) -> list[Node]:
    """Xor(a, b) = (a or b) and not (a and b)."""
    return steps.end(
        "And", steps.add("Or", *steps.inputs), steps.add("Not", steps.add("And", *steps.inputs))
    )


def _is_inf(steps: Steps) -> list[Node]:
    """Compare x with the infinities that the attributes select."""
    above, below = (steps.node.attribute(f"detect_{side}", 1) for side in ("positive", "negative"))
    if above and below:
        return steps.end("Equal", steps.add("Abs", steps.x), math.inf)
    return steps.end("Equal", steps.x, math.inf if above else -math.inf if below else math.nan)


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
    **dict.fromkeys(_DEFINED_BY_ONNX, by_definition),
}
# Lowering these adds no risk of overflow: at worst, an intermediate value saturates a gate.
RANGE_KEEPING = frozenset({"HardSwish", "Swish", "Mish", "Gelu", "Trilu", "IsInf"})
