"""Every option, defined once. Flags, config files, job files and Python keywords come from here."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from precfix.errors import InputError
from precfix.options.checks import CheckOptions
from precfix.options.engine import EngineOptions
from precfix.options.inputs import InputOptions
from precfix.options.main import MainOptions
from precfix.options.search import SearchOptions
from precfix.options.spec import Spec
from precfix.options.validation import nearest, validated
from precfix.targets.formats import INT8_TARGETS


@dataclass(frozen=True)
class Options(EngineOptions, SearchOptions, CheckOptions, InputOptions, MainOptions):
    """All options. --help lists the fields of the base classes from last to first."""

    @property
    def input_files(self) -> tuple[Path, ...]:
        """The input files that the options name. No result may overwrite them."""
        named = (self.reference, self.inputs, self.labels, *self.plugin)
        return tuple(path for path in named if isinstance(path, Path))

    @property
    def effective_max_drop(self) -> float:
        return self.max_drop or 1.0

    @property
    def effective_tolerance(self) -> float:
        return self.tolerance or (5e-2 if self.target in INT8_TARGETS else 1e-2)


SPECS: Mapping[str, Spec] = {item.name: item.metadata["spec"] for item in fields(Options)}
TYPES: Mapping[str, Any] = {item.name: item.type for item in fields(Options)}


def flag(name: str) -> str:
    """Return the command-line flag for an option."""
    return f"--{name.replace('_', '-')}"


def parse_option(key: str, value: Any) -> tuple[str, Any]:
    """Validate one option. Keys may be written with hyphens or underscores."""
    name = str(key).replace("-", "_")
    if name not in SPECS:
        raise InputError(f"There is no option '{key}'. {nearest(name, SPECS)}")
    try:
        return name, validated(TYPES[name], value)
    except ValueError as error:
        raise InputError(f"{flag(name)} cannot be {value!r:.80}: give {error}.") from error
