"""Rewrite the masks, bounds and epsilons that do not fit the format at their exponents."""

import math
from collections.abc import Iterator

import numpy as np

from precfix.calibration.ranges import peak_of
from precfix.calibration.special_constants import Epsilon, MaskGroup, Use
from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import Node
from precfix.model.graph.operators import COMPARISONS
from precfix.plan import ConstantEdit, Plan
from precfix.repairs.scaling import Reads

# A mask uses at most this fraction of the range, so that adding a score cannot give -Inf.
_MASK_SHARE = 0.75
# The reciprocal of an epsilon uses at most this fraction of the range.
_RECIPROCAL_SHARE = 0.25


def constant_edits(stats: Statistics, plan: Plan, reads: Reads) -> tuple[ConstantEdit, ...]:
    """List the changes that make a plan's masks, bounds and epsilons fit its format."""
    editor = _Editor(stats, plan, reads)
    edits = {(edit.node, edit.input): edit for edit in editor.edits()}
    return tuple(edits.values())


class _Editor:
    def __init__(self, stats: Statistics, plan: Plan, reads: Reads) -> None:
        self._stats, self._model, self._plan, self._reads = stats, stats.model, plan, reads
        self._format = plan.format

    def edits(self) -> Iterator[ConstantEdit]:
        """Yield the edits. A later edit of the same operand replaces an earlier one."""
        for use in filter(self._is_reduced, self._stats.specials.bounds):
            limit = math.ldexp(self._format.largest, self._reads.get(use, 0))
            values = self._constant(use)
            if (
                self._model.nodes[use[0]].kind in COMPARISONS
            ):  # keep comparisons with Inf as they are
                values = values[np.isfinite(values)]
            if np.any(np.abs(values) > np.float64(limit)):
                yield ConstantEdit(*use, "bound", limit)
        for group in self._stats.specials.masks:
            yield from self._masks(group)
        for epsilon in self._stats.specials.epsilons:
            if (floor := self._floor(epsilon)) > epsilon.value:
                yield ConstantEdit(*epsilon.use, "epsilon", 2.0 ** math.ceil(math.log2(floor)))

    def _constant(self, use: Use) -> np.typing.NDArray[np.float64]:
        return self._model.weights[self._model.nodes[use[0]].inputs[use[1]]].array()

    def _is_reduced(self, use: Use) -> bool:
        return use[0] in self._stats.structure.rules and use[0] not in self._plan.pinned

    def _reduced_exponents(self, tensor: str) -> list[int]:
        """List the exponent of each copy of a tensor that is in reduced precision."""
        uses = [(node.name, index) for node, index in self._model.uses(tensor)]
        found = [self._reads.get(use, 0) for use in uses if self._is_reduced(use)]
        if self._is_reduced((self._model.producers[tensor].name, 0)):
            found.append(self._plan.exponents.get(tensor, 0))
        return found

    def _floor(self, epsilon: Epsilon) -> float:
        """Return the smallest epsilon with which a row of zeros gives neither 1/0 nor overflow."""
        floor = 0.0
        for tensor, (factor, power) in epsilon.chain.items():
            edge = self._format.smallest if power > 0 else self._format.largest * _RECIPROCAL_SHARE
            for exponent in self._reduced_exponents(tensor):
                floor = max(floor, (math.ldexp(edge, exponent) / abs(factor)) ** (1 / power))
        return floor

    def _masks(self, group: MaskGroup) -> Iterator[ConstantEdit]:
        room = self._format.largest * _MASK_SHARE
        limits = [
            math.ldexp(room, self._reads.get(use, 0)) for use in group.uses if self._is_reduced(use)
        ]
        for tensor, count in self._multiples(group).items():
            limits += [
                math.ldexp(room, e) / count for e in self._reduced_exponents(tensor) if count
            ]
        if not limits:
            return
        limit = 2.0 ** math.floor(math.log2(min(limits)))
        clamped = [use for use in group.uses if peak_of(self._constant(use)) > min(limits)]
        yield from (ConstantEdit(*use, "mask", limit) for use in clamped)
        for use in self._stats.specials.bounds if clamped else ():
            node = self._model.nodes[use[0]]
            tests_mask = node.kind in COMPARISONS and group.carriers.intersection(node.inputs)
            if tests_mask and peak_of(self._constant(use)) > limit:
                yield ConstantEdit(*use, "mask", limit if node.kind == "Equal" else limit / 2)

    def _multiples(self, group: MaskGroup) -> dict[str, float]:
        """Find the largest multiple of the mask's value in each tensor that carries the mask."""
        counts: dict[str, float] = {}
        uses = set(group.uses)
        for node in self._model.nodes.values():
            if group.carriers.intersection(node.outputs):
                held = [
                    1.0 if (node.name, index) in uses else counts.get(name, 0.0)
                    for index, name in enumerate(node.inputs)
                ]
                counts |= dict.fromkeys(node.outputs, self._combine(node, held))
        return counts

    def _combine(self, node: Node, held: list[float]) -> float:
        if node.kind in ("Add", "Sub", "Sum"):
            return sum(held)
        if node.kind not in ("Mul", "Div"):
            return max(held)
        other = node.inputs[held.index(min(held))]
        if other in self._model.weights:
            size = peak_of(self._model.weights[other].array())
        else:
            size = self._stats.ranges[other].peak if other in self._stats.ranges else 1.0
        return max(held) * (size or 1.0) ** (1 if node.kind == "Mul" else -1)
