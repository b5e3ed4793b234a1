"""Rules that compute elementwise operators for DLA from Add, Mul, Relu and a Clip from 0."""

import math
from collections.abc import Mapping

import numpy as np

from precfix.model.graph.edit import NotApplicable, Steps
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import COMPUTE_BOUND, FIRST_WITH_CLIP_INPUTS
from precfix.model.legalize.dla.limits import MOST_BOUND, clip_bounds
from precfix.model.legalize.rounds import LegalizationRule
from precfix.targets.formats import FP16

# A factor beyond this would push ordinary values out of FP16's normal range.
_MOST_SHRINKING = 64
_STEPPED = frozenset({"Floor", "Ceil", "Round", "Mod", "Equal"})
_NO_BOUND = 1e38


def _from_zero(steps: Steps, x: str, high: float) -> str:
    """Clip(x, 0, h) = Clip(c x, 0, c h) / c, for a power of two that brings c h within 1..127."""
    if high >= _NO_BOUND:
        return steps.add("Relu", x)
    if not FP16.smallest_normal <= high <= MOST_BOUND * _MOST_SHRINKING:
        raise NotApplicable("its bounds are too close or too far apart")
    if not 1 <= high <= MOST_BOUND:
        factor = 2.0 ** (-math.floor(math.log2(high)) + (5 if high > 1 else 0))
        return steps.add(
            "Mul", _from_zero(steps, steps.add("Mul", x, factor), high * factor), 1 / factor
        )
    if steps.model.opset < FIRST_WITH_CLIP_INPUTS:
        return steps.add("Clip", x, min=0.0, max=high)
    return steps.add("Clip", x, 0.0, high)


def _between(steps: Steps, x: str, low: float, high: float) -> str:
    """Clip a tensor between any bounds.

    Each sign is clipped by itself, so that no small value is added to a large bound.

    Clip(x, a, b) = Clip(x, 0, b) - Clip(-x, 0, -a)     for a < 0 < b
                  = a + Clip(x - a, 0, b - a)           for 0 < a
                  = -Clip(-x, -b, -a)                   for b <= 0
    """
    if high <= 0:
        return steps.add("Mul", _between(steps, steps.add("Mul", x, -1.0), -high, -low), -1.0)
    if low < 0:
        below = _from_zero(steps, steps.add("Mul", x, -1.0), -low)
        return steps.add("Sub", _from_zero(steps, x, high), below)
    if low > 0:
        return steps.add("Add", _from_zero(steps, steps.add("Add", x, -low), high - low), low)
    return _from_zero(steps, x, high)


def _clip(steps: Steps) -> list[Node]:
    if not (bounds := clip_bounds(steps.model, steps.node)) or bounds[0] >= bounds[1]:
        raise NotApplicable("its bounds are not constant, or leave no range")
    return steps.end_with(_between(steps, steps.x, *bounds))


def _gate(steps: Steps, slope: float, offset: float) -> str:
    """Clip(a x + b, 0, 1) = a Clip(x + b / a, 0, 1 / a), which is exact where the gate leaves 0."""
    if slope <= 0:
        raise NotApplicable("its slope is not positive")
    shifted = steps.add("Add", steps.x, offset / slope) if offset else steps.x
    return steps.add("Mul", _from_zero(steps, shifted, 1 / slope), slope)


def _hard_sigmoid(steps: Steps) -> list[Node]:
    slope, offset = steps.node.attribute("alpha", 0.2), steps.node.attribute("beta", 0.5)
    return steps.end_with(_gate(steps, slope, offset))


def _hard_swish(steps: Steps) -> list[Node]:
    """Write HardSwish as a gate and a Mul.

    The gate is scaled to at most 1 before it multiplies x, so that the result never exceeds x.
    """
    return steps.end("Mul", steps.x, _gate(steps, 1 / 6, 0.5))


def _quotient(steps: Steps) -> list[Node]:
    """x / c = x * (1 / c). The two may differ in the last bit, which a Floor would magnify."""
    with np.errstate(divide="ignore", over="ignore"):
        factor = 1 / steps.input_array(1)
    if not np.isfinite(factor).all():
        raise NotApplicable("it divides by zero")
    if (np.abs(np.frexp(factor)[0]) != 0.5).any() and _is_stepped(
        steps.model, steps.node.outputs[0]
    ):
        raise NotApplicable("its result is rounded to a whole number")
    return steps.end("Mul", steps.x, np.asarray(factor))


def _is_stepped(model: Model, tensor: str) -> bool:
    """Whether a tensor reaches a step function without passing through a Conv or GEMM layer."""
    reached, pending = {tensor}, [tensor]
    while pending:
        for node, _ in model.uses(pending.pop()):
            if node.kind in _STEPPED or (node.op == "Cast" and not model.is_float(node.outputs[0])):
                return True
            pending += (new := set(() if node.kind in COMPUTE_BOUND else node.outputs) - reached)
            reached |= new
    return False


def _negation(steps: Steps) -> list[Node]:
    return steps.end("Mul", steps.x, -1.0)


def _square(steps: Steps) -> list[Node]:
    if steps.model.scalar(steps.inputs[1]) != 2:
        raise NotApplicable("its exponent is not 2")
    return steps.end("Mul", steps.x, steps.x)


ARITHMETIC: Mapping[str, LegalizationRule] = {
    "Clip": _clip,
    "HardSigmoid": _hard_sigmoid,
    "HardSwish": _hard_swish,
    "Div": _quotient,
    "Neg": _negation,
    "Pow": _square,
}
