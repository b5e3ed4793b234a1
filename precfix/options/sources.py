"""Parsers of the option values that point to users' files: samples and Python functions."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precfix.options import values


@dataclass(frozen=True)
class Script:
    """A function in a Python file."""

    path: Path
    name: str

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"


@dataclass(frozen=True)
class InputFile:
    """A file, folder or glob with values of one input. With no `name`, it has whole samples."""

    name: str
    path: Path


Function = Script | Callable[..., Any]


def function(default_name: str, value: Any) -> Function:
    """Parse `file.py:name`, `file.py` for the default name, or a callable."""
    if isinstance(value, Script) or callable(value):
        found: Function = value
        return found
    text = str(value).strip() if isinstance(value, str | os.PathLike) else ""
    file, name = (text, default_name) if text.endswith(".py") else text.rpartition(":")[::2]
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"a Python file and a function in it, such as mine.py:{default_name}")
    return Script(values.path(file), name)


def parsed_as(default_name: str) -> object:
    """Return the validator for an option that names a Python function."""
    return values.parsed_by(lambda value: function(default_name, value), str)


def samples(value: Any) -> Path | Iterable[Any]:
    """Parse --inputs as a path, a tuple of paths, or samples that are in memory."""
    if isinstance(value, list | tuple):
        given = [item for item in value if item is not None]
        if given and all(isinstance(item, str | os.PathLike) for item in given):
            paths = tuple(map(values.path, given))
            return paths if len(paths) > 1 else paths[0]
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return value
    return values.path(value)


def input_files(value: Any) -> tuple[InputFile, ...]:
    """Parse trtexec's `a:a.bin,b:b.bin`, Polygraphy's `inputs.json`, a list, or a mapping."""
    return tuple(_input_files(value))


def _input_files(value: Any) -> Iterator[InputFile]:
    if isinstance(value, InputFile):
        yield value
    elif isinstance(value, os.PathLike):
        yield InputFile("", values.path(value))
    elif isinstance(value, Mapping):
        for name, files in value.items():
            for file in files if isinstance(files, list | tuple) else [files]:
                if file is not None:
                    yield InputFile(str(name), values.path(file))
    elif isinstance(value, list | tuple):
        yield from (found for item in value if item is not None for found in _input_files(item))
    else:
        for pair in value.split(",") if isinstance(value, str) else [""]:
            name, colon, file = pair.rpartition(":")
            if not file.strip() or (colon and not name.strip()):
                raise ValueError("inputs and their files, such as image:image.bin,mask:mask.bin")
            yield InputFile(values.unquoted(name), values.path(file.strip()))
