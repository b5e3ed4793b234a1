"""Open an ONNX model, check it and normalise it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from precfix.errors import InputError, first_line
from precfix.model.graph.model import Model
from precfix.model.graph.weights import DOUBLE, FLOAT, REDUCED
from precfix.model.normalize.dialects import standardized
from precfix.model.normalize.fold import fold
from precfix.model.normalize.infer import infer
from precfix.model.normalize.interface import corrected, corrections
from precfix.model.normalize.lost_constants import warnings_for, with_finite_masks
from precfix.model.normalize.opset import upgrade
from precfix.model.normalize.types import expose_constants, retype, upcast
from precfix.model.onnx_io.containers import FIRST_OPSETS, element_type, type_proto
from precfix.model.onnx_io.functions import inlined
from precfix.model.onnx_io.limits import MAX_FILE_BYTES, check_expansion, check_sizes, too_deep
from precfix.model.onnx_io.parse import from_proto
from precfix.model.onnx_io.tensors import external_files
from precfix.model.onnx_io.validate import check_names, check_nodes, check_types
from precfix.model.runtime.session import can_load
from precfix.storage.files import blocks_of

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
        name, file, data = source.name, source, _read_bytes(source)
    else:
        name, file, data = "model.onnx", None, _serialized(source)
    digest = hashlib.sha256(data)
    proto = _decode(data, str(source) if file else "The model")
    del data
    check_expansion(proto)
    if proto.functions:
        proto = inlined(proto)
    check_names(proto)
    stored = external_files(proto, file)
    model = from_proto(proto, file).pruned()
    del proto
    claimed = _checked(model, name)
    model = corrected(claimed)
    warnings = (*corrections(claimed, model), *warnings_for(model), *_fp64_warning(model))
    if model.opset < _OLDEST_OPSET and any(not node.domain for node in model.nodes.values()):
        model = upgrade(model, _REPLACEMENT_OPSET, "precfix")
    for block in (block for path in stored for block in blocks_of(path)):
        digest.update(block)
    files = (source, *stored) if isinstance(source, Path) else ()
    return ModelFile(model, name, digest.hexdigest(), files, warnings)


def normalized(model: Model) -> Model:
    """Convert a model to the full-precision form that plans refer to and the reference runs."""
    for value in model.interface.values():
        if value.container is not None and element_type(value) in REDUCED | {DOUBLE}:
            opset = FIRST_OPSETS[str(type_proto(value).WhichOneof("value"))]
            model = upgrade(model, opset, "casting its sequences or optionals")
    model = upcast(with_finite_masks(model))
    # ONNX Runtime has FP64 kernels for only some operators.
    if _has_fp64(model) and not can_load(model):
        single = retype(model, frozenset({DOUBLE}), FLOAT)
        model = single if can_load(single) else model
    model = fold(expose_constants(model).pruned())
    if (standard := standardized(model)) is not model:
        model = fold(infer(standard))
    check_sizes(model)
    return model


def _has_fp64(model: Model) -> bool:
    return any(model.dtype(name) == DOUBLE for name in (*model.graph.inputs, *model.producers))


def _fp64_warning(model: Model) -> list[str]:
    text = (
        "The model computes in FP64, which TensorRT does not support. Inputs and outputs keep "
        "their types, and all layers between them use FP32 or a lower precision."
    )
    return [text] if _has_fp64(model) else []


def _read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Give the path of the .onnx file.")
        if (size := path.stat().st_size) >= MAX_FILE_BYTES:
            raise InputError(
                f"{path} has {size:,} bytes, but an ONNX file is limited to 2 GiB. Give the .onnx "
                "file and not its data file, or export the model with external data."
            )
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Save the model to a file first.")
        return path.read_bytes()
    except FileNotFoundError as error:
        raise InputError(f"The model {path} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the file.") from error


def _serialized(proto: onnx.ModelProto) -> bytes:
    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError) as error:
        raise InputError(
            "The ModelProto is over 2 GiB, or nested too deeply to be saved. Save it with "
            "`onnx.save(model, path, save_as_external_data=True)` and pass the path."
        ) from error


def _decode(data: bytes, name: str) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the model. Run `git lfs pull`.")
    remedy = "Copy or export it again, and give the .onnx file, not an engine or a checkpoint."
    try:
        proto: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise too_deep() from error
        raise InputError(f"{name} is truncated or is not an ONNX model. {remedy}") from error
    if not proto.graph.output or not proto.opset_import:
        raise InputError(f"{name} is empty, truncated or not an ONNX model. {remedy}")
    return proto


def _checked(model: Model, name: str) -> Model:
    check_types(model)
    check_nodes(model)
    try:
        model = infer(model)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise InputError(
            f"{name} is not valid ONNX: {first_line(error)}. Export the model again."
        ) from error
    check_types(model)
    check_sizes(model)
    return model
