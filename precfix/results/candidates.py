"""The plans that a search tried or lists beside the chosen one."""

from dataclasses import dataclass, field

from precfix.plan import Plan
from precfix.results.measurements import Accuracy, LabelScore, Latency


@dataclass(frozen=True)
class EngineTypes:
    """The nodes that a weakly typed engine runs in FP32, and those whose type it does not show."""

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
    """One plan of the ladder. It is written to `file` in the output folder.

    `time` is relative to FP32 as trtexec builds it. It is an estimate unless both this rung and
    FP32's have a `latency`. `error` is the worst sample's relative L2 error. `ratio` is the
    predicted 99th-percentile error/tolerance ratio, or the worst one if the samples allow no
    prediction.

    The errors and the `failure_rate` come from the `backend`. If that is None, the rung was not
    run, and the error model has predicted them from the nearest rung that was.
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
    ratio: float | None = None


@dataclass(frozen=True)
class TaskHint:
    """A task `check` that suits the outputs, and the accuracy under it of the plan with no FP32.

    `cost` is the chosen plan's time divided by that plan's. It is an estimate unless `measured`.
    """

    check: str
    accuracy: Accuracy
    cost: float
    measured: bool
