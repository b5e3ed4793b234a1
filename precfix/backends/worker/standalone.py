"""The command line of the build script that is handed over."""

import argparse
import importlib.util
import os
import sys
from typing import Any, Dict, List, Optional, Sequence, Tuple

from .network import Setup
from .trt import MODULES, TensorRT, WorkerError, publish, read_optional, typings_of
from .trtexec import trtexec_command

Recipe = Dict[str, Any]


def choose_recipe(recipes: List[Recipe], module: str, version: Tuple[int, ...]) -> Recipe:
    """The first that suits. A recipe's `why` says what is wrong with releases before `since`."""
    typings = typings_of(module, version)
    release = (11, 0) if module == "tensorrt_rtx" else version
    typed = [recipe for recipe in recipes if recipe["typing"] in typings]
    for recipe in typed:
        if release >= tuple(recipe["since"]):
            return recipe
    if typed:
        raise WorkerError(f"this TensorRT {typed[-1]['why']}")
    raise WorkerError(
        f"this TensorRT has no {recipes[0]['typing']} typing, which these files need. "
        "Run precfix again, with the board's --jetpack or --tensorrt and no --typing"
    )


def prepare(
    recipes: List[Recipe], folder: str, plugins: Optional[Sequence[str]] = None
) -> Tuple[TensorRT, Recipe, Setup]:
    """Parse the model, and set the builder up as the plan says. `plugins` replace the plan's."""
    wanted = (recipes[0]["module"], *MODULES)
    installed = [name for name in wanted if importlib.util.find_spec(name)]
    if not installed:
        raise WorkerError(f"{sys.executable} has no TensorRT. Use a Python that has")
    libraries = [os.path.abspath(path) for path in plugins or ()] or recipes[0]["plugins"]
    trt = TensorRT(installed[0], [os.path.join(folder, path) for path in libraries])
    recipe: Recipe = dict(choose_recipe(recipes, installed[0], trt.version), plugins=libraries)
    try:
        setup = Setup(trt, os.path.join(folder, recipe["model"]), recipe)
    except TypeError as error:  # the bindings raise it where a constructor fails
        raise trt.failure(f"{trt.name} cannot start") from error
    if recipe["timings"]:
        setup.use_timings(read_optional(os.path.join(folder, recipe["timings"])))
    return trt, recipe, setup


def main(recipes: List[Recipe], folder: str) -> None:
    parser = argparse.ArgumentParser(description="Build the engine as precfix planned it.")
    parser.add_argument("engine", nargs="?", help=f"the file to write ({recipes[0]['engine']})")
    parser.add_argument("--plugin", action="append", metavar="LIB", help="replaces the plan's")
    parser.add_argument("--trtexec", action="store_true", help="only print trtexec's command")
    try:
        _carry_out(recipes, folder, parser.parse_args())
    except (WorkerError, OSError) as error:
        sys.exit(f"error: {error}.")


def _carry_out(recipes: List[Recipe], folder: str, given: argparse.Namespace) -> None:
    engine = given.engine or os.path.join(folder, recipes[0]["engine"])
    if not given.engine and not given.trtexec and os.path.exists(engine):
        raise WorkerError(f"{engine} exists. To replace it, give that path as an argument")
    trt, recipe, setup = prepare(recipes, folder, given.plugin)
    if not given.trtexec:
        publish(engine, setup.build())
        print(f"Wrote {engine}. A build may pick other kernels: check it with `precfix verify`.")
    elif trt.is_rtx:
        raise WorkerError("TensorRT-RTX has no trtexec")
    else:
        command = trtexec_command(recipe, trt.version, setup.choices)
        sys.stdout.buffer.write(f"{command}\n".encode())  # whatever the locale
