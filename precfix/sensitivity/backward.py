"""The backward pass, which finds how much the outputs' relative error changes with each tensor.

Each output value gets a random sign, multiplied by its weight in the accuracy checks. Independent
errors then add up in the signed sum as they do in the relative L2 error, so one gradient is enough
for all of them.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from precfix.checks.weights import even_weights
from precfix.model.graph.model import SHAPE_READERS, Graph, Node
from precfix.model.graph.plugins import is_plugin
from precfix.model.graph.weights import Array
from precfix.model.runtime.session import RuntimeFailure
from precfix.sensitivity import elementwise, linear, movement, reductions
from precfix.sensitivity.call import Call, NoGradient
from precfix.sensitivity.tape import Tape, Tensors

RULES = elementwise.RULES | reductions.RULES | linear.RULES | movement.RULES
# The gradient of these operators is zero almost everywhere, but rounding can still change their
# results.
_STEPS = frozenset({"Floor", "Ceil", "Round", "Sign", "Hardmax", "QuantizeLinear"})
_NUDGE = 2.0**-10  # the relative noise with which a node that has no rule is measured
# A tensor's gradient for each random draw of the signs.
Draws = Sequence[Array]


@dataclass(frozen=True)
class Visit:
    """A node, with the gradients of its `results` by name and of its `operands` by slot."""

    call: Call
    results: Mapping[str, Draws]
    operands: Mapping[int, Draws]


def is_float(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.size > 0


def squares(values: Array) -> float:
    """Sum the squares. Values that are not finite, such as a mask's -Inf times 0, count as 0."""
    flat = values.ravel(order="K")
    total = float(np.einsum("i,i->", flat, flat))
    if math.isfinite(total) and total > 1e-30:
        return total
    return float(np.square(flat[np.isfinite(flat)], dtype=np.float64).sum())


def effect(draws: Draws, change: Array) -> float:
    """Return the squared error at the outputs that independent errors of these sizes cause."""
    return sum(squares(g * change) for g in draws) / len(draws)


class Backward:
    """The backward pass for one sample. An output without `weights` is weighted by its norm."""

    def __init__(
        self, tape: Tape, draws: int, seed: int, weights: Mapping[str, Array] | None = None
    ) -> None:
        self._tape, self._draws, self._weights = tape, draws, weights or {}
        self._rng = np.random.default_rng(seed)

    def visits(self, graph: Graph, inputs: Tensors) -> Iterator[Visit]:
        """Yield each node with its gradients, from the last node to the first."""
        yield from self._graph(graph, inputs, {}, set(graph.outputs))

    def _graph(
        self, graph: Graph, given: Tensors, gradients: dict[str, Draws], outputs: set[str]
    ) -> Iterator[Visit]:
        """Visit a graph's nodes. The gradients of tensors from outside it remain in `gradients`."""
        for node, tensors in self._tape.backward(graph, given):
            for name in outputs.intersection(node.outputs):
                if is_float(tensors[name]):
                    _add(gradients, name, self._signs(tensors[name], 1.0, self._weights.get(name)))
            results = {name: gradients.pop(name) for name in node.outputs if name in gradients}
            call = Call(self._tape, node, tensors)
            if node.kind == "If":
                yield from self._branch(call, results, gradients)
            elif node.kind not in SHAPE_READERS:
                operands = dict(self._operands(call, results))
                for slot, draws in operands.items():
                    _add(gradients, _read(node)[slot], draws)
                yield Visit(
                    call, results, {k: v for k, v in operands.items() if k < len(node.inputs)}
                )

    def _branch(
        self, call: Call, results: Mapping[str, Draws], gradients: dict[str, Draws]
    ) -> Iterator[Visit]:
        node, taken = call.node, "then_branch" if call.x.item() else "else_branch"
        first = 1 + len(node.outputs) * [*node.bodies].index(taken)
        slots = {first + i: results[name] for i, name in enumerate(node.outputs) if name in results}
        for slot, draws in slots.items():
            _add(gradients, node.operands[slot], draws)
        returned = {node.operands[slot]: call.tensors[node.outputs[slot - first]] for slot in slots}
        yield Visit(Call(self._tape, node, {**call.tensors, **returned}), results, slots)
        yield from self._graph(node.bodies[taken], call.tensors, gradients, set())

    def _operands(self, call: Call, results: Mapping[str, Draws]) -> Iterator[tuple[int, Draws]]:
        """Yield the gradient of each float operand.

        If the node makes a discrete decision, as ArgMax does, its operands are treated as outputs.
        """
        node, tensors = call.node, call.tensors
        made = [tensors[name] for name in node.outputs if name]
        decides = node.kind in _STEPS or not all(isinstance(v, np.ndarray) for v in made)
        decides = decides or not any(map(is_float, made)) or node.kind == "TopK"
        for slot, name in enumerate(_read(node)):
            if is_float(tensors.get(name)):
                if decides:
                    yield slot, self._signs(tensors[name], 1.0)
                elif results:
                    yield slot, self._through(call, slot, name, results)

    def _through(self, call: Call, slot: int, name: str, results: Mapping[str, Draws]) -> Draws:
        node = call.node
        try:
            if node.kind in RULES and [*results] == [node.outputs[0]]:
                return [_finite(RULES[node.kind](call, slot, g)) for g in results[node.outputs[0]]]
            if node.kind in movement.COPYING:
                each = (results.get(name, [None] * self._draws) for name in node.outputs)
                return [movement.by_tags(call, slot, draw) for draw in zip(*each, strict=True)]
        except (NoGradient, RuntimeFailure):
            pass
        return self._signs(call.tensors[name], self._gain(call, name, results))

    def _gain(self, call: Call, name: str, results: Mapping[str, Draws]) -> float:
        """Measure the outputs' relative error for a unit of relative error in one operand.

        A node that cannot be run on other values is assumed to pass a relative error on unchanged.
        """
        node, x = call.node, call.tensors[name]
        nudged = x * (1 + _NUDGE * self._random_signs(x.shape)).astype(x.dtype)

        def run() -> Tensors:
            tensors = {**call.tensors, name: np.asarray(nudged)}
            return self._tape.run((node.name, "alone"), [node], tensors)

        if not is_plugin(node) and (found := measured(call, results, run)) is not None:
            return math.sqrt(found) / _NUDGE
        return math.sqrt(sum(effect(draws, call.tensors[made]) for made, draws in results.items()))

    def _signs(self, values: Array, gain: float, weights: Array | None = None) -> Draws:
        if weights is None or weights.shape != values.shape:
            weights = even_weights(values)
        size = weights * np.float32(gain)
        return [np.asarray(size * self._random_signs(values.shape)) for _ in range(self._draws)]

    def _random_signs(self, shape: tuple[int, ...]) -> Array:
        return np.asarray(self._rng.integers(0, 2, shape, np.int8) * np.float32(2) - 1)


def measured(call: Call, results: Mapping[str, Draws], run: Callable[[], Tensors]) -> float | None:
    """Return the squared error at the outputs from computing a node with `run` instead.

    Return None if `run` fails or changes a shape.
    """
    try:
        found = run()
    except RuntimeFailure:
        return None
    if any(found[name].shape != call.tensors[name].shape for name in results):
        return None
    return sum(effect(draws, found[name] - call.tensors[name]) for name, draws in results.items())


def _read(node: Node) -> tuple[str, ...]:
    """List the node's inputs, followed by the outer tensors that its bodies read."""
    return (*node.inputs, *(name for name in node.needs if name not in node.inputs))


def _finite(gradient: Array) -> Array:
    gradient = np.asarray(gradient, np.float32)
    return (
        gradient if math.isfinite(gradient.sum()) else np.nan_to_num(gradient, posinf=0, neginf=0)
    )


def _add(gradients: dict[str, Draws], name: str, draws: Draws) -> None:
    earlier = gradients.get(name)
    pairs = zip(earlier, draws, strict=True) if earlier else ()
    gradients[name] = [np.asarray(a + b) for a, b in pairs] or draws
