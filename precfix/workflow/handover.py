"""The files with which a plan is built and deployed without precfix."""

import ast
import pprint
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnx import TensorProto

from precfix import __version__
from precfix.backends.base import Candidate
from precfix.backends.host import WORKER
from precfix.backends.recipe import Recipe, Recipes, int32_bindings, typings
from precfix.backends.tensorrt import build_record
from precfix.backends.worker.trt import WorkerError, version_of
from precfix.backends.worker.trtexec import trtexec_command
from precfix.cache import Cache
from precfix.graph.export import save
from precfix.machine import Environment
from precfix.options import Options
from precfix.output_folder import DEEPSTREAM, ENGINE, MODEL, SCALED, SCRIPT, TRTEXEC
from precfix.results import Result
from precfix.samples.shapes import Profile

# The script is the worker's own code, so it cannot build otherwise than precfix does.
_SCRIPT_MODULES = ("trt", "layers", "network", "trtexec", "standalone")
_TENSORRT_TYPES = {"FLOAT16": "HALF", "BFLOAT16": "BF16", "DOUBLE": "FLOAT"}
# Where no classic TensorRT is at hand: the release to write for, and those that the flags suit.
_ASSUMED = {"strong": ((10, 0), "10 and 11"), "weak": ((8, 6), "8.6 to 10")}


def write_handover(
    folder: Path, candidate: Candidate, result: Result, profile: Profile, options: Options
) -> list[Path]:
    recipe = Recipes(result.environment, profile, options).of(candidate)
    settings = _settings(recipe, result, options)
    record = build_record(Cache(options.cache), recipe)
    texts = {
        SCRIPT: _script(settings),
        TRTEXEC: _trtexec(settings, result.environment, record and record["choices"]),
        DEEPSTREAM: "".join(f"{line}\n" for line in _deepstream(recipe, settings, result)),
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8", newline="\n")
    scaled = reversed(save(recipe.model, folder / SCALED)) if recipe.is_weak else ()
    return [*scaled, *(folder / name for name in texts)]


def _settings(recipe: Recipe, result: Result, options: Options) -> dict[str, Any]:
    """The recipe, with the names of its files. On a board, plugins are sought beside them."""
    model = recipe.model

    def kinds(names: tuple[str, ...]) -> list[str]:
        found = (TensorProto.DataType.Name(model.interface[name].dtype) for name in names)
        return [_TENSORRT_TYPES.get(kind, kind) for kind in found]

    return {
        "model": SCALED if recipe.is_weak else MODEL,
        "engine": ENGINE,
        "script": SCRIPT,
        "module": result.environment.module or "tensorrt",
        "plugins": [p.name if options.host else str(p.absolute()) for p in options.plugin],
        "bindings": {"input": kinds(model.graph.inputs), "output": kinds(model.graph.outputs)},
        "dynamic": list(result.shapes.get("min", ())),
        **recipe.settings,
    }


def _script(settings: Mapping[str, Any]) -> str:
    head = (
        '#!/usr/bin/env python3\n"""Build the engine of plan.yaml with TensorRT alone, on Python '
        f'3.6 or later.\n\nWritten by precfix {__version__}. Run it with --help.\n"""'
    )
    recipe = f"RECIPE = {pprint.pformat(dict(settings), width=100, compact=True, sort_dicts=False)}"
    start = (
        'if __name__ == "__main__":\n    main(RECIPE, os.path.dirname(os.path.abspath(__file__)))'
    )
    return "\n\n\n".join([head, *map(_inlined, _SCRIPT_MODULES), recipe, start]) + "\n"


def _inlined(module: str) -> str:
    """A module of the worker, without what it imports from the others."""
    source = (WORKER / f"{module}.py").read_text(encoding="utf-8")
    siblings = [n for n in ast.parse(source).body if isinstance(n, ast.ImportFrom) and n.level]
    dropped = {line for n in siblings for line in range(n.lineno, (n.end_lineno or n.lineno) + 1)}
    kept = (line for number, line in enumerate(source.splitlines(), 1) if number not in dropped)
    return "\n".join(kept).replace("\n\n\n\n", "\n\n\n")


def _trtexec(
    settings: dict[str, Any], environment: Environment, choices: dict[str, list[str]] | None
) -> str:
    suits = settings["typing"] in typings(environment)
    suits = suits and ("dla_core" not in settings or environment.dla_cores > 0)
    if environment.module == "tensorrt" and environment.version and suits:
        version, releases = version_of(environment.version), environment.version
    else:
        version, releases = _ASSUMED[settings["typing"]]
    try:
        command = trtexec_command(settings, version, choices)
    except WorkerError as error:
        reason = _one_line(
            f"There is no trtexec command for TensorRT {releases}: {error}. "
            f"{SCRIPT} builds the engine."
        )
        return f"#!/bin/sh\necho {shlex.quote(reason)} >&2\nexit 1\n"
    return (
        f"#!/bin/sh\n# Build {ENGINE} with the trtexec of TensorRT {releases}.\n"
        "# Each build picks its own kernels: check the result with `precfix verify`.\n"
        'cd "$(dirname "$0")" || exit\n'
        f"[ -e {ENGINE} ] && echo '{ENGINE} exists. Move it away first.' >&2 && exit 1\n"
        'PATH="$PATH:/usr/src/tensorrt/bin"\n\n'
        f"{command}\n"
    )


def _deepstream(recipe: Recipe, settings: Mapping[str, Any], result: Result) -> Iterator[str]:
    graph, environment = recipe.model.graph, result.environment
    yield from _comment(
        "Lines for the configuration of nvinfer. Leave `onnx-file` out: with it, nvinfer answers "
        "an engine that does not load by building its own, which does not follow the plan."
    )
    if environment.module == "tensorrt_rtx" or result.verification.engine == "absent":
        yield from _comment(f"First build the engine with {SCRIPT}, where DeepStream runs.")
    narrowed = int32_bindings(recipe.model, environment)
    for side, bindings in (("Input", result.inputs), ("Output", result.outputs)):
        for binding in bindings:
            kind = "int32" if binding.name in narrowed else binding.type
            yield from _comment(f"{side} {binding.name}: {kind} {list(binding.shape)}")
    yield from ("[property]", f"model-engine-file={ENGINE}", "network-mode=2")
    first = settings["profile"].get(graph.inputs[0]) if graph.inputs else None
    _, usual, largest = first["shapes"] if first else ((), (), ())
    if largest:
        yield f"batch-size={largest[0]}"
    if len(usual) == 4:
        yield f"infer-dims={';'.join(map(str, usual[1:]))}"
    yield "output-blob-names=" + ";".join(
        _key_text(name).replace(";", r"\;") for name in graph.outputs
    )
    if recipe.uses_dla:
        yield from ("enable-dla=1", f"use-dla-core={settings['dla_core']}")
    if settings["plugins"]:
        yield f"custom-lib-path={_key_text(settings['plugins'][0])}"
    for path in settings["plugins"][1:]:
        yield from _comment(f"That key takes one library, so add {path} to LD_PRELOAD.")


def _one_line(text: str) -> str:
    """Names come from the model, and must not start a line of their own in a script."""
    return "".join(c if c.isprintable() else "?" for c in text)


def _comment(text: str) -> Iterator[str]:
    return (f"# {line}" for line in textwrap.wrap(_one_line(text), 98))


def _key_text(text: str) -> str:
    return _one_line(text).replace("\\", "\\\\")
