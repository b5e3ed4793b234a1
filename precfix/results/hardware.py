"""How much of a model a plan runs on DLA and in INT8."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from precfix.results.measurements import (
    Accuracy,
)


@dataclass(frozen=True)
class Segment:
    """Consecutive nodes that run on one device. `share` is their share of the model's work."""

    device: Literal["dla", "gpu"]
    nodes: tuple[str, ...]
    share: float


@dataclass(frozen=True)
class OffDla:
    """Nodes that run on the GPU for the same reason. `op` is their operator if DLA rejects it."""

    op: str
    nodes: int
    share: float
    reason: str
    remedy: str


@dataclass(frozen=True)
class DlaUse:
    """How a plan uses DLA.

    `share` is the share of the work on DLA, and `loadables` is the number of segments there. They
    are predicted unless `confirmed`, which means that they were read from an engine.

    `share_before` and `loadables_before` are predicted for the model as it was given, with no limit
    on the number of segments.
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

    `share` is the group's share of the multiply-adds.
    """

    nodes: tuple[str, ...]
    error: float
    share: float
    in_int8: bool


@dataclass(frozen=True)
class Int8Use:
    """How a plan uses INT8.

    `products` counts the Conv and GEMM layers that have weights. `layers` of them run in INT8, and
    these do the `share` of their multiply-adds. `all_int8` is the emulated accuracy before any
    precision fallback. `dropped` says why a plan has no INT8 layer.
    """

    share: float
    layers: int
    products: int
    all_int8: Accuracy | None
    sensitivity: tuple[Sensitivity, ...] = ()
    dropped: str | None = None
