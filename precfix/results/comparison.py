"""The outcome of `compare`."""

from dataclasses import dataclass
from pathlib import Path

from precfix.results.measurements import (
    Latency,
)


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
    """A layer whose precision or device has changed.

    If `name` is None, this stands for all layers that neither plan lists.
    """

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
