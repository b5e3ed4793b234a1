"""Compare the outputs of candidates with the FP32 reference, and cache the results."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from precfix import __version__
from precfix.backends.base import Backend, Candidate, Subject
from precfix.backends.determinism import DeterminismCheck
from precfix.backends.scoring import Scoring
from precfix.checks.comparison import Comparison
from precfix.checks.reference import Reference
from precfix.errors import CandidateError, KilledError
from precfix.progress import Progress
from precfix.results import BROKEN, Accuracy, MetricScore, OutputErrors, SampleError
from precfix.storage.cache import Cache, digest

# A check that may stop early does so at the first broken sample, or once any sample has failed and
# this many samples have run.
_ENOUGH_TO_REJECT = 8
# The number of earlier partial checks that are kept, so that a later check can continue them.
_RESUMABLE = 4


def compare(
    reference: Reference,
    comparison: Comparison,
    indices: Sequence[int],
    run: Callable[[Sequence[int]], Iterable[Mapping[str, Any]]],
    repeats: int,
    *,
    to_the_end: bool = True,
) -> Accuracy:
    """Run each sample `repeats` times, and compare the outputs with the reference.

    Unless `to_the_end` is set, stop as soon as the candidate has clearly failed.
    """
    runs = [index for index in indices for _ in range(repeats)]
    determinism = DeterminismCheck(repeats, reference.checks.tolerance)
    outputs = zip(runs, determinism.watch(run(runs) if runs else ()), strict=True)
    for done, (index, actual) in enumerate(outputs, 1):
        comparison.add(reference.samples.labels[index], reference.expected(index), actual)
        enough = done >= _ENOUGH_TO_REJECT * repeats
        if not to_the_end and comparison.worst > (1 if enough else BROKEN):
            break
    accuracy = comparison.result()
    if determinism.failure:
        return replace(accuracy, failure=determinism.failure, unstable=True)
    return accuracy


def _not_run(error: CandidateError) -> Accuracy:
    return Accuracy(None, None, 0, str(error), killed=isinstance(error, KilledError))


def _restored(record: dict[str, Any]) -> Accuracy:
    outputs = {name: OutputErrors(**each) for name, each in record["outputs"].items()}
    errors = tuple(SampleError(**each | {"rows": tuple(each["rows"])}) for each in record["errors"])
    metric = record["metric"] and MetricScore(**record["metric"])
    return replace(Accuracy(**record), outputs=outputs, errors=errors, metric=metric)


class Comparator:
    """Checks candidates on one back end, and caches their errors."""

    def __init__(
        self,
        backend: Backend,
        reference: Reference,
        cache: Cache,
        model: str,
        repeats: int = 1,
        scoring: Scoring | None = None,
        most_pictures: float = math.inf,
    ) -> None:
        """Set up the comparison of a back end's outputs with the reference.

        `model` identifies the reference model in cache keys. Each sample is run `repeats` times.
        With --labels, `scoring` also scores a candidate on up to `most_pictures` labelled images.
        """
        self._repeats, self.scoring, self._most_pictures = repeats, scoring, most_pictures
        self.backend, self.reference = backend, reference
        self._cache, self._model = cache, model
        # Partial checks, by candidate. A later check on more samples continues from these.
        self._partial_checks: dict[str, tuple[frozenset[int], Comparison]] = {}

    def check(
        self, candidate: Subject, indices: Sequence[int] | None = None, *, to_the_end: bool = True
    ) -> Accuracy:
        """Check a candidate on the given samples, or on all of them.

        A sample that is one step of a sequence is checked with its whole sequence. A candidate that
        cannot be built or run fails, but that is not cached, because the cause may be temporary.
        """
        samples = self.reference.samples
        indices = range(len(samples)) if indices is None else samples.whole(indices)
        try:
            return self._check(candidate, indices, to_the_end)
        except CandidateError as error:
            return _not_run(error)

    def scored(
        self, candidate: Subject, accuracy: Accuracy, progress: Progress, *, to_the_end: bool
    ) -> Accuracy:
        """Add the score on the labelled images, unless the samples already reject the candidate."""
        if not self.scoring or accuracy.broken or not (accuracy.holds or to_the_end):
            return accuracy
        try:
            return self.scoring.judged(
                accuracy,
                partial(self.backend.outputs, candidate),
                self.backend.key(candidate),
                progress,
                fitted_to=candidate.plan.fitted_to if isinstance(candidate, Candidate) else (),
                most_pictures=self._most_pictures,
                to_the_end=to_the_end,
            )
        except CandidateError as error:
            return _not_run(error)

    def _check(self, candidate: Subject, indices: Sequence[int], to_the_end: bool) -> Accuracy:
        reference, identity = self.reference, self.backend.key(candidate)
        samples, units = reference.samples, reference.split.counted
        inputs = [(i, samples.labels[i], samples.digests[i], units.get(i)) for i in indices]
        how = reference.checks.key, self._repeats, samples.state
        key = digest("errors", __version__, self._model, identity, inputs, *how)
        record = self._cache.get(key)
        if record and (record["samples"] == len(indices) or not to_the_end):
            return _restored(record)
        done, comparison = self._partial_checks.pop(identity, (None, None))
        if done is None or comparison is None or not done.issubset(indices):
            done, comparison = frozenset(), reference.comparison()
        rest = [index for index in indices if index not in done]
        run = partial(self.backend.outputs, candidate, samples)
        accuracy = compare(reference, comparison, rest, run, self._repeats, to_the_end=to_the_end)
        ran = frozenset(each.index for each in accuracy.errors)
        if (
            len(ran) < len(samples)
            and len(samples.whole(ran)) == len(ran)
            and not accuracy.unstable
        ):
            self._partial_checks = dict([*self._partial_checks.items()][-_RESUMABLE:])
            self._partial_checks[identity] = ran, comparison
        self._cache.put(key, asdict(accuracy))
        return accuracy
