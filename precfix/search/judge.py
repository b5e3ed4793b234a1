"""Measure candidates against the reference, each only once."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from precfix import __version__
from precfix.analysis.reference import Reference
from precfix.backends.base import Backend, Candidate
from precfix.cache import Cache, digest
from precfix.errors import CandidateError
from precfix.results import Accuracy


def compare(
    reference: Reference,
    indices: Sequence[int],
    outputs: Iterable[Mapping[str, Any]],
    *,
    thorough: bool = True,
) -> Accuracy:
    """Unless `thorough`, stop at the first sample that fails."""
    comparison = reference.comparison()
    for index, actual in zip(indices, outputs, strict=True):
        comparison.add(reference.samples.labels[index], reference.expected(index), actual)
        if comparison.failed and not thorough:
            break
    return comparison.result()


def unmeasured(reason: object) -> Accuracy:
    return Accuracy(math.inf, math.inf, 0, str(reason))


class Judge:
    def __init__(self, backend: Backend, reference: Reference, cache: Cache, model: str) -> None:
        """`model` identifies the model that the reference came from."""
        self.backend, self.reference = backend, reference
        self._cache, self._model = cache, model

    def check(self, candidate: Candidate, indices: Sequence[int], *, thorough: bool) -> Accuracy:
        """A candidate that cannot be built or run fails. That is not cached, as it may pass."""
        samples = self.reference.samples
        key = digest(
            __version__,
            self._model,
            self.backend.key(candidate),
            [(samples.labels[index], samples.digests[index]) for index in indices],
            self.reference.tolerance,
            thorough,
        )
        if record := self._cache.get(key):
            return Accuracy(**record)
        try:
            outputs = self.backend.outputs(candidate, samples, indices)
            accuracy = compare(self.reference, indices, outputs, thorough=thorough)
        except CandidateError as error:
            return unmeasured(error)
        self._cache.put(key, asdict(accuracy))
        return accuracy
