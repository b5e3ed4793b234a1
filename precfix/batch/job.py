"""Jobs and their outcomes, as immutable data that is sent between processes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import Any, Literal

from precfix.errors import PrecfixError
from precfix.options import Options

Status = Literal["passed", "unproven", "failed", "error"]
LOG, RECORD, LOCK = "job.log", "job.json", ".job.lock"


@dataclass(frozen=True)
class Job:
    """One repair, or the application of a `plan`.

    `options` are already parsed, and `folder` replaces their `output`. Paths are absolute.
    """

    name: str
    model: Path
    folder: Path
    options: Mapping[str, Any]
    timeout: float | None = None
    plan: Path | None = None

    @property
    def target(self) -> str:
        return str(self.options.get("target", Options().target))

    @property
    def runs_scripts(self) -> bool:
        return any(path.suffix == ".py" for path in paths_in(tuple(self.options.values())))


def paths_in(value: object) -> Iterator[Path]:
    """Yield every path in an option's parsed value."""
    if isinstance(value, Path):
        yield value
    elif isinstance(value, tuple):
        yield from (path for item in value for path in paths_in(item))
    elif is_dataclass(value):
        yield from paths_in(tuple(getattr(value, field.name) for field in fields(value)))


@dataclass(frozen=True)
class Outcome:
    """The outcome of one job.

    `exit_status` is what `precfix repair` would exit with. The status "error" means that there is
    no verdict. `error` is None if it is infinite or was not measured. `estimated_cost` is set only
    if `latency_ms` is not.
    """

    status: Status
    exit_status: int
    message: str
    backend: str | None = None
    error: float | None = None
    latency_ms: float | None = None
    estimated_cost: float | None = None
    fp32_nodes: int | None = None
    summary: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    seconds: float = 0.0
    reused: bool = False

    @staticmethod
    def of_error(message: str, exit_status: int = PrecfixError.exit_status) -> "Outcome":
        return Outcome("error", exit_status, message)


@dataclass(frozen=True)
class JobResult:
    name: str
    model: Path
    target: str
    host: str | None
    folder: Path
    outcome: Outcome


@dataclass(frozen=True)
class BatchResult:
    """The outcomes of all jobs.

    `jobs` are in the file's order. `exit_status` is the highest of any job.
    """

    source: Path
    folder: Path
    jobs: tuple[JobResult, ...]
    exit_status: int
    seconds: float

    @property
    def passed(self) -> bool:
        return self.exit_status == 0
