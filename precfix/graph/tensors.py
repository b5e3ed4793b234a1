"""Read the tensors of an ONNX file into arrays."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from precfix.errors import InputError, first_line
from precfix.graph.weights import Array, numpy_type

# Sparse tensors and folded constants are small on disk and may describe any size.
MAX_EXPANDED_BYTES = 2**32


def read_tensor(tensor: TensorProto, folder: Path | None) -> Array:
    try:
        if tensor.data_location == TensorProto.EXTERNAL:
            return _read_external(tensor, folder)
        return np.asarray(numpy_helper.to_array(tensor))
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"The weight '{tensor.name}' is damaged ({first_line(error)}). Export the model again."
        ) from error


def read_sparse(tensor: onnx.SparseTensorProto, folder: Path | None) -> Array:
    values, indices = read_tensor(tensor.values, folder), read_tensor(tensor.indices, folder)
    if math.prod(tensor.dims) * values.itemsize > MAX_EXPANDED_BYTES:
        raise InputError(
            f"The sparse weight '{tensor.values.name}' expands to more than "
            f"{MAX_EXPANDED_BYTES >> 30} GiB. Export the model with dense weights."
        )
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    if indices.ndim == 1:
        dense.reshape(-1)[indices] = values
    else:
        dense[tuple(indices.T)] = values
    return dense


def read_constant_node(node: onnx.NodeProto, folder: Path | None) -> Array:
    (attribute,) = node.attribute
    if attribute.name == "value":
        return read_tensor(attribute.t, folder)
    if attribute.name == "sparse_value":
        return read_sparse(attribute.sparse_tensor, folder)
    value = helper.get_attribute_value(attribute)
    if "string" in attribute.name:
        return np.char.decode(np.array(value), "utf-8").astype(object)
    return np.array(value, np.float32 if "float" in attribute.name else np.int64)


def external_file(tensor: TensorProto, folder: Path | None) -> Path:
    """Find the file that holds a tensor's bytes. It may not lie outside the model's folder."""
    location = next((e.value for e in tensor.external_data if e.key == "location"), "")
    if folder is None:
        raise InputError(
            f"The weight '{tensor.name}' is stored in '{location}', which a ModelProto cannot "
            "locate. Pass the model's path instead."
        )
    path = (folder / location).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise InputError(
            f"The weight '{tensor.name}' points to '{location}', outside the model's folder. "
            "Copy the data beside the model, as a plain file, and save the model again."
        )
    if not path.is_file():
        raise InputError(
            f"The weight '{tensor.name}' is stored in {path}, which is missing. "
            "Copy the model's data files beside it."
        )
    return path


def _read_external(tensor: TensorProto, folder: Path | None) -> Array:
    path = external_file(tensor, folder)
    entries = {entry.key: entry.value for entry in tensor.external_data}
    offset, dtype = int(entries.get("offset", 0)), numpy_type(tensor.data_type)
    whole = math.prod(tensor.dims) * dtype.itemsize
    length = int(entries.get("length", whole))
    if min(offset, length) < 0 or offset + length > path.stat().st_size:
        raise InputError(
            f"{path} ends before the weight '{tensor.name}' does. Copy the file again, whole."
        )
    if not length:
        return np.zeros(tuple(tensor.dims), dtype)
    data = np.asarray(np.memmap(path, np.uint8, "r", offset, (length,)))
    if length != whole:  # several values to a byte
        packed = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes())
        return np.asarray(numpy_helper.to_array(packed))
    aligned = data if offset % dtype.itemsize == 0 else data.copy()
    return aligned.view(dtype).reshape(tuple(tensor.dims))
