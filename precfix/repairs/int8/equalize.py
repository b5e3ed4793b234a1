"""Equalize a tensor's channels, which share one INT8 range, by rescaling the weights around it.

    g(x W / s) (s V) = g(x W) V, where s has a power of two for each channel

If g is an activation that does not commute with s, it is rewritten, which adds a node.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from precfix.errors import InputError
from precfix.model.graph.edit import Steps
from precfix.model.graph.model import Model, Node, make_node
from precfix.model.graph.weights import Array, numpy_type
from precfix.repairs.int8.regions import channel_regions
from precfix.repairs.rewrites.activations import scaled_activation, scaled_excitation
from precfix.repairs.rewrites.channel_walk import Region
from precfix.repairs.rewrites.channels import Rescaling
from precfix.repairs.rewrites.matching import Editor

_ROLE = "equalized"


def equalized(model: Model, exponents: Mapping[str, Sequence[int]]) -> Model:
    """Divide each region's channels by 2 to the given powers.

    `exponents` identifies each region by the first Conv or GEMM layer that reads it.
    """
    regions, writer = channel_regions(editor := Editor(model)), _Equalizing(editor)
    for name, given in exponents.items():
        region, shifts = regions.get(name), np.array(given, np.int32)
        if region is None or len(shifts) != len(region.fixed) or shifts[region.fixed].any():
            raise InputError(
                f"The plan's `channel_exponents` do not fit the layer '{name}'. Undo the change "
                "to them or to `rewrites`, or run `precfix repair` again."
            )
        writer.add(region, shifts)
    return editor.finish(writer.replacement)


class _Equalizing:
    """Rescales regions. If a gate needs a tensor unscaled, it is restored under its old name."""

    def __init__(self, editor: Editor) -> None:
        self._editor, self._rescaling = editor, Rescaling(editor, _ROLE)
        self._factors: dict[str, Array] = {}
        self._activations: set[str] = set()
        self._gates: set[tuple[str, int]] = set()
        self._excitations: dict[str, int] = {}

    def add(self, region: Region, exponents: Array) -> None:
        model, shifts = self._editor.model, {k: exponents[v] for k, v in region.channels.items()}
        moved = {name: each for name, each in shifts.items() if each.any()}
        for operands, sign in ((region.makers, -1), (region.readers, 1)):
            for tensor, operand in operands:
                if tensor in moved:
                    self._rescaling.multiply(operand, sign * moved[tensor])
        self._rescaling.rename(moved)
        self._activations |= {node.name for node in region.activations if node.inputs[0] in moved}
        self._gates |= {(node.name, slot) for node, slot in region.gates}
        self._excitations |= {n.name: i for n, i in region.excitations if n.outputs[0] in moved}
        excited = (node.outputs[0] for node, _ in region.excitations)
        for name in (name for name in (*region.growing, *excited) if name in moved):
            after = (self._editor.rank(name) or 2) - 2 if region.axis == 1 else 0
            ones = np.ones((len(moved[name]), *[1] * after), numpy_type(model.dtype(name)))
            self._factors[name] = np.ldexp(ones, moved[name].reshape(ones.shape))

    def replacement(self, node: Node) -> list[Node] | None:
        if not (found := self._rescaling.replacement(node)):
            return None
        pairs = enumerate(zip(node.inputs, found[0].inputs, strict=True))
        inputs = tuple(old if (node.name, i) in self._gates else new for i, (old, new) in pairs)
        nodes = [scaled := replace(found[0], inputs=inputs)]
        steps = Steps(self._editor, scaled)
        if node.name in self._activations:
            nodes = scaled_activation(steps, node.inputs[0], self._factors[node.inputs[0]])
        elif (slot := self._excitations.get(node.name)) is not None:
            nodes = scaled_excitation(steps, slot, self._factors[node.outputs[0]])
        return [*nodes, *self._restoring(node, scaled)]

    def _restoring(self, node: Node, scaled: Node) -> Iterator[Node]:
        """Yield Muls that unscale a node's outputs. Any that nothing reads is pruned later."""
        for true, held in zip(node.outputs, scaled.outputs, strict=True):
            if true in self._factors:
                name = self._editor.names.fresh(f"{true}/restored")
                factors = self._editor.weight(f"{name}/factors", self._factors[true])
                yield make_node("Mul", [held, factors], true, name)
