"""Options that define the accuracy check."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from precfix.options import sources, values
from precfix.options.box_layout import checked_layout
from precfix.options.spec import BUILDING, SEARCHING, option
from precfix.options.validation import validated
from precfix.options.values import (
    FilePath,
    Number,
    Positive,
    Whole,
    parsed_by,
)

_RULES = (
    "a rule such as l2:0.02, abs:0.5, cosine:0.999, top5, iou, ctc, boxes, equal:0.95, finite, "
    "ignore or mine.py:check, after OUTPUT= if it is for one output"
)
_Fraction = Annotated[Positive, Field(le=1)]
_LIMITS: dict[str, Any] = {"l2": Positive, "abs": Annotated[Number, Field(ge=0)]}
_LIMITS |= dict.fromkeys(("cosine", "equal", "top", "iou", "ctc", "boxes"), _Fraction)
# The setting that each task check takes after an @.
_SETTINGS: dict[str, tuple[str, Any]] = {
    "top": ("axis", Annotated[Whole, Field(ge=-32)]),
    "iou": ("threshold", Number),
    "ctc": ("blank", Annotated[Whole, Field(ge=-1)]),
    "boxes": ("minimum score", _Fraction),
}
_NEED_A_LIMIT = ("abs", "cosine")
_RULE = re.compile(
    r"(?:top[-:]?(?P<k>[1-9]\d{0,8})|(?P<kind>[a-z][a-z2]*))(?::(?P<limit>[^@]*))?(?:@(?P<at>.*))?",
    re.ASCII,
)


@dataclass(frozen=True)
class RequestedCheck:
    """One rule of --check. `output` is an output's name, a glob, or empty for all outputs."""

    kind: str
    output: str = ""
    limit: float | None = None
    k: int | None = None
    function: sources.Function | None = None
    at: float | None = None  # a task check's setting

    def __str__(self) -> str:
        rule = getattr(self.function, "__name__", self.function) or f"{self.kind}{self.k or ''}"
        marked = zip(":@", (self.limit, self.at), strict=True)
        return str(rule) + "".join(f"{mark}{n:.15g}" for mark, n in marked if n is not None)


def checks(value: Any) -> tuple[RequestedCheck, ...]:
    """Parse comma-separated `[OUTPUT=]RULE` items, a list of them, or a mapping by output."""
    return tuple(_checks(value))


def _checks(value: Any) -> Iterator[RequestedCheck]:
    if isinstance(value, RequestedCheck):
        yield value
    elif isinstance(value, Mapping):
        for output, rules in value.items():
            yield from (replace(check, output=str(output)) for check in _checks(rules))
    elif isinstance(value, list | tuple):
        yield from (check for item in value for check in _checks(item))
    elif callable(value):
        yield RequestedCheck("function", function=value)
    elif isinstance(value, str | os.PathLike):
        for item in str(value).split(","):
            output, _, rule = item.rpartition("=")
            yield replace(_rule(rule.strip()), output=values.unquoted(output))
    elif value is not None:
        raise ValueError(_RULES)


def _rule(text: str) -> RequestedCheck:
    if ".py" in text:
        return RequestedCheck("function", function=sources.function("check", text))
    if not (found := _RULE.fullmatch(text.lower())):
        raise ValueError(_RULES)
    kind, limit, at = found["kind"] or "top", found["limit"], found["at"]
    if kind in ("finite", "ignore") and limit is None and at is None:
        return RequestedCheck(kind)
    incomplete = found["kind"] == "top" or (kind in _NEED_A_LIMIT and limit is None)
    if kind not in _LIMITS or incomplete or (at is not None and kind not in _SETTINGS):
        raise ValueError(_RULES)
    return RequestedCheck(
        kind,
        limit=None if limit is None else _part(limit, kind, "limit", _LIMITS[kind]),
        k=int(found["k"]) if found["k"] else None,
        at=None if at is None else _part(at, kind, *_SETTINGS[kind]),
    )


def _part(text: str, kind: str, role: str, number: Any) -> Any:
    try:
        return validated(number, text)
    except ValueError as error:
        raise ValueError(f"{error} as the {role} of {kind}") from error


# fmt: off
@dataclass(frozen=True)
class CheckOptions:
    tolerance: Positive | None = option(
        None, "The largest relative L2 error allowed for any output on any sample. Default: 0.01, "
        "or 0.05 for INT8.", "ERROR", "Check")
    check: Annotated[tuple[RequestedCheck, ...], parsed_by(checks)] = option(
        (), "Check all outputs, or the one named, with another rule. Task checks: top1, top5, iou, "
        "ctc, boxes. Other rules: l2:MAX, abs:MAX, cosine:MIN, equal:FRACTION, finite, ignore, or "
        "your own function as FILE.py:NAME.", "[OUTPUT=]RULE", "Check", repeatable=True)
    box_layout: Annotated[str, parsed_by(checked_layout, str | list[str])] | None = option(
        None, "The columns of a detector's output, in order, if precfix cannot detect them. For "
        "example: xywh,scores or xyxy,score,class,keypoints:17.", "COLUMNS", "Check")
    labels: FilePath | None = option(
        None, "Ground truth for the images. The check is then the drop in top-1, mAP or mIoU "
        "instead of the tolerance. Give a table, one folder per class, YOLO text files, COCO JSON, "
        "a dataset YAML, or masks.", "PATH", "Check", BUILDING)
    max_drop: Annotated[Positive, Field(lt=100)] | None = option(
        None, "With --labels, how many points of top-1, mAP or mIoU may be lost. Default: 1.",
        "POINTS", "Check", BUILDING)
    metric: Annotated[sources.Function, sources.parsed_as("metric")] | None = option(
        None, "Your own function that scores all samples at once, such as mAP. Higher must be "
        "better.", "FILE.py[:NAME]", "Check")
    metric_drop: Annotated[Number, Field(ge=0, le=1)] = option(
        1e-2, "With --metric, the fraction of the FP32 model's score that may be lost.",
        "FRACTION", "Check")
    headroom: Annotated[Number, Field(ge=1, le=4096)] = option(
        4.0, "The safety factor against overflow. Each FP16 tensor must have room for this many "
        "times its largest value on the samples.", "FACTOR", "Check", SEARCHING)
# fmt: on
