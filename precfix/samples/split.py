"""Decide which samples are evidence of new inputs, and set some of those aside."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from precfix.graph.model import Sample
from precfix.graph.weights import array_digest
from precfix.samples.store import DERIVED, SampleSet

_ONE_IN = 4


@dataclass(frozen=True)
class Split:
    """Indices of samples. `search` sets the ranges and every choice; `validation` only judges.

    `counted` are the distinct real samples that are not all zeros. `copies` and `blank` are the
    other real ones.
    """

    search: tuple[int, ...]
    validation: tuple[int, ...]
    counted: frozenset[int]
    copies: int = 0
    blank: int = 0

    def warnings(self) -> Iterator[str]:
        if self.copies:
            yield f"{self.copies} of the samples are copies of others, and count only once."
        if not self.counted:
            yield "Every sample is all zeros, which proves nothing. Give real inputs with --inputs."
        elif self.blank:
            yield f"{self.blank} of the samples are all zeros. They must pass, but are no evidence."

    def merged(self) -> "Split":
        """With nothing held out. The samples that were come first, as one of them is hard."""
        return Split((*self.validation, *self.search), (), self.counted, self.copies, self.blank)


def split_samples(samples: SampleSet, *, hold_out: bool) -> Split:
    """Every fourth counted sample is held out, unless it stands for an extreme shape."""
    first: dict[str, int] = {}
    for index, digest in enumerate(samples.digests):
        first.setdefault(digest, index)
    distinct = list(first.values())
    real = [index for index in distinct if not samples.labels[index].startswith(DERIVED)]
    blank = _blank(samples, real)
    counted = [index for index in real if index not in blank]
    free = [index for index in counted if index not in samples.anchors]
    wanted = min(len(counted) // _ONE_IN, len(free)) if hold_out and not samples.random else 0
    validation = [free[(step + 1) * len(free) // wanted - 1] for step in range(wanted)]
    held, evidence = set(validation), frozenset(counted)
    search = sorted((i for i in distinct if i not in held), key=lambda i: i not in evidence)
    copies = len(samples) - len(distinct)
    return Split(tuple(search), tuple(validation), evidence, copies, len(blank))


def _blank(samples: SampleSet, indices: list[int]) -> set[int]:
    """Samples of zeros, apart from settings such as a mask of ones that all samples share."""
    zeros, settings = set(), set()
    for index in indices:
        arrays = _arrays(samples.get(index))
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
