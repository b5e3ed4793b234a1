"""Parse `--box-layout`, which names the columns of a detector's output."""

import re
from typing import Any, NamedTuple

BOXES = ("xyxy", "xywh", "offsets", "anchors", "distances")
# How many columns each word stands for. Those in `_COUNTED` may be repeated, as in `scores:80`.
_WIDTHS = dict.fromkeys(BOXES, 4) | {"keypoints": 3, "points": 2}
_WIDTHS |= dict.fromkeys(("scores", "masks", "extras"), 1)
_WIDTHS |= dict.fromkeys(("objectness", "score", "class", "angle", "image"), 1)
_COUNTED = ("distances", "scores", "keypoints", "points", "masks", "extras")
_FIELD = re.compile(r"([a-z]+)(?::([1-9]\d{0,5}))?", re.ASCII)


class Field(NamedTuple):
    """A group of adjacent columns. If `repeats` is None, it takes all the remaining columns."""

    word: str
    repeats: int | None

    def __str__(self) -> str:
        implied = self.repeats == _implied_repeats(self.word)
        return self.word if implied else f"{self.word}:{self.repeats}"


def _implied_repeats(word: str) -> int | None:
    return None if word in _COUNTED and word != "distances" else 1


def fields_of(layout: str) -> tuple[Field, ...]:
    """Parse a layout. The ValueError says what was expected."""
    fields = []
    for text in filter(None, re.split(r"[\s,]+", layout.lower())):
        word, repeats = found.groups() if (found := _FIELD.fullmatch(text)) else ("", None)
        if word not in _WIDTHS or (repeats and word not in _COUNTED):
            raise ValueError(f"the columns in order, as in xywh,scores, from {', '.join(_WIDTHS)}")
        fields.append(Field(word, int(repeats) if repeats else _implied_repeats(word)))
    words = [field.word for field in fields]
    if len(set(words)) < len(words) or {"keypoints", "points"} <= set(words):
        raise ValueError("each kind of column only once")
    if sum(word in BOXES for word in words) != 1:
        raise ValueError(f"one kind of box among the columns: {', '.join(BOXES)}")
    if "scores" in words and {"score", "class"} & set(words):
        raise ValueError("either scores for all classes, or a score and a class")
    if sum(field.repeats is None for field in fields) > 1:
        raise ValueError("a count for all but one of the lists, as in xywh,scores,keypoints:17")
    return tuple(fields)


def checked_layout(value: Any) -> str:
    """Validate a layout that is given as text or as a list, and return its canonical form."""
    text = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return ",".join(map(str, fields_of(text)))


def columns_of(layout: str, width: int) -> dict[str, slice] | None:
    """Find each word's columns in a row of this width. Return None if they do not add up."""
    fields, start, columns = fields_of(layout), 0, {}
    left = width - sum(_WIDTHS[word] * (repeats or 0) for word, repeats in fields)
    for word, repeats in fields:
        size = _WIDTHS[word] * (repeats or left // _WIDTHS[word])
        if size <= 0:
            return None
        columns[word], start = slice(start, start + size), start + size
    return columns if start == width else None
