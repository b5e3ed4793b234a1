"""Parsers of option values. Each takes text or a ready value; a ValueError says what it wants."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 2**20, "k": 2**10, "m": 2**20, "g": 2**30}
_SHAPE = re.compile(
    r"""[\s,]* (?: '(?P<quoted>[^']+)' | (?P<name>[^\s,'][^,]*?) ) :
        (?: \[ (?P<listed>[\d\s,]*) \] | (?P<crossed>\d+(?:x\d+)*) | scalar ) (?=[\s,]|$) [\s,]*""",
    re.VERBOSE | re.ASCII,
)
_LARGEST_DIMENSION = 2**31 - 1


def _float(value: Any) -> float:
    """NaN for anything that is no number, so that every comparison with it fails."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def number(
    *, above: float = -math.inf, least: float = -math.inf, most: float = math.inf
) -> Callable[[Any], float]:
    def parse(value: Any) -> float:
        if math.isfinite(found := _float(value)) and above < found and least <= found <= most:
            return found
        limits = [("above", above), ("of at least", least), ("at most", most)]
        given = [f"{words} {limit:g}" for words, limit in limits if math.isfinite(limit)]
        raise ValueError(f"a number {' and '.join(given)}".strip())

    return parse


def whole(least: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if (found := _float(value)).is_integer() and found >= least:
            return int(found)
        raise ValueError(f"a whole number of at least {least}")

    return parse


def one_of(*choices: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if (word := str(value).strip().lower()) in choices:
            return word
        raise ValueError(f"one of {', '.join(choices)}")

    return parse


def names(value: Any) -> tuple[str, ...]:
    """A list, or text with commas."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set | frozenset) or not all(
        isinstance(i, str) for i in items
    ):
        raise ValueError("names, as a list or separated by commas")
    return tuple(filter(None, (part.strip() for item in items for part in item.split(","))))


def some_of(*choices: str) -> Callable[[Any], tuple[str, ...]]:
    def parse(value: Any) -> tuple[str, ...]:
        given = {name.lower() for name in names(value)}
        if not given <= set(choices):
            raise ValueError(f"some of {','.join(choices)}")
        return tuple(choice for choice in choices if choice in given)

    return parse


def switch(value: Any) -> bool:
    word = str(value).lower()
    if word not in ("true", "yes", "on", "false", "no", "off"):
        raise ValueError("true or false")
    return word in ("true", "yes", "on")


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise ValueError("a path")
    return Path(os.path.expanduser(value))


def samples(value: Any) -> Path | Iterable[Any]:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return value
    return path(value)


def interval(value: Any) -> tuple[float, float]:
    parts = value.split(":") if isinstance(value, str) else value
    if isinstance(parts, list | tuple) and len(parts) == 2:
        low, high = map(_float, parts)
        if -3e38 < low < high < 3e38:
            return low, high
    raise ValueError("LOW:HIGH with LOW below HIGH, such as 0:255")


def _with_unit(value: Any, units: Mapping[str, int], suffix: str = "") -> float:
    found = re.fullmatch(rf"([\d.]+(?:e[+-]?\d+)?)\s*([a-z]*?){suffix}", str(value).strip().lower())
    return _float(found[1]) * units.get(found[2], math.nan) if found else math.nan


def duration(value: Any) -> float:
    if 0 < (seconds := _with_unit(value, _SECONDS)) < 2e6:
        return seconds
    raise ValueError("a time such as 90, 90s, 5m or 1h")


def memory(value: Any) -> int:
    """The result is in MiB, so that parsing it again changes nothing."""
    if 2**20 <= (size := _with_unit(value, _BYTES, "(?:i?b)?")) < 2**50:
        return int(size) >> 20
    raise ValueError("a size of at least 1 MiB, such as 512 or 2G")


def shapes(value: Any) -> dict[str, tuple[int, ...]]:
    """trtexec's `a:1x3,b:2`, Polygraphy's `a:[1,3] b:[2]`, a list of either, or a mapping."""
    if isinstance(value, Mapping):
        return {str(name): _sizes(sizes) for name, sizes in value.items()}
    if isinstance(value, list | tuple):
        return {name: sizes for item in value for name, sizes in shapes(str(item)).items()}
    found, text, position = {}, str(value), 0
    while position < len(text) and (match := _SHAPE.match(text, position)):
        found[match["quoted"] or match["name"]] = _sizes(match["listed"] or match["crossed"] or "")
        position = match.end()
    if position < len(text) or not found:
        raise ValueError("shapes such as image:1x3x224x224,mask:1x224 or image:[1,3,224,224]")
    return found


def _sizes(value: Any) -> tuple[int, ...]:
    if not isinstance(value, list | tuple):
        value = [part for part in re.split(r"[x,]", str(value).strip("[] ")) if part.strip()]
    sizes = [_float(size) for size in value]
    if not all(size.is_integer() and 0 <= size <= _LARGEST_DIMENSION for size in sizes):
        raise ValueError("whole, fixed sizes such as 1x3x224x224")
    return tuple(map(int, sizes))
