"""Find samples that are nearly the same input, such as neighbouring frames of one clip."""

from collections import deque
from collections.abc import Iterable, Mapping

import numpy as np

from precfix.model.graph.model import Sample
from precfix.model.graph.weights import Array, array_digest

# Two inputs are alike if the variance of their difference is below this part of their own.
_ALIKE = 0.1
# Short vectors of features resemble each other by their units alone, so they must be equal.
_FEWEST_VALUES, _MOST_VALUES = 256, 4096
_REMEMBERED = 64


class _Sketch:
    """Some values of each large input, and the digest of each small one."""

    def __init__(self, sample: Sample) -> None:
        self.values, self.variances = dict[str, Array](), dict[str, float]()
        self.rest: dict[str, object] = {}
        for name, given in sample.items():
            numeric = isinstance(given, np.ndarray) and given.dtype.kind in "fiub"
            if not numeric or given.size < _FEWEST_VALUES or not np.isfinite(given).all():
                self.rest[name] = array_digest(given) if numeric else object()
                continue
            places = np.random.default_rng(0).integers(given.size, size=_MOST_VALUES)
            self.rest[name], self.values[name] = given.shape, given.flat[places].astype(np.float64)
            # The steadiest axis leaves out what all inputs share, such as each channel's mean.
            axes = [None, *(axis for axis, size in enumerate(given.shape) if size >= 16)]
            self.variances[name] = min(float(given.var(a, dtype=np.float64).mean()) for a in axes)

    def resembles(self, other: "_Sketch") -> bool:
        return self.rest == other.rest and all(
            np.square(values - other.values[name]).mean() <= _ALIKE * self.variances[name]
            for name, values in self.values.items()
        )


def first_alike(samples: Iterable[tuple[int, Sample]]) -> Mapping[int, int]:
    """Map each sample's index to that of the first one that it resembles, which may be its own.

    Only the first of a group is compared with, so a clip that moves on starts new groups.
    """
    found, leaders = dict[int, int](), deque[tuple[int, _Sketch]](maxlen=_REMEMBERED)
    for index, sample in samples:
        sketch = _Sketch(sample)
        found[index] = next((first for first, other in leaders if other.resembles(sketch)), index)
        if found[index] == index:
            leaders.appendleft((index, sketch))
    return found
