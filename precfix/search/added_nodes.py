"""Decide where equalization is worth a node more, from a ladder that was climbed with none.

At a price of time for squared error, a product costs the lesser of two things: the time that it
loses in FP16, and the price of its error in INT8. A region takes the way of evening it out for
which its products and its added nodes cost least. The price is the one that uses up the error which
the ladder's trials have allowed.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from precfix.model.graph.model import Node
from precfix.model.graph.weights import Array
from precfix.repairs.int8.exponents import EqualizationOption
from precfix.search.emulated import Found
from precfix.search.evaluator import Evaluator
from precfix.search.ladder import Ladder
from precfix.search.problem import Proposal
from precfix.search.starts import accuracy_of
from precfix.targets.precision import Precision

# The model is searched again only if added nodes may save this part of the time.
_WORTH_A_SEARCH = 0.02
_LEAST_USED = 0.01  # of its limit, by a plan that a task check finds flawless
_PRICES = np.logspace(-3, 9, 241)  # in the whole model's time for all the error that is allowed


def worth_their_time(
    ways: Mapping[str, Sequence[EqualizationOption]],
    found: Found,
    ladder: Ladder,
    emulator: Evaluator,
) -> dict[str, EqualizationOption]:
    """Choose the regions that add nodes. In `found`, each has the first of its `ways`."""
    times, errors = _Times(found.start), _errors(found.start, ladder)
    allowed = _allowed(found.best, ladder, emulator) ** 2
    allowed -= ladder.error_of(found.start.without_int8) ** 2
    if allowed <= 0:
        return {}
    prices = _PRICES * times.whole / allowed

    def priced(products: Mapping[str, float], added: Sequence[Node] = ()) -> Array:
        """The time and the error at each price."""
        lost = np.array([*map(times.lost_in_fp16, products)])[:, None]
        error = np.array([*products.values()])[:, None]
        is_int8 = prices * error < lost
        time = (lost * ~is_int8).sum(axis=0) + sum(map(times.added_beside, added))
        return np.array([time, np.where(is_int8, error, 0).sum(axis=0)])

    before = after = priced(errors)
    chosen: dict[str, Array] = {}
    for name, (first, *others) in ways.items():
        # A product that could not be INT8, as behind a Concat of unlike scales, may now be.
        now = priced({k: errors.get(k, math.inf) for k in first.errors})
        # The ladder knows of errors that add up, and of clipping, so its shares may be larger.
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
    """The predicted error at which a plan would no longer be accepted."""
    accuracy, error = accuracy_of(best, emulator), ladder.error_of(best)
    used = min(1.0, max(accuracy.bound, accuracy.ratio, _LEAST_USED))
    return min([error / used, *(rung.error for rung in ladder.rungs if rung.error > error)])


def _errors(start: Proposal, ladder: Ladder) -> dict[str, float]:
    """The squared error from the operands of each group's first node, if the group is in INT8."""
    errors = {names[0]: 0.0 for names in start.planner.int8_groups.values()}
    for each, share in ladder.shares.values.items():
        if each.node in errors and each.cause.startswith("INT8"):
            errors[each.node] += share
    return errors


class _Times:
    """What single changes add to the estimated time of the start, which has all it can in INT8."""

    def __init__(self, start: Proposal) -> None:
        self._costs, self._groups = start.planner.costs, start.planner.int8_groups
        self.whole = sum(self._costs.in_fp16.values())
        self._of_edges = defaultdict[str, float](float)
        self._of_result = defaultdict[str, float](float)
        for maker, reader, quantizer in self._costs.conversions(stores_int8=start.stores_int8):
            self._of_result[maker] += quantizer
            for own, other in ((maker, reader), (reader, maker)):
                if other not in self._groups.get(own, ()):
                    self._of_edges[own] += quantizer if other in self._groups else -quantizer

    def lost_in_fp16(self, head: str) -> float:
        group = self._groups.get(head, (head,))
        return max(0.0, sum(self._gain(name) + self._of_edges[name] for name in group))

    def added_beside(self, node: Node) -> float:
        """An added node takes as long as the activation that it stands beside.

        It takes that activation out of its Conv's kernel, and so out of INT8. But a Clip's Relu
        stays there, and the Q behind it does the work of its Min.
        """
        own, gain = self._costs.in_fp16[node.name], self._gain(node.name)
        if node.name not in self._groups:
            return own
        return own - gain if node.op == "Clip" else own + gain + 2 * self._of_result[node.name]

    def _gain(self, name: str) -> float:
        return self._costs.in_fp16[name] - self._costs.node(name, Precision.INT8)
