"""Read the YAML that people write: plans, configs and job files."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from precfix.errors import InputError
from precfix.options.validation import validated

# Limits on a file. All are counted with aliases expanded.
MAX_BYTES = 8 * 2**20
MAX_DEPTH = 32
MAX_ITEMS = 10**6
MAX_TEXT = 2**16  # characters in one key or value
_NULLS = ("", "~", "null", "Null", "NULL")
# Remedies for common mistakes in pasted text, which YAML's own messages do not name.
_PASTED = {
    b"```": "remove the lines of backticks",
    "\N{NO-BREAK SPACE}".encode(): "replace its no-break spaces with plain ones",
    b"\t": "indent with spaces, not tabs",
}


class Section(dict[str, Any]):
    """A mapping that knows its file and the line of each key."""

    def __init__(self, path: Path, line: int) -> None:
        super().__init__()
        self.path, self.line = path, line
        self.lines: dict[str, int] = {}

    def error(self, message: str, key: str | None = None) -> InputError:
        """Return an error that points to the line of `key`, or else to this mapping."""
        return InputError(f"{self.path}, line {self.lines.get(key or '', self.line)}: {message}")

    def parsed(self, key: str, kind: Any, written: Any) -> Any:
        """Validate a key's value, or raise an error with its line and what was expected."""
        try:
            return validated(kind, written)
        except ValueError as error:
            raise self.error(f"`{key}` cannot be {written!r:.80}: give {error}.", key) from error


def read_yaml(path: Path, what: str) -> Section:
    """Read a YAML mapping. Scalars stay text, and an empty one is None.

    The caller converts each value, because it knows the type. YAML's own guesses would turn the
    node name `1e3` into a number and the range `0:59` into 59, and would leave `1e-2` as text.
    """
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for {what}.")
        documents = [found for found in _Loader(path, data).documents() if found is not None]
    except OSError as error:
        raise InputError(f"Cannot read {what} {path}: {error.strerror}. Check the path.") from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = next((f"; {remedy}" for mark, remedy in _PASTED.items() if mark in data), "")
        raise InputError(f"{path}{line}: {error.problem}. Correct the YAML{hint}.") from error
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not text. Save {what} as YAML in UTF-8.") from error
    if len(documents) > 1:
        raise InputError(f"{path} contains several YAML documents. Keep one.")
    content = documents[0] if documents else Section(path, 1)
    if not isinstance(content, Section):
        raise InputError(f"{path} is not {what}: it must consist of `key: value` lines.")
    return content


class _Loader(yaml.composer.Composer, yaml.CBaseLoader):
    """A loader that composes in Python, to enforce the limits before memory or stack run out."""

    def __init__(self, path: Path, data: bytes) -> None:
        yaml.CBaseLoader.__init__(self, data)
        yaml.composer.Composer.__init__(self)
        self._path = path
        self._items = self._characters = self._depth = 0

    def documents(self) -> Iterator[Any]:
        while self.check_node():
            root = self.get_node()
            self._items = 0  # they are counted again, with aliases expanded
            yield self._value(root, 0)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        self._count(event, self._depth)
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets an anchor be defined again
        elif event.anchor not in self.anchors:
            raise self._error(event, f"*{event.anchor} refers to nothing. Quote it if it is text.")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _error(self, node: Any, message: str) -> InputError:
        return InputError(f"{self._path}, line {node.start_mark.line + 1}: {message}")

    def _count(self, node: Any, depth: int) -> None:
        self._items += 1
        if self._items > MAX_ITEMS:
            raise self._error(node, f"the file expands to over {MAX_ITEMS:,} items. Split it.")
        if self._characters > MAX_BYTES:
            raise self._error(node, f"the file expands to over {MAX_BYTES >> 20} MiB. Split it.")
        if depth > MAX_DEPTH:
            raise self._error(node, f"the file nests deeper than {MAX_DEPTH} levels. Flatten it.")

    def _value(self, node: Any, depth: int) -> Any:
        self._count(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, depth + 1) for item in node.value]
        if isinstance(node, yaml.MappingNode):
            return self._section(node, depth)
        if len(node.value) > MAX_TEXT:
            raise self._error(node, f"a value is over {MAX_TEXT:,} characters. Make it a list.")
        self._characters += len(node.value)
        return None if not node.style and node.value in _NULLS else node.value

    def _section(self, node: Any, depth: int) -> Section:
        section = Section(self._path, node.start_mark.line + 1)
        merged: list[Any] = []
        for where, content in node.value:
            key, value = self._value(where, depth + 1), self._value(content, depth + 1)
            if key == "<<" and not where.style:
                merged += value if isinstance(value, list) else [value]
            elif not isinstance(key, str):
                raise self._error(where, "a key is missing or is not text. Write `key: value`.")
            elif key in section:
                raise self._error(where, f"'{key}' is given twice. Keep one.")
            else:
                section[key], section.lines[key] = value, where.start_mark.line + 1
        for other in merged:
            if not isinstance(other, Section):
                raise self._error(node, "`<<` takes a mapping, or a list of them.")
            for key in (key for key in other if key not in section):
                section[key], section.lines[key] = other[key], other.lines[key]
        return section
