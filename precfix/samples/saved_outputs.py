"""Read the outputs that --reference and --observed name: saved files, or another model's."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.weights import Array, type_name
from precfix.model.runtime.session import CpuSession, RuntimeFailure
from precfix.samples.exchange import read_json_outputs
from precfix.samples.folders import ARRAYS
from precfix.samples.limits import check_size
from precfix.samples.numpy_files import open_npy, open_npz
from precfix.samples.paths import entries
from precfix.samples.pictures import kind
from precfix.samples.shapes import fits, show
from precfix.samples.store import SampleSet


def read_outputs(model: Model, path: Path) -> dict[str, Array]:
    """Read one sample's outputs from an .npz file, by output name.

    For a model with one output, the file may also be .npy, or raw bytes, which are read as uint8.
    """
    outputs = model.graph.outputs
    if kind(path) != ".npz" and len(outputs) > 1:
        raise InputError(
            f"{path} contains one array, but the model has {len(outputs)} outputs. Save an .npz "
            f"with the names {', '.join(outputs)}. Raw bytes can be stored in it as uint8."
        )
    return _named(model, path, _arrays(path))


def _named(model: Model, path: Path, found: dict[str, Array]) -> dict[str, Array]:
    outputs = model.graph.outputs
    if len(found) == len(outputs) == 1:
        found = dict(zip(outputs, found.values(), strict=True))
    if not found or found.keys() - set(outputs):
        raise InputError(
            f"{path} contains {', '.join(found) or 'nothing'}, but the model's outputs are "
            f"{', '.join(outputs)}. Save each array under its output's name."
        )
    for name, array in found.items():
        is_text = type_name(model.dtype(name)) == "object"
        if model.dtype(name) and array.dtype.kind not in ("US" if is_text else "biuf"):
            raise InputError(
                f"{path} gives '{name}' as {array.dtype.name}, but the output contains "
                f"{'text' if is_text else 'real numbers'}. Save the values that the model returned."
            )
    return found


def _arrays(path: Path) -> dict[str, Array]:
    try:
        size = path.stat().st_size
        if kind(path) not in ARRAYS:
            check_size(str(path), (size,), 1)
            return {path.name: np.fromfile(path, np.uint8)}
    except OSError as error:
        raise InputError(
            f"Cannot read the outputs in {path}: {error.strerror}. Check the path."
        ) from error
    with ExitStack() as files:
        stored = open_npz(path, files) if kind(path) == ".npz" else {"": open_npy(path, files)}
        return {name: next(array.pieces(1, array.shape)) for name, array in stored.items()}


class SavedReference:
    """Reference outputs from Polygraphy's JSON, or from one file per sample.

    The files in a folder are sorted as samples are. Only the outputs in `judged` are validated.
    """

    def __init__(self, model: Model, path: Path, samples: int, judged: Collection[str]) -> None:
        self._model, self._judged, self._files = model, judged, [path]
        self._runs = read_json_outputs(path) if kind(path) == ".json" and path.is_file() else []
        if path.is_dir():
            self._files = [file for file in entries(path) if kind(file) in ARRAYS]
        if self._runs and len(self._runs) != samples:
            raise InputError(
                f"{path} contains the outputs for {len(self._runs)} samples, and there are "
                f"{samples}. Give --inputs the file that the same Polygraphy run wrote with "
                "--save-inputs."
            )
        if not self._runs and len(self._files) != samples:
            raise InputError(
                f"--reference gives {len(self._files)} files for {samples} samples. Save one .npz "
                "per sample, or give the file from Polygraphy's --save-outputs."
            )

    def outputs(self, index: int, own: Mapping[str, Any]) -> dict[str, Array]:
        """Return one sample's saved outputs.

        `own` are the model's outputs on that sample. They give the type and shape of raw bytes.
        """
        file = self._files[0 if self._runs else index]
        if self._runs:
            found = _named(self._model, file, dict(self._runs[index]))
        else:
            found = read_outputs(self._model, file)
        for name in self._model.graph.outputs:
            if name not in found:
                raise InputError(f"{file} lacks the output '{name}'. Save every output in it.")
            if self._model.dtype(name):
                found[name] = _converted_like(own[name], found[name])
                if name in self._judged:
                    self._check(file, name, own[name], found[name])
        return found

    def _check(self, file: Path, name: str, own: Array, saved: Array) -> None:
        """Validate the shape and the values of one saved output.

        A dynamic axis may differ, for example when two runtimes keep different numbers of boxes.
        """
        may_differ = saved.ndim == own.ndim and fits(saved.shape, self._model.value(name).shape)
        if saved.shape != own.shape and not may_differ:
            raise InputError(
                f"{file} gives '{name}' as {saved.dtype.name}{show(saved.shape)}, but the model "
                f"gives {own.dtype.name}{show(own.shape)}. Save the output in that type and shape."
            )
        if saved.dtype.kind == "f" and np.isnan(saved).any():
            raise InputError(
                f"{file} contains NaN in '{name}', so it cannot be the reference. Save the "
                "outputs of a run in FP32."
            )


def is_model(reference: Path | None) -> bool:
    """Whether --reference names an ONNX model, and not saved outputs."""
    return reference is not None and kind(reference) == ".onnx"


class ModelReference:
    """Reference outputs from a model with the same inputs, such as a quantized one's original."""

    def __init__(self, model: Model, original: Model, samples: SampleSet) -> None:
        ours, theirs = model.graph, original.graph
        if set(ours.inputs) != set(theirs.inputs) or not set(ours.outputs) <= set(theirs.outputs):
            raise InputError(
                f"The --reference model maps ({', '.join(theirs.inputs)}) to "
                f"({', '.join(theirs.outputs)}), but this model maps ({', '.join(ours.inputs)}) "
                f"to ({', '.join(ours.outputs)}). Give the model that this one was made from."
            )
        self._original, self._samples, self._session = original, samples, list[CpuSession]()

    def outputs(self, index: int, own: Mapping[str, Any]) -> dict[str, Any]:
        try:
            self._session = self._session or [CpuSession(self._original)]
            found = self._session[0].run(self._samples.get(index))
        except RuntimeFailure as error:
            raise InputError(
                f"The --reference model does not run on sample {self._samples.labels[index]}: "
                f"{error}. Give the model that this one was made from."
            ) from error
        return {name: found[name] for name in own}


def _converted_like(own: Array, saved: Array) -> Array:
    """Read raw bytes in the type of `own`, and reshape to its shape where that is unambiguous."""
    is_raw = saved.dtype == np.uint8 and saved.ndim == 1 and not own.dtype.hasobject
    if is_raw and saved.size == own.nbytes:
        saved = saved.view(own.dtype)
    if saved.squeeze().shape in (own.squeeze().shape, (own.size,)):
        return saved.reshape(own.shape)
    return saved
