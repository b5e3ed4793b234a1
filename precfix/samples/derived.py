"""Derive samples at the min, opt and max shapes from real samples, by cropping and tiling.

Sums grow with the length of an axis, so a model that passes on short samples may overflow on long
ones.
"""

import math
from collections.abc import Iterator

import numpy as np

from precfix.errors import InputError
from precfix.model.graph.model import Model, Sample
from precfix.model.graph.plugins import plugin_nodes
from precfix.model.graph.weights import Array
from precfix.model.runtime.session import CpuSession, RuntimeFailure
from precfix.options import Options
from precfix.samples.limits import check_size
from precfix.samples.shapes import Sizes, find_profile, show
from precfix.samples.store import DERIVED, SampleSet, Shapes


def add_derived(model: Model, options: Options, samples: SampleSet) -> None:
    """Add a derived sample for each shape of the profile that no real sample has.

    If the model cannot run at a shape that a flag sets, that is an error. A shape that only
    combines the extreme sizes of different samples may be invalid, so it gives a warning instead.
    """
    real, session = range(len(samples)), None
    for word, flag, shapes in list(_corners(model, options, samples)):
        if any(shapes.items() <= seen.items() for seen in samples.shapes):
            continue
        source = max(real, key=lambda index: _overlap(samples.shapes[index], shapes))
        label = f"{DERIVED}{samples.labels[source]} at the {word} shape"
        try:
            sample = _resized(samples.get(source), shapes)
            if not plugin_nodes(model):  # plugins cannot run on the CPU
                session = session or CpuSession(model, lean=True)
                _check_runs(model, session, sample)
        except RuntimeFailure as error:
            sizes = ", ".join(f"{name} {show(shape)}" for name, shape in shapes.items())
            problem = (
                f"No sample has the {word} shape ({sizes}), and a sample that was resized to it "
                f"fails: {error}."
            )
            if flag:
                raise InputError(f"{problem} Add a real sample, or correct {flag}.") from error
            samples.warnings.append(f"{problem} That shape was not verified. Add a real sample.")
        else:
            samples.append(label, sample)


def _corners(
    model: Model, options: Options, samples: SampleSet
) -> Iterator[tuple[str, str | None, Shapes]]:
    """Yield the min, max and opt shapes, each with its name and the flag that sets it.

    The opt shape comes last, because it may equal one of the others.
    """
    profile = find_profile(model, options, samples)
    opt_flag = "--opt-shapes" if options.opt_shapes else "--shapes" if options.shapes else None
    for position, word, flag in (
        (0, "min", "--min-shapes" if options.min_shapes else None),
        (2, "max", "--max-shapes" if options.max_shapes else None),
        (1, "opt", opt_flag),
    ):
        yield word, flag, {name: bounds.shapes[position] for name, bounds in profile.items()}


def _overlap(have: Shapes, wanted: Shapes) -> int:
    """Count the real values that a sample keeps when it is resized to the wanted shapes."""
    return sum(math.prod(map(min, have.get(name, (0,)), sizes)) for name, sizes in wanted.items())


def _resized(sample: Sample, shapes: Shapes) -> Sample:
    """Crop or tile a sample's arrays to the given shapes.

    Cropping keeps the start of each axis. If that leaves a mask all zeros, as happens with left
    padding, it keeps the end instead.
    """

    def cut(from_end: bool) -> Sample:
        present = (name for name in shapes if isinstance(sample[name], np.ndarray))
        return {**sample, **{n: _fit(n, sample[n], shapes[n], from_end) for n in present}}

    def empty_rows(found: Sample) -> int:
        masks = (np.atleast_1d(found[name]) for name in shapes)
        return sum(int((~m.any(axis=-1)).sum()) for m in masks if m.dtype.kind in "biu")

    start = cut(False)
    return min(start, cut(True), key=empty_rows) if empty_rows(start) else start


def _fit(name: str, values: Array, shape: Sizes, from_end: bool) -> Array:
    check_size(f"The input '{name}'", shape, values.itemsize)
    if not math.prod(shape):
        return np.zeros(shape, values.dtype)
    if not values.size:
        raise RuntimeFailure(f"'{name}' has no values to repeat")
    values = values[(*(slice(-size, None) if from_end else slice(size) for size in shape), ...)]
    for axis, size in enumerate(shape):
        if size > (length := values.shape[axis]):
            laps, positions = np.divmod(np.arange(size), length)
            counting = axis == len(shape) - 1 and _counts_up(values)
            values = values.take(positions, axis)
            if counting:
                values = values + (laps * length).astype(values.dtype)
    return np.asarray(values, order="C")


def _counts_up(values: Array) -> bool:
    """Whether an array contains position indices, which rise by 1 along the last axis.

    Positions are continued instead of tiled, because large ones suffer most from rounding.
    """
    return values.dtype.kind in "iu" and values.shape[-1] > 2 and bool((np.diff(values) == 1).all())


def _check_runs(model: Model, session: CpuSession, sample: Sample) -> None:
    for name, values in session.run(sample).items():
        if model.is_float(name) and np.isnan(values).any():
            raise RuntimeFailure(f"'{name}' contains NaN in FP32")
