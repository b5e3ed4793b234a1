"""Read options from a YAML file, and merge them with those given directly."""

import os
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from precfix.errors import InputError
from precfix.options import SPECS, Options, flag, parse_option
from precfix.options.yaml_file import read_yaml


def gather_options(
    command: str, config: str | os.PathLike[str] | None, given: Mapping[str, Any]
) -> Options:
    """Create a command's options from the config file and the keywords."""
    return Options(**given_options(command, config, given))


def given_options(
    command: str, config: str | os.PathLike[str] | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Merge a command's options from the config file and the keywords.

    Keywords override the file. One file serves all commands, so the options of other commands are
    ignored.
    """
    stored = read_config(Path(config)) if config is not None else {}
    chosen = {name: value for name, value in stored.items() if command in SPECS[name].commands}
    for name, value in (parse_option(k, v) for k, v in given.items() if v is not None):
        if command not in SPECS[name].commands:
            raise InputError(f"{flag(name)} does not apply to {command}. Leave it out.")
        chosen[name] = value
    return chosen


def read_config(path: Path) -> dict[str, Any]:
    """Read the options in a config file. An empty key keeps its default."""
    section, found = read_yaml(path, "a config file"), {}
    for key, given in section.items():
        try:
            value = parse_file_option(key, given, path.parent)
        except InputError as error:
            raise section.error(str(error), key) from error
        if value is None:
            continue
        if (name := key.replace("-", "_")) in found:
            raise section.error(f"'{key}' is given twice, in two spellings. Keep one.", key)
        found[name] = value
    return found


def parse_file_option(key: str, given: Any, folder: Path) -> Any:
    """Parse one option of a config or job file. Return None if it was left empty.

    Paths are relative to `folder`, and empty list entries are ignored.
    """
    if isinstance(given, list) and given:
        given = [item for item in given if item is not None] or None
    if given is None:
        return None
    name, value = parse_option(key, given)
    if name == "inputs" and not isinstance(value, Path | tuple):
        raise InputError(
            "`inputs` takes a path or a list of paths. To give one file for each input, "
            "use `load-inputs`."
        )
    return _anchored(value, folder)


def _anchored(value: Any, folder: Path) -> Any:
    """Return the value with each relative path in it joined to `folder`."""
    if isinstance(value, Path):
        return folder / value
    if isinstance(value, tuple):
        return tuple(_anchored(item, folder) for item in value)
    if is_dataclass(value) and not isinstance(value, type):
        parts = {part.name: _anchored(getattr(value, part.name), folder) for part in fields(value)}
        return replace(value, **parts)
    return value
