"""Options that say what counts as correct."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from precfix.options import sources, values
from precfix.options.spec import ALL, SEARCHING, option

_RULES = (
    "a rule such as l2:0.02, abs:0.5, cosine:0.999, top5, equal:0.95, finite, ignore or "
    "mine.py:check, after OUTPUT= if it is for one output"
)
_LIMITS = {
    "l2": values.number(above=0),
    "abs": values.number(least=0),
    "cosine": values.number(above=0, most=1),
    "top": values.number(above=0, most=1),
    "equal": values.number(above=0, most=1),
}
_NEED_A_LIMIT = ("abs", "cosine")
_TOP = re.compile(r"top[-:]?([1-9]\d{0,8})(?=:|$)", re.ASCII)


@dataclass(frozen=True)
class Check:
    """A rule for the outputs that `output` names: a name, a glob, or nothing for all of them."""

    kind: str
    output: str = ""
    limit: float | None = None
    k: int | None = None
    function: sources.Function | None = None

    def __str__(self) -> str:
        rule = getattr(self.function, "__name__", self.function) or f"{self.kind}{self.k or ''}"
        return str(rule) if self.limit is None else f"{rule}:{self.limit:g}"


def checks(value: Any) -> tuple[Check, ...]:
    """`[OUTPUT=]RULE` with commas between, a list of those, or a mapping from outputs to rules."""
    return tuple(_checks(value))


def _checks(value: Any) -> Iterator[Check]:
    if isinstance(value, Check):
        yield value
    elif isinstance(value, Mapping):
        for output, rules in value.items():
            yield from (replace(check, output=str(output)) for check in _checks(rules))
    elif isinstance(value, list | tuple):
        yield from (check for item in value for check in _checks(item))
    elif callable(value):
        yield Check("function", function=value)
    elif isinstance(value, str | os.PathLike):
        for item in str(value).split(","):
            output, _, rule = item.rpartition("=")
            yield replace(_rule(rule.strip()), output=values.unquoted(output))
    elif value is not None:
        raise ValueError(_RULES)


def _rule(text: str) -> Check:
    if ".py" in text:
        return Check("function", function=sources.function("check")(text))
    top = _TOP.match(text := text.lower())
    kind, colon, limit = (f"top{text[top.end() :]}" if top else text).partition(":")
    k = int(top[1]) if top else None
    if kind in ("finite", "ignore") and not colon:
        return Check(kind)
    if kind not in _LIMITS or (kind == "top" and not top) or (kind in _NEED_A_LIMIT and not colon):
        raise ValueError(_RULES)
    try:
        return Check(kind, limit=_LIMITS[kind](limit) if colon else None, k=k)
    except ValueError as error:
        raise ValueError(f"{error} as the limit of {kind}") from error


# fmt: off
@dataclass(frozen=True)
class CheckOptions:
    tolerance: float = option(
        1e-2, "The largest relative L2 error of any output on any sample.",
        values.number(above=0), "ERROR", "Check", ALL)
    check: tuple[Check, ...] = option(
        (), "Another rule for some outputs: l2:ERROR, abs:ERROR, cosine:LEAST, top5, equal:SHARE, "
        "finite, ignore, or FILE.py:NAME.",
        checks, "[OUTPUT=]RULE", "Check", ALL, repeatable=True)
    metric: sources.Function | None = option(
        None, "A function that scores all samples at once, such as mAP. Higher is better.",
        sources.function("metric"), "FILE.py[:NAME]", "Check", ALL)
    metric_drop: float = option(
        1e-2, "The share of the FP32 model's score that may be lost.",
        values.number(least=0, most=1), "SHARE", "Check", ALL)
    headroom: float = option(
        4.0, "How many times its observed peak each narrow tensor must be able to hold.",
        values.number(least=1, most=4096), "FACTOR", "Check", SEARCHING)
# fmt: on
