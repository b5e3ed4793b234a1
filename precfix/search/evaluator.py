"""Measure proposals on the emulator or as engines. Only engines have a latency."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from precfix.backends.base import EngineBackend
from precfix.backends.comparator import Comparator
from precfix.backends.cross_fit import cross_fitted
from precfix.errors import BackendError
from precfix.progress import Progress, Reason, Step
from precfix.results import Accuracy, Latency, Trial
from precfix.search.budget import Budget
from precfix.search.problem import Proposal
from precfix.storage.cache import Cache, digest

# How many more trials the progress bar allows for, since their number is not known beforehand.
_TRIALS_AHEAD = 3


class Evaluator:
    """Measures proposals on one back end. `trials` has what was measured, by fingerprint.

    Scoring on labelled images is slow. With labels, the scales are therefore chosen by a second
    evaluator, `screening`, which compares the output values on the samples.
    """

    def __init__(
        self,
        comparator: Comparator,
        budget: Budget,
        progress: Progress,
        screening: Comparator | None = None,
    ) -> None:
        self.comparator, self.budget, self.progress = comparator, budget, progress
        self.name, self.trials = comparator.backend.name, dict[str, Trial]()
        self.emulator = self
        self.screening: Evaluator = Evaluator(screening, budget, progress) if screening else self

    def explain(self, reason: str) -> None:
        self.progress(Reason(reason))

    def trial(self, proposal: Proposal) -> Trial | None:
        return self.trials.get(proposal.candidate.fingerprint)

    def measure(self, proposals: Sequence[Proposal]) -> None:
        for proposal in proposals:
            if not self.trial(proposal):
                self._announce(f"Emulating {proposal}")
                self._record(proposal, self.check(proposal))

    def accuracy(self, proposal: Proposal) -> Accuracy | None:
        """Measure a proposal, and return None if the budget allows no further build.

        A killed build is an error, because the search cannot go on without knowing the result.
        """
        self.measure([proposal])
        if (trial := self.trial(proposal)) and trial.accuracy.killed:
            raise BackendError(
                f"The search needs an engine that could not be built ({proposal}): "
                f"{trial.accuracy.failure}. Give it more memory or time, as with "
                "--parallel-builds 1, and run the same command again; finished work is kept."
            )
        return trial.accuracy if trial else None

    def measured(self, proposal: Proposal) -> Accuracy:
        """Return the accuracy of a proposal that has been measured already."""
        return self.trials[proposal.candidate.fingerprint].accuracy

    def has_margin(self, proposal: Proposal) -> bool:
        """Whether an earlier trial of the proposal has passed with margin."""
        return bool((trial := self.trial(proposal)) and trial.accuracy.holds)

    def check(self, proposal: Proposal, *, to_the_end: bool = False) -> Accuracy:
        """Run the samples and any labelled images. Unless `to_the_end`, stop at a failure."""
        candidate, twin = proposal.candidate, proposal.twin_candidate
        found = cross_fitted(self.comparator, self.emulator.comparator, candidate, twin, to_the_end)
        return self.comparator.scored(candidate, found, self.progress, to_the_end=to_the_end)

    def _announce(self, text: str) -> None:
        accepted = (trial for trial in self.trials.values() if trial.accuracy.holds)
        best = min(accepted, key=lambda trial: trial.estimated_cost, default=None)
        text += f" (best so far: {best.label})" if best else ""
        self.progress(Step(text, len(self.trials), len(self.trials) + _TRIALS_AHEAD))

    def _record(self, proposal: Proposal, accuracy: Accuracy) -> None:
        plan = proposal.plan
        trial = self.trials[proposal.candidate.fingerprint] = Trial(
            label=str(proposal),
            backend=self.name,
            accuracy=accuracy,
            fp32_nodes=len(plan.fp32_nodes),
            inserted_nodes=proposal.inserted_nodes,
            estimated_cost=proposal.time,
            int8_nodes=len(plan.int8),
        )
        outcome = f"the predicted 99th-percentile error is {accuracy.bound:.0%} of the limit"
        if score := accuracy.score:
            outcome = f"{score.name} goes from {score.reference:.2f} to {score.score:.2f}"
        outcome = accuracy.failure or outcome
        self.explain(f"{'Accepted' if accuracy.holds else 'Rejected'} {trial.label}: {outcome}")


class EngineEvaluator(Evaluator):
    """Builds, checks and times proposals as engines.

    It shares the budget of the emulator, `base`. `timed` is the index of the sample to time on.
    """

    def __init__(
        self,
        base: Evaluator,
        comparator: Comparator,
        backend: EngineBackend,
        cache: Cache,
        timed: int,
    ) -> None:
        super().__init__(comparator, base.budget, base.progress)
        self.emulator = base
        self.backend, self._cache, self._timed = backend, cache, timed

    def measure(self, proposals: Sequence[Proposal]) -> None:
        """Build and check as many proposals as the budget allows, in order and in parallel."""
        new = {p.candidate.fingerprint: p for p in reversed(proposals) if not self.trial(p)}
        waiting, width = [p for p in proposals if p in new.values()], self.backend.parallel_builds
        pool = ThreadPoolExecutor(width)

        def check(proposal: Proposal) -> Accuracy:
            self._announce(f"Building and running an engine: {proposal}")
            return self.check(proposal)

        try:
            for start in range(0, len(waiting), width):
                batch = list(filter(self._is_granted, waiting[start : start + width]))
                for proposal, accuracy in zip(batch, list(pool.map(check, batch)), strict=True):
                    self._record(proposal, accuracy)
                    if build := self.backend.built(proposal.candidate):
                        self._amend(proposal, build_seconds=build.seconds, engine_bytes=build.bytes)
                        self._amend(proposal, engine_types=build.types)
        finally:  # after Ctrl-C, waiting would mean waiting for a build
            pool.shutdown(wait=False, cancel_futures=True)

    def _is_granted(self, proposal: Proposal) -> bool:
        return bool(self.backend.built(proposal.candidate)) or self.budget.grants_build()

    def time(self, proposals: Sequence[Proposal]) -> None:
        """Time the engines that ran, in one job, so that their latencies are comparable."""
        ran = {p.candidate.fingerprint: p for p in proposals if self._has_run(p)}
        samples, engines = self.comparator.reference.samples, [p.candidate for p in ran.values()]
        key = digest("latency", [*map(self.backend.key, engines)], samples.digests[self._timed])
        if ran and (records := self._cache.get(key)) is None:
            self.progress(f"Timing {len(ran)} engines")
            latencies = self.backend.time(engines, samples, self._timed)
            records = [asdict(latency) if latency else None for latency in latencies]
            if all(records):
                self._cache.put(key, records)
        self.trials = {key: replace(trial, latency=None) for key, trial in self.trials.items()}
        for proposal, record in zip(ran.values(), records if ran else (), strict=True):
            self._amend(proposal, latency=record and Latency(**record))

    def layer_times(self, proposal: Proposal) -> Mapping[str, float]:
        """Return the milliseconds of each node that the engine's profile covers."""
        samples = self.comparator.reference.samples
        return (
            self.backend.layer_times(proposal.candidate, samples, self._timed)
            if self._has_run(proposal)
            else {}
        )

    def _has_run(self, proposal: Proposal) -> bool:
        return bool((trial := self.trial(proposal)) and trial.accuracy.samples)

    def _amend(self, proposal: Proposal, **values: object) -> None:
        key = proposal.candidate.fingerprint
        self.trials[key] = replace(self.trials[key], **values)  # type: ignore[arg-type]
