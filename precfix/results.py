"""What precfix's functions return. All of it is frozen data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from precfix.machine import Environment as Environment
from precfix.plan import Plan

Cause = Literal["overflow", "headroom", "accumulator", "constant", "underflow", "rounding"]
Verdict = Literal["passed", "unproven", "failed", "unchecked"]


@dataclass(frozen=True)
class Accuracy:
    """`error` is the worst relative L2 error, or share of unequal integers, over all outputs.

    It is infinite where an output holds a new NaN or Inf. A failed check stops at the first
    sample that fails, unless the result is to be reported, so `samples` may be few.
    """

    error: float
    worst_row_error: float
    samples: int
    failure: str | None = None
    by_output: Mapping[str, float] = field(default_factory=dict)
    failed_sample: str | None = None
    unstable: bool = False  # repeated runs on one input disagreed

    @property
    def passed(self) -> bool:
        return self.failure is None


@dataclass(frozen=True)
class Latency:
    """GPU time of one inference, without copies. `spread_ms` is the interquartile range."""

    median_ms: float
    spread_ms: float
    cuda_graph: bool = True


@dataclass(frozen=True)
class Fault:
    """A root cause. `share` is the part of the node's values that it affects, where known."""

    node: str
    op: str
    cause: Cause
    peak: float
    share: float | None
    detail: str


@dataclass(frozen=True)
class Diagnosis:
    """`inheritors` only receive damaged values. `unreached` nodes were run by no sample."""

    target: str
    faults: tuple[Fault, ...]
    inheritors: tuple[str, ...]
    unreached: tuple[str, ...]
    plain: Accuracy | None
    random_inputs: bool
    warnings: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return not self.faults and (self.plain is None or self.plain.passed)


@dataclass(frozen=True)
class Trial:
    """One candidate on one back end. `estimated_cost` is relative to plain conversion."""

    label: str
    backend: str
    accuracy: Accuracy
    fp32_nodes: int
    inserted_nodes: int
    estimated_cost: float
    latency: Latency | None = None
    build_seconds: float | None = None
    engine_bytes: int | None = None
    chosen: bool = False


@dataclass(frozen=True)
class TensorProfile:
    """A node's first float output. Magnitudes are true values; stored ones are `/ 2**exponent`.

    `finest` is the smallest magnitude that matters. The errors are emulated on one sample, under
    plain conversion and under the plan, and are relative and at most 1.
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


@dataclass(frozen=True)
class Segment:
    """Nodes that run in a row on one device. `share` is their part of the model's work."""

    device: Literal["dla", "gpu"]
    nodes: tuple[str, ...]
    share: float


@dataclass(frozen=True)
class DlaUse:
    """`share` is the part of the work on DLA. `confirmed` says that an engine reported so."""

    share: float
    segments: tuple[Segment, ...]
    confirmed: bool
    reasons: Mapping[str, str] = field(default_factory=dict)  # why each node is on the GPU


@dataclass(frozen=True)
class Binding:
    """An input or output. `bytes` is its buffer's size at the largest shape, where known."""

    name: str
    type: str
    shape: tuple[int | str, ...]
    bytes: int | None


@dataclass(frozen=True)
class Verification:
    """What was checked, and on what. `backend` "emulator" marks a prediction.

    `held_out` samples had no part in choosing the plan. `minimal_on` names the back end on which
    no FP32 node could be returned to the narrow type; it is None if the budget ended first.
    """

    verdict: Verdict
    backend: str | None = None
    accuracy: Accuracy | None = None
    tolerance: float | None = None
    headroom: float | None = None
    random_inputs: bool = False
    held_out: int = 0
    minimal_on: str | None = None
    latency: Latency | None = None
    engine: Literal["measured", "built, not run", "absent"] = "absent"
    # With random inputs: the least power of two by which they overflow the repaired model.
    overflow_factor: float | None = None
    strict: bool = False
    derived: int = 0  # samples that were made from real ones, to reach a shape
    checks: Mapping[str, str] = field(default_factory=dict)  # outputs with rules of their own

    @property
    def passed(self) -> bool:
        """Whether the command exits with 0."""
        return self.proven if self.strict else self.verdict != "failed"

    @property
    def proven(self) -> bool:
        """Whether real inputs passed on a real engine."""
        return self.verdict == "passed" and self.backend != "emulator"


@dataclass(frozen=True)
class Result:
    """The outcome of `repair` or `apply`. `fixed_nodes` are float nodes that no plan can narrow."""

    model_name: str
    model_sha256: str
    plan: Plan
    verification: Verification
    environment: Environment
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    shapes: Mapping[str, Mapping[str, tuple[int, ...]]]  # min, opt and max of each dynamic input
    fixed_nodes: Mapping[str, str]
    graph_sha256: str = ""  # unlike the model's hash, it does not depend on the weights' values
    diagnosis: Diagnosis | None = None
    candidates: tuple[Trial, ...] = ()
    tensors: tuple[TensorProfile, ...] = ()
    dla: DlaUse | None = None
    builds: int = 0
    seconds: float = 0.0
    warnings: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()

    @property
    def passed(self) -> bool:
        return self.verification.passed


@dataclass(frozen=True)
class Check:
    """The outcome of `verify`. `findings` explain `observed` outputs that are wrong."""

    verification: Verification
    environment: Environment
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    observed: Accuracy | None = None
    findings: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        return self.verification.passed and (self.observed is None or self.observed.passed)
