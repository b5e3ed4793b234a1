"""The outcomes of `repair`, `apply` and `verify`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from precfix.plan import Plan
from precfix.results.candidates import EngineTypes, ListedRung, TaskHint, Trial
from precfix.results.diagnosis import Diagnosis, ErrorSource, TensorProfile
from precfix.results.hardware import DlaUse, Int8Use
from precfix.results.measurements import Accuracy, Latency
from precfix.targets.environment import Environment
from precfix.targets.platforms import Platform

Verdict = Literal["passed", "unproven", "failed", "unchecked"]
# With the state fed back, a sequence of fewer steps is too short to show drift.
FEWEST_STEPS = 16
# A score on fewer labelled images than this is too coarse to show that a plan is within budget.
FEWEST_PICTURES = 64


@dataclass(frozen=True)
class Binding:
    """An input or output. `bytes` is its buffer's size at the largest shape, where known."""

    name: str
    type: str
    shape: tuple[int | str, ...]
    bytes: int | None


@dataclass(frozen=True)
class Evidence:
    """The predicted 99th-percentile error/tolerance ratio, and the number of distinct `samples`.

    `wants_samples` is True if this plan or a faster one passed the samples with too little margin,
    so that more samples may get it accepted.
    """

    bound: float
    samples: int
    wants_samples: bool = False


@dataclass(frozen=True)
class Verification:
    """The verdict, and what it is based on. If `backend` is "emulator", it is a prediction.

    If INT8 ranges or weights were fitted to some of the samples, `held_out` counts the others.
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
    nothing_found: bool = False  # no sample has anything for a task check to compare
    sequences: int = 0  # with --state, the number of sequences that the samples form
    longest_sequence: int = 0  # in steps
    too_short: bool = False  # no sequence is long enough to show drift
    clips: bool = False  # INT8 layers saturate beyond their ranges, whatever the headroom
    evidence: Evidence | None = None  # None if the samples allow no prediction
    # Without real samples: the usual input ranges, and whether each is safe from overflow.
    input_ranges: Mapping[str, bool] = field(default_factory=dict)
    reference: str | None = None  # the source of the expected outputs, unless it is the FP32 model
    against_itself: bool = False  # the reference is a quantized model, with the same INT8 errors
    by_labels: bool = False  # labelled images decided, and no tolerance applied

    @property
    def passed(self) -> bool:
        """Whether the command exits with 0."""
        return self.proven if self.strict else self.verdict != "failed"

    @property
    def too_few_values(self) -> bool:
        """Whether the samples have the margin, but their error is from too few values to trust."""
        return self.verdict == "unproven" and bool(self.evidence and self.evidence.bound <= 1)

    @property
    def proven(self) -> bool:
        """Whether real inputs passed on a real engine."""
        return self.verdict == "passed" and self.backend != "emulator"


@dataclass(frozen=True)
class Result:
    """The outcome of `repair` or `apply`.

    `fixed_nodes` are float nodes whose type no plan can change. The files are written for the
    `platform`, and `legalized` counts, by operator, the nodes that were rewritten for its parser.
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
