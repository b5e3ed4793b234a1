"""Every option, defined once. Flags, `--config` files and Python keywords all come from here."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from precfix import values
from precfix.errors import InputError

STRATEGIES = ("scale", "constants", "pin", "rewrite", "fallback")
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Spec:
    """`parse` takes text or a value of the right type, and raises ValueError with what it wants."""

    help: str
    parse: Callable[[Any], Any]
    metavar: str
    group: str
    commands: tuple[str, ...]
    repeatable: bool = False


_ALL = ("repair", "diagnose", "verify", "apply")
_SEARCHING, _WRITING = ("repair", "diagnose"), ("repair", "apply")
_BUILDING = ("repair", "verify", "apply")


def _option(default: Any, *spec: Any, repeatable: bool = False) -> Any:
    metadata = {"spec": Spec(*spec, repeatable=repeatable)}  # type: ignore[misc]
    return field(default_factory=lambda: default, metadata=metadata)


def _shapes(help: str) -> Any:
    return _option({}, help, values.shapes, "NAME:1x3x8x8", "Inputs", _ALL, repeatable=True)


def _nodes(help: str) -> Any:
    return _option((), help, values.names, "PATTERN", "Search", ("repair",), repeatable=True)


# fmt: off
@dataclass(frozen=True)
class Options:
    target: str = _option(
        "fp16", "The precision to repair the model for.",
        values.one_of("fp16", "bf16"), "fp16|bf16", "Main", _SEARCHING)
    inputs: Path | Iterable[Any] | None = _option(
        None, "Real samples: a folder of .npz files. Without them, random inputs are used.",
        values.samples, "PATH", "Main", _ALL)
    output: Path = _option(
        Path("precfix-out"), "The folder for the results.",
        values.path, "DIR", "Main", _WRITING)
    backend: str = _option(
        "auto", "What judges the result. auto takes TensorRT where it can run engines.",
        values.one_of("auto", "tensorrt", "emulator"), "auto|tensorrt|emulator", "Main", _BUILDING)
    strict: bool = _option(
        False, "Exit 1 unless real inputs passed on a real engine.",
        values.switch, "", "Main", _BUILDING)

    input_range: tuple[float, float] | None = _option(
        None, "The range of random float inputs, 0:1 unless given.",
        values.interval, "LOW:HIGH", "Inputs", _ALL)
    seed: int = _option(
        0, "The seed of random inputs.",
        values.whole(0), "N", "Inputs", _ALL)
    shapes: Shapes = _shapes("The shape of each dynamic input.")
    min_shapes: Shapes = _shapes("The least shapes that the engine must take.")
    opt_shapes: Shapes = _shapes("The shapes to optimise and time the engine for.")
    max_shapes: Shapes = _shapes("The largest shapes that the engine must take.")

    tolerance: float = _option(
        1e-2, "The largest relative L2 error of any output on any sample.",
        values.number(above=0), "ERROR", "Check", _ALL)
    headroom: float = _option(
        4.0, "How many times its observed peak each narrow tensor must be able to hold.",
        values.number(least=1, most=4096), "FACTOR", "Check", _SEARCHING)

    strategies: tuple[str, ...] = _option(
        STRATEGIES, "The repairs that may be used.",
        values.some_of(*STRATEGIES), "LIST", "Search", ("repair",), repeatable=True)
    keep_fp32: tuple[str, ...] = _nodes("Nodes to keep in FP32: names, globs or operator types.")
    keep_fp16: tuple[str, ...] = _nodes("Nodes never to move to FP32, given in the same way.")
    max_builds: int | None = _option(
        None, "Build at most this many engines, and return the best verified plan.",
        values.whole(1), "N", "Search", ("repair",))
    time_budget: float | None = _option(
        None, "Start no new candidate after this long, such as 90, 90s, 5m or 1h.",
        values.duration, "TIME", "Search", _SEARCHING)

    workspace: int | None = _option(
        None, "Limit the builder's memory, in MiB or with a unit, such as 2G.",
        values.memory, "SIZE", "Engine", _BUILDING)
    parallel_builds: int | None = _option(
        None, "How many engines to build at once. By default, what cores and memory allow.",
        values.whole(1), "N", "Engine", ("repair",))
    build_timeout: float = _option(
        3600.0, "Give up on one build or run after this long.",
        values.duration, "TIME", "Engine", _BUILDING)
    cache: Path | None = _option(
        None, "The folder for engines and measurements, ~/.cache/precfix unless given.",
        values.path, "DIR", "Engine", _ALL)
# fmt: on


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
