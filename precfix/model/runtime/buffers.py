"""Pass tensors of types such as FP8 and INT4 to and from ONNX Runtime."""

import ctypes
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, numpy_helper

from precfix.model.graph.weights import Array, onnx_type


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
