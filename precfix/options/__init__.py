"""Every option, defined once. Flags, config files, job files and Python keywords come from here."""

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from precfix.errors import InputError
from precfix.options.checks import CheckOptions
from precfix.options.engine import EngineOptions
from precfix.options.inputs import InputOptions
from precfix.options.main import MainOptions
from precfix.options.search import SearchOptions
from precfix.options.spec import Spec
from precfix.targets.formats import INT8_TARGETS


@dataclass(frozen=True)
class Options(EngineOptions, SearchOptions, CheckOptions, InputOptions, MainOptions):
    """Fields follow the bases from last to first, which is their order in --help."""

    @property
    def effective_tolerance(self) -> float:
        return self.tolerance or (5e-2 if self.target in INT8_TARGETS else 1e-2)


SPECS: Mapping[str, Spec] = {item.name: item.metadata["spec"] for item in fields(Options)}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def nearest(word: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown key."""
    choices = list(known)
    close = difflib.get_close_matches(str(word), choices, n=1, cutoff=0.5)
    return f"Did you mean '{close[0]}'?" if close else f"Use one of: {', '.join(choices)}."


def parse_option(key: str, value: Any) -> tuple[str, Any]:
    """Keys may be written with hyphens or underscores."""
    name = str(key).replace("-", "_")
    if name not in SPECS:
        raise InputError(f"There is no option '{key}'. {nearest(name, SPECS)}")
    try:
        return name, SPECS[name].parse(value)
    except ValueError as error:
        raise InputError(f"{flag(name)} cannot be {value!r:.80}: give {error}.") from error
