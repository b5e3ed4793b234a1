"""The search on real engines, which have the last word on accuracy and the only one on speed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict

from precfix.backends.base import Build, EngineBackend
from precfix.cache import Cache, digest
from precfix.errors import CandidateError
from precfix.progress import Progress
from precfix.results import Accuracy, Latency
from precfix.search.budget import Budget, BudgetEnded
from precfix.search.emulations import Measured, describe
from precfix.search.judge import ROOMY, Judge, has_room, unmeasured
from precfix.search.problem import Proposal

# Differences below these are not told from noise, however steady one run's timings are.
_NOISE_SHARE, _NOISE_MS = 0.01, 0.002


class Contest:
    def __init__(
        self, judge: Judge, backend: EngineBackend, cache: Cache, budget: Budget, progress: Progress
    ) -> None:
        self._judge, self._backend, self._cache = judge, backend, cache
        self._budget, self._progress = budget, progress
        self._everything = range(len(judge.reference.samples))
        self.searched = False  # whether all samples have steered a search here
        self.history: dict[str, Measured] = {}
        self.builds: dict[str, Build] = {}
        self.latencies: dict[str, Latency] = {}

    def accuracy(self, proposal: Proposal) -> Accuracy | None:
        found = self.history.get(proposal.candidate.fingerprint)
        return found.accuracy if found else None

    def latency(self, proposal: Proposal) -> Latency | None:
        return self.latencies.get(proposal.candidate.fingerprint)

    def measure(self, proposals: Sequence[Proposal]) -> None:
        """Build and check, side by side, as many as the budget allows. Earlier ones come first."""
        new: dict[str, Proposal] = {}
        with suppress(BudgetEnded):
            for proposal in proposals:
                key = proposal.candidate.fingerprint
                if key not in self.history and key not in new:
                    if not self._backend.built(proposal.candidate):
                        self._budget.spend_build()
                    new[key] = proposal
        pool = ThreadPoolExecutor(self._backend.parallel_builds)
        try:
            late = [index >= self._backend.parallel_builds for index in range(len(new))]
            results = list(pool.map(self._measure, new.values(), late))
        finally:  # after Ctrl-C, waiting would mean waiting for a build
            pool.shutdown(wait=False, cancel_futures=True)
        self.history |= {key: found for key, found in zip(new, results, strict=True) if found}

    def _measure(self, proposal: Proposal, late: bool) -> Measured | None:
        candidate = proposal.candidate
        if late and not self._budget.has_time and not self._backend.built(candidate):
            self._budget.refund_build()
            return None
        self._progress(f"Building and running an engine: {describe(proposal)}")
        try:
            self.builds[candidate.fingerprint] = self._backend.build(candidate)
        except CandidateError as error:
            return Measured(proposal, unmeasured(error))
        return Measured(proposal, self._judge.check(candidate, self._everything, thorough=True))

    def passes(self, proposal: Proposal) -> bool:
        self.searched = True
        self.measure([proposal])
        if (accuracy := self.accuracy(proposal)) is None:
            raise BudgetEnded
        return accuracy.passed

    def forgo_minimality(self) -> None:
        """Record that a search on all samples stops short, to save builds."""
        self.searched = self._budget.ended = True

    def has_passed(self, proposal: Proposal) -> bool:
        """Unlike `passes`, this builds nothing."""
        accuracy = self.accuracy(proposal)
        return accuracy is not None and accuracy.passed

    def has_room(self, proposal: Proposal, share: float = ROOMY) -> bool:
        return has_room(self.accuracy(proposal), self._judge.reference.checks.tolerance, share)

    def least_wrong(self, proposals: Sequence[Proposal]) -> Proposal:
        """At least one of them must have been measured."""
        measured = [(p, accuracy) for p in proposals if (accuracy := self.accuracy(p))]
        return min(measured, key=lambda entry: (not entry[1].samples, entry[1].error))[0]

    def time(self, proposals: Sequence[Proposal], sample: int) -> None:
        """Time the engines that ran, in one job, so that their times compare."""
        ran = {
            proposal.candidate.fingerprint: proposal.candidate
            for proposal in proposals
            if (accuracy := self.accuracy(proposal)) and accuracy.samples
        }
        samples = self._judge.reference.samples
        engines = [(self._backend.key(c), self.builds[key].seconds) for key, c in ran.items()]
        key = digest("latency", engines, samples.digests[sample])
        if ran and (records := self._cache.get(key)) is None:
            self._progress(f"Timing {len(ran)} engines")
            records = [asdict(t) for t in self._backend.time(list(ran.values()), samples, sample)]
            self._cache.put(key, records)
        if ran:
            self.latencies = {k: Latency(**record) for k, record in zip(ran, records, strict=True)}

    def keeps_pace(self, proposal: Proposal, other: Proposal, sample: int) -> bool:
        """Whether both engines ran, and the first is no slower beyond noise."""
        self.time([proposal, other], sample)
        ours, theirs = self.latency(proposal), self.latency(other)
        return bool(ours and theirs and not slower(ours, theirs))

    def fastest(self, passing: Sequence[Proposal]) -> Proposal:
        """Within timing noise of the fastest, the fewest FP32 nodes win, then room for error."""
        timed = [(proposal, self.latencies[proposal.candidate.fingerprint]) for proposal in passing]
        best = min((latency for _, latency in timed), key=lambda latency: latency.median_ms)
        level = [proposal for proposal, latency in timed if not slower(latency, best)]
        return min(level, key=lambda p: (p.cost.fp32_nodes, not self.has_room(p)))


def slower(latency: Latency, other: Latency) -> bool:
    """Whether the difference is beyond timing noise."""
    spread = (latency.spread_ms + other.spread_ms) / 2
    return latency.median_ms - other.median_ms > max(
        spread, _NOISE_SHARE * other.median_ms, _NOISE_MS
    )
