"""Read the YAML that people write: plans, configs and job files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from precfix.errors import InputError

# All are counted with aliases expanded.
MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
MAX_ITEMS = 10**6
MAX_TEXT = 2**16  # characters in one key or value
_NULLS = ("", "~", "null", "Null", "NULL")
# What pasted text brings along, and YAML's own messages do not name.
_PASTED = {
    b"```": "remove the lines of backticks",
    "\N{NO-BREAK SPACE}".encode(): "replace its no-break spaces with plain ones",
    b"\t": "indent with spaces, not tabs",
}


class Section(dict[str, Any]):
    """A mapping that knows where in the file each key stands."""

    def __init__(self, path: Path, line: int) -> None:
        super().__init__()
        self.path, self.line = path, line
        self.lines: dict[str, int] = {}

    def error(self, message: str, key: str | None = None) -> InputError:
        return InputError(f"{self.path}, line {self.lines.get(key or '', self.line)}: {message}")


def read_yaml(path: Path, what: str) -> Section:
    """Scalars stay text, and an empty one is None.

    Whoever reads a key knows its type. YAML's own guesses would turn the node `1e3` into a number,
    the range `0:59` into 59, and leave `1e-2` as text.
    """
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for {what}.")
        events = yaml.parse(data, getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        content = _Builder(path, events).document()
    except OSError as error:
        raise InputError(f"Cannot read {what} {path}: {error.strerror}. Check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = next((f"; {remedy}" for mark, remedy in _PASTED.items() if mark in data), "")
        raise InputError(f"{path}{line}: {error.problem}. Correct the YAML{hint}.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not text. Save {what} as YAML in UTF-8.") from error
    if content is None:
        return Section(path, 1)
    if not isinstance(content, Section):
        raise InputError(f"{path} is not {what}: it must consist of `key: value` lines.")
    return content


class _Anchor(NamedTuple):
    """A value, and what each alias of it adds."""

    value: Any
    items: int
    characters: int
    levels: int


class _Builder:
    """Builds values from parser events, so that the limits hold before memory is spent."""

    def __init__(self, path: Path, events: Any) -> None:
        self._path, self._events = path, events
        self._anchors: dict[str, _Anchor] = {}
        self._items = self._characters = self._deepest = 0

    def document(self) -> Any:
        starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        found = (value for event in starts if (value := self._value(event, 0)) is not None)
        first = next(found, None)
        if next(found, None) is not None:
            raise InputError(f"{self._path} holds several YAML documents. Keep one.")
        return first

    def _error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._path}, line {event.start_mark.line + 1}: {message}")

    def _count(self, event: Any, items: int, characters: int, depth: int) -> None:
        self._items += items
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if self._items > MAX_ITEMS:
            raise self._error(event, f"the file expands to over {MAX_ITEMS:,} items. Split it.")
        if self._characters > MAX_BYTES:
            raise self._error(event, f"the file expands to over {MAX_BYTES >> 20} MiB. Split it.")
        if depth > MAX_DEPTH:
            raise self._error(event, f"the file nests deeper than {MAX_DEPTH} levels. Flatten it.")

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if not (anchor := self._anchors.get(event.anchor or "")):
                raise self._error(
                    event, f"*{event.anchor} refers to nothing. Quote it if it is text."
                )
            self._count(event, anchor.items, anchor.characters, depth + anchor.levels)
            return anchor.value
        if not event.anchor:
            return self._content(event, depth)
        items, characters, deepest = self._items, self._characters, self._deepest
        self._deepest = depth
        value = self._content(event, depth)
        self._anchors[event.anchor] = _Anchor(
            value, self._items - items, self._characters - characters, self._deepest - depth
        )
        self._deepest = max(self._deepest, deepest)
        return value

    def _content(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            if len(event.value) > MAX_TEXT:
                raise self._error(
                    event, f"a value is over {MAX_TEXT:,} characters. Make it a list."
                )
            self._count(event, 1, len(event.value), depth)
            return None if not event.style and event.value in _NULLS else event.value
        self._count(event, 1, 0, depth)
        if isinstance(event, yaml.SequenceStartEvent):
            return [value for _, value in self._children(depth)]
        return self._section(event, self._children(depth))

    def _children(self, depth: int) -> Iterator[tuple[Any, Any]]:
        while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
            yield child, self._value(child, depth + 1)

    def _section(self, event: Any, children: Iterator[tuple[Any, Any]]) -> Section:
        section = Section(self._path, event.start_mark.line + 1)
        merged: list[Any] = []
        for (where, key), (_, value) in zip(children, children, strict=True):
            if key == "<<":
                merged += value if isinstance(value, list) else [value]
            elif not isinstance(key, str):
                raise self._error(where, "a key is missing or is not text. Write `key: value`.")
            elif key in section:
                raise self._error(where, f"'{key}' is given twice. Keep one.")
            else:
                section[key], section.lines[key] = value, where.start_mark.line + 1
        for other in merged:
            if not isinstance(other, Section):
                raise self._error(event, "`<<` takes a mapping, or a list of them.")
            for key in (key for key in other if key not in section):
                section[key], section.lines[key] = other[key], other.lines[key]
        return section
