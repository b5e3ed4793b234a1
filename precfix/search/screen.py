"""The search on the emulator, which yields the few finalists that are worth a build."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain

from precfix.repairs.planner import Planner
from precfix.repairs.solver import CARES, underflows
from precfix.results import Accuracy
from precfix.search.budget import BudgetEnded
from precfix.search.emulations import Emulations, Measured
from precfix.search.problem import Problem, Proposal
from precfix.search.spread import Groups, release_regions
from precfix.search.suspects import probes, ranked, tensor_errors

_HARDEST_SAMPLES = 2
# Within this many tolerances, an error is rounding that adds up rather than a fault that breaks.
_NEAR_MISS = 4.0
# Whatever the tolerance, a fault that breaks leaves a larger error than this.
_ROUNDING_AT_MOST = 0.1
_FEW_SUSPECTS, _EMULATIONS_A_PIN, _REGION_TRIALS = 24, 4, 16


class Screen(Emulations):
    last_suspects: Sequence[str] = ()

    def is_near(self, accuracy: Accuracy) -> bool:
        return (
            accuracy.passed or accuracy.error < _NEAR_MISS * self._judge.reference.checks.tolerance
        )

    def is_rounding(self, failure: Accuracy) -> bool:
        return self.is_near(failure) or failure.error < _ROUNDING_AT_MOST

    def is_spread(self, failure: Accuracy, problem: Problem) -> bool:
        """Whether a failure looks like the sum of small errors in many nodes."""
        return self.is_rounding(failure) and len(problem.seen.structure.rules) > 2 * _FEW_SUSPECTS

    def best(self, problem: Problem, *, scaled: bool = True, localise: bool = True) -> Measured:
        """The cheapest proposal that passes on all samples, or else the one that fails least.

        Without `localise`, only what the ranges show is repaired.
        """
        while True:
            proposal = self._search(problem, scaled, localise)
            searched = self._memo.get(proposal.candidate.fingerprint)
            if searched and not searched.passed and not localise:
                return Measured(proposal, searched)
            found = self.confirm(proposal)
            if found.accuracy.passed or not (searched and searched.passed):
                return found
            if not self._learn_from(found.accuracy):
                return found
            self._memo[proposal.candidate.fingerprint] = found.accuracy

    def suspects(self, proposal: Proposal, accuracy: Accuracy | None = None) -> list[str]:
        self._progress("Tracing where the error begins")
        samples, seen = self._judge.reference.samples, proposal.planner.seen
        label = accuracy and accuracy.failed_sample
        sample = samples.get(index := samples.labels.index(label) if label else self._steering[0])
        expected = probes(seen.model, sample) if index else seen.probes
        errors = tensor_errors(seen, expected, proposal.candidate, self._emulator, sample)
        self.last_suspects = order = ranked(seen.model, errors)
        return order

    def _search(self, problem: Problem, scaled: bool, localise: bool) -> Proposal:
        tried: list[Measured] = []
        proposals = self._proposals(problem, scaled)
        fallback = next(proposals)
        with suppress(BudgetEnded):
            for proposal in chain([fallback], proposals):
                tried.append(found := Measured(proposal, self.check(proposal)))
                if self._suffices(found):
                    break
        if passing := [found for found in tried if found.accuracy.passed]:
            shrunk = [self._shrink(problem, f.proposal, f.proposal.pinned) for f in passing]
            return min(shrunk, key=self._rank)
        start = _most_promising(tried) if tried else None
        if not (localise and problem.allows("pin")):
            return start.proposal if start else fallback
        if start is None:
            return self._shrink(problem, fallback, list(problem.seen.model.nodes))
        order = self.suspects(start.proposal, start.accuracy)
        if few := self._first_suspects(problem, start, order):
            order = few
        else:
            rough = self._by_depth(problem, start.proposal) or self._regions(
                problem, start.proposal
            )
            shrinking = _EMULATIONS_A_PIN * len(rough.pins)
            if not self._budget.affords(shrinking, rough.cost.multiply_adds):
                self._budget.ended = True
                return rough
            order = [name for name in order if name in rough.pins]
        pinned = self._shrink(problem, start.proposal, order)
        return min([pinned, *self._variations(problem, pinned, tried, order)], key=self._rank)

    def _first_suspects(self, problem: Problem, start: Measured, order: list[str]) -> list[str]:
        """A short head of the ranking that repairs the model with room to spare, if any does."""
        suspects = list(filter(set(problem.pinnable).__contains__, order))
        if len(suspects) <= 2 * _FEW_SUSPECTS:
            return order
        counts = (1,) if self.is_near(start.accuracy) else (1, 4, 16)
        required = problem.required_pins(start.proposal.planner)
        with suppress(BudgetEnded):
            for few in (suspects[: count * _FEW_SUSPECTS] for count in counts):
                trial = start.proposal.pinning(few, required)
                if self._suffices(Measured(trial, self.check(trial))):
                    return few
        return []

    def _by_depth(self, problem: Problem, proposal: Proposal) -> Proposal | None:
        """The shortest way in that leaves room, or else the most accurate of those that pass."""
        required, tried = problem.required_pins(proposal.planner), list[Proposal]()

        def suffices(names: Iterable[str]) -> bool:
            tried.append(trial := proposal.pinning(names, required))
            return self._is_enough(trial, self._steering)

        # A trial that fails ends at its first bad sample, so a short way is tried first.
        groups = Groups(problem.seen.model, problem.pinnable)
        if names := groups.shallowest(suffices, round(math.sqrt(groups.half_depth))):
            return proposal.pinning(names, required)
        passing = list[Proposal]()
        with suppress(BudgetEnded):
            passing.extend(trial for trial in tried if self.check(trial).passed)
        return min(passing, key=lambda trial: self.check(trial).error, default=None)

    def _regions(self, problem: Problem, proposal: Proposal) -> Proposal:
        """Most trials pass, so they run on the hardest samples alone, and only the last on all."""
        required = problem.required_pins(proposal.planner)
        stages = [proposal.pinning(problem.pinnable, required)]

        def suffices(names: Iterable[str]) -> bool:
            trial = proposal.pinning(names, required)
            if enough := self._is_enough(trial, self._steering[:_HARDEST_SAMPLES]):
                stages.append(trial)
            return enough

        release_regions(problem.pinnable, proposal.cost.by_node, suffices, _REGION_TRIALS)
        with suppress(BudgetEnded):
            return next((s for s in stages[:0:-1] if self._has_room(self.check(s))), stages[0])
        return stages[0]

    def _proposals(self, problem: Problem, scaled: bool) -> Iterator[Proposal]:
        """Ever more careful scalings, then none at all."""
        seen: list[Planner] = []
        for care in (*CARES, None) if scaled and problem.allows("scale") else (None,):
            if care and seen and not underflows(problem.seen, seen[-1].solution):
                continue
            if care:
                self._progress(f"Solving for scales ({care.name})")
            planner = problem.planner(care)
            if all(planner.solution != other.solution for other in seen):
                seen.append(planner)
                scales = care and planner.solution.exponents
                yield problem.propose(
                    f"{care.name} scales" if care and scales else "unscaled", planner
                )

    def _variations(
        self, problem: Problem, pinned: Proposal, tried: Sequence[Measured], order: list[str]
    ) -> Iterator[Proposal]:
        """Other scales may need fewer of the pins that were found, or fewer Muls around them."""
        planners = [f.proposal for f in tried if f.proposal.planner is not pinned.planner]
        if pinned.cost.inserted:
            planners.append(
                problem.propose("scales around pins", problem.planner(CARES[0], pinned.pins))
            )
        with suppress(BudgetEnded):
            for other in planners:
                required = problem.required_pins(other.planner)
                other = other.with_pins({**pinned.pins, **other.pins})
                if len(required) <= len(pinned.pins) and self.check(other).passed:
                    yield self._shrink(
                        problem, other, [name for name in order if name in other.pins]
                    )

    def _shrink(self, problem: Problem, proposal: Proposal, suspects: list[str]) -> Proposal:
        shrunk = problem.shrink(
            proposal, suspects, lambda trial: self.check(trial).passed, "emulator", "rounding"
        )
        with suppress(BudgetEnded):
            self.check(shrunk)
        return shrunk

    def _rank(self, proposal: Proposal) -> tuple[bool, int, int, bool, int]:
        """The emulator has no latency, so FP32 nodes, which can block fusion, count first."""
        accuracy, cost = self._memo.get(proposal.candidate.fingerprint), proposal.cost
        failed = accuracy is not None and not accuracy.passed
        tight = accuracy is None or not self._is_comfortable(Measured(proposal, accuracy))
        return failed, cost.heavy_fp32, cost.fp32_nodes, tight, cost.inserted


def _most_promising(tried: Sequence[Measured]) -> Measured:
    """The first, which changes least, unless a later one has less than half its error."""
    best = tried[0]
    for other in tried[1:]:
        if other.accuracy.error < best.accuracy.error / 2:
            best = other
    return best
