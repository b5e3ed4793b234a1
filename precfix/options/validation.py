"""Validate a value with pydantic, and convert its errors to advice for the user."""

import difflib
from collections.abc import Iterable
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

_WANTED = {
    "value_error": "{error}",
    "literal_error": "{expected}",
    "greater_than": "a number above {gt:g}",
    "greater_than_equal": "a number of at least {ge:g}",
    "less_than_equal": "a number of at most {le:g}",
    "finite_number": "a number",
}
# For any other error, the phrase is chosen by the first word of the error's type.
_TYPES = {"float": "a number", "int": "a whole number", "bool": "true or false", "string": "text"}
_TYPES |= dict.fromkeys(("dict", "dataclass"), "`key: value` pairs") | {"tuple": "a list"}


@cache
def adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def validated(kind: Any, value: Any) -> Any:
    """Return the value as that type, or raise a ValueError that says what was expected."""
    try:
        return adapter(kind).validate_python(value)
    except ValidationError as error:
        raise ValueError(wanted(error)) from error


def wanted(error: ValidationError) -> str:
    """Return what the first invalid value should have been, such as "a number above 0"."""
    first = error.errors()[0]
    if phrase := _WANTED.get(first["type"]):
        return phrase.format_map(first.get("ctx", {}))
    return _TYPES.get(first["type"].partition("_")[0], first["msg"])


def nearest(word: object, known: Iterable[str]) -> str:
    """Return a hint for an unknown key: the closest known key, or else a list of them all."""
    choices = list(known)
    close = difflib.get_close_matches(str(word), choices, n=1, cutoff=0.5)
    return f"Did you mean '{close[0]}'?" if close else f"Use one of: {', '.join(choices)}."
