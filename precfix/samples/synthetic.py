"""Generate seeded synthetic inputs that resemble images and audio, for when none are given."""

from collections.abc import Iterator

import numpy as np

from precfix.errors import InputError
from precfix.model.graph.model import Model, Sample
from precfix.model.graph.operators import MOVEMENT
from precfix.model.graph.weights import Array, numpy_type
from precfix.options import Options
from precfix.samples.limits import check_size
from precfix.samples.shapes import Sizes, opt_shapes, with_flags

COUNT = 8
_DEFAULT_RANGE = (0.0, 1.0)
# Other common ranges of float inputs, from the narrowest to the widest.
_USUAL_RANGES = {
    "normalised": (-2.7, 2.7),
    "0..255": (0.0, 255.0),
    "16-bit audio": (-32768.0, 32767.0),
}
_SAMPLES_PER_RANGE = 4
_SHORTEST_SIDE, _SHORTEST_CLIP = 8, 64


def random_samples(model: Model, options: Options) -> Iterator[tuple[str, Sample]]:
    """Yield synthetic samples.

    Most have the opt shape. One has the min shape and one the max shape, if flags set those.
    """
    rng, usual = np.random.default_rng(options.seed), opt_shapes(model, options)
    shapes = [with_flags(model, usual, given) for given in (options.min_shapes, options.max_shapes)]
    for index, sizes in enumerate((shapes + [usual] * COUNT)[:COUNT]):
        sample = {name: _draw(model, name, sizes[name], options, index, rng) for name in sizes}
        yield f"random-{index}", sample


def usual_ranges(model: Model, like: Sample, seed: int) -> dict[str, list[Sample]]:
    """Generate samples for each common input range, with the shapes and other inputs of `like`."""
    rng, floats = np.random.default_rng(seed), list(filter(model.is_float, model.graph.inputs))
    may_be_audio = any(_may_be_audio(like[name].shape) for name in floats)

    def sample(index: int, low: float, high: float) -> Sample:
        drawn = {
            name: low + (high - low) * _pattern(like[name].shape, index, rng) for name in floats
        }
        return {**like, **{name: np.asarray(values, np.float32) for name, values in drawn.items()}}

    return {
        label: [sample(index, *bounds) for index in range(_SAMPLES_PER_RANGE)]
        for label, bounds in _USUAL_RANGES.items()
        if floats and (may_be_audio or "audio" not in label)
    }


def _may_be_audio(sizes: Sizes) -> bool:
    """Guess whether an input is audio.

    A waveform has a long axis, and not the height, width and channels of an image.
    """
    is_picture = len(sizes) >= 4 and sum(size >= _SHORTEST_SIDE for size in sizes[1:]) >= 2
    return max(sizes, default=0) >= _SHORTEST_CLIP and not is_picture


def _pattern(sizes: Sizes, index: int, rng: np.random.Generator) -> Array:
    """Generate values in 0..1: noisy waves, noise, hard edges or a bright field, by `index`.

    A filter amplifies smooth signals and cancels noise, so noise alone would underestimate the
    range of its output.
    """
    noise, phase = rng.random(sizes), rng.uniform(0, 2 * np.pi)
    for axis, size in enumerate(sizes):
        cycles = np.exp(rng.uniform(0, np.log(max(1, size / 8))))
        steps = np.arange(size).reshape(-1, *[1] * (len(sizes) - axis - 1))
        phase = phase + steps * (2 * np.pi * cycles / max(1, size) + rng.uniform(0, 0.1))
    waves = (1 + np.sin(phase)) / 2
    mixes = (0.8 * waves + 0.2 * noise, noise, 0.9 * (waves > 0.5) + 0.1 * noise, 1 - 0.4 * noise)
    return np.asarray(mixes[index % len(mixes)])


def _draw(
    model: Model, name: str, sizes: Sizes, options: Options, index: int, rng: np.random.Generator
) -> Array:
    declared = model.interface[name]
    if not declared.dtype or (dtype := numpy_type(declared.dtype)).kind == "O":
        raise InputError(
            f"precfix cannot generate synthetic values for '{name}', which is not a numeric "
            "tensor. Give samples with --inputs."
        )
    check_size(f"The input '{name}'", sizes, dtype.itemsize)
    if model.is_float(name):
        low, high = options.input_range or _DEFAULT_RANGE
        return np.asarray(low + (high - low) * _pattern(sizes, index, rng), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(sizes) < 0.75)
    if rows := _table_rows(model, name):
        return np.asarray(rng.integers(0, rows, sizes), dtype)
    if dtype.itemsize == 1:  # pixels
        limits = np.iinfo(dtype)
        low, high = np.clip(options.input_range or (limits.min, limits.max), limits.min, limits.max)
        return np.asarray(np.round(low + (float(high) - low) * _pattern(sizes, index, rng)), dtype)
    return np.ones(sizes, dtype)  # valid as a mask, a length and a count


def _table_rows(model: Model, tensor: str) -> int | None:
    """Return the size of the smallest table that the tensor indexes through a Gather."""
    found = []
    for node, index in model.uses(tensor):
        if node.kind == "Gather" and index == 1:
            shape = model.value(node.inputs[0]).static_shape
            found.append(shape[node.attribute("axis", 0)] if shape else None)
        elif node.kind in MOVEMENT | {"Cast"} and index == 0:
            found.append(_table_rows(model, node.outputs[0]))
    return min(filter(None, found), default=None)
