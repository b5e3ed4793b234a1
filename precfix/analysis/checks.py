"""What counts as correct for one model under the user's options."""

from precfix.analysis.metrics import Comparison
from precfix.graph.model import Model
from precfix.options import Options


class Checks:
    def __init__(self, model: Model, options: Options) -> None:
        self.tolerance = options.tolerance

    @property
    def key(self) -> object:
        """Differs, in its repr, between any two checks that could give different verdicts."""
        return self.tolerance

    def comparison(self) -> Comparison:
        return Comparison(self.tolerance)
