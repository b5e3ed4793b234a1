"""Find the nodes that need FP32 even if no sample shows an error.

Rounding before a Floor or an index breaks only some inputs. An integer loses precision only once it
is large. A sentinel value, such as 1e9 for "not found", reaches the output only on some inputs.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np

from precfix.calibration.integers import integer_bounds
from precfix.calibration.ranges import Ranges
from precfix.calibration.special_constants import SpecialConstants, mask_value
from precfix.checks.decisions import NMS
from precfix.model.graph.flow import BOUNDED, SELECTING, flow_of
from precfix.model.graph.model import SHAPE_READERS, Node
from precfix.model.graph.operators import COMPARISONS, COMPUTE_BOUND, MOVEMENT
from precfix.model.graph.weights import Weight, numpy_type
from precfix.model.precision.structure import Structure

_STEPS = frozenset({"Floor", "Ceil", "Round", "Mod"})
# These operators distinguish values that differ by 1, however large the values are.
_ABSOLUTE = COMPARISONS | {"Sin", "Cos", "Tan", NMS}
_ARITHMETIC = SELECTING | {"Add", "Sub", "Sum", "Neg", "Abs", "Mul", "Div", "MatMul", "Einsum"}
# If rounding changes this many results of a step function in each sample, the accuracy check
# already sees the effect.
_VISIBLE_FLIPS = 16

_Finding = tuple[Iterable[str], str]


def exact_nodes(
    structure: Structure, ranges: Ranges, specials: SpecialConstants, flags: Collection[str]
) -> dict[str, str]:
    """Map each node that needs FP32 to the reason, in the graph's order."""
    finder, found = _Finder(structure, ranges, specials, flags), dict[str, str]()
    for node in structure.model.nodes.values():
        for names, reason in finder.findings(node):
            found = dict.fromkeys(names, reason) | found if names else found
    return {name: found[name] for name in structure.rules if name in found}


class _Finder:
    def __init__(
        self,
        structure: Structure,
        ranges: Ranges,
        specials: SpecialConstants,
        flags: Collection[str],
    ) -> None:
        self._model, self._format, self._ranges = structure.model, structure.target, ranges
        model, bounds = self._model, integer_bounds(structure.model, flags)
        self._small = {k for k, bound in bounds.items() if bound <= self._format.whole_numbers}
        masks = {name for group in specials.masks for name in group.carriers}
        large = {
            name for name in bounds.keys() - self._small - masks if name in model.producers
        } & ranges.keys()
        self._holding = self._spread(large, MOVEMENT | {"Cast"})
        self._from_large = self._spread(large, _ARITHMETIC)

    def _spread(self, tensors: set[str], through: Collection[str]) -> set[str]:
        reached = set(tensors)
        for node in self._model.nodes.values():
            if node.kind in through and not reached.isdisjoint(node.inputs):
                reached.update(filter(self._model.is_float, node.outputs))
        return reached

    def _before(self, tensors: Iterable[str], within: Callable[[str], bool]) -> dict[str, Node]:
        """Return the nodes that compute these tensors, through float tensors that are `within`."""
        found, pending = dict[str, Node](), list(tensors)
        while pending:
            node = self._model.producers.get(name := pending.pop())
            if node and node.name not in found and self._model.is_float(name) and within(name):
                found[node.name] = node
                pending += () if node.kind in SHAPE_READERS else node.operands
        return found

    def findings(self, node: Node) -> Iterator[_Finding]:
        label, largest = self._format.label, self._format.whole_numbers
        limit = f"{label} represents integers exactly only up to {largest:.0f}"
        if self._is_step(node):
            reason = f"a rounding error can cross an integer boundary in '{node.name}'"
            yield self._before_step(node), reason
        if node.kind in _ABSOLUTE and (path := self._before(node.inputs, self._is_from_large)):
            yield [*path, node.name], f"{limit}, and larger ones can reach '{node.name}'"
        for name in self._holding.intersection(node.outputs, self._model.graph.outputs):
            path = self._before([name], lambda n: n in self._holding or n in self._from_large)
            yield path, f"{limit}, and larger ones can reach the output '{name}'"
        if node.kind == "Log":
            yield self._complement(node), f"1 - p can round to 0 before the Log '{node.name}'"
        for index, name in enumerate(node.inputs):
            if name in self._model.weights and self._model.is_float(name):
                yield self._sentinel(node, index), f"the constant '{name}' can reach an output"

    def _is_from_large(self, tensor: str) -> bool:
        return tensor in self._from_large

    def _is_step(self, node: Node) -> bool:
        if not node.inputs or not self._model.is_float(node.inputs[0]):
            return False
        dtype = self._model.dtype(node.outputs[0])
        truncates = node.kind == "Cast" and dtype and numpy_type(dtype).kind in "iu"
        return bool(truncates) or node.kind in _STEPS

    def _before_step(self, node: Node) -> list[str]:
        """Return a step function, such as Floor, and all nodes that compute its input.

        Return nothing if that includes Conv or GEMM layers and the samples would show the error.
        """
        if self._small.issuperset(node.inputs):
            return []
        cone = self._before(node.inputs, lambda name: name not in self._small)
        seen = self._ranges.get(node.inputs[0])
        if seen and seen.peak and any(other.kind in COMPUTE_BOUND for other in cone.values()):
            chance = min(1.0, seen.typical / self._format.whole_numbers / 4)
            if seen.size * chance >= _VISIBLE_FLIPS:
                return []
        return [*cone, node.name]

    def _complement(self, node: Node) -> list[str]:
        """Return the nodes from a probability p to Log(1 - p), which fails if p rounds to 1."""
        model, passing = self._model, SELECTING | {"Add", "Sub", "Div"}

        def passes(tensor: str) -> bool:
            return model.producers[tensor].kind in passing | {"Sigmoid", "Softmax"}

        path, pending = dict[str, Node](), list(node.inputs)
        while pending:
            maker = model.producers.get(name := pending.pop())
            if maker and maker.name not in path and model.is_float(name) and passes(name):
                path[maker.name] = maker
                pending += maker.inputs if maker.kind in passing else ()
        subtracts = any(n.kind == "Sub" and model.scalar(n.inputs[0]) == 1 for n in path.values())
        saturates = any(other.kind not in passing for other in path.values())
        return [*path, node.name] if subtracts and saturates else []

    def _sentinel(self, node: Node, index: int) -> list[str]:
        """Return the nodes that carry a large constant to where its exact value matters.

        A constant that is used in arithmetic, and whose effect the samples show, is treated like
        any other factor.
        """
        model, is_bound = self._model, node.kind in BOUNDED
        value = (
            None
            if node.kind in COMPUTE_BOUND or is_bound
            else mask_value(model, node.inputs[index])
        )
        if not value or not math.isfinite(value):
            return []
        stored = Weight.of(np.array(value, np.float32)).cast(self._format.onnx_type).array()
        flow = flow_of(model, node, index, negative=value < 0)
        if flow is None or float(stored) == value:
            return []
        path = self._before(flow.ends, flow.carriers.__contains__)
        seen = self._ranges.get(node.outputs[0])
        hidden = math.isinf(float(stored)) and not (seen and seen.raw_peak > self._format.largest)
        selected = all(other.kind in SELECTING for other in path.values())
        shown = selected and not flow.ends.isdisjoint(model.graph.outputs)
        return list(path) if shown or (hidden and self._is_switched(node, index)) else []

    def _is_switched(self, node: Node, index: int) -> bool:
        """Whether the constant is selected, or multiplied by a tensor that can only be a mask."""
        if node.kind != "Mul":
            return node.kind in SELECTING
        other = node.inputs[1 - index]
        return other in self._small or (other in self._ranges and not self._ranges[other].peak)
