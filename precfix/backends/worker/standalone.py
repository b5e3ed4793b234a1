"""The command line of the build script that is handed over."""

import argparse
import importlib.util
import os
import sys
from typing import Any, Dict

from .network import Setup
from .trt import MODULES, TensorRT, WorkerError, publish
from .trtexec import trtexec_command


def main(recipe: Dict[str, Any], folder: str) -> None:
    parser = argparse.ArgumentParser(description=f"Build {recipe['model']} as precfix planned it.")
    parser.add_argument("engine", nargs="?", help=f"the file to write ({recipe['engine']})")
    parser.add_argument("--plugin", action="append", metavar="LIB", help="replaces the plan's")
    parser.add_argument("--trtexec", action="store_true", help="only print trtexec's command")
    try:
        _carry_out(recipe, folder, parser.parse_args())
    except (WorkerError, OSError) as error:
        sys.exit(f"error: {error}.")


def _carry_out(recipe: Dict[str, Any], folder: str, given: argparse.Namespace) -> None:
    engine = given.engine or os.path.join(folder, recipe["engine"])
    if not given.engine and not given.trtexec and os.path.exists(engine):
        raise WorkerError(f"{engine} exists. To replace it, give that path as an argument")
    installed = [name for name in (recipe["module"], *MODULES) if importlib.util.find_spec(name)]
    if not installed:
        raise WorkerError(f"{sys.executable} has no TensorRT. Use a Python that has")
    if given.plugin:
        recipe = dict(recipe, plugins=[os.path.abspath(path) for path in given.plugin])
    trt = TensorRT(installed[0], [os.path.join(folder, path) for path in recipe["plugins"]])
    try:
        setup = Setup(trt, os.path.join(folder, recipe["model"]), recipe)
    except TypeError as error:  # the bindings raise it where a constructor fails
        raise trt.failure(f"{trt.name} cannot start") from error
    if not given.trtexec:
        publish(engine, setup.build())
        print(f"Wrote {engine}. Each build picks its own kernels: check it with `precfix verify`.")
    elif trt.is_rtx:
        raise WorkerError("TensorRT-RTX has no trtexec")
    else:
        command = trtexec_command(recipe, trt.version, setup.choices)
        sys.stdout.buffer.write(f"{command}\n".encode())  # whatever the locale
