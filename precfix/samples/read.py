"""Gather the samples that the options point to."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from precfix.errors import InputError
from precfix.graph.model import Model, Sample
from precfix.options import Options, nearest
from precfix.samples.check import checked, fitted_shape
from precfix.samples.derived import add_derived
from precfix.samples.folders import Reader, column
from precfix.samples.limits import MAX_SAMPLES
from precfix.samples.script import load_function, name_of, users_code
from precfix.samples.shapes import check_flags
from precfix.samples.stacks import Labelled
from precfix.samples.store import SampleSet
from precfix.samples.synthetic import random_samples

_END = object()


def has_inputs(options: Options) -> bool:
    """Whether real samples were given, in any way."""
    return (
        options.inputs is not None
        or bool(options.load_inputs)
        or options.data_loader_script is not None
    )


def gather(model: Model, options: Options, folder: Path) -> SampleSet:
    """Read each sample once, check it, and keep it in `folder`."""
    check_flags(model, options)
    if not has_inputs(options):
        return SampleSet(random_samples(model, options), folder, random=bool(model.graph.inputs))
    samples = SampleSet(islice(_real_samples(model, options), options.max_samples), folder)
    if not len(samples):
        raise InputError("The inputs hold no sample. Give at least one.")
    add_derived(model, options, samples)
    return samples


def _real_samples(model: Model, options: Options) -> Iterator[tuple[str, Sample]]:
    with _readable():
        for index, (label, sample) in enumerate(_from_all_sources(model, options)):
            if index == MAX_SAMPLES:
                raise InputError(
                    f"The inputs hold over {MAX_SAMPLES:,} samples. Take fewer with --max-samples."
                )
            yield label, checked(model, label, sample)


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read the inputs {error.filename}: {error.strerror}. Check the path and its "
            "rights."
        ) from error


def _from_all_sources(model: Model, options: Options) -> Labelled:
    columns: dict[str, list[Path]] = {}
    for file in (file for file in options.load_inputs if file.name):
        if file.name not in model.graph.inputs:
            raise InputError(
                f"--load-inputs names '{file.name}', which is no input of the model. "
                f"{nearest(file.name, model.graph.inputs)}"
            )
        columns.setdefault(file.name, []).extend(column(file.path))
    unnamed = [file.path for file in options.load_inputs if not file.name]
    reader = Reader(model, options)
    complete = columns.keys() == set(model.graph.inputs)
    if columns and (complete or not (unnamed or has_inputs(replace(options, load_inputs=())))):
        yield from reader.columns(columns)
        columns = {}
    shared = {name: _shared_value(reader, name, files) for name, files in columns.items()}
    if shared:
        rest = tuple(name for name in model.graph.inputs if name not in shared)
        reader = Reader(replace(model, graph=replace(model.graph, inputs=rest)), options)
    for label, sample in _whole_samples(reader, unnamed):
        yield label, {**sample, **shared}


def _shared_value(reader: Reader, name: str, paths: list[Path]) -> Any:
    """--load-inputs may give the inputs that other samples lack, such as an image's size."""
    if len(paths) > 1:
        raise InputError(
            f"Beside other samples, --load-inputs takes one file for '{name}', not {len(paths)}. "
            "Give one, or give every input with --load-inputs."
        )
    with ExitStack() as files:
        stack = reader.stack(name, paths[0], files)
        return next(stack.pieces(1, fitted_shape(reader.model, paths[0].name, name, stack.shape)))


def _whole_samples(reader: Reader, paths: list[Path]) -> Labelled:
    source = reader.options.inputs
    if isinstance(source, Path):
        paths = [source, *paths]
    elif isinstance(source, tuple) and all(isinstance(item, Path) for item in source):
        paths = [*source, *paths]
    elif source is not None:
        yield from _from_memory(reader, source, "The iterable of inputs")
    if paths:
        yield from reader.paths(paths)
    if (script := reader.options.data_loader_script) is not None:
        load, what = load_function(script), f"The data loader {name_of(script)}"
        with users_code(what):
            loaded = load()
        if not isinstance(loaded, Iterable):
            raise InputError(
                f"{what} returned {type(loaded).__name__}. Make it yield dictionaries from input "
                "names to arrays."
            )
        yield from _from_memory(reader, loaded, what)


def _from_memory(reader: Reader, source: Iterable[Any], what: str) -> Labelled:
    if isinstance(source, Mapping) or hasattr(source, "shape"):
        yield from reader.arrays("0", source, alone=True)
        return
    with users_code(what):
        items = iter(source)
    for index in count():
        with users_code(what):
            sample = next(items, _END)
        if sample is _END:
            return
        yield from reader.arrays(str(index), sample, alone=False)
