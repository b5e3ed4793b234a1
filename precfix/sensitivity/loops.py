"""Measure the error shares of the nodes inside a Loop or Scan, by rounding a few at a time."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial

from precfix.model.graph.model import Names, Node
from precfix.model.precision.structure import Structure
from precfix.model.precision.sums import Writer
from precfix.sensitivity.backward import Visit, measured
from precfix.sensitivity.shares import Rounding
from precfix.sensitivity.tape import Tape
from precfix.targets.precision import Precision

_MOST_RUNS = 24  # for each loop and sample


class LoopProbes:
    def __init__(self, tape: Tape, structure: Structure) -> None:
        self._tape, self._structure = tape, structure

    def shares(self, visit: Visit) -> Iterator[tuple[Rounding, float]]:
        """Yield the share of each node in the loop, and of the loop itself.

        The loop's own share comes from rounding the state that it carries between iterations.
        """
        loop, rules = visit.call.node, self._structure.rules
        inner = [node.name for body in loop.bodies.values() for node in body.walk()]
        inner = [name for name in inner if name in rules]
        size = max(1, -(-len(inner) // _MOST_RUNS))
        groups = [inner[start : start + size] for start in range(0, len(inner), size)]
        for names in [[loop.name]] * (loop.name in rules) + groups:
            probe = [self._rounding(loop, names)]
            run = partial(self._tape.run, (names[0], "rounded alone"), probe, visit.call.tensors)
            share = measured(visit.call, visit.results, run)
            for name in names:
                rounding = Rounding(name, "activations", Precision.TF32)
                yield rounding, (1.0 if share is None else share) / len(names)

    def _rounding(self, loop: Node, names: Collection[str]) -> Node:
        """Return a copy of the loop in which the named nodes round their inputs and outputs."""
        model, dtype = self._tape.model, self._structure.target.onnx_type
        writer = Writer(Names.beside(model))
        carried = loop.operands if loop.name in names else ()

        def rule(node: Node) -> list[Node]:
            chosen, slots = node.name in names, self._structure.precisions.free.get(node.name)
            inputs = tuple(
                writer.rounded(name, dtype) if chosen and slots and slot in slots.operands else name
                for slot, name in enumerate(node.inputs)
            )
            floats = (name for name in node.outputs if model.is_float(name))
            exact = {name: writer.names.fresh(name) for name in floats if chosen or name in carried}
            outputs = tuple(exact.get(name, name) for name in node.outputs)
            writer.nodes.append(replace(node, inputs=inputs, outputs=outputs))
            for name, held in exact.items():
                writer.rounded(held, dtype, name)
            return writer.take()

        return replace(loop, bodies={key: body.expand(rule) for key, body in loop.bodies.items()})
