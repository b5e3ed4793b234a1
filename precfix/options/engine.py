"""Options for building engines."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precfix.options import values
from precfix.options.spec import ALL, BUILDING, WRITING, option
from precfix.targets.platforms import parse_jetpack, parse_tensorrt

_PROBING = (*BUILDING, "doctor")
_REMOTE = (*ALL, "doctor")  # even `diagnose` needs an engine where the model has plugins
_DESTINATION = re.compile(r"[\w\[][\w.@:%+/\[\]-]*")


def _destination(value: Any) -> str:
    if isinstance(value, str) and _DESTINATION.fullmatch(value):
        return value
    raise ValueError("USER@BOARD, ssh://USER@BOARD:PORT, or a name from your ssh config")


def _remote_path(value: Any) -> str:
    """Text, since a Path would be taken for one on this machine."""
    if isinstance(value, str) and value.strip() and value.isprintable():
        return value
    raise ValueError("a path on the board")


def _libraries(value: Any) -> tuple[Path, ...]:
    return tuple(map(values.path, value if isinstance(value, list | tuple) else [value]))


# fmt: off
@dataclass(frozen=True)
class EngineOptions:
    jetpack: str | None = option(
        None, "The board's JetPack, such as 5.1. It sets the TensorRT that the plan is made for.",
        parse_jetpack, "VERSION", "Board", ALL)
    tensorrt: str | None = option(
        None, "The TensorRT to make the plan for, such as 8.6, where no JetPack says it.",
        parse_tensorrt, "VERSION", "Board", ALL)
    host: str | None = option(
        None, "Build, run and time engines on this machine, through ssh.",
        _destination, "USER@BOARD", "Board", _REMOTE)
    host_python: str = option(
        "python3", "The Python on the board that has TensorRT.",
        _remote_path, "PATH", "Board", _REMOTE)
    host_cache: str = option(
        "~/.cache/precfix", "The folder on the board for weights, samples and engines.",
        _remote_path, "DIR", "Board", _REMOTE)
    dla_core: int = option(
        0, "The DLA core to build for and run on, counted from 0.",
        values.whole(0), "N", "Board", _PROBING)
    typing: str = option(
        "auto", "strong builds the typed model; weak sets layer precisions, on TensorRT 8.2 to 10.",
        values.one_of("auto", "strong", "weak"), "auto|strong|weak", "Engine", _PROBING)
    plugin: tuple[Path, ...] = option(
        (), "A library of TensorRT plugins to load.",
        _libraries, "LIB", "Engine", _REMOTE, repeatable=True)
    workspace: int | None = option(
        None, "Limit the builder's memory, in MiB or with a unit, such as 2G.",
        values.memory, "SIZE", "Engine", _PROBING)
    no_engine: bool = option(
        False, "Write no engine. With --backend emulator, TensorRT is then not used at all.",
        values.switch, "", "Engine", WRITING)
    parallel_builds: int | None = option(
        None, "How many engines to build at once. By default, what cores and memory allow.",
        values.whole(1), "N", "Engine", ("repair",))
    build_timeout: float = option(
        3600.0, "Give up on one build or run after this long.",
        values.duration, "TIME", "Engine", _PROBING)
    cache: Path | None = option(
        None, "The folder for engines and measurements, ~/.cache/precfix unless given.",
        values.path, "DIR", "Engine", (*ALL, "doctor"))
# fmt: on
