"""The types of option values. Each accepts the text of a flag, or a Python value.

The message of a parser's ValueError is a phrase that says what was expected.
"""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, GetPydanticSchema, PlainValidator

from precfix.targets.platforms import parse_dla, parse_jetpack, parse_tensorrt

# The forms in which a job file may give a value that has a syntax of its own.
AnyForm = str | float | list[Any] | dict[str, Any]
_SECONDS = {"": 1, "s": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 2**20, "k": 2**10, "m": 2**20, "g": 2**30}
# The colon that ends a name, and the sizes after it. Names may contain colons, as in `input:0`.
_SIZES = re.compile(
    r""": [ ]? (?: \[ (?P<listed>[\d\s,]*) \] | \( (?P<tupled>[\d\s,]*) \)
                | (?P<crossed>\d+(?:[xX]\d+)*) | scalar ) (?=[\s,]|$)""",
    re.VERBOSE | re.ASCII,
)
_LARGEST_DIMENSION = 2**31 - 1
_MOST_AXES = 32


def _float(value: Any) -> float:
    """Convert to float. Anything but a number becomes NaN, so every comparison with it fails."""
    try:
        return math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _listed(value: Any) -> Any:
    """Convert a NumPy array to a list, without importing NumPy."""
    return value.tolist() if hasattr(value, "tolist") else value


def parsed_by(parse: Callable[[Any], Any], forms: Any = AnyForm) -> PlainValidator:
    """Return a validator that calls `parse`. `forms` is the type that the JSON Schema shows."""
    return PlainValidator(parse, json_schema_input_type=forms)


@cache  # so that equal choices share one validator
def one_of(*choices: str) -> GetPydanticSchema:
    """Limit text to these words, in any case."""
    lower = BeforeValidator(lambda value: str(value).strip().lower())
    return GetPydanticSchema(lambda _, handler: handler(Annotated[Literal[choices], lower]))


def names(value: Any) -> tuple[str, ...]:
    """Parse a list of names, or comma-separated text."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set | frozenset) or not all(
        isinstance(i, str) for i in items
    ):
        raise ValueError("names, as a list or separated by commas")
    return tuple(filter(None, (part.strip() for item in items for part in item.split(","))))


def path(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not str(value) or "\0" in str(value):
        raise ValueError("a path")
    return Path(os.path.expanduser(value))


def interval(value: Any) -> tuple[float, float]:
    """Parse LOW:HIGH, or a pair of numbers."""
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
    """Parse a time with an optional unit, and return it in seconds."""
    if 0 < (seconds := _with_unit(value, _SECONDS)) < 2e6:
        return seconds
    raise ValueError("a time such as 90, 90s, 5m or 1h")


def memory(value: Any) -> int:
    """Parse a size. The result is in MiB, so that parsing it again changes nothing."""
    if 2**20 <= (size := _with_unit(value, _BYTES, "(?:i?b)?")) < 2**50:
        return int(size) >> 20
    raise ValueError("a size of at least 1 MiB, such as 512 or 2G")


def numbers(value: Any) -> tuple[float, ...]:
    """Parse one or more numbers, as a list or separated by commas."""
    parts = value.strip("[]() ").split(",") if isinstance(value, str) else _listed(value)
    found = tuple(map(_float, parts if isinstance(parts, list | tuple) else [parts]))
    if not found or not all(abs(item) < 3e38 for item in found):
        raise ValueError("a number, or one for each channel separated by commas")
    return found


def unquoted(name: str) -> str:
    """Remove the quotes around a name. trtexec needs them if the name contains a colon."""
    name = name.strip()
    return name[1:-1] if len(name) > 2 and name[0] == name[-1] and name[0] in "'\"" else name


def shapes(value: Any) -> dict[str, tuple[int, ...]]:
    """Parse trtexec's `a:1x3,b:2`, Polygraphy's `a:[1,3] b:[2]`, a list, or a mapping."""
    found: dict[str, tuple[int, ...]] = {}
    for name, shape in _named_sizes(value):
        if found.setdefault(name, shape) != shape:
            raise ValueError(f"one shape for '{name}', not two")
    return found


def _named_sizes(value: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    if isinstance(value, Mapping):
        yield from ((str(name), sizes(item)) for name, item in value.items() if item is not None)
    elif isinstance(value, list | tuple):
        yield from (pair for item in value if item is not None for pair in _named_sizes(item))
    else:
        text, position = str(value), 0
        for match in _SIZES.finditer(text):
            name = unquoted(text[position : match.start()].lstrip(", \t\r\n"))
            if not name or "," in name:
                break
            yield name, sizes(match["listed"] or match["tupled"] or match["crossed"] or "")
            position = match.end()
        if not position or text[position:].strip(", \t\r\n"):
            raise ValueError(
                "fixed shapes such as image:1x3x224x224,mask:1x224 or image:[1,3,224,224]"
            )


def sizes(value: Any) -> tuple[int, ...]:
    """Parse one shape, such as 1x3x8x8 or [1, 3, 8, 8]."""
    if not isinstance(value := _listed(value), list | tuple):
        text = str(value).strip("[]() ").lower().removesuffix(",")
        value = [] if text in ("", "scalar") else re.split(r"[x,]", text)
    found = [_float(size) for size in value]
    if not all(size.is_integer() and 0 <= size <= _LARGEST_DIMENSION for size in found):
        raise ValueError("whole, fixed sizes such as 1x3x224x224")
    if len(found) > _MOST_AXES:
        raise ValueError(f"a shape of at most {_MOST_AXES} axes")
    return tuple(map(int, found))


# YAML 1.1 reads 1e-2 as text, so a job file's numbers may be text.
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_float, float | str)]
Whole = Annotated[int, BeforeValidator(_float)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[Whole, Field(ge=1)]
Index = Annotated[Whole, Field(ge=0)]
FilePath = Annotated[Path, parsed_by(path, str)]
Duration = Annotated[float, parsed_by(duration, float | str)]
Names = Annotated[tuple[str, ...], parsed_by(names, str | list[Any])]
JetPack = Annotated[str, parsed_by(parse_jetpack, float | str)]
Release = Annotated[str, parsed_by(parse_tensorrt, float | str)]
Chip = Annotated[str, parsed_by(parse_dla, Literal["xavier", "orin"])]
Shapes = Annotated[Mapping[str, tuple[int, ...]], parsed_by(shapes)]
