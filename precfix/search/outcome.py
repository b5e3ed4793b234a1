"""The value that a search returns, from which the result is written."""

from dataclasses import dataclass

from precfix.results import Trial
from precfix.search.evaluator import EngineEvaluator, Evaluator
from precfix.search.ladder import Ladder
from precfix.search.ladders import Ladders
from precfix.search.problem import Problem, Proposal


@dataclass(frozen=True)
class Finalist:
    """The result of climbing one ladder.

    Attributes:
        scaled: The plan with only the scales, and the FP32 layers that a fault requires.
        start: That plan with any rounded weights and INT8 ranges. It is the ladder's first rung.
        best: The fastest acceptable rung, or else the one with the least error.
    """

    scaled: Proposal
    start: Proposal
    best: Proposal


@dataclass(frozen=True)
class Outcome:
    """The chosen finalist, with the ladders and all the trials that led to it.

    `original` is the model as it was given.
    """

    original: Problem
    chosen: Finalist
    ladders: Ladders
    emulator: Evaluator
    engines: EngineEvaluator | None = None

    @property
    def best(self) -> Proposal:
        return self.chosen.best

    @property
    def evaluator(self) -> Evaluator:
        """The evaluator that gives the verdict."""
        return self.engines or self.emulator

    @property
    def ladder(self) -> Ladder:
        return self.ladders.of(self.chosen.start)

    def trial(self, proposal: Proposal) -> Trial | None:
        """Return the plan's trial on an engine, or else on the emulator."""
        return self.evaluator.trial(proposal) or self.emulator.trial(proposal)
