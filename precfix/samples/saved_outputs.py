"""Read outputs that the user saved: as the reference, or as their own program got them."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from precfix.errors import InputError
from precfix.graph.model import Model
from precfix.graph.weights import Array
from precfix.samples.folders import entries
from precfix.samples.limits import check_size
from precfix.samples.numpy_files import open_npy, open_npz


def read_outputs(model: Model, path: Path) -> dict[str, Array]:
    """An .npz by output name or, for a model with one output, an .npy or raw bytes as uint8."""
    outputs = model.graph.outputs
    if path.suffix != ".npz" and len(outputs) > 1:
        raise InputError(
            f"{path} holds one array, and the model has {len(outputs)} outputs. Save an .npz "
            f"with the names {', '.join(outputs)}; raw bytes may go in it as uint8."
        )
    found = _arrays(path)
    if len(found) == len(outputs) == 1:
        found = dict(zip(outputs, found.values(), strict=True))
    if not found or found.keys() - set(outputs):
        raise InputError(
            f"{path} holds {', '.join(found) or 'nothing'}, but the model's outputs are "
            f"{', '.join(outputs)}. Save each array under its output's name."
        )
    return found


def _arrays(path: Path) -> dict[str, Array]:
    try:
        size = path.stat().st_size
        if path.suffix not in (".npy", ".npz"):
            check_size(str(path), (size,), 1)
            return {path.name: np.fromfile(path, np.uint8)}
    except OSError as error:
        raise InputError(
            f"Cannot read the outputs in {path}: {error.strerror}. Check the path."
        ) from error
    with ExitStack() as files:
        stored = open_npz(path, files) if path.suffix == ".npz" else {"": open_npy(path, files)}
        return {name: next(array.pieces(1, array.shape)) for name, array in stored.items()}


def reference_outputs(model: Model, path: Path, samples: int) -> Iterator[dict[str, Array]]:
    """One file a sample, in the order in which a folder of samples is read."""
    files = [p for p in entries(path) if p.suffix in (".npy", ".npz")] if path.is_dir() else [path]
    if len(files) != samples:
        raise InputError(
            f"--reference gives {len(files)} files for {samples} samples. Save one .npz for each."
        )
    for file in files:
        found = read_outputs(model, file)
        if missing := [name for name in model.graph.outputs if name not in found]:
            raise InputError(f"{file} lacks the output '{missing[0]}'. Save every output in it.")
        yield found
