"""Read options from a YAML file."""

from pathlib import Path
from typing import Any

from precfix.errors import InputError
from precfix.options import parse_option
from precfix.yaml_file import Section, read_yaml


def read_config(path: Path) -> dict[str, Any]:
    return parse_section(read_yaml(path, "a config file"))


def parse_section(section: Section, skip: tuple[str, ...] = ()) -> dict[str, Any]:
    """An empty key keeps its default, and paths are relative to the file."""
    found = {}
    for key, given in section.items():
        if key in skip or given is None:
            continue
        try:
            name, value = parse_option(key, given)
        except InputError as error:
            raise section.error(str(error), key) from error
        found[name] = section.path.parent / value if isinstance(value, Path) else value
    return found
