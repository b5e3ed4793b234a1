"""Find the tensors that share their channels, and the constants that rescale those channels.

Both `balance-channels` and INT8 equalization use this walk. A region starts at the constants that
produce its channels, and ends at the constants that read them. In between lie nodes that commute
with a positive factor, g(x / s) = g(x) / s, and activations, which can be rewritten to do so.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from precfix.model.graph.model import SHAPE_READERS, Node
from precfix.model.graph.weights import Array
from precfix.repairs.int8.groups import output_channel_axis, weight_axis
from precfix.repairs.rewrites.activations import excitation_slot, is_activation, passing_operand
from precfix.repairs.rewrites.matching import Editor

_POINTWISE = frozenset({"Relu", "LeakyRelu", "PRelu", "Identity"})
_SPATIAL = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize"})
_ALL_ALIKE = frozenset({"Add", "Sub", "Sum", "Max", "Min"})  # these need one factor on all inputs
_NORMS = {
    1: ("BatchNormalization", "InstanceNormalization"),
    -1: ("LayerNormalization", "RMSNormalization"),
}
# A gate begins with one of these. A Mul before it joins the same pointwise kernel.
_OF_GATES = frozenset({"Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softplus", "Pow", "Mul"})


@dataclass(frozen=True)
class Operand:
    """A node's constant input, with the axis of that constant along which the channels run.

    An axis that is counted from the end may be one along which the constant is broadcast. In a
    Conv's weights, the input-channel axis has only the channels of one of the `groups`.
    """

    node: Node
    index: int
    axis: int
    groups: int = 1


@dataclass
class Region:
    """A set of tensors whose channels must be rescaled together.

    Attributes:
        axis: The axis of the channels, which is 1 or -1.
        channels: For each tensor, the index of each channel's exponent among those of the region.
        fixed: Whether each exponent must be 0.
        makers: The constants that produce a tensor's channels, each with the tensor's name.
        readers: The constants that read a tensor's channels, each with the tensor's name.
        activations: The activations that must be rewritten to pass a factor.
        gates: The nodes that need an input unscaled, each with the index of that input.
        excitations: The squeeze-and-excitation Muls, each with the input that takes the factors.
        growing: The tensors whose rescaling adds a node of their size, next to the given node.
    """

    axis: int
    channels: dict[str, Array] = field(default_factory=dict)
    fixed: Array = field(default_factory=lambda: np.zeros(0, bool))
    makers: list[tuple[str, Operand]] = field(default_factory=list)
    readers: list[tuple[str, Operand]] = field(default_factory=list)
    activations: list[Node] = field(default_factory=list)
    gates: list[tuple[Node, int]] = field(default_factory=list)
    excitations: list[tuple[Node, int]] = field(default_factory=list)
    growing: dict[str, Node] = field(default_factory=dict)


class _Link(NamedTuple):
    """The channels `taken` of a node's input become the channels `given` of one of its results."""

    slot: int
    result: str
    taken: slice = slice(None)
    given: slice = slice(None)


class ChannelWalk:
    """One walk through the graph along the channels of a Conv or GEMM layer.

    The walk collects what it finds in `region`. With `downstream_only`, it follows the layer's
    output channels towards the model's outputs, and takes their number from the layer's weights.
    It then works where shapes are unknown, but the caller must stop it at any node that can change
    that number.
    """

    def __init__(self, editor: Editor, layer: Node, *, downstream_only: bool = False) -> None:
        self._editor, self._model = editor, editor.model
        self._axis = 1 if layer.op.startswith("Conv") else -1
        self._layer, self._downstream_only = layer, downstream_only
        self._joined: list[tuple[str, _Link]] = []
        self._fixed: list[str] = []
        self.region = Region(self._axis)

    def follow(self, first: str) -> Iterator[str]:
        """Add each tensor that shares channels with `first` to the region, and then yield it."""
        tensors = [first]
        for tensor in tensors:  # the list grows during the loop
            links, is_scalable = self._take_in(tensor)
            self._fixed += [] if is_scalable else [tensor]
            self._joined += links
            yield tensor
            if self._downstream_only:
                beside = [link.result for _, link in links]
            else:
                beside = [name for source, link in links for name in (source, link.result)]
            tensors += [name for name in dict.fromkeys(beside) if name not in tensors]

    def whole_region(self, first: str) -> Region:
        """Walk to the ends of the region around a tensor, and number the region's channels."""
        region, widths = self.region, {name: self.width(name) for name in self.follow(first)}
        region.channels = _tied(widths, self._joined)
        region.fixed = np.zeros(len(np.unique(np.hstack([*region.channels.values()]))), bool)
        for tensor in self._fixed:
            region.fixed[region.channels[tensor]] = True
        return region

    def _take_in(self, tensor: str) -> tuple[list[tuple[str, _Link]], bool]:
        """Add a tensor's producer and readers to the region.

        Return the tensor's links to other tensors, and whether its channels can be rescaled.
        """
        model, region, links, is_scalable = self._model, self.region, [], False
        if maker := model.producers.get(tensor):
            links = [(maker.inputs[x.slot], x) for x in self._links(maker) if x.result == tensor]
            constants = self._constants(maker, passes=bool(links))
            constants = constants if tensor == maker.outputs[0] else []
            region.makers += [(tensor, each) for each in constants]
            is_scalable = bool(links or constants)
            if links and is_activation(model, maker):
                region.activations.append(maker)
                region.growing[maker.inputs[0]] = maker
            elif (slot := self._excitation(maker)) is not None:
                region.excitations.append((maker, slot))
                is_scalable = True
        for node, slot in model.uses(tensor):
            if onward := [(tensor, link) for link in self._links(node) if link.slot == slot]:
                links += onward
            elif reader := self._reader(node, slot):
                region.readers.append((tensor, reader))
            elif node.kind in _OF_GATES:
                region.gates.append((node, slot))
                region.growing[tensor] = node
            elif node.kind not in SHAPE_READERS:
                is_scalable = False
        return links, is_scalable and tensor not in model.interface

    def _excitation(self, node: Node) -> int | None:
        return excitation_slot(self._model, node) if self._axis == 1 else None

    def width(self, tensor: str) -> int:
        """Return the tensor's number of channels, or 0 if it is not known."""
        if self._downstream_only:
            axis = output_channel_axis(self._model, self._layer) or 0
            return self._model.weights[self._layer.inputs[1]].shape[axis]
        shape = self._model.value(tensor).shape or ()
        width = shape[self._axis] if len(shape) > 1 and self._model.is_float(tensor) else 0
        return width if isinstance(width, int) else 0

    def _is_along(self, tensor: str, axis: int) -> bool:
        rank = self._editor.rank(tensor)
        return axis == self._axis or bool(rank and axis % rank == self._axis % rank)

    def kernel(self, node: Node, *, reads: bool) -> Operand | None:
        """Return a Conv or GEMM layer's weights, along its input or its output channels."""
        model, is_conv = self._model, node.op.startswith("Conv")
        made = (output_channel_axis if self._downstream_only else weight_axis)(model, node)
        if made is None:
            return None
        tensor = node.inputs[0] if reads else node.outputs[0]
        if not self._is_along(tensor, 1 if is_conv else -1) or not self.width(tensor):
            return None
        if not reads:
            return Operand(node, 1, made) if model.has_constant_weights(node) else None
        groups = node.attribute("group", 1)
        return None if node.attribute("transA") else Operand(node, 1, 1 - made, groups)

    def _reader(self, node: Node, slot: int) -> Operand | None:
        return self._factor(node, reads=True) or (None if slot else self.kernel(node, reads=True))

    def _broadcast(self, node: Node, slot: int) -> Operand:
        rank = self._editor.rank(node.outputs[0]) or 0
        return Operand(node, slot, -1 if self._axis == -1 else 1 - rank)

    def _factor(self, node: Node, *, reads: bool) -> Operand | None:
        """Return the constant by which a Mul or Div scales a tensor, if it has one."""
        given = self._model.computed_inputs(node)
        if node.kind not in ("Mul", "Div") or len(given) != 1:
            return None
        slot = 1 - node.inputs.index(given[0])
        fits = (slot or node.op == "Mul") and (not reads or self._are_alike(node, given))
        return self._broadcast(node, slot) if fits else None

    def _constants(self, node: Node, *, passes: bool) -> list[Operand]:
        """List the constants that must be rescaled to rescale a node's output channels."""
        model, slots = self._model, [slot for slot, name in enumerate(node.inputs) if name]
        if passes:
            shifts = (slot for slot in slots if node.inputs[slot] in model.weights)
            return [self._broadcast(node, slot) for slot in shifts if node.kind in _ALL_ALIKE]
        if kernel := self.kernel(node, reads=False):
            return [kernel, *(Operand(node, slot, -1) for slot in slots[2:])]
        if node.kind in _NORMS[self._axis] and model.has_constant_weights(node):
            return [Operand(node, slot, -1) for slot in slots[1:3]]
        return [factor] if (factor := self._factor(node, reads=False)) else []

    def _are_alike(self, node: Node, operands: list[str]) -> bool:
        """Whether broadcasting aligns the inputs' channels with those of the output."""
        tensors = [node.outputs[0], *operands]
        ranks = {self._editor.rank(name) for name in tensors}
        return len(set(map(self.width, tensors))) == 1 and (self._axis == -1 or len(ranks) == 1)

    def _links(self, node: Node) -> list[_Link]:
        """List how the channels of a node's inputs map to the channels of its outputs."""
        links = list(self._all_links(node)) if node.inputs and node.outputs else []
        for link in links:
            source, width = node.inputs[link.slot], self.width(link.result)
            taken, given = range(self.width(source))[link.taken], range(width)[link.given]
            if source in self._model.weights or not given or len(taken) != len(given):
                return []
        return links

    def _all_links(self, node: Node) -> Iterator[_Link]:
        model, result = self._model, node.outputs[0]
        if node.kind in ("Concat", "Split"):
            yield from self._parts(node)
        elif node.kind == "Slice":
            yield from self._slice(node)
        elif node.kind in _ALL_ALIKE:
            given = model.computed_inputs(node)
            slots = (slot for slot, name in enumerate(node.inputs) if name in given)
            yield from (_Link(slot, result) for slot in slots if self._are_alike(node, given))
        elif node.kind == "Mul" and self._excitation(node) is None:
            slot = passing_operand(model, node)
            if slot is not None and self._are_alike(node, [node.inputs[slot]]):
                yield _Link(slot, result)
        elif self._keeps_channels(node) and not any(node.outputs[1:]):
            yield _Link(0, result)

    def _parts(self, node: Node) -> Iterator[_Link]:
        joins = node.op == "Concat"
        parts, whole = (node.inputs, node.outputs[0]) if joins else (node.outputs, node.inputs[0])
        widths, along = [*map(self.width, parts)], self._is_along(whole, node.attribute("axis", 0))
        for place, (end, width) in enumerate(zip(accumulate(widths), widths, strict=True)):
            part = slice(end - width, end) if along else slice(None)
            yield _Link(place, whole, given=part) if joins else _Link(0, parts[place], taken=part)

    def _slice(self, node: Node) -> Iterator[_Link]:
        if not node.inputs[1:] or not self._model.has_constant_weights(node):
            return
        given = [list[int](self._editor.array(n) if n else ()) for n in node.inputs[1:]]
        starts, ends, axes, steps = [*given, [], []][:4]
        axes, steps, taken = axes or [*range(len(starts))], steps or [1] * len(starts), slice(None)
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
            taken = slice(start, end, step) if self._is_along(node.inputs[0], axis) else taken
        yield _Link(0, node.outputs[0], taken)

    def _keeps_channels(self, node: Node) -> bool:
        """Whether each channel of the result comes from the same one of the first operand."""
        model, rank = self._model, self._editor.rank(node.inputs[0]) or 1
        if node.kind == "ReduceMean":
            axes = {axis % rank for axis in self._editor.axes(node) or [0]}
            return axes.isdisjoint((0, self._axis % rank))
        if node.kind == "Pad" and len(node.inputs) in (2, 3) and model.has_constant_weights(node):
            pads, *value = map(self._editor.array, filter(None, node.inputs[1:]))
            return not np.any(value) and not pads.reshape(2, -1)[:, self._axis].any()
        if node.kind in _SPATIAL or (node.kind == "Flatten" and node.attribute("axis", 1) == 1):
            return self._axis == 1
        return node.kind in _POINTWISE or is_activation(model, node)


def _tied(widths: dict[str, int], links: list[tuple[str, _Link]]) -> dict[str, Array]:
    """Number the channels of these tensors in order, giving linked channels the same number."""
    count, ends = sum(widths.values()), zip(widths, accumulate(widths.values()), strict=True)
    own = {name: np.arange(end - widths[name], end) for name, end in ends}
    pairs = [(own[source][link.taken], own[link.result][link.given]) for source, link in links]
    rows, columns = np.hstack([np.zeros((2, 0), int), *pairs])
    graph = coo_array((np.ones(len(rows)), (rows, columns)), shape=(count, count))
    _, labels = connected_components(graph, directed=False)
    _, firsts = np.unique(labels, return_index=True)
    numbers = np.unique(firsts[labels], return_inverse=True)[1]
    return {name: numbers[channels] for name, channels in own.items()}
