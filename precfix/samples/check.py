"""Validate a sample against the model's inputs, and convert it to their shapes and types."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from precfix.errors import InputError, first_line
from precfix.model.graph.model import Model, Sample, Shape
from precfix.model.graph.weights import FLOATS, Array, numpy_type
from precfix.options.validation import nearest
from precfix.samples.limits import check_size
from precfix.samples.shapes import Sizes, fits, show


def checked(model: Model, label: str, sample: Mapping[str, Any]) -> Sample:
    """Return the sample in the shapes and types of the model's inputs, or raise InputError."""
    check_input_names(model, label, sample)
    return {name: _checked_tensor(model, label, name, sample[name]) for name in model.graph.inputs}


def check_input_names(model: Model, label: str, names: Collection[str]) -> None:
    wanted = model.graph.inputs
    if missing := [name for name in wanted if name not in names]:
        raise InputError(
            f"Sample {label} lacks the input '{missing[0]}'. It contains "
            f"{', '.join(map(str, names)) or 'nothing'}, but the model takes {', '.join(wanted)}. "
            "Save each array under its input's name."
        )
    if extra := [name for name in names if name not in wanted]:
        suggestion = nearest(extra[0], wanted) if wanted else ""
        raise InputError(
            f"Sample {label} contains '{extra[0]}', which is not an input of the model. Remove "
            f"the array or correct its name. {suggestion}".strip()
        )


def only_input(model: Model, what: str) -> str:
    """Return the name of the model's only input, to which an unnamed array belongs."""
    if len(inputs := model.graph.inputs) != 1:
        raise InputError(
            f"{what} is a single unnamed array, but the model takes {len(inputs)} inputs "
            f"({', '.join(inputs)}). Save the arrays by name with numpy.savez, or give "
            "--load-inputs NAME:FILE for each input."
        )
    return inputs[0]


def as_array(label: str, name: str, value: Any) -> Array:
    try:
        return np.asarray(value)
    except (ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise InputError(
            f"The value of '{name}' in sample {label} cannot be converted to an array "
            f"({first_line(error)}). Give a NumPy array."
        ) from error


def fitted_shape(model: Model, label: str, name: str, sizes: Sizes) -> Sizes:
    """Return the shape in which the input accepts an array of shape `sizes`.

    A missing batch axis is added. If the array does not fit, the error suggests the likely cause.
    """
    declared = model.interface[name].shape
    for shape in (sizes, (1, *sizes)):
        if fits(shape, declared):
            return shape
    if declared == () and sizes == (1,):
        return ()
    raise InputError(
        f"Sample {label} gives '{name}' the shape {show(sizes)}, but the model takes "
        f"{show(declared)}. {_shape_remedy(sizes, declared or ())}"
    )


def _shape_remedy(sizes: Sizes, declared: Shape) -> str:
    if len(sizes) >= 3 and len(declared) >= 3:
        lead, (a, b, c) = list(range(len(sizes) - 3)), range(len(sizes))[-3:]
        for given, taken, order in (("NHWC", "NCHW", (c, a, b)), ("NCHW", "NHWC", (b, c, a))):
            if fits(tuple(sizes[axis] for axis in order), declared[-3:]) and not fits(
                sizes[-3:], declared[-3:]
            ):
                return (
                    f"It looks like {given} where the model takes {taken}: "
                    f"save array.transpose{(*lead, *order)}."
                )
    if len(sizes) > 1 and fits((*sizes[:-2], sizes[-1], sizes[-2]), declared):
        return "Its last two axes look swapped: save array.swapaxes(-1, -2)."
    if fits(sizes[1:], declared) or (sizes and declared and fits(sizes[1:], declared[1:])):
        return (
            "If it stacks several samples, every input must stack the same number of complete "
            "samples."
        )
    if math.prod(sizes) == math.prod(size for size in declared if isinstance(size, int)):
        return "It has the right number of values, so reshape it."
    return "Save the sample in that shape."


def _checked_tensor(model: Model, label: str, name: str, value: Any) -> Any:
    declared = model.interface[name]
    if not declared.dtype:
        return value
    array, wanted = as_array(label, name, value), numpy_type(declared.dtype)
    shape = fitted_shape(model, label, name, array.shape)
    check_size(f"'{name}' in sample {label}", shape, wanted.itemsize)
    converted = _convert(array.reshape(shape), declared.dtype)
    if converted is None:
        cause = "Some values would change in a cast. " if array.dtype.kind in "iuf" else ""
        if array.dtype == np.uint8 and declared.dtype in FLOATS:
            cause = "These look like pixels that were not yet normalised. "
        raise InputError(
            f"Sample {label} gives '{name}' as {array.dtype.name}, but the model takes "
            f"{wanted.name}. {cause}Check the preprocessing, and save the array as {wanted.name}."
        )
    return converted


def _convert(array: Array, onnx_type: int) -> Array | None:
    """Cast an array to the input's type, or return None if that would lose information.

    Rounding from one float type to another is allowed. Any other cast must preserve every value.
    """
    dtype = numpy_type(onnx_type)
    if array.dtype == dtype or (dtype.kind == "O" and array.dtype.kind == "U"):
        return np.asarray(array, dtype, order="C")
    raw_pixels = array.dtype == np.uint8 and onnx_type in FLOATS
    if array.dtype.kind not in "biuf" or dtype.kind == "O" or raw_pixels:
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype, order="C")
        if onnx_type in FLOATS and array.dtype.kind == "f":
            kept = np.array_equal(np.isfinite(array), np.isfinite(converted))
        else:
            back = converted.astype(array.dtype)
            kept = np.array_equal(array, converted) and np.array_equal(array, back)
    return converted if kept else None
