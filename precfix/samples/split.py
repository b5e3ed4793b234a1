"""Decide which samples are evidence of new inputs, and set some of those aside."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from precfix.graph.model import Sample
from precfix.graph.weights import array_digest
from precfix.samples.store import DERIVED, SampleSet

_ONE_IN = 4
_FEWEST_UNITS = 8


@dataclass(frozen=True)
class Split:
    """Indices of samples. `search` sets the ranges and every choice; `validation` only judges.

    `counted` are the distinct real samples that are not all zeros, each with the number of the
    piece of evidence that it is part of. `copies` and `blank` are the other real ones.
    """

    search: tuple[int, ...]
    validation: tuple[int, ...]
    counted: Mapping[int, int]
    copies: int = 0
    blank: int = 0

    def evidence(self, indices: Iterable[int]) -> int:
        """How many pieces of evidence these samples are."""
        return len({self.counted[index] for index in indices if index in self.counted})

    def warnings(self) -> Iterator[str]:
        if self.copies:
            yield f"{self.copies} of the samples are copies of others, and count only once."
        if not self.counted:
            yield "Every sample is all zeros, which proves nothing. Give real inputs with --inputs."
        elif self.blank:
            yield f"{self.blank} of the samples are all zeros. They must pass, but are no evidence."

    def merged(self) -> "Split":
        """Return the split with nothing held out.

        The samples that were come first, as one of them is hard.
        """
        return Split((*self.validation, *self.search), (), self.counted, self.copies, self.blank)


def split_samples(samples: SampleSet, *, hold_out: bool) -> Split:
    """Split the samples for search and validation.

    Every fourth counted sequence is held out, unless it stands for an extreme shape.
    """
    first: dict[tuple[str, ...], list[int]] = {}
    for steps in samples.sequences:
        first.setdefault(tuple(samples.digests[step] for step in steps), steps)
    distinct = list(first.values())
    real = [steps for steps in distinct if not samples.labels[steps[0]].startswith(DERIVED)]
    zeros = _blank(samples, [step for steps in real for step in steps])
    counted = [steps for steps in real if not zeros.issuperset(steps)]
    free = [steps for steps in counted if samples.anchors.isdisjoint(steps)]
    wanted = min(len(counted) // _ONE_IN, len(free)) if hold_out and not samples.random else 0
    validation = [i for n in range(wanted) for i in free[(n + 1) * len(free) // wanted - 1]]
    held, units, everything = set(validation), _units(counted), [*chain(*distinct)]
    search = sorted((i for i in everything if i not in held), key=lambda i: i not in units)
    copies, blank = len(samples) - len(everything), sum(map(len, real)) - len(units)
    return Split(tuple(search), tuple(validation), units, copies, blank)


def _units(sequences: list[list[int]]) -> dict[int, int]:
    """Steps depend on each other, so a sequence counts once. Few are cut into stretches.

    Where the error drifts, the stretches differ, and that makes the bound ask for more margin.
    """
    parts = -(-_FEWEST_UNITS // max(1, len(sequences)))
    return {
        step: steps[0] + place * min(parts, len(steps)) // len(steps)
        for steps in sequences
        for place, step in enumerate(steps)
    }


def _blank(samples: SampleSet, indices: list[int]) -> set[int]:
    """Samples of zeros, apart from settings such as a mask of ones that all samples share."""
    zeros, settings = set(), set()
    for index in indices:
        given = {k: v for k, v in samples.get(index).items() if k not in samples.state.values()}
        arrays = _arrays(given)
        others = {name: values for name, values in arrays.items() if values.any()}
        settings.add(tuple(array_digest(v) for v in arrays.values() if v.dtype.kind in "biu"))
        if len(others) < len(arrays) and all(map(_is_setting, others.values())):
            zeros.add((index, bool(others)))
    return {index for index, has_settings in zeros if not has_settings or len(settings) == 1}


def _arrays(sample: Sample) -> Sample:
    """The numeric inputs. Of a sample with any other kind, nothing is known to be zero."""
    numeric = all(isinstance(v, np.ndarray) and v.dtype.kind not in "OUS" for v in sample.values())
    return {name: values for name, values in sample.items() if numeric and values.size}


def _is_setting(values: np.typing.NDArray[np.generic]) -> bool:
    return values.dtype.kind in "biu" and bool((values == values.flat[0]).all())
