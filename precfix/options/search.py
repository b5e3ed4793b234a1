"""Options that steer and limit the search."""

from dataclasses import dataclass
from typing import Any

from precfix.options import values
from precfix.options.spec import SEARCHING, option

STRATEGIES = ("scale", "constants", "round", "pin", "rewrite", "fallback")


def _nodes(help: str) -> Any:
    return option((), help, values.names, "PATTERN", "Search", ("repair",), repeatable=True)


# fmt: off
@dataclass(frozen=True)
class SearchOptions:
    strategies: tuple[str, ...] = option(
        STRATEGIES, "The repairs that may be used.",
        values.some_of(*STRATEGIES), "LIST", "Search", ("repair",), repeatable=True)
    keep_fp32: tuple[str, ...] = _nodes("Nodes to keep in FP32: names, globs or operator types.")
    keep_fp16: tuple[str, ...] = _nodes("Nodes to keep out of FP32 and INT8, given likewise.")
    explore: bool = option(
        False, "Build more plans and rewrites, in case one is faster. TensorRT-RTX always does.",
        values.switch, "", "Search", ("repair",))
    max_builds: int | None = option(
        None, "Build at most this many engines, and return the best verified plan.",
        values.whole(1), "N", "Search", ("repair",))
    time_budget: float | None = option(
        None, "Start no new candidate after this long, such as 90, 90s, 5m or 1h.",
        values.duration, "TIME", "Search", SEARCHING)
# fmt: on
