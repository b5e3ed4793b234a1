"""Seeded random inputs, for when the user gives none."""

from collections.abc import Iterator

import numpy as np

from precfix.errors import InputError
from precfix.graph.model import Model, Sample
from precfix.graph.rules import MOVEMENT
from precfix.graph.weights import Array, numpy_type
from precfix.options import Options
from precfix.samples.limits import check_size
from precfix.samples.shapes import Sizes, usual_shapes, with_flags

COUNT = 8
_DEFAULT_RANGE = (0.0, 1.0)


def random_samples(model: Model, options: Options) -> Iterator[tuple[str, Sample]]:
    """Most have the usual shape. One each has the least and the largest, where flags give those."""
    rng, usual = np.random.default_rng(options.seed), usual_shapes(model, options)
    shapes = [with_flags(model, usual, given) for given in (options.min_shapes, options.max_shapes)]
    for index, sizes in enumerate((shapes + [usual] * COUNT)[:COUNT]):
        sample = {name: _draw(model, name, sizes[name], options, rng) for name in sizes}
        yield f"random-{index}", sample


def _draw(
    model: Model, name: str, sizes: Sizes, options: Options, rng: np.random.Generator
) -> Array:
    declared = model.interface[name]
    if not declared.dtype or (dtype := numpy_type(declared.dtype)).kind == "O":
        raise InputError(f"precfix cannot make up values for '{name}'. Give samples with --inputs.")
    check_size(f"The input '{name}'", sizes, dtype.itemsize)
    if model.is_float(name):
        return np.asarray(rng.uniform(*(options.input_range or _DEFAULT_RANGE), sizes), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(sizes) < 0.75)
    if rows := _table_rows(model, name):
        return np.asarray(rng.integers(0, rows, sizes), dtype)
    if dtype.itemsize == 1:  # pixels
        limits = np.iinfo(dtype)
        low, high = np.clip(options.input_range or (limits.min, limits.max), limits.min, limits.max)
        return np.asarray(rng.integers(int(low), int(high), sizes, endpoint=True), dtype)
    return np.ones(sizes, dtype)  # valid as a mask, a length and a count


def _table_rows(model: Model, tensor: str) -> int | None:
    """The size of the smallest table that the tensor indexes."""
    found = []
    for node, index in model.uses(tensor):
        if node.kind == "Gather" and index == 1:
            shape = model.value(node.inputs[0]).static_shape
            found.append(shape[node.attribute("axis", 0)] if shape else None)
        elif node.kind in MOVEMENT | {"Cast"} and index == 0:
            found.append(_table_rows(model, node.outputs[0]))
    return min(filter(None, found), default=None)
