"""Collect the samples from all the sources that the options name."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

from precfix.errors import InputError
from precfix.model.graph.model import Model, Sample
from precfix.options import Options
from precfix.options.validation import nearest
from precfix.samples.check import checked, fitted_shape
from precfix.samples.derived import add_derived
from precfix.samples.folders import Reader, without_inputs
from precfix.samples.limits import MAX_SAMPLES
from precfix.samples.paths import column
from precfix.samples.pictures import asks_for_pictures
from precfix.samples.script import load_function, name_of, users_code
from precfix.samples.shapes import check_flags
from precfix.samples.stacks import Labelled
from precfix.samples.store import SampleSet
from precfix.samples.streams import add_sequences, state_pairs, with_folders_as_steps
from precfix.samples.synthetic import random_samples

_END = object()


def has_inputs(options: Options) -> bool:
    """Whether real samples were given, in any way."""
    return (
        options.inputs is not None
        or bool(options.load_inputs or options.labels)
        or options.data_loader_script is not None
    )


def gather(
    model: Model, options: Options, folder: Path, wants_pictures: bool | None = None
) -> SampleSet:
    """Read each sample once, validate it, and store it in `folder`.

    `wants_pictures` selects the images in a folder that has both images and arrays. By default the
    image options decide.
    """
    check_flags(model, options)
    state, real = state_pairs(model, options), has_inputs(options)
    wanted = asks_for_pictures(options) if wants_pictures is None else wants_pictures
    fed = tuple(state.values())
    reader = Reader(without_inputs(model, fed), options, fed, wants_pictures=wanted)
    labelled = _real_samples(reader) if real else random_samples(reader.model, options)
    samples = SampleSet((), folder, random=not real and bool(model.graph.inputs), state=state)
    labelled = islice(labelled, options.max_samples if real else None)
    if state:
        add_sequences(samples, labelled, model, options)
    for label, sample in labelled:
        samples.append(label, sample)
    if not len(samples):
        raise InputError("The inputs contain no samples. Give at least one.")
    samples.warnings += reader.warnings
    if real:
        add_derived(model, options, samples)
    return samples


def _real_samples(reader: Reader) -> Iterator[tuple[str, Sample]]:
    with _readable():
        for index, (label, sample) in enumerate(_from_all_sources(reader)):
            if index == MAX_SAMPLES:
                raise InputError(
                    f"The inputs contain more than {MAX_SAMPLES:,} samples, which is the limit. "
                    "Read fewer with --max-samples."
                )
            yield label, checked(reader.taking(sample), label, sample)


@contextmanager
def _readable() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read the inputs {error.filename}: {error.strerror}. Check the path and its "
            "permissions."
        ) from error


def _from_all_sources(reader: Reader) -> Labelled:
    model, options = reader.taking(reader.optional), reader.options
    columns: dict[str, list[Path]] = {}
    for file in (file for file in options.load_inputs if file.name):
        if file.name not in model.graph.inputs:
            raise InputError(
                f"--load-inputs names '{file.name}', which is not an input of the model. "
                f"{nearest(file.name, model.graph.inputs)}"
            )
        columns.setdefault(file.name, []).extend(column(file.path))
    unnamed = [file.path for file in options.load_inputs if not file.name]
    complete = columns.keys() >= set(reader.model.graph.inputs)
    if columns and (complete or not (unnamed or has_inputs(replace(options, load_inputs=())))):
        yield from _from_files(reader, reader.columns(columns))
        columns = {}
    shared = {name: _shared_value(reader, name, files) for name, files in columns.items()}
    rest = replace(reader, model=without_inputs(reader.model, shared))
    for label, sample in _whole_samples(rest, unnamed):
        yield label, {**sample, **shared}


def _shared_value(reader: Reader, name: str, paths: list[Path]) -> Any:
    """Read an input that all samples share.

    --load-inputs can supply an input that the other samples lack, such as the size of the image.
    """
    if len(paths) > 1:
        raise InputError(
            f"When it adds an input to other samples, --load-inputs takes one file for '{name}', "
            f"not {len(paths)}. Give one file, or give every input with --load-inputs."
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
        yield from _from_files(reader, reader.paths(paths))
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


def _from_files(reader: Reader, labelled: Labelled) -> Labelled:
    return with_folders_as_steps(labelled) if reader.optional else labelled


def _from_memory(reader: Reader, source: Iterable[Any], what: str) -> Labelled:
    if isinstance(source, Mapping) or hasattr(source, "shape"):
        yield from reader.arrays("0", source, alone=True)
        return
    with users_code(what):
        items = iter(source)
    for index in count():
        with users_code(what):
            sample: Any = next(items, _END)
        if sample is _END:
            return
        if reader.optional and not (isinstance(sample, Mapping) or hasattr(sample, "shape")):
            steps = _from_memory(reader, sample, what)  # a whole sequence
            yield from ((f"{index}/{label}", step) for label, step in steps)
        else:
            yield from reader.arrays(str(index), sample, alone=False)
