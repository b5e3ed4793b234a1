"""Give outlier channels their own scale, between the weights that produce and that read them.

    g(x W / s) (s V) = g(x W) V, where s has a power of two for each channel

This is exact if g treats each channel separately and commutes with a positive factor, as Relu and
pooling do. A single scale for the whole tensor cannot fit a channel that is a million times larger
than the others.
"""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from precfix.model.graph.edit import require
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.repairs.int8.groups import channel_peaks, output_channel_axis
from precfix.repairs.rewrites.channel_walk import ChannelWalk, Operand
from precfix.repairs.rewrites.matching import Editor

_OUTLYING_BITS = 10
# The operators that may lie between the two layers. Stored plans use the names that this rewrite
# generates, so it must not start to match more than it did when it was released.
_RELUS = frozenset({"Relu", "LeakyRelu"})
_BETWEEN_CONVS = _RELUS | {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"}
_BETWEEN_GEMMS = _RELUS | {"Add"}


class Rescaling:
    """Rescales channels by powers of two, and adds `role` to each changed tensor's name."""

    def __init__(self, editor: Editor, role: str) -> None:
        self._editor, self._role = editor, role
        self._changed: dict[str, Node] = {}
        self._renamed: dict[str, str] = {}

    def array(self, operand: Operand) -> Array:
        node = self._changed.get(operand.node.name, operand.node)
        return self._editor.array(node.inputs[operand.index])

    def multiply(self, operand: Operand, exponents: Array) -> None:
        """Multiply each channel by 2 to its exponent, by changing one constant."""
        node, values = self._changed.get(operand.node.name, operand.node), self.array(operand)
        after = -1 - operand.axis + (values.ndim if operand.axis >= 0 else 0)
        shifts = exponents.reshape(-1, *[1] * after) * (-1 if node.op == "Div" else 1)
        if (groups := operand.groups) > 1:
            shifts = shifts.reshape(groups, -1, *[1] * after).repeat(len(values) // groups, axis=0)
        inputs, name = list(node.inputs), f"{node.name}/{self._role}"
        inputs[operand.index] = self._editor.weight(name, np.ldexp(values, shifts, order="C"))
        self._changed[node.name] = replace(node, inputs=tuple(inputs))

    def rename(self, tensors: Iterable[str]) -> None:
        for name in tensors:
            self._renamed[name] = self._editor.names.fresh(f"{name}/{self._role}")

    def replacement(self, node: Node) -> list[Node] | None:
        """Return the node with its new constants and tensor names, or None if it is unchanged."""
        if (renamed := self._renamed).keys().isdisjoint((*node.inputs, *node.outputs)):
            return None
        node = self._changed.get(node.name, node)
        inputs, outputs = (tuple(renamed.get(n, n) for n in s) for s in (node.inputs, node.outputs))
        return [replace(node, inputs=inputs, outputs=outputs)]


def balance_channels(editor: Editor) -> Model:
    """Rescale the outlier channels between each pair of consecutive Conv or GEMM layers."""
    rescaling = Rescaling(editor, "balanced")
    for _, (makers, reader, tensors) in editor.matches(_chain):
        made = np.max([channel_peaks(rescaling.array(each), each.axis) for each in makers], axis=0)
        exponents = _exponents(made, channel_peaks(rescaling.array(reader), reader.axis))
        if exponents.any():
            for maker in makers:
                rescaling.multiply(maker, -exponents)
            rescaling.multiply(reader, exponents)
            rescaling.rename(tensors)
    return editor.finish(rescaling.replacement)


def _exponents(made: Array, read: Array) -> Array:
    """Choose exponents that split each outlier channel's imbalance evenly between two layers."""
    alive = (made > 0) & (read > 0) & np.isfinite(made) & np.isfinite(read)
    exponents = np.zeros(len(made), np.int32)
    if alive.any():
        up, down = (np.log2(side[alive] / np.median(side[alive])) for side in (made, read))
        outlying = np.maximum(up, down) >= _OUTLYING_BITS
        exponents[alive] = np.where(outlying, np.round((up - down) / 2), 0)
    return exponents


def _is_supported(editor: Editor, node: Node) -> bool:
    """Whether the node is an FP32 Conv or GEMM layer whose weights this rewrite can rescale."""
    if node.kind not in ("Conv", "MatMul", "Gemm") or not editor.is_fp32(node):
        return False
    is_plain = node.attribute("group", 1) == 1 and not node.attribute("transA", 0)
    return is_plain and output_channel_axis(editor.model, node) is not None


def _chain(editor: Editor, first: Node) -> tuple[list[Operand], Operand, list[str]] | None:
    """Match an unbranched chain from a Conv or GEMM layer to the next layer of the same kind.

    Return the constants that produce the channels, the weights that read them, and the tensors
    in between.
    """
    if not _is_supported(editor, first):
        return None
    model, is_conv = editor.model, first.kind == "Conv"
    walk, tensors = ChannelWalk(editor, first, downstream_only=True), []
    biases = [name for name in first.inputs[2:] if name]
    for tensor in walk.follow(first.outputs[0]):
        if len(model.uses(tensor)) != 1 or tensor in model.interface:
            return None
        tensors.append(tensor)
        last, _ = model.uses(tensor)[0]
        if last.kind not in (_BETWEEN_CONVS if is_conv else _BETWEEN_GEMMS):
            break
        biases += [name for name in last.inputs if name != tensor]
    if not _is_supported(editor, last) or (last.kind == "Conv") != is_conv:
        return None
    shape = (walk.width(first.outputs[0]),)
    by_channel = all(name in model.weights and model.value(name).shape == shape for name in biases)
    require(by_channel, "what is added to its output is not a constant for each channel")
    makers, readers = walk.region.makers, walk.region.readers
    return ([maker for _, maker in makers], readers[0][1], tensors) if readers else None
