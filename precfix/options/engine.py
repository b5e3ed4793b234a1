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
    """Return the path as text, because a Path would be treated as one on this machine."""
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
        None, "The board's JetPack version, such as 5.1. It determines the TensorRT version that "
        "the plan is made for.", "VERSION", "Board")
    tensorrt: Release | None = option(
        None, "The TensorRT version to make the plan for, such as 8.6, or rtx for TensorRT-RTX. It "
        "overrides the version that --jetpack implies.", "VERSION", "Board")
    host: Annotated[str, parsed_by(_destination, str)] | None = option(
        None, "Build, run and time engines on this remote board or machine, over SSH.",
        "USER@BOARD", "Board", _REMOTE)
    host_python: _RemotePath = option(
        "python3", "The Python interpreter on the board that can import TensorRT.",
        "PATH", "Board", _REMOTE)
    host_cache: _RemotePath = option(
        "~/.cache/precfix", "The folder on the board for weights, samples and engines.",
        "DIR", "Board", _REMOTE)
    dla_core: Index = option(
        0, "The DLA core to build for and run on. Default: 0.", "N", "Board", _PROBING)
    typing: Annotated[str, one_of("auto", "strong", "weak")] = option(
        "auto", "How TensorRT gets the precisions: strong builds a strongly typed network, weak "
        "sets layer precision constraints (TensorRT 8.2 to 10), and auto chooses one.",
        "MODE", "Engine", _PROBING)
    plugin: Annotated[tuple[Path, ...], parsed_by(_libraries, str | list[str])] = option(
        (), "A shared library of TensorRT plugins to load.",
        "LIB", "Engine", _REMOTE, repeatable=True)
    workspace: Annotated[int, parsed_by(values.memory, float | str)] | None = option(
        None, "The builder's workspace limit, in MiB or with a unit, such as 2G.",
        "SIZE", "Engine", _PROBING)
    no_engine: bool = option(
        False, "Do not write an engine file. With --backend emulator, TensorRT is then not used at "
        "all.", "", "Engine", WRITING)
    parallel_builds: Count | None = option(
        None, "How many engines to build at once. By default, as many as the CPU cores and the "
        "memory allow.", "N", "Engine", ("repair",))
    build_timeout: Duration = option(
        3600.0, "The time limit for one engine build or run, in seconds or with a unit, such as "
        "30m.", "TIME", "Engine", _PROBING)
    cache: FilePath | None = option(
        None, "The folder for cached engines and measurements. Default: ~/.cache/precfix.",
        "DIR", "Engine", (*ALL, "doctor"))
# fmt: on
