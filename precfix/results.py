"""What precfix's functions return. All of it is frozen data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from precfix.plan import Plan
from precfix.targets.environment import Environment as Environment
from precfix.targets.platforms import Platform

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
Verdict = Literal["passed", "unproven", "failed", "unchecked"]
# Beyond so many times the limit, an error is a fault that breaks, and no rounding that adds up.
BROKEN = 10.0
# With the state fed back, a sequence of fewer steps is too short to show drift.
FEWEST_STEPS = 16
# A score on fewer labelled pictures than this is too coarse to prove a budget.
FEWEST_PICTURES = 64
# Differences in latency below these are noise, however steady one run's timings are.
_NOISE_SHARE, _NOISE_MS = 0.01, 0.002


@dataclass(frozen=True)
class OutputErrors:
    """On how many samples one output fails, and its errors, if its values were compared."""

    failed: int
    median: float | None
    worst: float | None


@dataclass(frozen=True)
class MetricScore:
    """What the user's metric gives the FP32 model, and the candidate."""

    name: str
    reference: float
    score: float


@dataclass(frozen=True)
class LabelScore:
    """The `score` of a candidate on labelled `pictures`, and that of FP32, in points.

    The drop lies between `low` and `high` with 95% confidence, has this standard `deviation`, and
    may be as large as the `budget`. `classes` lose the most, each with its own points.
    """

    name: str
    budget: float
    pictures: int
    reference: float
    score: float
    low: float
    high: float
    deviation: float
    classes: tuple[tuple[str, float], ...] = ()

    @property
    def drop(self) -> float:
        return self.reference - self.score


@dataclass(frozen=True)
class SampleError:
    """One sample's worst ratio of an error to its limit, for the acceptance test.

    Samples of one `unit` are one piece of evidence, and those of none are no evidence. `noise` is
    by how much chance alone moves the ratio's logarithm. `rows` has the ratios that the worst rows
    of an `output` would give by themselves, the largest first.
    """

    index: int
    unit: int | None
    ratio: float
    noise: float = 0.0
    rows: tuple[float, ...] = ()
    output: str | None = None


@dataclass(frozen=True)
class Accuracy:
    """How a candidate did on the samples.

    `error` is the worst relative L2 error, or share of unequal integers, over all outputs. It is
    infinite where an output holds a new NaN or Inf, and None where no values were compared. A check
    stops once its outcome is certain, unless it is to be reported, so `samples` may be few.

    `ratio` is the worst error over its limit, under the `rule` that comes nearest to failing, and
    `bound` is the ratio that 99 in 100 new inputs are expected to stay within. 1 is the limit.
    """

    error: float | None
    worst_row_error: float | None
    samples: int
    failure: str | None = None
    by_output: Mapping[str, float] = field(default_factory=dict)
    failed_sample: str | None = None
    unstable: bool = False  # repeated runs on one input disagreed
    ratio: float = math.inf
    bound: float = math.inf
    failure_rate: float = 1.0  # the share of new inputs that is expected to fail
    typical: float = math.inf  # the median of the samples' ratios
    hardest_sample: str | None = None
    rule: str | None = None
    outputs: Mapping[str, OutputErrors] = field(default_factory=dict)
    metric: MetricScore | None = None
    score: LabelScore | None = None
    killed: bool = False  # its build or run was ended from outside, which says nothing of the plan
    outlier_rows: str | None = None  # an output whose rare rows put the `bound` beyond the limit
    # What the `bound` rests on: each sample's errors, and the ratio of the rules over all samples.
    errors: tuple[SampleError, ...] = field(default=(), repr=False)
    shared_ratio: float = field(default=0.0, repr=False)

    @property
    def passed(self) -> bool:
        return self.failure is None

    @property
    def holds(self) -> bool:
        """The acceptance test: the samples pass, with the margin that the next input needs."""
        return self.passed and self.bound <= 1

    @property
    def broken(self) -> bool:
        return self.ratio > BROKEN


@dataclass(frozen=True)
class Evidence:
    """What `samples` distinct inputs say of new ones: 99 in 100 stay within `bound` of the limit.

    `wants_samples` says that a faster plan passed them too, but with too little margin for so few.
    """

    bound: float
    samples: int
    wants_samples: bool = False


@dataclass(frozen=True)
class TaskHint:
    """A task `check` that fits the outputs, and how the plan with no FP32 layer does under it.

    `cost` is the chosen plan's time over that plan's: `measured` on engines, or else estimated.
    """

    check: str
    accuracy: Accuracy
    cost: float
    measured: bool


@dataclass(frozen=True)
class Rounding:
    """The emulated error that is left once the ranges are mended.

    `weights_share` is the part of its square that comes from weights. Activations give the rest.
    """

    error: float
    weights_share: float


@dataclass(frozen=True)
class Latency:
    """GPU time of one inference, without copies. `spread_ms` is the interquartile range."""

    median_ms: float
    spread_ms: float
    cuda_graph: bool = True

    def exceeds(self, other: Latency) -> bool:
        """Whether this is the slower one beyond timing noise."""
        noise = (self.spread_ms + other.spread_ms) / 2, _NOISE_SHARE * other.median_ms, _NOISE_MS
        return self.median_ms - other.median_ms > max(noise)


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
    """Where and why a model breaks.

    `inheritors` only receive damaged values. `unreached` nodes were run by no sample.
    """

    target: str
    faults: tuple[Fault, ...]
    inheritors: tuple[str, ...]
    unreached: tuple[str, ...]
    plain: Accuracy | None
    random_inputs: bool
    warnings: tuple[str, ...] = ()
    rounding: Rounding | None = None  # only where it leaves too little margin

    @property
    def passed(self) -> bool:
        sound = not self.faults and self.rounding is None
        return sound and (self.plain is None or self.plain.passed)


@dataclass(frozen=True)
class EngineTypes:
    """Under weak typing, the nodes that an engine runs in FP32, and those that it does not tell."""

    fp32: tuple[str, ...]
    unread: tuple[str, ...]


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
    engine_types: EngineTypes | None = None
    chosen: bool = False
    int8_nodes: int = 0


@dataclass(frozen=True)
class ListedRung:
    """One plan of the ladder, which `file` holds beside the result's own.

    `time` is relative to FP32 as trtexec builds it. It is an estimate unless there is a `latency`.
    `error` is the worst sample's. It and the `failure_rate` are those of the `backend`; where there
    is none, the error model has predicted them from the nearest rung that was run.
    """

    label: str
    plan: Plan = field(repr=False)
    time: float
    error: float | None
    failure_rate: float | None
    backend: str | None = None
    latency: Latency | None = None
    chosen: bool = False
    score: LabelScore | None = None
    file: str | None = None


@dataclass(frozen=True)
class ErrorSource:
    """A rounding's `share` of the fastest rung's squared error, and how much of it is `left`."""

    node: str
    op: str
    cause: ErrorCause
    share: float
    left: float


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
class OffDla:
    """Nodes that are on the GPU for one reason. `op` is their operator, where DLA refuses it."""

    op: str
    nodes: int
    share: float
    reason: str
    remedy: str


@dataclass(frozen=True)
class DlaUse:
    """How a plan uses DLA.

    `share` is the part of the work on DLA. `confirmed` says that an engine reported so.

    `loadables` counts the segments on DLA. The figures from before are predicted, for the model as
    it was given and with no limit on segments.
    """

    share: float
    segments: tuple[Segment, ...]
    confirmed: bool
    reasons: Mapping[str, str] = field(default_factory=dict)  # why each node is on the GPU
    loadables: int = 0
    share_before: float = 0.0
    loadables_before: int = 0
    off_dla: tuple[OffDla, ...] = ()


@dataclass(frozen=True)
class Sensitivity:
    """One fused group, with its predicted `error` in INT8 as a share of the limit.

    `share` is its part of the multiply-adds.
    """

    nodes: tuple[str, ...]
    error: float
    share: float
    in_int8: bool


@dataclass(frozen=True)
class Int8Use:
    """How a plan uses INT8.

    `layers` of the `products` with weights are INT8, with `share` of their multiply-adds.
    `all_int8` is the emulated accuracy before any move. `dropped` says why a plan has no INT8.
    """

    share: float
    layers: int
    products: int
    all_int8: Accuracy | None
    sensitivity: tuple[Sensitivity, ...] = ()
    dropped: str | None = None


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

    Where INT8 ranges or weights were fitted to some samples, `held_out` counts the others.
    """

    verdict: Verdict
    backend: str | None = None
    accuracy: Accuracy | None = None
    tolerance: float | None = None
    headroom: float | None = None
    random_inputs: bool = False
    held_out: int = 0
    latency: Latency | None = None
    engine: Literal["measured", "built, not run", "absent"] = "absent"
    # About how many times larger the float inputs must be to overflow the repaired model.
    overflow_factor: float | None = None
    strict: bool = False
    derived: int = 0  # samples that were made from real ones, to reach a shape
    checks: Mapping[str, str] = field(default_factory=dict)  # outputs with rules of their own
    only_spread: bool = False  # every output is random, so no value was compared
    nothing_found: bool = False  # no sample has what a task check looks at
    sequences: int = 0  # with --state, how many the samples form
    longest_sequence: int = 0  # in steps
    too_short: bool = False  # no sequence is long enough to show drift
    clips: bool = False  # INT8 layers saturate beyond their ranges, whatever the headroom
    evidence: Evidence | None = None  # None where no real sample is any
    input_ranges: Mapping[str, bool] = field(default_factory=dict)  # without such: which fit
    reference: str | None = None  # what gave the right outputs, unless the model did in FP32
    against_itself: bool = False  # the reference is a quantized model, with the same INT8 errors
    by_labels: bool = False  # labelled pictures decided, and no tolerance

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
    """The outcome of `repair` or `apply`.

    `fixed_nodes` are float nodes whose type no plan can change. The files are for the `platform`.
    `legalized` counts, by operator, the nodes rewritten for it.
    """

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
    ladder: tuple[ListedRung, ...] = ()
    error_sources: tuple[ErrorSource, ...] = ()
    tensors: tuple[TensorProfile, ...] = ()
    dla: DlaUse | None = None
    int8: Int8Use | None = None
    task_hint: TaskHint | None = None
    platform: Platform = field(default_factory=Platform)
    legalized: Mapping[str, int] = field(default_factory=dict)
    engine_types: EngineTypes | None = None
    builds: int = 0
    seconds: float = 0.0
    warnings: tuple[str, ...] = ()
    files: tuple[Path, ...] = ()
    assumed: str | None = None  # what was taken from the model's metadata

    @property
    def passed(self) -> bool:
        return self.verification.passed


@dataclass(frozen=True)
class Check:
    """The outcome of `verify`. `findings` explain `observed` outputs that are wrong.

    `from_plan` has the options that were taken from the `plan_file` beside the candidate, as flags.
    """

    verification: Verification
    environment: Environment
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    observed: Accuracy | None = None
    findings: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    plan_file: Path | None = None
    from_plan: tuple[str, ...] = ()
    assumed: str | None = None

    @property
    def passed(self) -> bool:
        return self.verification.passed and (self.observed is None or self.observed.passed)


@dataclass(frozen=True)
class Standing:
    """One side of a comparison. `score` is in points of the `measure`, such as mAP50-95.

    `estimated_cost` is relative to plain FP16. Only `repair` estimates it.
    """

    folder: Path
    verdict: str
    backend: str | None
    error: float | None
    measure: str | None
    score: float | None
    latency: Latency | None
    gpu: str | None
    estimated_cost: float | None


@dataclass(frozen=True)
class MovedLayer:
    """A layer whose precision or device has changed. No `name` means all that no plan lists."""

    name: str | None
    old: str
    new: str


@dataclass(frozen=True)
class Comparison:
    """The outcome of `compare`."""

    old: Standing
    new: Standing
    moved: tuple[MovedLayer, ...]
    regressions: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.regressions
