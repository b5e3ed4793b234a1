"""Read the YAML that people write: plans, configs and job files."""

from pathlib import Path
from typing import Any

import yaml

from precfix.errors import InputError

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
MAX_ITEMS = 10**6  # counted with aliases expanded
_NULLS = ("", "~", "null", "Null", "NULL")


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
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for {what}.")
        events = yaml.parse(path.read_bytes(), getattr(yaml, "CBaseLoader", yaml.BaseLoader))
        content = _Builder(path, events).document()
    except OSError as error:
        raise InputError(f"Cannot read {what} {path}: {error.strerror}. Check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(
            f"{path}{line}: {error.problem}. Correct the YAML; indent with spaces, not tabs."
        ) from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not text. Save {what} as YAML in UTF-8.") from error
    if content is None:
        return Section(path, 1)
    if not isinstance(content, Section):
        raise InputError(f"{path} is not {what}: it must consist of `key: value` lines.")
    return content


class _Builder:
    """Builds values from parser events, so that the limits hold before memory is spent."""

    def __init__(self, path: Path, events: Any) -> None:
        self._path, self._events = path, events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._items = 0

    def document(self) -> Any:
        starts = (event for event in self._events if isinstance(event, yaml.NodeEvent))
        found = [value for event in starts if (value := self._value(event, 0)) is not None]
        if len(found) > 1:
            raise InputError(f"{self._path} holds several YAML documents. Keep one.")
        return found[0] if found else None

    def _error(self, event: Any, message: str) -> InputError:
        return InputError(f"{self._path}, line {event.start_mark.line + 1}: {message}")

    def _value(self, event: Any, depth: int) -> Any:
        before = self._items
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(
                    event, f"*{event.anchor} refers to nothing. Quote it if it is text."
                )
            value, size = self._anchors[event.anchor]
        else:
            value, size = self._content(event, depth), 1
        self._items += size
        if self._items > MAX_ITEMS:
            raise self._error(event, f"the file expands to over {MAX_ITEMS:,} items. Split it.")
        if event.anchor:
            self._anchors[event.anchor] = value, self._items - before
        return value

    def _content(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.ScalarEvent):
            return None if not event.style and event.value in _NULLS else event.value
        if depth > MAX_DEPTH:
            raise self._error(event, f"the file nests deeper than {MAX_DEPTH} levels. Flatten it.")
        children = []
        while not isinstance(child := next(self._events), yaml.CollectionEndEvent):
            children.append((child, self._value(child, depth + 1)))
        if isinstance(event, yaml.SequenceStartEvent):
            return [value for _, value in children]
        return self._section(event, children)

    def _section(self, event: Any, children: list[tuple[Any, Any]]) -> Section:
        section = Section(self._path, event.start_mark.line + 1)
        merged: list[Any] = []
        for (where, key), (_, value) in zip(children[::2], children[1::2], strict=True):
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
