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
            f"{path} is over the limit of {MAX_JSON_BYTES >> 30} GiB for a JSON file. Save each "
            "sample in a separate file, and give the folder."
        )
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({first_line(error)}). {remedy}") from error


def read_json_outputs(path: Path) -> list[dict[str, Any]]:
    """Read each sample's outputs from a Polygraphy results file, which must have one runner."""
    content = _content(path, _RERUN)
    try:
        runs = {
            runner: [dict(step["outputs"]) for step in steps] for runner, steps in content["lst"]
        }
        stored = [{k: v["values"] for k, v in step.items()} for step in next(iter(runs.values()))]
    except (KeyError, TypeError, ValueError, StopIteration):
        raise InputError(f"{path} does not contain Polygraphy's outputs. {_RERUN}") from None
    if len(runs) > 1:
        raise InputError(
            f"{path} contains the outputs of {len(runs)} runners ({', '.join(map(str, runs))}), "
            f"so precfix cannot tell which is the reference. {_RERUN}"
        )
    return [{k: np.asarray(_decoded(path, k, v, _RERUN)) for k, v in s.items()} for s in stored]


def read_json(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the samples in a JSON file, which contains one sample or a list of them.

    Only NumPy arrays are passed to Polygraphy's decoder, so it never loads a pickle.
    """
    content = _content(path, _RESAVE)
    if isinstance(content, dict) and "lst" in content:
        raise InputError(f"{path} contains outputs from --save-outputs, not inputs. {_RESAVE}")
    for sample in content if isinstance(content, list) else [content]:
        if not isinstance(sample, dict):
            raise InputError(
                f"{path} is not a list of samples that map input names to arrays. {_RESAVE}"
            )
        yield {name: _decoded(path, name, value) for name, value in sample.items()}


def _decoded(path: Path, name: str, value: Any, remedy: str = _RESAVE) -> Any:
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        raise InputError(
            f"{path} stores '{name}' as a pickled PyTorch tensor, and precfix does not load "
            f"pickles. {remedy}"
        )
    if not isinstance(data := value.get("array"), str) or not data.startswith(_NPY_STARTS):
        raise InputError(f"'{name}' in {path} is not stored as a NumPy array. {remedy}")
    from polygraphy.json import from_json

    try:
        return from_json(json.dumps({"array": data, "polygraphy_class": "ndarray"}))
    except Exception as error:  # it passes on whatever NumPy raises
        raise InputError(
            f"'{name}' in {path} is damaged or contains Python objects. {remedy}"
        ) from error


def read_test_data(model: Model, files: Sequence[Path]) -> dict[str, Any]:
    """Read one sample from the input_N.pb files of an ONNX test data set.

    Tensors are matched to inputs by name if their names are the model's, and otherwise by order.
    """
    inputs = model.graph.inputs
    if len(files) != len(inputs):
        raise InputError(
            f"{files[0].parent} has {len(files)} input_N.pb file(s), but the model takes "
            f"{len(inputs)} ({', '.join(inputs)}). Give one file for each input."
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
            return name, numpy_helper.to_list(_self_contained(onnx.SequenceProto.FromString(data)))
        if kind == "optional_type":
            return name, numpy_helper.to_optional(
                _self_contained(onnx.OptionalProto.FromString(data))
            )
        tensor = _self_contained(onnx.TensorProto.FromString(data))
        return tensor.name, numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError, IndexError, OverflowError) as error:
        raise InputError(
            f"{path} is not a readable ONNX tensor ({first_line(error)}). "
            "Write it again with onnx.save_tensor."
        ) from error


def _self_contained(message: Any) -> Any:
    """Return the message, or raise ValueError if it has external data, which ONNX would open."""
    if getattr(message, "data_location", None) == onnx.TensorProto.EXTERNAL:
        raise ValueError("its values are stored in another file")
    for field, value in message.ListFields():
        if field.message_type:
            for item in [value] if hasattr(value, "ListFields") else value:
                _self_contained(item)
    return message
