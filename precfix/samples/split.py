"""Decide which samples count as independent evidence, and split them into fitted and held out.

A unit of evidence is one independent input: a sample, a group of near-duplicates, or under --state
a sequence or a part of one.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from precfix.model.graph.model import Sample
from precfix.model.graph.weights import array_digest
from precfix.results import FEWEST_STEPS
from precfix.samples.duplicates import first_alike
from precfix.samples.store import DERIVED, SampleSet

_MIN_UNITS = 8
# Fitting INT8 ranges and weights to more units than this gains little.
_MAX_FITTED = 64
# With fewer held-out units than this, cross-fitting lets the fitted units count as evidence too.
_ENOUGH_HELD_OUT = 32


@dataclass(frozen=True)
class Split:
    """The indices of the samples, grouped by how they are used.

    `distinct` lists all samples except the exact `copies`, with the counted ones first. `counted`
    maps each real sample that is not `blank` (all zeros) to its unit of evidence. `alike` is the
    number of near-duplicates among them, which share the unit of an earlier sample.

    Under --state, `short` is the number of sequences that are too short to show drift. They are not
    counted if there are longer ones. If there are `only_short` ones, the result is unproven.

    `scored` means that the only check is a score on separate labelled images, so no sample needs to
    be held out.
    """

    distinct: tuple[int, ...]
    counted: Mapping[int, int]
    copies: int = 0
    blank: int = 0
    alike: int = 0
    short: int = 0
    only_short: bool = False
    scored: bool = False

    def evidence(self, indices: Iterable[int]) -> int:
        """Count the units of evidence among these samples."""
        return len({self.counted[index] for index in indices if index in self.counted})

    @cached_property
    def fitted(self) -> tuple[int, ...]:
        """The samples to fit INT8 ranges, equalization and weights to: up to half the units."""
        if self.scored:
            return self.distinct
        units = [*dict.fromkeys(self.counted.values())]
        chosen = set(units[:: max(2, -(-len(units) // _MAX_FITTED))])
        return tuple(i for i, unit in self.counted.items() if unit in chosen) or self.distinct

    @cached_property
    def held_out(self) -> tuple[int, ...]:
        fitted = set(self.fitted)
        return tuple(index for index in self.counted if index not in fitted)

    def wants_twin(self, held_out: Iterable[int]) -> bool:
        """Whether so few samples are held out that a second fit, on them, is worth its time."""
        return 0 < self.evidence(held_out) < _ENOUGH_HELD_OUT

    def warnings(self) -> Iterator[str]:
        if self.copies:
            yield f"{self.copies} of the samples are copies of others, and count only once."
        if self.alike:
            yield (
                f"{self.alike} of the samples are nearly the same as others, like the frames of "
                "one clip, and count only once. Add samples of more scenes for stronger evidence."
            )
        if self.short and not self.only_short:
            yield (
                f"{self.short} of the sequences have fewer than {FEWEST_STEPS} steps, which is "
                "too short to show drift. They must pass, but do not count as evidence."
            )
        if not self.counted:
            yield "Every sample is all zeros, which proves nothing. Give real inputs with --inputs."
        elif self.blank:
            yield (
                f"{self.blank} of the samples are all zeros. They must pass, but do not count as "
                "evidence."
            )


def split_samples(samples: SampleSet) -> Split:
    """Find the copies, near-duplicates, all-zero samples and short sequences in a sample set."""
    first: dict[tuple[str, ...], list[int]] = {}
    for steps in samples.sequences:
        first.setdefault(tuple(samples.digests[step] for step in steps), steps)
    distinct = list(first.values())
    real = [steps for steps in distinct if not samples.labels[steps[0]].startswith(DERIVED)]
    zeros = _blank(samples, [step for steps in real for step in steps])
    filled = [steps for steps in real if not zeros.issuperset(steps)]
    long = [steps for steps in filled if not samples.state or len(steps) >= FEWEST_STEPS]
    units = _units(long or filled)
    if not samples.state:
        units = dict(first_alike((index, samples.get(index)) for index in units))
    everything = sorted(chain(*distinct), key=lambda index: index not in units)
    copies, blank = len(samples) - len(everything), sum(map(len, real)) - sum(map(len, filled))
    alike = 0 if samples.state else len(units) - len(set(units.values()))
    short = len(filled) - len(long)
    return Split(tuple(everything), units, copies, blank, alike, short, bool(short) and not long)


def _units(sequences: list[list[int]]) -> dict[int, int]:
    """Map each step to its unit of evidence.

    The steps of a sequence depend on each other, so it counts as one unit. If there are only a few
    sequences, each is cut into several units. A drifting error makes those units differ, which
    raises the margin that the error bound requires.
    """
    parts = -(-_MIN_UNITS // max(1, len(sequences)))
    return {
        step: steps[0] + place * min(parts, len(steps)) // len(steps)
        for steps in sequences
        for place, step in enumerate(steps)
    }


def _blank(samples: SampleSet, indices: list[int]) -> set[int]:
    """Find the all-zero samples, ignoring shared constant inputs such as a mask of ones."""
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
    """Return the non-empty inputs, or none if the sample has an input that is not numeric."""
    numeric = all(isinstance(v, np.ndarray) and v.dtype.kind not in "OUS" for v in sample.values())
    return {name: values for name, values in sample.items() if numeric and values.size}


def _is_setting(values: np.typing.NDArray[np.generic]) -> bool:
    return values.dtype.kind in "biu" and bool((values == values.flat[0]).all())
