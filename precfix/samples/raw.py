"""Read trtexec's raw inputs: bytes in the input's own type and shape, with no header."""

import math
from pathlib import Path

import numpy as np

from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.weights import Array, numpy_type
from precfix.options import Options
from precfix.samples.limits import check_size
from precfix.samples.shapes import Sizes, opt_shape, show

_FLOAT_WIDTHS = {1: "uint8", 2: "float16", 4: "float32", 8: "float64"}
_INTEGER_WIDTHS = {1: "8-bit", 2: "int16", 4: "int32 or float32", 8: "int64 or float64"}


def read_raw(model: Model, options: Options, name: str, path: Path) -> Array:
    """Read a file of raw bytes as the value of one input.

    The file must have exactly the expected size, because nothing else would reveal a wrong type.
    """
    declared = model.interface[name]
    if not declared.dtype or (dtype := numpy_type(declared.dtype)).kind == "O":
        raise InputError(
            f"The input '{name}' is not a numeric tensor, so it cannot be read from raw bytes. "
            "Give samples with --inputs."
        )
    shape = opt_shape(model, options, name)
    check_size(f"The input '{name}'", shape, dtype.itemsize)
    size, wanted = path.stat().st_size, math.prod(shape) * dtype.itemsize
    if size != wanted:
        raise InputError(
            f"{path} has {size:,} bytes, but '{name}' as {dtype.name} {show(shape)} takes "
            f"{wanted:,}. {_likely_cause(model, name, shape, size, wanted)}"
        )
    data = path.read_bytes()
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape)


def _likely_cause(model: Model, name: str, shape: Sizes, size: int, wanted: int) -> str:
    declared, causes = model.interface[name], []
    widths = _FLOAT_WIDTHS if model.is_float(name) else _INTEGER_WIDTHS
    if other := next((t for w, t in widths.items() if w * math.prod(shape) == size), None):
        causes.append(f"{other} values: save them as {numpy_type(declared.dtype).name}")
    if wanted and size > wanted and size % wanted == 0:
        count = size // wanted
        if declared.shape and not isinstance(declared.shape[0], int):
            sizes = "x".join(map(str, (shape[0] * count, *shape[1:])))
            causes.append(f"a larger batch: give --shapes {name}:{sizes}")
        else:
            causes.append(f"{count} samples: save each in a separate file")
    if causes:
        return f"It probably contains {'. Or it contains '.join(causes)}."
    return "Write it with array.tofile, with no header, or give its shape with --shapes."
