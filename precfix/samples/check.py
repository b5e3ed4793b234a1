"""Hold a sample against the model's inputs, and convert it where nothing is lost."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from precfix.errors import InputError
from precfix.graph.model import Model, Sample
from precfix.graph.weights import FLOATS, Array, numpy_type
from precfix.samples.shapes import fits, show


def checked(model: Model, label: str, sample: Mapping[str, Any]) -> Sample:
    wanted = model.graph.inputs
    if missing := [name for name in wanted if name not in sample]:
        raise InputError(
            f"Sample {label} lacks the input '{missing[0]}'. It holds "
            f"{', '.join(map(str, sample)) or 'nothing'}; the model takes {', '.join(wanted)}. "
            "Save each array under its input's name."
        )
    if extra := [name for name in sample if name not in wanted]:
        raise InputError(
            f"Sample {label} holds '{extra[0]}', which is no input of the model. "
            f"It takes {', '.join(wanted)}. Remove the array or correct its name."
        )
    return {name: _tensor(model, label, name, sample[name]) for name in wanted}


def _tensor(model: Model, label: str, name: str, value: Any) -> Any:
    declared = model.interface[name]
    if not declared.dtype:
        return value
    array = np.asarray(value)
    if not fits(array.shape, declared.shape):
        raise InputError(
            f"Sample {label} gives '{name}' the shape {show(array.shape)}, but the model takes "
            f"{show(declared.shape)}. Save the sample in that shape."
        )
    converted = _convert(array, declared.dtype)
    if converted is None:
        wanted = numpy_type(declared.dtype).name
        raise InputError(
            f"Sample {label} gives '{name}' as {array.dtype.name}, but the model takes {wanted}. "
            f"Check the preprocessing, and save the array as {wanted}."
        )
    return converted


def _convert(array: Array, onnx_type: int) -> Array | None:
    """Floats may change width, and integers too. Between the kinds, a mistake is likelier."""
    dtype = numpy_type(onnx_type)
    if array.dtype == dtype or (dtype.kind == "O" and array.dtype.kind == "U"):
        return np.asarray(array, dtype, order="C")
    if array.dtype.kind not in ("f" if onnx_type in FLOATS else "biu") or dtype.kind == "O":
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
    if onnx_type in FLOATS:
        return converted if np.array_equal(np.isfinite(array), np.isfinite(converted)) else None
    return converted if np.array_equal(array, converted) else None
