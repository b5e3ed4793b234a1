"""Read the tensors of an ONNX file into arrays."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from precfix.errors import InputError, first_line
from precfix.model.graph.weights import Array, numpy_type
from precfix.model.onnx_io.limits import MAX_SPARSE_BYTES, all_nodes, check_shape

# Each memory map keeps a file descriptor open, and some exporters write one file per tensor.
_MAX_MAPPED_FILES, _MIN_MAPPED_BYTES = 200, 2**20
_CONSTANT_TYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


class TensorReader:
    """Reads the tensors of one model. `source` is its file, which locates external data."""

    def __init__(self, source: Path | None) -> None:
        self._source = source
        self._files: dict[Path, Array] = {}
        self._mapped = 0
        self._sparse_bytes = 0

    def dense(self, tensor: TensorProto) -> Array:
        check_shape(tensor.name, tensor.dims)
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("it has a negative size")
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor)
            return np.asarray(numpy_helper.to_array(tensor))
        except (ValueError, TypeError, KeyError, OverflowError) as error:
            raise _damaged(tensor.name, first_line(error)) from error

    def sparse(self, tensor: onnx.SparseTensorProto) -> Array:
        name, shape = tensor.values.name, tuple(tensor.dims)
        check_shape(name, shape)
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        self._sparse_bytes += max(math.prod(shape), 0) * values.itemsize
        if self._sparse_bytes > MAX_SPARSE_BYTES:
            raise InputError(
                f"With '{name}', the sparse weights expand to more than {MAX_SPARSE_BYTES >> 30} "
                "GiB, which is the limit. Export the model with dense weights."
            )
        if values.ndim != 1 or indices.shape not in (values.shape, (len(values), len(shape))):
            raise _damaged(name, "its indices do not match its values")
        try:
            dense = np.full(shape, "", object) if values.dtype.kind == "O" else None
            dense = np.zeros(shape, values.dtype) if dense is None else dense
            if indices.min(initial=0) < 0:
                raise IndexError("an index is negative")
            flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), shape)
            dense.reshape(-1)[flat] = values
        except (ValueError, TypeError, IndexError) as error:
            raise _damaged(name, first_line(error)) from error
        return dense

    def constant(self, node: onnx.NodeProto) -> Array:
        """Return the value of a Constant node."""
        if len(node.attribute) != 1 or len(node.output) != 1 or not node.output[0]:
            raise _damaged(node.name, "a Constant needs one value and one output")
        (attribute,) = node.attribute
        if attribute.name == "value":
            return self.dense(attribute.t)
        if attribute.name == "sparse_value":
            return self.sparse(attribute.sparse_tensor)
        try:
            value = helper.get_attribute_value(attribute)
            if attribute.name in ("value_string", "value_strings"):
                return np.asarray(np.char.decode(np.array(value, "S"), "utf-8")).astype(object)
            return np.array(value, _CONSTANT_TYPES[attribute.name])
        except (ValueError, TypeError, KeyError) as error:
            raise _damaged(node.output[0], first_line(error)) from error

    def attribute(self, proto: AttributeProto) -> AttributeProto:
        """Copy an attribute with its external data, so that the model's proto can be freed."""
        copy: AttributeProto = AttributeProto.FromString(proto.SerializeToString())
        for tensor in _in_attribute(copy):
            values = self.dense(tensor)
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        return copy

    def _external(self, tensor: TensorProto) -> Array:
        path = _external_file(tensor, self._source)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        offset, dtype = int(entries.get("offset", 0)), numpy_type(tensor.data_type)
        stored, count = self._bytes(path), math.prod(tensor.dims)
        whole = count * dtype.itemsize
        packed = len(numpy_helper.from_array(np.zeros(8, dtype)).raw_data) < 8
        length = int(entries.get("length", min(whole, len(stored) - offset) if packed else whole))
        if min(offset, length) < 0 or offset + length > len(stored):
            raise InputError(
                f"{path} is truncated: it ends before the end of the weight '{tensor.name}'. Copy "
                "the complete file again."
            )
        data = stored[offset : offset + length]
        if packed:  # several values to a byte
            inner = TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=bytes(data))
            return np.asarray(numpy_helper.to_array(inner))
        aligned = data if offset % dtype.itemsize == 0 else data.copy()
        return aligned.view(dtype).reshape(tuple(tensor.dims))

    def _bytes(self, path: Path) -> Array:
        if path not in self._files:
            try:
                if path.stat().st_size >= _MIN_MAPPED_BYTES and self._mapped < _MAX_MAPPED_FILES:
                    self._mapped += 1
                    self._files[path] = np.asarray(np.memmap(path, np.uint8, "r"))
                else:
                    self._files[path] = np.fromfile(path, np.uint8)
            except OSError as error:
                raise InputError(
                    f"Cannot read {path}: {error.strerror}. Check the file and its permissions."
                ) from error
        return self._files[path]


def external_files(proto: onnx.ModelProto, source: Path | None) -> list[Path]:
    """List the external data files of all the model's tensors, wherever those appear."""
    nodes = [*proto.graph.node, *(node for function in proto.functions for node in function.node)]
    attributes = [attribute for node in all_nodes(nodes) for attribute in node.attribute]
    tensors = [tensor for attribute in attributes for tensor in _in_attribute(attribute)]
    for graph in (proto.graph, *(a.g for a in attributes if a.HasField("g"))):
        tensors += graph.initializer
        tensors += (part for s in graph.sparse_initializer for part in (s.values, s.indices))
    stored = {_location(t): t for t in tensors if t.data_location == TensorProto.EXTERNAL}
    return sorted({_external_file(tensor, source) for tensor in stored.values()})


def _external_file(tensor: TensorProto, source: Path | None) -> Path:
    """Find the file that holds a tensor's bytes.

    It must be in the model's folder or, if the model is a symbolic link, next to its target. The
    Hugging Face cache stores both files as links into one folder of blobs.
    """
    location = _location(tensor)
    if source is None:
        raise InputError(
            f"The weight '{tensor.name}' is stored in '{location}', which cannot be located from "
            "a ModelProto. Pass the model's path instead."
        )
    try:
        path, folder = (source.parent / location).resolve(), source.parent.resolve()
        inside = path.is_relative_to(folder) or path.parent == source.resolve().parent
        present = inside and path.is_file()
    except (OSError, RuntimeError, TypeError, ValueError) as error:
        raise _damaged(tensor.name, f"{location!r} is not a usable path") from error
    if not inside:
        raise InputError(
            f"The weight '{tensor.name}' points to '{location}', outside the model's folder. Copy "
            "the data into that folder as a regular file, not a link, and make the model refer to "
            "that file."
        )
    if not present:
        raise InputError(
            f"The weight '{tensor.name}' is stored in {path}, which is missing. "
            "Copy the model's data files into its folder."
        )
    return path


def _location(tensor: TensorProto) -> str:
    return str({entry.key: entry.value for entry in tensor.external_data}.get("location", ""))


def _in_attribute(proto: AttributeProto) -> Iterator[TensorProto]:
    if proto.HasField("t"):
        yield proto.t
    yield from proto.tensors
    if proto.HasField("sparse_tensor"):
        yield from (proto.sparse_tensor.values, proto.sparse_tensor.indices)
    for sparse in proto.sparse_tensors:
        yield from (sparse.values, sparse.indices)


def _damaged(name: str, why: str) -> InputError:
    return InputError(f"The weight '{name}' is damaged ({why}). Export the model again.")
