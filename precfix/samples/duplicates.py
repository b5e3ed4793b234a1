"""Find samples that are nearly the same input, such as neighbouring frames of one clip."""

from collections import deque
from collections.abc import Iterable, Mapping

import numpy as np

from precfix.model.graph.model import Sample
from precfix.model.graph.weights import Array, array_digest

# Two inputs are near-duplicates if their mean squared difference is at most this fraction of the
# input's variance.
_MAX_DIFFERENCE = 0.1
# Short feature vectors can look similar only because each feature has a scale of its own, so they
# count as duplicates only if they are equal.
_MIN_VALUES, _SKETCH_VALUES = 256, 4096
_REMEMBERED_GROUPS = 64


class _Sketch:
    """A summary of a sample: a random subset of each large input, and a hash of each small one."""

    def __init__(self, sample: Sample) -> None:
        self.values, self.variances = dict[str, Array](), dict[str, float]()
        self.rest: dict[str, object] = {}
        for name, given in sample.items():
            numeric = isinstance(given, np.ndarray) and given.dtype.kind in "fiub"
            if not numeric or given.size < _MIN_VALUES or not np.isfinite(given).all():
                self.rest[name] = array_digest(given) if numeric else object()
                continue
            places = np.random.default_rng(0).integers(given.size, size=_SKETCH_VALUES)
            self.rest[name], self.values[name] = given.shape, given.flat[places].astype(np.float64)
            # Use the axis with the lowest variance. That leaves out offsets that all samples share,
            # such as each channel's mean.
            axes = [None, *(axis for axis, size in enumerate(given.shape) if size >= 16)]
            self.variances[name] = min(float(given.var(a, dtype=np.float64).mean()) for a in axes)

    def resembles(self, other: "_Sketch") -> bool:
        return self.rest == other.rest and all(
            np.square(values - other.values[name]).mean() <= _MAX_DIFFERENCE * self.variances[name]
            for name, values in self.values.items()
        )


def first_alike(samples: Iterable[tuple[int, Sample]]) -> Mapping[int, int]:
    """Map each sample's index to that of the first sample in its group of near-duplicates.

    A sample is compared only with the first of each group, so a clip whose scene changes gradually
    starts new groups.
    """
    found, leaders = dict[int, int](), deque[tuple[int, _Sketch]](maxlen=_REMEMBERED_GROUPS)
    for index, sample in samples:
        sketch = _Sketch(sample)
        found[index] = next((first for first, other in leaders if other.resembles(sketch)), index)
        if found[index] == index:
            leaders.appendleft((index, sketch))
    return found
