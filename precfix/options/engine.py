"""Options for building engines."""

from dataclasses import dataclass
from pathlib import Path

from precfix.options import values
from precfix.options.spec import ALL, BUILDING, WRITING, option


# fmt: off
@dataclass(frozen=True)
class EngineOptions:
    workspace: int | None = option(
        None, "Limit the builder's memory, in MiB or with a unit, such as 2G.",
        values.memory, "SIZE", "Engine", BUILDING)
    no_engine: bool = option(
        False, "Write no engine. With --backend emulator, TensorRT is then not used at all.",
        values.switch, "", "Engine", WRITING)
    parallel_builds: int | None = option(
        None, "How many engines to build at once. By default, what cores and memory allow.",
        values.whole(1), "N", "Engine", ("repair",))
    build_timeout: float = option(
        3600.0, "Give up on one build or run after this long.",
        values.duration, "TIME", "Engine", BUILDING)
    cache: Path | None = option(
        None, "The folder for engines and measurements, ~/.cache/precfix unless given.",
        values.path, "DIR", "Engine", ALL)
# fmt: on
