"""Measure candidates against the reference, each only once."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

from precfix import __version__
from precfix.backends.base import Backend, Subject
from precfix.backends.determinism import DeterminismCheck
from precfix.checks.comparison import Comparison
from precfix.checks.reference import Reference
from precfix.errors import CandidateError, KilledError
from precfix.results import BROKEN, Accuracy, MetricScore, OutputErrors
from precfix.storage.cache import Cache, digest

# A check runs every sample, or ends once the candidate is broken, or once it cannot be accepted.
Until = Literal["end", "broken", "rejected"]
_RESUMABLE = 4


def compare(
    reference: Reference,
    comparison: Comparison,
    indices: Sequence[int],
    run: Callable[[Sequence[int]], Iterable[Mapping[str, Any]]],
    repeats: int,
    until: Until = "end",
) -> Accuracy:
    """Run each sample `repeats` times."""
    runs = [index for index in indices for _ in range(repeats)]
    determinism = DeterminismCheck(repeats, reference.checks.tolerance)
    outputs = zip(runs, determinism.watch(run(runs) if runs else ()), strict=True)
    for done, (index, actual) in enumerate(outputs):
        comparison.add(reference.samples.labels[index], reference.expected(index), actual)
        if until != "end" and comparison.worst > (BROKEN if until == "broken" else 1):
            break
        if until == "rejected" and reference.margin * comparison.row_level > 1:
            break
        unseen = len(indices) - done // repeats - 1
        if until == "rejected" and 0 < unseen < 16 and comparison.score.bound(unseen) > 1:
            break
    accuracy = comparison.result()
    if determinism.failure:
        return replace(accuracy, failure=determinism.failure, unstable=True)
    if accuracy.passed and accuracy.samples < len(indices):
        accuracy = replace(accuracy, bound=comparison.score.bound(len(indices) - accuracy.samples))
    if reference.margin > 1:
        rare = max(reference.margin * accuracy.row_level, accuracy.row_bound)
        return replace(accuracy, bound=max(accuracy.bound, rare))
    return accuracy


def _restored(record: dict[str, Any]) -> Accuracy:
    outputs = {name: OutputErrors(**each) for name, each in record["outputs"].items()}
    metric = record["metric"] and MetricScore(**record["metric"])
    return replace(Accuracy(**record), outputs=outputs, metric=metric)


class Comparator:
    def __init__(
        self, backend: Backend, reference: Reference, cache: Cache, model: str, repeats: int = 1
    ) -> None:
        """Compare a back end's outputs with the reference.

        `model` identifies the reference. Each sample is run `repeats` times.
        """
        self._repeats = repeats
        self.backend, self.reference = backend, reference
        self._cache, self._model = cache, model
        # A check on more samples goes on from where a passing check on fewer ended.
        self._passed: dict[str, tuple[frozenset[int], Comparison]] = {}

    def check(
        self, candidate: Subject, indices: Sequence[int], until: Until = "end", spread: float = 0.0
    ) -> Accuracy:
        """A candidate that cannot be built or run fails. That is not cached, as it may not last.

        A step brings its whole sequence. `spread` is the least that the bound reckons with.
        """
        try:
            return self._check(candidate, self.reference.samples.whole(indices), until, spread)
        except CandidateError as error:
            return Accuracy(None, None, 0, str(error), killed=isinstance(error, KilledError))

    def _check(
        self, candidate: Subject, indices: Sequence[int], until: Until, spread: float
    ) -> Accuracy:
        reference, identity = self.reference, self.backend.key(candidate)
        labels, digests = reference.samples.labels, reference.samples.digests
        inputs = [(labels[i], digests[i], reference.units.get(labels[i])) for i in indices]
        how = reference.checks.key, until, spread, self._repeats, reference.samples.state
        key = digest(__version__, self._model, identity, inputs, reference.margin, *how)
        if record := self._cache.get(key):
            return _restored(record)
        done, comparison = self._passed.pop(identity, (None, None))
        if done is None or comparison is None or not done.issubset(indices):
            done, comparison = frozenset(), reference.comparison()
        comparison.least_spread = spread
        rest = [index for index in indices if index not in done]
        run = partial(self.backend.outputs, candidate, reference.samples)
        accuracy = compare(reference, comparison, rest, run, self._repeats, until)
        if accuracy.holds and until != "end":
            self._passed = dict([*self._passed.items()][-_RESUMABLE:])
            self._passed[identity] = frozenset(indices), comparison
        self._cache.put(key, asdict(accuracy))
        return accuracy
