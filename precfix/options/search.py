"""Options that steer and limit the search."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator

from precfix.options.spec import SEARCHING, option
from precfix.options.values import (
    Count,
    Duration,
    Names,
)

STRATEGIES = ("scale", "constants", "round", "pin", "rewrite", "fallback")


def _strategies(names: tuple[str, ...]) -> tuple[str, ...]:
    given = {name.lower() for name in names}
    if not given.issubset(STRATEGIES):
        raise ValueError(f"some of {','.join(STRATEGIES)}")
    return tuple(name for name in STRATEGIES if name in given)


def _nodes(help: str) -> Any:
    return option((), help, "PATTERN", "Search", ("repair",), repeatable=True)


# fmt: off
@dataclass(frozen=True)
class SearchOptions:
    strategies: Annotated[Names, AfterValidator(_strategies)] = option(
        STRATEGIES, "The repairs that may be used.", "LIST", "Search", ("repair",), repeatable=True)
    keep_fp32: Names = _nodes("Nodes to keep in FP32: names, globs or operator types.")
    keep_fp16: Names = _nodes("Nodes to keep out of FP32 and INT8, given likewise.")
    explore: bool = option(
        False, "Build more plans and rewrites, in case one is faster. TensorRT-RTX always does.",
        "", "Search", ("repair",))
    max_builds: Count | None = option(
        None, "Build at most this many engines, and return the best verified plan.",
        "N", "Search", ("repair",))
    time_budget: Duration | None = option(
        None, "Start no new candidate after this long, such as 90, 90s, 5m or 1h.",
        "TIME", "Search", SEARCHING)
# fmt: on
