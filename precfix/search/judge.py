"""Measure candidates against the reference, each only once."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from precfix import __version__
from precfix.analysis.metrics import Comparison
from precfix.analysis.reference import Reference
from precfix.backends.base import Backend, Subject
from precfix.cache import Cache, digest
from precfix.errors import CandidateError
from precfix.results import Accuracy
from precfix.search.stability import Steadiness

_RESUMABLE = 3
# Shares of the tolerance. Within the second, there is room for inputs unlike any of the samples.
ROOMY, COMFORTABLE = 0.8, 0.5


def compare(
    reference: Reference,
    comparison: Comparison,
    indices: Sequence[int],
    run: Callable[[Sequence[int]], Iterable[Mapping[str, Any]]],
    repeats: int,
    *,
    thorough: bool = True,
    limit: float = math.inf,
) -> Accuracy:
    """Run each sample `repeats` times.

    Unless `thorough`, stop at the first that fails, or whose error is beyond `limit`.
    """
    runs = [index for index in indices for _ in range(repeats)]
    steadiness = Steadiness(repeats, reference.checks.tolerance)
    for index, actual in zip(runs, steadiness.watch(run(runs) if runs else ()), strict=True):
        comparison.add(reference.samples.labels[index], reference.expected(index), actual)
        if not thorough and (comparison.failed or comparison.error > limit):
            break
    accuracy = comparison.result()
    accuracy = replace(accuracy, samples=-(-accuracy.samples // repeats))
    if steadiness.failure:
        return replace(accuracy, failure=steadiness.failure, unstable=True)
    return accuracy


def has_room(accuracy: Accuracy | None, tolerance: float, share: float = ROOMY) -> bool:
    """An error that narrowly passes on the samples would narrowly fail on the next input."""
    return accuracy is not None and accuracy.passed and accuracy.error <= share * tolerance


def unmeasured(reason: object) -> Accuracy:
    return Accuracy(math.inf, math.inf, 0, str(reason))


class Judge:
    def __init__(
        self, backend: Backend, reference: Reference, cache: Cache, model: str, repeats: int = 1
    ) -> None:
        """`model` identifies the reference. Each sample is run `repeats` times."""
        self._repeats = repeats
        self.backend, self.reference = backend, reference
        self._cache, self._model = cache, model
        # A check on more samples goes on from where a passing check on fewer ended.
        self._passed: dict[str, tuple[frozenset[int], Comparison]] = {}

    def check(
        self, candidate: Subject, indices: Sequence[int], *, thorough: bool, limit: float = math.inf
    ) -> Accuracy:
        """A candidate that cannot be built or run fails. That is not cached, as it may not last."""
        samples, checks = self.reference.samples, self.reference.checks
        identity = self.backend.key(candidate)
        inputs = [(samples.labels[index], samples.digests[index]) for index in indices]
        how = thorough, str(limit), self._repeats
        key = digest(__version__, self._model, identity, inputs, checks.key, *how)
        if record := self._cache.get(key):
            return Accuracy(**record)
        done, comparison = self._passed.pop(identity, (None, None))
        if done is None or comparison is None or not done.issubset(indices):
            done, comparison = frozenset(), checks.comparison()
        rest = [index for index in indices if index not in done]
        run = partial(self.backend.outputs, candidate, samples)
        try:
            accuracy = compare(
                self.reference, comparison, rest, run, self._repeats, thorough=thorough, limit=limit
            )
        except CandidateError as error:
            return unmeasured(error)
        if accuracy.passed and not thorough:
            self._passed = dict([*self._passed.items()][-_RESUMABLE:])
            self._passed[identity] = done.union(rest[: accuracy.samples - len(done)]), comparison
        self._cache.put(key, asdict(accuracy))
        return accuracy
