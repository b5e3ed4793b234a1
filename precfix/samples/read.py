"""Gather the samples that the options point to."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from precfix.errors import InputError, first_line
from precfix.graph.model import Model
from precfix.options import Options
from precfix.samples.check import checked
from precfix.samples.shapes import check_flags
from precfix.samples.store import SampleSet
from precfix.samples.synthetic import random_samples

Labelled = Iterator[tuple[str, Mapping[str, Any]]]


def gather(model: Model, options: Options, folder: Path) -> SampleSet:
    """Read each sample once, check it, and keep it in `folder`."""
    check_flags(model, options)
    source = options.inputs
    if source is None:
        return SampleSet(random_samples(model, options), folder, random=bool(model.graph.inputs))
    found = _from_path(source) if isinstance(source, Path) else _from_memory(source)
    samples = SampleSet(((label, checked(model, label, s)) for label, s in found), folder)
    if not len(samples):
        raise InputError("The inputs hold no sample. Give at least one.")
    return samples


def _from_memory(source: Iterable[Any]) -> Labelled:
    for index, sample in enumerate([source] if isinstance(source, Mapping) else source):
        if not isinstance(sample, Mapping):
            raise InputError(
                f"Sample {index} is a {type(sample).__name__}. "
                "Give each sample as a dictionary from input names to arrays."
            )
        yield str(index), sample


def _from_path(path: Path) -> Labelled:
    if not path.exists():
        raise InputError(f"The inputs {path} do not exist. Check the path given to --inputs.")
    files = sorted(path.glob("*.npz")) if path.is_dir() else [path]
    if not files:
        raise InputError(
            f"{path} holds no .npz file. Save each sample with numpy.savez, "
            "with one array for each input of the model."
        )
    for file in files:
        yield file.name, _read_npz(file)


def _read_npz(path: Path) -> dict[str, Any]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is not a readable .npz file of plain arrays ({first_line(error)}). "
            "Save it again with numpy.savez."
        ) from error
