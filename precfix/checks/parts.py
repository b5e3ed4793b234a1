"""Find the parts of an output that have their own scale, such as scores beside pixel boxes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from precfix.model.graph.model import Model
from precfix.model.graph.weights import Array

# Slices belong to different parts if their sorted peaks have a gap of at least this factor.
_GAP = 8.0
# Unless it is an input of a Concat, a part must reach this peak, be this unlikely to be small by
# chance, and have this share of the slices. Other small slices are usually dead channels.
_LEAST_PEAK, _CHANCE, _LEAST_SHARE = 1e-3, 1e-3, 0.1
_LONGEST_AXIS = 2**16
_COPYING = frozenset({"Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Gather"})
_COPYING |= {"GatherElements", "GatherND"}


@dataclass(frozen=True)
class Part:
    """The slices at `indices` along an `axis` of size `length`. The axis is negative.

    `power` is the typical mean square of the part's values. On a sample where the part is weaker,
    as scores are when nothing is detected, its errors are relative to that typical level.
    """

    axis: int
    length: int
    indices: tuple[int, ...]
    power: float

    def __str__(self) -> str:
        first, last = self.indices[0], self.indices[-1]
        if len(self.indices) == 1:
            return f"index {first} of axis {self.axis}"
        return f"{len(self.indices)} of the indices {first} to {last} of axis {self.axis}"

    def is_in(self, values: Array) -> bool:
        return values.ndim >= -self.axis and values.shape[self.axis] == self.length

    def of(self, values: Array) -> Array:
        return values.take(self.indices, self.axis)

    def norm(self, want: Array) -> float:
        values = self.of(want)
        squares = float(np.square(values[np.isfinite(values)], dtype=np.float64).sum())
        return math.sqrt(max(squares, values.size * self.power))


def minor_parts(model: Model, name: str, samples: Sequence[Array]) -> tuple[Part, ...]:
    """Return all parts of an output except the one with the largest scale.

    That part dominates the relative L2 error of the whole output, so it needs no check of its own.
    """
    if not all(isinstance(v, np.ndarray) and v.dtype.kind == "f" for v in samples):
        return ()
    values, pieces = [v for v in samples if v.size], _joined_sizes(model, name)
    axes = range(-min((each.ndim for each in values), default=0), 0)
    lengths = {axis: {each.shape[axis] for each in values} for axis in axes}
    fixed = {a: n.pop() for a, n in lengths.items() if len(n) == 1 and 1 < min(n) <= _LONGEST_AXIS}
    for axis in sorted(fixed, key=lambda a: (fixed[a] != sum(pieces), fixed[a])):
        slices = _Slices(values, axis)
        groups = list(slices.groups(pieces)) if fixed[axis] == sum(pieces) else []
        if groups := groups or list(slices.groups(())):
            return tuple(
                Part(axis, fixed[axis], tuple(sorted(g.tolist())), float(slices.powers[g].mean()))
                for g in groups
            )
    return ()


def _joined_sizes(model: Model, name: str) -> tuple[int, ...]:
    """Return the sizes of the tensors that a Concat joins into this output, if one does."""
    node = model.producers.get(name)
    while node and node.kind in _COPYING:
        node = model.producers.get(node.inputs[0])
    if not node or node.kind != "Concat":
        return ()
    shapes = [model.value(each).shape for each in node.inputs]
    sizes = [shape[node.attribute("axis")] if shape else None for shape in shapes]
    known = tuple(size for size in sizes if isinstance(size, int) and size)
    return known if len(known) == len(sizes) else ()


class _Slices:
    """The statistics of each index along an axis, over all samples."""

    def __init__(self, samples: Sequence[Array], axis: int) -> None:
        length, total = samples[0].shape[axis], 0
        self.peaks, self.lows, self.powers, self.counts = np.zeros((4, length))
        for values in samples:
            values = np.where(np.isfinite(values), values, 0)
            others = tuple(each for each in range(-values.ndim, 0) if each != axis)
            self.lows = np.minimum(self.lows, values.min(others))
            self.peaks = np.maximum.reduce([self.peaks, values.max(others), -self.lows])
            self.powers = self.powers + np.square(values, dtype=np.float64).sum(others)
            self.counts = self.counts + np.count_nonzero(values, others)
            total += values.size // length
        self.powers = self.powers / total

    def groups(self, pieces: Sequence[int]) -> Iterator[Array]:
        """Yield the indices below each gap. The slices of one of the `pieces` stay together."""
        peaks, lows = self.peaks, self.lows
        if pieces:
            starts = np.cumsum([0, *pieces[:-1]])
            peaks = np.maximum.reduceat(peaks, starts).repeat(pieces)
            lows = np.minimum.reduceat(lows, starts).repeat(pieces)
        order = np.flatnonzero(peaks)
        order, start = order[peaks[order].argsort(kind="stable")], 0
        for end in np.flatnonzero(peaks[order[1:]] >= _GAP * peaks[order[:-1]]) + 1:
            lower, upper = order[start:end], order[end:]
            # A probability that is small on all samples is a rare class, not a different scale.
            is_probability = peaks[upper[0]] <= 1 + 1e-5 and not lows[upper[0]]
            if not is_probability and (pieces or self._stands_apart(lower, upper)):
                yield lower
                start = int(end)

    def _stands_apart(self, lower: Array, upper: Array) -> bool:
        peak, above = self.peaks[lower].max(), self.peaks[upper[0]]
        slices = len(lower) + len(upper)
        chance = self.counts[lower].sum() * math.log(peak / above) + len(lower) * math.log(slices)
        is_filled = self.counts[lower].max() >= self.counts[upper].mean() / 2
        is_meant = above >= _GAP or len(lower) >= _LEAST_SHARE * slices
        return bool(peak >= _LEAST_PEAK and chance < math.log(_CHANCE) and is_filled and is_meant)
