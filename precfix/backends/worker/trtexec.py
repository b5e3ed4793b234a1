"""Convert build settings to trtexec flags."""

import os
import shlex
from typing import Any, Dict, List, Optional, Sequence, Tuple

from .trt import WorkerError

_TRTEXEC_TYPES = {
    "FLOAT": "fp32",
    "HALF": "fp16",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
# Linux rejects a command-line argument that is longer than this.
_LONGEST_ARGUMENT = 131071


class UnknownLayers(WorkerError):
    """The command needs exact layer names, which are unknown. trtexec ignores a wrong name."""


def trtexec_command(
    settings: Dict[str, Any], version: Tuple[int, ...], choices: Optional[Dict[str, List[str]]]
) -> str:
    """Return the trtexec command for these settings, or raise WorkerError if there is none.

    `choices` is `Setup.choices`, or None if this TensorRT version has not parsed the model.
    """
    flags = [f"--onnx={settings['model']}", f"--saveEngine={settings['engine']}"]
    flags += [] if settings.get("tf32") else ["--noTF32"]
    flags += [f"--timingCacheFile={settings['timings']}"] if settings.get("timings") else []
    if settings["typing"] == "weak":
        flags += [f"--{flag.lower()}" for flag in settings["flags"]]
        flags += [f"--calib={settings['calibration']}"] if settings.get("ranges") else []
        flags += _io_formats(settings, version)
    elif version < (11, 0):
        flags.append("--stronglyTyped")
    if settings.get("dla_core") is not None:
        flags += [f"--useDLACore={settings['dla_core']}", "--allowGPUFallback"]
    flags += _layer_flags(settings, version, choices)
    flags += _shapes(settings, choices["shape_inputs"] if choices else [])
    if version < (8, 4):  # the default workspace is only 16 MiB
        flags.append(f"--workspace={(settings.get('workspace') or 1 << 30) >> 20}")
    elif settings.get("workspace"):
        flags.append(f"--memPoolSize=workspace:{settings['workspace'] >> 20}")
    for path in settings["plugins"]:
        located = path if os.path.dirname(path) else os.path.join(".", path)
        kind = "dynamic" if os.path.basename(path) in settings["listing_plugins"] else "static"
        flags.append(f"--{'plugins' if version < (8, 6) else kind + 'Plugins'}={located}")
    if any(len(flag.encode()) > _LONGEST_ARGUMENT for flag in flags):
        raise WorkerError("the plan names more layers than fit in one argument")
    return " \\\n    ".join(["trtexec"] + [shlex.quote(flag) for flag in flags])


def _layer_flags(
    settings: Dict[str, Any], version: Tuple[int, ...], choices: Optional[Dict[str, List[str]]]
) -> List[str]:
    pins, off_dla = any(settings.get("precisions", {}).values()), bool(settings.get("gpu_nodes"))
    if pins and version < (8, 4):
        raise WorkerError(
            "the plan sets the precision of layers, and --layerPrecisions needs TensorRT 8.4"
        )
    if off_dla and version < (8, 6):
        raise WorkerError(
            "the plan keeps layers off DLA, and --layerDeviceTypes needs TensorRT 8.6"
        )
    if not pins and not off_dla:
        return []
    if choices is None:
        raise UnknownLayers("only the board's parser knows the names of the layers")
    listed = {
        "layerPrecisions": _typed(choices["precisions"]),
        "layerOutputTypes": _typed(choices["output_types"]),
        "layerDeviceTypes": [(name, "GPU") for name in choices["on_gpu"]],
    }
    flags = [f"--{flag}={_pairs(pairs, version)}" for flag, pairs in listed.items() if pairs]
    # --useDLACore sets "prefer" by itself, and only one of the two may be set.
    how = "obey" if settings.get("dla_core") is None else "prefer"
    return ([f"--precisionConstraints={how}"] if pins else []) + flags


def _typed(entries: Sequence[str]) -> List[Tuple[str, str]]:
    parts = (entry.rpartition(":") for entry in entries)
    return [(name, _type_names(kinds.split("+"), "+")) for name, _, kinds in parts]


def _pairs(pairs: Sequence[Tuple[str, str]], version: Tuple[int, ...]) -> str:
    for name, _ in pairs:
        # From 10.0, "*" is a wildcard. The one in the parser's "(Unnamed Layer* 3)" is harmless.
        wild = name == "*" or (version >= (10, 0) and "*" in name.replace("Layer* ", ""))
        if wild or "," in name or "'" in name:
            raise WorkerError(f"trtexec cannot take a comma, a quote or a star in the name {name}")
    return ",".join(f"{name}:{value}" for name, value in pairs)


def _type_names(kinds: Sequence[str], separator: str) -> str:
    for kind in kinds:
        if kind not in _TRTEXEC_TYPES:
            raise WorkerError(f"trtexec does not support the type {kind}")
    return separator.join(_TRTEXEC_TYPES[kind] for kind in kinds)


def _io_formats(settings: Dict[str, Any], version: Tuple[int, ...]) -> List[str]:
    """Return the flags for FP16 bindings.

    Without them, trtexec makes every float binding of a weakly typed network FP32.
    """
    flags = []
    for side, kinds in sorted(settings["bindings"].items()):
        if "HALF" in kinds:
            if "BOOL" in kinds and version < (10, 0):
                raise WorkerError("trtexec before release 10 cannot mix FP16 and boolean bindings")
            actual = ["INT32" if k == "INT64" and version < (10, 0) else k for k in kinds]
            flags.append(f"--{side}IOFormats={_type_names(actual, ':chw,')}:chw")
    return flags


def _shapes(settings: Dict[str, Any], shape_inputs: Sequence[str]) -> List[str]:
    """Return the flags for the optimization profile.

    For a shape tensor input, trtexec interprets the given dimensions as the tensor's values.
    """
    bounds = {name: settings["profile"][name]["shapes"] for name in settings["dynamic"]}
    bounds.update({name: settings["profile"][name]["values"] for name in shape_inputs})
    flags = []
    for position, word in enumerate(("min", "opt", "max") if bounds else ()):
        pairs = [(name, "x".join(map(str, three[position]))) for name, three in bounds.items()]
        flags.append(f"--{word}Shapes={_pairs(pairs, (8, 0))}")
    return flags
