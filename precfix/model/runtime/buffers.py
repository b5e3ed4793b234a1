"""Pass large tensors, and those of types such as FP8 and INT4, to and from ONNX Runtime."""

import ctypes
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, numpy_helper

from precfix.model.graph.model import Value
from precfix.model.graph.weights import FLOAT, Array, onnx_type

# From this many floats on, NumPy asks for huge pages.
_LARGE = 2**20


def is_native(dtype: int) -> bool:
    """Whether NumPy itself has this type. In ONNX's numbering, BF16 is the first that it lacks."""
    return dtype < TensorProto.BFLOAT16


def to_runtime(value: Any) -> Any:
    """Wrap an array in an OrtValue if ONNX Runtime does not accept its type directly."""
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin != 2:
        return value
    data = numpy_helper.from_array(value).raw_data
    wrapped = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), onnx_type(value))
    if data:
        ctypes.memmove(wrapped.data_ptr(), data, min(len(data), wrapped.tensor_size_in_bytes()))
    return wrapped


def wrapped(value: Any) -> Any:
    """Return any tensor as an OrtValue."""
    if isinstance(value, ort.OrtValue):
        return value
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))


def from_runtime(value: Any) -> Array:
    """Copy an OrtValue into an array."""
    if is_native(value.element_type()):
        return np.array(value.numpy())
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return np.asarray(numpy_helper.to_array(tensor))


def run_into_arrays(
    session: ort.InferenceSession, feed: Mapping[str, Any], outputs: Mapping[str, Value]
) -> dict[str, Array] | None:
    """Run a session with its large outputs bound to NumPy arrays, or return None if that fails.

    Without an arena, ONNX Runtime allocates fresh small pages for each output, and the page faults
    can take as long as the run itself.
    """
    shapes = {name: v.static_shape or () for name, v in outputs.items() if v.dtype == FLOAT}
    large = {name: shape for name, shape in shapes.items() if math.prod(shape) >= _LARGE}
    numbers = all(v.dtype not in (0, TensorProto.STRING) for v in outputs.values())
    if not (large and numbers):
        return None
    try:
        arrays = {name: np.empty(shape, np.float32) for name, shape in large.items()}
        given = {name: wrapped(value) for name, value in (*feed.items(), *arrays.items())}
        binding = session.io_binding()
        for name in feed:
            binding.bind_ortvalue_input(name, given[name])
        for name in outputs:
            if name in arrays:
                binding.bind_ortvalue_output(name, given[name])
            else:
                binding.bind_output(name)
        session.run_with_iobinding(binding)
    except Exception:  # an inferred shape may be wrong; a normal run reports any real error
        return None
    found = zip(outputs, binding.get_outputs(), strict=True)
    return {name: arrays[name] if name in arrays else from_runtime(value) for name, value in found}
