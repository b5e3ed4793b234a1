"""What a search leaves behind, from which the result is written."""

from dataclasses import dataclass

from precfix.results import Trial
from precfix.search.emulated import Found, Ladders
from precfix.search.evaluator import EngineEvaluator, Evaluator
from precfix.search.ladder import Ladder
from precfix.search.problem import Problem, Proposal


@dataclass(frozen=True)
class Outcome:
    """`original` is the model as it was given. `has_evidence` is False for made-up inputs."""

    original: Problem
    found: Found
    ladders: Ladders
    emulator: Evaluator
    engines: EngineEvaluator | None = None
    has_evidence: bool = True

    @property
    def best(self) -> Proposal:
        return self.found.best

    @property
    def evaluator(self) -> Evaluator:
        """The one that gives the verdict."""
        return self.engines or self.emulator

    @property
    def ladder(self) -> Ladder:
        return self.ladders.of(self.found.start)

    def trial(self, proposal: Proposal) -> Trial | None:
        """An engine's trial, or else the emulator's."""
        return self.evaluator.trial(proposal) or self.emulator.trial(proposal)
