"""Options that control and limit the search."""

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
        raise ValueError(f"one or more of {','.join(STRATEGIES)}")
    return tuple(name for name in STRATEGIES if name in given)


def _layers(help: str) -> Any:
    return option((), help, "PATTERN", "Search", ("repair",), repeatable=True)


# fmt: off
@dataclass(frozen=True)
class SearchOptions:
    strategies: Annotated[Names, AfterValidator(_strategies)] = option(
        STRATEGIES, "The kinds of fix that may be used: scale (rescale tensors), constants (clamp "
        "masks and bounds, raise epsilons), round (compensate for weight rounding), pin (keep "
        "layers in FP32), rewrite (change the graph), fallback (move layers from DLA to the GPU).",
        "LIST", "Search", ("repair",), repeatable=True)
    keep_fp32: Names = _layers(
        "Layers to keep in FP32, given as names, globs or operator types.")
    keep_fp16: Names = _layers(
        "Layers that must use neither FP32 nor INT8, given as names, globs or operator types.")
    explore: bool = option(
        False, "Build more candidate plans and graph rewrites, in case one is faster. This is "
        "always on with TensorRT-RTX.", "", "Search", ("repair",))
    max_builds: Count | None = option(
        None, "Build at most this many engines, and return the best plan that was verified.",
        "N", "Search", ("repair",))
    time_budget: Duration | None = option(
        None, "Stop looking for a better plan after this long, such as 90s, 5m or 1h.",
        "TIME", "Search", SEARCHING)
# fmt: on
