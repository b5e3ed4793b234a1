"""Run the error model for a start, and keep the ladder that its shares give."""

from functools import partial

from precfix.search.evaluator import Evaluator
from precfix.search.ladder import Ladder, build_ladder
from precfix.search.problem import Proposal
from precfix.sensitivity.error_model import WeightedSample, take_shares


class Ladders:
    """Builds each start's ladder when it is first needed."""

    def __init__(self, emulator: Evaluator) -> None:
        self._emulator, self._built = emulator, dict[Proposal, Ladder]()

    def of(self, start: Proposal) -> Ladder:
        if start not in self._built:
            self._built[start] = self._build(start)
        return self._built[start]

    def without_compensation(self, rounded: Proposal, scaled: Proposal) -> None:
        """Give `scaled` its ladder from the shares that were taken with rounded weights."""
        self._built[scaled] = build_ladder(scaled, self.of(rounded).shares.before_compensation)

    def _build(self, start: Proposal) -> Ladder:
        """Take the shares, from the hardest samples first, since they best predict failures."""
        emulator, stats = self._emulator, start.planner.stats
        reference, trial = emulator.comparator.reference, emulator.trial(start)
        ratios = {each.index: each.ratio for each in trial.accuracy.errors} if trial else {}
        indices = sorted(reference.split.distinct, key=lambda index: -ratios.get(index, 0.0))

        def weighted(index: int) -> WeightedSample:
            weights = reference.checks.weights(reference.outputs.get(index))
            return reference.samples.get(index), weights

        samples = [partial(weighted, index) for index in indices]
        names = stats.model.graph.outputs
        judged = [name for name in names if name in reference.checks.judged] or names
        values = sum(each.size for each in stats.ranges.values())
        plan = (
            start.plan if start.plan.device == start.planner.base.device else start.planner.plan({})
        )
        shares = take_shares(
            stats.structure,
            plan,
            start.problem.base.rounded_weights,
            judged,
            samples,
            values,
            emulator.progress,
        )
        return build_ladder(start, shares)
