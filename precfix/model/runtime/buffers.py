"""Pass tensors to and from the runtime: large ones, and those of types such as FP8 and INT4."""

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
    """ONNX numbers its types in the order in which they came, and BF16 was the first of the new."""
    return dtype < TensorProto.BFLOAT16


def to_runtime(value: Any) -> Any:
    """Wrap an array that the runtime would not take as it is."""
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin != 2:
        return value
    data = numpy_helper.from_array(value).raw_data
    wrapped = ort.OrtValue.ortvalue_from_shape_and_type(list(value.shape), onnx_type(value))
    if data:
        ctypes.memmove(wrapped.data_ptr(), data, min(len(data), wrapped.tensor_size_in_bytes()))
    return wrapped


def wrapped(value: Any) -> Any:
    if isinstance(value, ort.OrtValue):
        return value
    return ort.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))


def from_runtime(value: Any) -> Array:
    if is_native(value.element_type()):
        return np.array(value.numpy())
    size = value.tensor_size_in_bytes()
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    tensor = TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=data)
    return np.asarray(numpy_helper.to_array(tensor))


def run_into_arrays(
    session: ort.InferenceSession, feed: Mapping[str, Any], outputs: Mapping[str, Value]
) -> dict[str, Array] | None:
    """Let the runtime write its large outputs into NumPy's memory, or return None if it cannot.

    With no arena it takes fresh small pages for each, and their faults can cost as much as the run.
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
    except Exception:  # such as a shape that was inferred wrongly; a plain run tells any real fault
        return None
    found = zip(outputs, binding.get_outputs(), strict=True)
    return {name: arrays[name] if name in arrays else from_runtime(value) for name, value in found}
