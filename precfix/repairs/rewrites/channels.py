"""Give outlying channels a scale of their own, between the weights that make and that read them.

    g(x W / s) (s V) = g(x W) V, where s has a power of two for each channel

That holds where g keeps channels apart and commutes with a positive factor, as Relu and pooling
do. One scale for the whole tensor cannot serve a channel that is a million times the others.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from precfix.model.graph.edit import require
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.repairs.rewrites.matching import Editor

_OUTLYING_BITS = 10
_POINTWISE = ("Relu", "LeakyRelu")
_POOLS = ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


@dataclass(frozen=True)
class Operand:
    """A constant input, and its axis that runs along the channels.

    An axis that is counted from the end may be one to which the constant is broadcast. In a Conv's
    weights, that of the inputs has only the channels of one of the `groups`.
    """

    node: Node
    index: int
    axis: int
    groups: int = 1


class Rescaling:
    """Divides channels by powers of two. The tensors that change are renamed with the `role`."""

    def __init__(self, editor: Editor, role: str) -> None:
        self._editor, self._role = editor, role
        self._changed: dict[str, Node] = {}
        self._renamed: dict[str, str] = {}

    def array(self, operand: Operand) -> Array:
        node = self._changed.get(operand.node.name, operand.node)
        return self._editor.array(node.inputs[operand.index])

    def multiply(self, operand: Operand, exponents: Array) -> None:
        """Multiply each channel by 2 to its exponent, through a constant that it meets."""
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
        if (renamed := self._renamed).keys().isdisjoint((*node.inputs, *node.outputs)):
            return None
        node = self._changed.get(node.name, node)
        inputs, outputs = (tuple(renamed.get(n, n) for n in s) for s in (node.inputs, node.outputs))
        return [replace(node, inputs=inputs, outputs=outputs)]


def balance_channels(editor: Editor) -> Model:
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


def channel_peaks(values: Array, axis: int) -> Array:
    peaks: Array = np.abs(np.moveaxis(values, axis, 0)).reshape(values.shape[axis], -1).max(axis=1)
    return peaks


def _exponents(made: Array, read: Array) -> Array:
    """Where a channel stands out on either side, the two sides share the difference."""
    alive = (made > 0) & (read > 0) & np.isfinite(made) & np.isfinite(read)
    exponents = np.zeros(len(made), np.int32)
    if alive.any():
        up, down = (np.log2(side[alive] / np.median(side[alive])) for side in (made, read))
        outlying = np.maximum(up, down) >= _OUTLYING_BITS
        exponents[alive] = np.where(outlying, np.round((up - down) / 2), 0)
    return exponents


def _kernel(editor: Editor, node: Node, *, reads: bool) -> Operand | None:
    """The weights of a product, along the channels that it reads or along those that it makes."""
    if node.kind not in ("Conv", "MatMul", "Gemm") or not editor.is_fp32(node):
        return None
    kernel = editor.model.weights.get(node.inputs[1])
    if kernel is None or not kernel.size or node.attribute("transA", 0):
        return None
    if node.kind == "Conv":
        return Operand(node, 1, int(reads)) if node.attribute("group", 1) == 1 else None
    makes_rows = bool(node.attribute("transB", 0))
    return Operand(node, 1, int(reads == makes_rows)) if len(kernel.shape) == 2 else None


def _chain(editor: Editor, first: Node) -> tuple[list[Operand], Operand, list[str]] | None:
    """The constants that make the channels, the one that reads them, and the tensors between."""
    if not (kernel := _kernel(editor, first, reads=False)):
        return None
    weights, is_conv = editor.model.weights, first.kind == "Conv"
    channels = weights[first.inputs[1]].shape[kernel.axis]
    makers, tensors = [kernel], [first.outputs[0]]
    if any(first.inputs[2:]):
        makers.append(Operand(first, 2, 0))
    while len(uses := editor.model.uses(tensors[-1])) == 1:
        node, index = uses[0]
        if tensors[-1] in editor.model.interface:
            break
        if (reader := _kernel(editor, node, reads=True)) and (node.kind == "Conv") == is_conv:
            given = (weights.get(maker.node.inputs[maker.index]) for maker in makers[1:])
            by_channel = all(bias and bias.shape == (channels,) for bias in given)
            require(by_channel, "what is added to its output is not a constant for each channel")
            return None if index else (makers, reader, tensors)
        if node.kind == "Add" and not is_conv:
            makers.append(Operand(node, 1 - index, 0))
        elif node.kind not in _POINTWISE + _POOLS * is_conv or any(node.outputs[1:]):
            break
        tensors.append(node.outputs[0])
    return None
