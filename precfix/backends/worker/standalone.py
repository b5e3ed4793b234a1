"""The command line of the build script that is handed over."""

import argparse
import importlib.util
import os
import sys
from typing import Any, Dict, List, Optional, Sequence, Tuple

from .inspector import read_back, tag_layers
from .network import Setup
from .trt import MODULES, TensorRT, WorkerError, deserialize, publish, read_optional, typings_of
from .trtexec import trtexec_command

Settings = Dict[str, Any]


def choose_settings(offered: List[Settings], module: str, version: Tuple[int, ...]) -> Settings:
    """The first that suits. A recipe's `why` says what is wrong with releases before `since`."""
    typings = typings_of(module, version)
    release = (11, 0) if module == "tensorrt_rtx" else version
    typed = [settings for settings in offered if settings["typing"] in typings]
    for settings in typed:
        if release >= tuple(settings["since"]):
            return settings
    if typed:
        raise WorkerError(f"this TensorRT {typed[-1]['why']}")
    raise WorkerError(
        f"this TensorRT has no {offered[0]['typing']} typing, which these files need. "
        "Run precfix again, with the board's --jetpack or --tensorrt and no --typing"
    )


def prepare(
    offered: List[Settings], folder: str, plugins: Optional[Sequence[str]] = None
) -> Tuple[TensorRT, Settings, Setup]:
    """Parse the model, and set the builder up as the plan says. `plugins` replace the plan's."""
    wanted = (offered[0]["module"], *MODULES)
    installed = [name for name in wanted if importlib.util.find_spec(name)]
    if not installed:
        raise WorkerError(f"{sys.executable} has no TensorRT. Use a Python that has")
    libraries = [os.path.abspath(path) for path in plugins or ()] or offered[0]["plugins"]
    trt = TensorRT(installed[0], [os.path.join(folder, path) for path in libraries])
    settings: Settings = dict(
        choose_settings(offered, installed[0], trt.version), plugins=libraries
    )
    return trt, settings, _set_up(trt, settings, folder)


def _set_up(trt: TensorRT, settings: Settings, folder: str) -> Setup:
    try:
        setup = Setup(trt, os.path.join(folder, settings["model"]), settings)
    except TypeError as error:  # the bindings raise it where a constructor fails
        raise trt.failure(f"{trt.name} cannot start") from error
    timings = settings["timings"]
    if timings and setup.use_timings(read_optional(os.path.join(folder, timings))) is None:
        _warn(f"{timings} is of another GPU or release, so the kernels are timed anew")
    if setup.map and settings["max_dla_segments"]:
        tag_layers(trt, setup, setup.map)
    return setup


def _warn(message: str) -> None:
    print(f"warning: {message}.", file=sys.stderr)


def _check_segments(trt: TensorRT, settings: Settings, setup: Setup, engine: Any) -> None:
    """Refuse an engine that takes more of the DLA core's loadables than the plan allows."""
    limit = settings["max_dla_segments"]
    if not (setup.map and limit):
        return
    _runtime, loaded = deserialize(trt, engine, settings.get("dla_core"))
    segments = read_back(trt, setup, setup.map, loaded)["loadables"]
    if segments is None:
        _warn("the engine's inspector cannot be read, so its segments on DLA were not counted")
    elif segments > limit:
        raise WorkerError(
            f"the engine has {segments} segments on DLA, and the plan allows {limit}, so it was "
            "not written. Run `precfix repair` with --host and this board, or with a higher "
            "--max-dla-segments"
        )


def main(offered: List[Settings], fallbacks: List[Settings], folder: str) -> None:
    """Run the script. `fallbacks` build the plan with its depthwise INT8 layers in FP16."""
    parser = argparse.ArgumentParser(description="Build the engine as precfix planned it.")
    parser.add_argument("engine", nargs="?", help=f"the file to write ({offered[0]['engine']})")
    parser.add_argument("--plugin", action="append", metavar="LIB", help="replaces the plan's")
    parser.add_argument("--trtexec", action="store_true", help="only print trtexec's command")
    try:
        _carry_out(offered, fallbacks, folder, parser.parse_args())
    except (WorkerError, OSError) as error:
        sys.exit(f"error: {error}.")
    except KeyboardInterrupt:
        sys.exit(130)


def _carry_out(
    offered: List[Settings], fallbacks: List[Settings], folder: str, given: argparse.Namespace
) -> None:
    engine = given.engine or os.path.join(folder, offered[0]["engine"])
    if not given.engine and not given.trtexec and os.path.exists(engine):
        raise WorkerError(f"{engine} exists. To replace it, give that path as an argument")
    if engine.lower().endswith(".onnx"):
        raise WorkerError(f"{engine} would be replaced by the engine. Give the file to write")
    trt, settings, setup = prepare(offered, folder, given.plugin)
    if not given.trtexec:
        try:
            built = setup.build()
        except WorkerError as error:
            if not fallbacks:
                raise
            _warn(f"{error}. Building again, with the depthwise INT8 layers in FP16")
            del trt.errors[:], trt.warnings[:]
            settings = choose_settings(fallbacks, trt.module, trt.version)
            setup = _set_up(trt, settings, folder)
            built = setup.build()
        _check_segments(trt, settings, setup, built)
        publish(engine, built)
        print(f"Wrote {engine}. A build may pick other kernels: check it with `precfix verify`.")
    elif trt.is_rtx:
        raise WorkerError("TensorRT-RTX has no trtexec")
    else:
        command = trtexec_command(settings, trt.version, setup.choices)
        sys.stdout.buffer.write(f"{command}\n".encode())  # whatever the locale
