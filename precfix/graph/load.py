"""Open an ONNX model, check it and normalise it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from precfix.errors import InputError, first_line
from precfix.graph.export import skeleton
from precfix.graph.fold import fold
from precfix.graph.infer import infer
from precfix.graph.model import Model
from precfix.graph.normalize import expose_constants, widen
from precfix.graph.opset import upgrade
from precfix.graph.parse import from_proto, graphs
from precfix.graph.tensors import external_file

# Before opset 7 arithmetic does not broadcast, and ONNX Runtime runs none of it.
_OLDEST_OPSET = 7
_REPLACEMENT_OPSET = 11


@dataclass(frozen=True)
class ModelFile:
    """A model as it was stored. `files` are the model and its external data, if it is on disk."""

    model: Model
    name: str
    sha256: str
    files: tuple[Path, ...]
    warnings: tuple[str, ...] = ()


def read_model(source: Path | onnx.ModelProto) -> ModelFile:
    """Read a model and keep its types as they are."""
    if isinstance(source, Path):
        name, folder, data = source.name, source.parent, _read_bytes(source)
    else:
        name, folder, data = "model.onnx", None, source.SerializeToString()
    digest = hashlib.sha256(data)
    proto = _decode(data, str(source) if folder else "The model")
    del data
    if proto.functions:
        proto = _inline(proto)
    model = from_proto(proto, folder)
    tensors = (tensor for graph in graphs(proto.graph) for tensor in graph.initializer)
    stored = sorted({external_file(t, folder) for t in tensors if t.data_location == t.EXTERNAL})
    del proto
    for path in stored:
        with path.open("rb") as stream:
            while block := stream.read(2**24):
                digest.update(block)
    model = _checked(model.pruned(), name)
    if model.opset < _OLDEST_OPSET and any(not node.domain for node in model.nodes.values()):
        model = upgrade(model, _REPLACEMENT_OPSET, "precfix")
    files = (source, *stored) if isinstance(source, Path) else ()
    return ModelFile(model, name, digest.hexdigest(), files)


def normalized(model: Model) -> Model:
    """The full-precision form of a model, which plans refer to and references come from."""
    return fold(expose_constants(widen(model)).pruned())


def _read_bytes(path: Path) -> bytes:
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the path of the .onnx file.")
    try:
        return path.read_bytes()
    except FileNotFoundError as error:
        raise InputError(f"The model {path} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from error


def _decode(data: bytes, name: str) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    remedy = "Copy or export it again, and give the .onnx file, not an engine or a checkpoint."
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise InputError(f"{name} is truncated or is not an ONNX model. {remedy}") from error
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{name} is empty, truncated or not an ONNX model. {remedy}")
    return proto


def _inline(proto: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.inliner.inline_local_functions(proto, convert_version=True)
    except Exception as error:  # the inliner raises whatever its C++ does
        raise InputError(
            f"The model's local functions cannot be inlined ({first_line(error)}). "
            "Export the model without functions."
        ) from error


def _checked(model: Model, name: str) -> Model:
    context = onnx.checker.C.CheckerContext()
    context.ir_version = min(model.header.ir_version, onnx.IR_VERSION)
    context.opset_imports = {o.domain: o.version for o in model.header.opset_import}
    try:
        for node in skeleton(model).graph.node:
            known = onnx.defs.has(node.op_type, node.domain)
            if known and not model.nodes[node.name].bodies:
                onnx.checker.check_node(node, context)
        return infer(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise InputError(
            f"{name} is not valid ONNX: {first_line(error)}. Export the model again."
        ) from error
