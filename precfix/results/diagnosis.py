"""Where a model's error comes from: faults, rounding, and each tensor's range."""

from dataclasses import dataclass
from typing import Literal

from precfix.results.measurements import (
    Accuracy,
)

Cause = Literal[
    "overflow",
    "headroom",
    "accumulator",
    "constant",
    "underflow",
    "exactness",
    "rounding",
    "plugin",
]
ErrorCause = Literal[
    "weights",
    "activations",
    "underflow",
    "running sum",
    "INT8 weights",
    "INT8 activations",
    "INT8 results",
]


@dataclass(frozen=True)
class Rounding:
    """The emulated error that is left once the ranges are fixed.

    `weights_share` is the share of the squared error that comes from rounding the weights. The rest
    comes from activations and accumulators.
    """

    error: float
    weights_share: float


@dataclass(frozen=True)
class Fault:
    """A root cause of the error. `share` is the share of the node's values that it affects."""

    node: str
    op: str
    cause: Cause
    peak: float
    share: float | None
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    """Where and why a model breaks.

    `inheritors` are nodes that are wrong only because their inputs are. `unreached` nodes were not
    run by any sample. `plain` is the emulated accuracy of conversion with no repair.
    """

    target: str
    faults: tuple[Fault, ...]
    inheritors: tuple[str, ...]
    unreached: tuple[str, ...]
    plain: Accuracy | None
    random_inputs: bool
    warnings: tuple[str, ...] = ()
    rounding: Rounding | None = None  # set only if rounding leaves too little margin

    @property
    def passed(self) -> bool:
        sound = not self.faults and self.rounding is None
        return sound and (self.plain is None or self.plain.passed)


@dataclass(frozen=True)
class ErrorSource:
    """One rounding's `share` of the fastest rung's squared error.

    `left` is the fraction of that share which remains in the chosen plan.
    """

    node: str
    op: str
    cause: ErrorCause
    share: float
    left: float


@dataclass(frozen=True)
class TensorProfile:
    """The range and the error of a node's first float output.

    `peak` is the largest magnitude and `finest` the smallest that matters, both in the original
    model. The repaired model stores the values divided by `2**exponent`. The errors are relative
    and capped at 1. They are emulated on one sample, under plain conversion and under the plan.
    """

    name: str
    node: str
    op: str
    peak: float
    finest: float
    exponent: int
    stored_as: str
    error_before: float
    error_after: float
