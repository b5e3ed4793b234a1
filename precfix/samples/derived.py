"""Make samples at the min, opt and max shape out of real ones, by cropping and tiling.

Sums grow with length, so a model that passes on short samples may overflow on long ones.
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
    """A shape that a flag names must run. One that only combines samples' extremes need not."""
    real, session = range(len(samples)), None
    for word, flag, shapes in list(_corners(model, options, samples)):
        if any(shapes.items() <= seen.items() for seen in samples.shapes):
            continue
        source = max(real, key=lambda index: _overlap(samples.shapes[index], shapes))
        label = f"{DERIVED}{samples.labels[source]} at the {word} shape"
        try:
            sample = _resized(samples.get(source), shapes)
            if not plugin_nodes(model):  # which the CPU cannot try
                session = session or CpuSession(model, lean=True)
                _try(model, session, sample)
        except RuntimeFailure as error:
            sizes = ", ".join(f"{name} {show(shape)}" for name, shape in shapes.items())
            problem = f"No sample has the {word} shape ({sizes}), and a derived one fails: {error}."
            if flag:
                raise InputError(f"{problem} Add a real sample, or correct {flag}.") from error
            samples.warnings.append(f"{problem} That shape is unverified; add a real sample.")
        else:
            samples.append(label, sample)


def _corners(
    model: Model, options: Options, samples: SampleSet
) -> Iterator[tuple[str, str | None, Shapes]]:
    """Each with the flag that sets it. The opt shape is last, as it may equal another."""
    profile = find_profile(model, options, samples)
    usual = "--opt-shapes" if options.opt_shapes else "--shapes" if options.shapes else None
    for position, word, flag in (
        (0, "least", "--min-shapes" if options.min_shapes else None),
        (2, "largest", "--max-shapes" if options.max_shapes else None),
        (1, "usual", usual),
    ):
        yield word, flag, {name: bounds.shapes[position] for name, bounds in profile.items()}


def _overlap(have: Shapes, wanted: Shapes) -> int:
    """How many real values a sample can bring to the wanted shapes."""
    return sum(math.prod(map(min, have.get(name, (0,)), sizes)) for name, sizes in wanted.items())


def _resized(sample: Sample, shapes: Shapes) -> Sample:
    """Crop or tile an array.

    The start is kept, unless that leaves an empty mask, as padding on the left does.
    """

    def cut(from_end: bool) -> Sample:
        present = (name for name in shapes if isinstance(sample[name], np.ndarray))
        return {**sample, **{n: _fit(n, sample[n], shapes[n], from_end) for n in present}}

    def blanks(found: Sample) -> int:
        masks = (np.atleast_1d(found[name]) for name in shapes)
        return sum(int((~m.any(axis=-1)).sum()) for m in masks if m.dtype.kind in "biu")

    start = cut(False)
    return min(start, cut(True), key=blanks) if blanks(start) else start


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
    """Tell whether an array counts positions.

    Positions go on counting, since large ones are what rounding harms.
    """
    return values.dtype.kind in "iu" and values.shape[-1] > 2 and bool((np.diff(values) == 1).all())


def _try(model: Model, session: CpuSession, sample: Sample) -> None:
    for name, values in session.run(sample).items():
        if model.is_float(name) and np.isnan(values).any():
            raise RuntimeFailure(f"'{name}' holds NaN in FP32")
