"""Options for building engines."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from precfix.options import values
from precfix.options.spec import ALL, BUILDING, WRITING, option
from precfix.options.values import (
    Count,
    Duration,
    FilePath,
    Index,
    JetPack,
    Release,
    one_of,
    parsed_by,
)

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


_RemotePath = Annotated[str, parsed_by(_remote_path, str)]


def _libraries(value: Any) -> tuple[Path, ...]:
    return tuple(map(values.path, value if isinstance(value, list | tuple) else [value]))


# fmt: off
@dataclass(frozen=True)
class EngineOptions:
    jetpack: JetPack | None = option(
        None, "The board's JetPack, such as 5.1. It sets the TensorRT that the plan is made for.",
        "VERSION", "Board")
    tensorrt: Release | None = option(
        None, "The TensorRT to make the plan for, such as 8.6, where no JetPack says it.",
        "VERSION", "Board")
    host: Annotated[str, parsed_by(_destination, str)] | None = option(
        None, "Build, run and time engines on this machine, through ssh.",
        "USER@BOARD", "Board", _REMOTE)
    host_python: _RemotePath = option(
        "python3", "The Python on the board that has TensorRT.", "PATH", "Board", _REMOTE)
    host_cache: _RemotePath = option(
        "~/.cache/precfix", "The folder on the board for weights, samples and engines.",
        "DIR", "Board", _REMOTE)
    dla_core: Index = option(
        0, "The DLA core to build for and run on, counted from 0.", "N", "Board", _PROBING)
    typing: Annotated[str, one_of("auto", "strong", "weak")] = option(
        "auto", "strong builds the typed model; weak sets layer precisions, on TensorRT 8.2 to 10.",
        "auto|strong|weak", "Engine", _PROBING)
    plugin: Annotated[tuple[Path, ...], parsed_by(_libraries, str | list[str])] = option(
        (), "A library of TensorRT plugins to load.", "LIB", "Engine", _REMOTE, repeatable=True)
    workspace: Annotated[int, parsed_by(values.memory, float | str)] | None = option(
        None, "Limit the builder's memory, in MiB or with a unit, such as 2G.",
        "SIZE", "Engine", _PROBING)
    no_engine: bool = option(
        False, "Write no engine. With --backend emulator, TensorRT is then not used at all.",
        "", "Engine", WRITING)
    parallel_builds: Count | None = option(
        None, "How many engines to build at once. By default, what cores and memory allow.",
        "N", "Engine", ("repair",))
    build_timeout: Duration = option(
        3600.0, "Give up on one build or run after this long.", "TIME", "Engine", _PROBING)
    cache: FilePath | None = option(
        None, "The folder for engines and measurements, ~/.cache/precfix unless given.",
        "DIR", "Engine", (*ALL, "doctor"))
# fmt: on
