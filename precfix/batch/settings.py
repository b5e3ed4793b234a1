"""Check the keys of a job file's sections, and go on after a mistake so that all are found."""

import glob
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precfix.batch.job import paths_in
from precfix.errors import InputError
from precfix.options import SPECS, flag
from precfix.options.config import parse_section, read_config
from precfix.options.validation import nearest
from precfix.options.values import Duration, FilePath
from precfix.options.yaml_file import Section

OPTIONS = tuple(name for name, spec in SPECS.items() if "repair" in spec.commands)
OPTIONS += ("new_weights",)
# What a job may set beside the options of `repair`.
JOB_KEYS: dict[str, tuple[Any, str]] = {
    "model": (FilePath, "The FP32 ONNX model."),
    "plan": (FilePath, "A plan.yaml to apply, in place of a repair."),
    "config": (FilePath, "A YAML file of options, as for --config. The keys beside it win."),
    "timeout": (Duration, "End the job as an error after this long, such as 90, 5m or 1h."),
}
# These paths need not exist yet, or may lie on a board.
_UNCHECKED = ("output", "cache", "plugin")
# Names become folders on any file system, and arguments that need no quoting.
NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@+-]{0,199}")


class JobFileError(InputError):
    """Everything that is wrong with a job file."""

    def __init__(self, mistakes: list[str]) -> None:
        super().__init__("\n".join(mistakes))
        self.mistakes = mistakes


@dataclass(frozen=True)
class Setting:
    """A parsed value, and what was written for it. None restores precfix's own default."""

    value: Any
    written: Any


JobSettings = dict[str, Setting]


class Checker:
    def __init__(self) -> None:
        self._mistakes: dict[str, None] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._mistakes[str(error)] = None

    def note(self, section: Section, key: str | None, message: str) -> None:
        self._mistakes[str(section.error(message, key))] = None

    def finish(self) -> None:
        if self._mistakes:
            raise JobFileError(sorted(self._mistakes, key=_line))

    def mapping(self, parent: Section, key: str) -> Section:
        """Read a key that holds a mapping. An absent or mistaken mapping reads as an empty one."""
        found = parent.get(key)
        if isinstance(found, Section):
            return found
        if found is not None:
            self.note(parent, key, f"`{key}` must hold indented `key: value` lines.")
        return Section(parent.path, parent.lines.get(key, parent.line))

    def mappings(self, parent: Section, key: str, example: str) -> list[Section]:
        found = parent.get(key) or []
        if isinstance(found, list) and all(isinstance(item, Section) for item in found):
            return found
        self.note(parent, key, f"`{key}` must be a list of entries such as `- {example}`.")
        return []

    def settings(self, section: Section, own: tuple[str, ...] = ()) -> JobSettings:
        """Parse a section's options. The caller reads the keys in `own` itself."""
        found: JobSettings = {}
        for key, name in self.keys(section, own):
            with self.noting():
                found[name] = setting(section, key, section[key])
        return with_config(found)

    def keys(self, section: Section, own: tuple[str, ...]) -> Iterator[tuple[str, str]]:
        """Each valid key as it is written, and with underscores."""
        seen = set()
        for key in (key for key in section if key not in own):
            name = key.replace("-", "_")
            if name in seen:
                self.note(section, key, f"'{name}' is given twice. Keep one.")
            elif name in OPTIONS or name in JOB_KEYS:
                seen.add(name)
                yield key, name
            elif name in SPECS:
                self.note(section, key, f"{flag(name)} does not apply to repair. Leave it out.")
            else:
                hint = nearest(name, (*own, *JOB_KEYS, *OPTIONS))
                self.note(section, key, f"There is no key '{key}' here. {hint}")


def _line(mistake: str) -> int:
    found = re.search(r", line (\d+):", mistake)
    return int(found[1]) if found else 0


def setting(section: Section, key: str, written: Any) -> Setting:
    """Parse one value of a valid key. In a matrix, it is one of several under that key."""
    if written is None:
        return Setting(None, None)
    if key in JOB_KEYS:
        return Setting(_job_value(section, key, written), written)
    alone = Section(section.path, section.lines[key])
    alone[key] = written
    (value,) = parse_section(alone).values()
    _require_inputs(section, key, {key: value})
    return Setting(value, written)


def _job_value(section: Section, key: str, written: Any) -> Any:
    value = section.parsed(key, JOB_KEYS[key][0], written)
    if key == "timeout":
        return value
    path = section.path.parent / value
    _require(section, key, path)
    if key in ("model", "plan"):
        return path
    # One config file serves all commands, so its other keys are ignored.
    stored = {name: value for name, value in read_config(path).items() if name in OPTIONS}
    stored.pop("new_weights", None)  # which a job with a plan says for itself
    _require_inputs(section, key, stored)
    return stored


def _require_inputs(section: Section, key: str, options: dict[str, Any]) -> None:
    """Each path that a job reads must exist, or be a glob that matches something."""
    for path in paths_in(tuple(v for name, v in options.items() if name not in _UNCHECKED)):
        base = (
            section.path.parent if path.is_relative_to(section.path.parent) else Path(path.anchor)
        )
        if not any(glob.iglob(str(path.relative_to(base)), root_dir=base, recursive=True)):
            _require(section, key, path)


def _require(section: Section, key: str, path: Path) -> None:
    try:
        path.stat()
    except OSError as error:
        raise section.error(
            f"Cannot use {path}: {error.strerror}. Paths are relative to the job file.", key
        ) from error


def with_config(found: JobSettings) -> JobSettings:
    """Replace `config` by the options that its file holds, under those given beside it."""
    stored = found["config"].value or {} if "config" in found else {}
    given = {name: one for name, one in found.items() if name != "config"}
    return {name: Setting(value, value) for name, value in stored.items()} | given
