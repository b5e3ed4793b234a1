"""Decide where equalization is worth an added node, from a ladder that was climbed without any.

A price converts squared error into time. At a given price, a Conv or GEMM layer costs the smaller
of the time that it loses in FP16 and the price of its error in INT8. Each region takes the
equalization option for which its layers and its added nodes cost least. The price is chosen so that
the plan uses up the error which the ladder's trials have shown to be acceptable.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from precfix.model.graph.model import Node
from precfix.model.graph.weights import Array
from precfix.repairs.int8.exponents import EqualizationOption
from precfix.search.evaluator import Evaluator
from precfix.search.ladder import Ladder
from precfix.search.outcome import Finalist
from precfix.search.problem import Proposal
from precfix.targets.precision import Precision

# The model is searched again only if added nodes may save this fraction of the time.
_WORTH_A_SEARCH = 0.02
_LEAST_USED = 0.01  # the share of its limit that is assumed for a plan with no measured error
_PRICES = np.logspace(-3, 9, 241)  # unit: the model's time per allowed squared error


def worth_their_time(
    ways: Mapping[str, Sequence[EqualizationOption]],
    finalist: Finalist,
    ladder: Ladder,
    emulator: Evaluator,
) -> dict[str, EqualizationOption]:
    """Choose the regions that add nodes. In `finalist`, each has the first of its `ways`."""
    times, errors = _Times(finalist.start), _errors(finalist.start, ladder)
    allowed = _allowed(finalist.best, ladder, emulator) ** 2
    allowed -= ladder.error_of(finalist.start.without_int8) ** 2
    if allowed <= 0:
        return {}
    prices = _PRICES * times.whole / allowed

    def priced(products: Mapping[str, float], added: Sequence[Node] = ()) -> Array:
        """Return the time and the error at each price."""
        lost = np.array([*map(times.lost_in_fp16, products)])[:, None]
        error = np.array([*products.values()])[:, None]
        is_int8 = prices * error < lost
        time = (lost * ~is_int8).sum(axis=0) + sum(map(times.added_beside, added))
        return np.array([time, np.where(is_int8, error, 0).sum(axis=0)])

    before = after = priced(errors)
    chosen: dict[str, Array] = {}
    for name, (first, *others) in ways.items():
        # A layer that could not be INT8, such as one after a Concat of unequal scales, now may be.
        now = priced({k: errors.get(k, math.inf) for k in first.errors})
        # The ladder's shares include correlated errors and clipping, so they may be larger.
        excess = {k: max(1, errors.get(k, 0) / v) if v else 1 for k, v in first.errors.items()}
        then = (priced({k: v * excess[k] for k, v in x.errors.items()}, x.beside) for x in others)
        options = np.array([now, *then])
        chosen[name] = (options[:, 0] + prices * options[:, 1]).argmin(axis=0)
        after = after + np.take_along_axis(options, chosen[name][None, None], 0)[0] - now
    old, new = (np.where(error <= allowed, time, np.inf) for time, error in (before, after))
    if not old.min() - new.min() > _WORTH_A_SEARCH * times.whole:
        return {}
    return {name: ways[name][way] for name, each in chosen.items() if (way := each[new.argmin()])}


def absolute_time(proposal: Proposal) -> float:
    """Estimate the time in units that are the same for each form of a model."""
    return proposal.time * sum(proposal.planner.costs.in_fp16.values())


def _allowed(best: Proposal, ladder: Ladder, emulator: Evaluator) -> float:
    """Return the predicted error at which a plan would no longer be accepted."""
    accuracy, error = emulator.measured(best), ladder.error_of(best)
    used = min(1.0, max(accuracy.bound, accuracy.ratio, _LEAST_USED))
    return min([error / used, *(rung.error for rung in ladder.rungs if rung.error > error)])


def _errors(start: Proposal, ladder: Ladder) -> dict[str, float]:
    """Return the squared error that quantizing each group's operands causes."""
    errors = {names[0]: 0.0 for names in start.planner.int8_groups.values()}
    for each, share in ladder.shares.values.items():
        if each.node in errors and each.cause.startswith("INT8"):
            errors[each.node] += share
    return errors


class _Times:
    """Estimates how single changes affect the time of a start that is entirely in INT8."""

    def __init__(self, start: Proposal) -> None:
        self._costs, self._groups = start.planner.costs, start.planner.int8_groups
        self.whole = sum(self._costs.in_fp16.values())
        self._of_edges = defaultdict[str, float](float)
        self._of_result = defaultdict[str, float](float)
        for change in self._costs.conversions(stores_int8=start.stores_int8):
            self._of_result[change.maker] += change.narrowing + change.widening
            for own, other in ((change.maker, change.reader), (change.reader, change.maker)):
                if other not in self._groups.get(own, ()):
                    rest = self._groups.keys() & {other}
                    self._of_edges[own] += change.time(rest) - change.time({own, *rest})

    def lost_in_fp16(self, head: str) -> float:
        group = self._groups.get(head, (head,))
        return max(0.0, sum(self._gain(name) + self._of_edges[name] for name in group))

    def added_beside(self, node: Node) -> float:
        """Return the time that a node adds when it is inserted next to an activation.

        It takes as long as the activation, and it prevents the activation's fusion into the INT8
        Conv. For a Clip, the Relu part stays fused, and the following Q applies the upper bound.
        """
        own, gain = self._costs.in_fp16[node.name], self._gain(node.name)
        if node.name not in self._groups:
            return own
        return own - gain if node.op == "Clip" else own + gain + self._of_result[node.name]

    def _gain(self, name: str) -> float:
        return self._costs.in_fp16[name] - self._costs.node(name, Precision.INT8)
