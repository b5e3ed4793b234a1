"""Read samples that other tools wrote: Polygraphy's JSON and ONNX's test data."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from precfix.errors import InputError, first_line
from precfix.model.graph.model import Model
from precfix.samples.limits import MAX_JSON_BYTES, MAX_TENSOR_BYTES

# The start of an .npy file, in base64 and as older releases wrote it.
_NPY_STARTS = ("k05VTVBZ", "\x93NUMPY")
_RESAVE = "Save NumPy arrays with `polygraphy run --save-inputs`."
_RERUN = "Save one FP32 run with `polygraphy run MODEL --onnxrt --save-outputs FILE.json`."


def _content(path: Path, remedy: str) -> Any:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_JSON_BYTES >> 30} GiB for JSON. "
            "Save each sample in a file of its own, and give the folder."
        )
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}). {remedy}") from error


def read_json_outputs(path: Path) -> list[dict[str, Any]]:
    """The outputs for each sample, of the one runner whose results Polygraphy saved."""
    content = _content(path, _RERUN)
    try:
        runs = {
            runner: [dict(step["outputs"]) for step in steps] for runner, steps in content["lst"]
        }
        stored = [{k: v["values"] for k, v in step.items()} for step in next(iter(runs.values()))]
    except (KeyError, TypeError, ValueError, StopIteration):
        raise InputError(f"{path} does not hold Polygraphy's outputs. {_RERUN}") from None
    if len(runs) > 1:
        raise InputError(
            f"{path} holds the outputs of {len(runs)} runners ({', '.join(map(str, runs))}), and "
            f"does not say which is right. {_RERUN}"
        )
    return [{k: np.asarray(_decoded(path, k, v, _RERUN)) for k, v in s.items()} for s in stored]


def read_json(path: Path) -> Iterator[dict[str, Any]]:
    """A list of samples, or one. Polygraphy decodes only the arrays, so no pickle reaches it."""
    content = _content(path, _RESAVE)
    if isinstance(content, dict) and "lst" in content:
        raise InputError(f"{path} holds outputs, as --save-outputs writes them. {_RESAVE}")
    for sample in content if isinstance(content, list) else [content]:
        if not isinstance(sample, dict):
            raise InputError(f"{path} is not a list of samples that name their inputs. {_RESAVE}")
        yield {name: _decoded(path, name, value) for name, value in sample.items()}


def _decoded(path: Path, name: str, value: Any, remedy: str = _RESAVE) -> Any:
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        raise InputError(
            f"{path} holds '{name}' as a PyTorch tensor, and precfix loads no pickle. {remedy}"
        )
    if not isinstance(data := value.get("array"), str) or not data.startswith(_NPY_STARTS):
        raise InputError(f"{path} holds '{name}' in a form that is no array. {remedy}")
    from polygraphy.json import from_json

    try:
        return from_json(json.dumps({"array": data, "polygraphy_class": "ndarray"}))
    except Exception as error:  # it passes on whatever NumPy raises
        raise InputError(
            f"'{name}' in {path} is damaged or holds Python objects. {remedy}"
        ) from error


def read_test_data(model: Model, files: Sequence[Path]) -> dict[str, Any]:
    """One sample. Tensors go by their names if those are the model's, and else by their order."""
    inputs = model.graph.inputs
    if len(files) != len(inputs):
        raise InputError(
            f"{files[0].parent} gives {len(files)} input files, but the model takes "
            f"{len(inputs)} ({', '.join(inputs)}). Give one input_N.pb for each."
        )
    read = [_read_proto(model, name, file) for name, file in zip(inputs, files, strict=True)]
    names = [name for name, _ in read]
    order = names if set(names) == set(inputs) else inputs
    return {name: value for name, (_, value) in zip(order, read, strict=True)}


def _read_proto(model: Model, name: str, path: Path) -> tuple[str, Any]:
    if path.stat().st_size > MAX_TENSOR_BYTES:
        raise InputError(
            f"{path} is over the limit of {MAX_TENSOR_BYTES >> 30} GiB for one tensor. "
            "Use a smaller batch or size."
        )
    container, data = model.interface[name].container, path.read_bytes()
    kind = container.WhichOneof("value") if container else None
    try:
        if kind == "sequence_type":
            return name, numpy_helper.to_list(_whole(onnx.SequenceProto.FromString(data)))
        if kind == "optional_type":
            return name, numpy_helper.to_optional(_whole(onnx.OptionalProto.FromString(data)))
        tensor = _whole(onnx.TensorProto.FromString(data))
        return tensor.name, numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError, IndexError, OverflowError) as error:
        raise InputError(
            f"{path} is not a readable ONNX tensor ({first_line(error)}). "
            "Write it again with onnx.save_tensor."
        ) from error


def _whole(message: Any) -> Any:
    """Refuse a message that points to other files, which ONNX would open."""
    if getattr(message, "data_location", None) == onnx.TensorProto.EXTERNAL:
        raise ValueError("its values are stored in another file")
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if hasattr(value, "ListFields") else value:
                _whole(item)
    return message
