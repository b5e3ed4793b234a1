"""Measure proposals on the emulator: on the few samples that steer a search, and at last on all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from precfix.backends.emulator import Emulator
from precfix.progress import Progress
from precfix.results import Accuracy
from precfix.search.budget import Budget
from precfix.search.judge import COMFORTABLE, Judge, has_room
from precfix.search.problem import Proposal

# The search begins on at most this many samples. A sample that fails the final check joins them.
_SEARCH_SAMPLES = 6


@dataclass(frozen=True)
class Measured:
    proposal: Proposal
    accuracy: Accuracy


class Emulations:
    def __init__(
        self, judge: Judge, emulator: Emulator, budget: Budget, progress: Progress
    ) -> None:
        self._judge, self._emulator = judge, emulator
        self._budget, self._progress = budget, progress
        count = len(judge.reference.samples)
        used = min(_SEARCH_SAMPLES, count - max(count // 4, count > 1))
        self._steering = sorted({round(i * (count - 1) / used) for i in range(used)})
        self._everything = range(count)
        self._memo: dict[str, Accuracy] = {}
        self.history: dict[str, Measured] = {}

    @property
    def held_out(self) -> int:
        return len(self._everything) - len(self._steering)

    def check(self, proposal: Proposal) -> Accuracy:
        """Measure on the samples that steer the search."""
        key = proposal.candidate.fingerprint
        if key not in self._memo:
            self._memo[key] = self._emulate(proposal, self._steering)
        return self._memo[key]

    def _is_enough(self, proposal: Proposal, indices: Sequence[int]) -> bool:
        """Whether it passes with room to spare. A sample that leaves none ends the trial."""
        limit = COMFORTABLE * self._judge.reference.checks.tolerance
        accuracy = self._emulate(proposal, indices, limit)
        if accuracy.samples == len(self._steering) or accuracy.failed_sample:
            self._memo[proposal.candidate.fingerprint] = accuracy
        return self._suffices(Measured(proposal, accuracy))

    def _emulate(
        self, proposal: Proposal, indices: Sequence[int], limit: float = math.inf
    ) -> Accuracy:
        self._budget.spend_emulation(proposal.cost.multiply_adds)
        self._progress(f"Emulating candidate {len(self.history) + 1}: {describe(proposal)}")
        accuracy = self._judge.check(proposal.candidate, indices, thorough=False, limit=limit)
        self.history[proposal.candidate.fingerprint] = Measured(proposal, accuracy)
        labels, failed = self._judge.reference.samples.labels, accuracy.failed_sample
        self._steering.sort(key=lambda index: labels[index] != failed)  # it will fail again
        return accuracy

    def confirm(self, proposal: Proposal) -> Measured:
        """Measure on all samples. No budget applies, since nothing unverified is returned."""
        self._progress(f"Checking on all samples: {describe(proposal)}")
        accuracy = self._judge.check(proposal.candidate, self._everything, thorough=True)
        self.history[proposal.candidate.fingerprint] = found = Measured(proposal, accuracy)
        return found

    def glance(self, proposal: Proposal) -> Accuracy:
        """Measure a baseline, outside the budget and only as far as its first failure."""
        key = proposal.candidate.fingerprint
        if key not in self.history:
            self._progress(f"Emulating {proposal.label}")
            accuracy = self._judge.check(proposal.candidate, self._steering, thorough=False)
            self.history[key] = Measured(proposal, accuracy)
        return self.history[key].accuracy

    def _learn_from(self, failure: Accuracy) -> bool:
        """Let the sample that failed steer the search. False means that it does already."""
        labels = self._judge.reference.samples.labels
        failed = [i for i in self._everything if failure.failed_sample in (None, labels[i])]
        if not (new := [index for index in failed if index not in self._steering]):
            return False
        self._steering = new + self._steering
        self._memo = {key: known for key, known in self._memo.items() if not known.passed}
        return True

    def _suffices(self, found: Measured) -> bool:
        return found.accuracy.passed and self._is_comfortable(found)

    def _is_comfortable(self, found: Measured) -> bool:
        tolerance = self._judge.reference.checks.tolerance
        untouched = not found.proposal.planner.solution.exponents and not found.proposal.pins
        return untouched or found.accuracy.error <= COMFORTABLE * tolerance

    def _has_room(self, accuracy: Accuracy) -> bool:
        return has_room(accuracy, self._judge.reference.checks.tolerance)


def describe(proposal: Proposal) -> str:
    if proposal.label == "FP32":
        return proposal.label
    counts = (
        (len(proposal.pins), "in FP32"),
        (len(proposal.candidate.plan.split_products), "split"),
        (len(proposal.moved), "moved to the GPU"),
    )
    return ", ".join([proposal.label, *(f"{count} {where}" for count, where in counts if count)])
