"""Rewrite exporter-specific nodes into equivalent forms that ONNX and TensorRT accept."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from precfix.model.graph.model import Model, Names, Node, Value, make_node
from precfix.model.graph.operators import FIRST_WITH_EXPAND, RECURRENT
from precfix.model.graph.weights import Weight, numpy_type

_LENGTHS, _INITIAL_STATE = 4, 5
_FACTORS = {"alpha": 1, "beta": 2}  # the input of Gemm that each multiplies
_FIRST_OPSET_WITH_ERF = 9


def has_lengths(node: Node) -> bool:
    """Whether the node is an RNN, GRU or LSTM with a `sequence_lens` input."""
    return node.kind in RECURRENT and any(node.inputs[_LENGTHS : _LENGTHS + 1])


def has_factors(node: Node) -> bool:
    """Whether the node is a Gemm whose alpha or beta is not 1."""
    return node.kind == "Gemm" and any(node.attribute(name, 1.0) != 1 for name in _FACTORS)


def standardized(model: Model) -> Model:
    """Rewrite the nonstandard nodes. If there are none, return the same model object."""
    kinds = RECURRENT | {"Erfc", "Range"}
    if not any(node.kind in kinds or has_factors(node) for node in model.nodes.values()):
        return model
    editor = _Editor(model)
    graph = model.graph.expand(editor.visit)
    changed = replace(model, graph=graph, weights=editor.weights, values=editor.values)
    return changed.pruned() if editor.changed else model


class _Editor:
    def __init__(self, model: Model) -> None:
        self.weights, self.values, self.changed = dict(model.weights), dict(model.values), False
        self._model, self._names = model, Names.beside(model)

    def visit(self, node: Node) -> Iterator[Node]:
        made = [node]
        if node.kind == "Erfc":
            made = self._erfc(node)
        elif has_factors(node):
            made = self._gemm(node)
        elif node.kind == "Range":
            made = self._range(node)
        elif node.kind in RECURRENT and self._model.is_float(node.inputs[0]):
            made = self._with_state(self._without_full_lengths(node))
        self.changed |= made != [node]
        yield from made

    def _erfc(self, node: Node) -> list[Node]:
        """Replace Erfc with 1 - Erf.

        Keras exports GELU with TensorFlow's Erfc operator, which ONNX does not define.
        """
        unary = len(node.inputs) == len(node.outputs) == 1 and self._model.is_float(node.inputs[0])
        if not unary or self._model.opset < _FIRST_OPSET_WITH_ERF:
            return [node]
        erf = self._tensor(f"{node.name}/erf", self._model.value(node.inputs[0]))
        one = self._like(node, "one", 1)
        return [
            make_node("Erf", node.inputs, erf),
            replace(node, op="Sub", inputs=(one, erf), attributes={}),
        ]

    def _gemm(self, node: Node) -> list[Node]:
        """Move a Gemm's alpha and beta into Mul nodes, which then fold into the weights.

        TensorRT applies these attributes only in FP32.
        """
        sources = (self._model.producers.get(name) for name in node.inputs)
        quantized = any(source and source.op == "DequantizeLinear" for source in sources)
        if quantized or not self._model.is_float(node.inputs[0]):
            return [node]
        made, inputs = [], list(node.inputs)
        for name, index in _FACTORS.items():
            if (factor := node.attribute(name, 1.0)) != 1 and any(inputs[index : index + 1]):
                source, constant = inputs[index], self._like(node, f"{name}_value", factor)
                inputs[index] = self._tensor(f"{node.name}/{name}", self._model.value(source))
                made.append(make_node("Mul", [source, constant], inputs[index]))
        kept = {name: value for name, value in node.attributes.items() if name not in _FACTORS}
        return [*made, replace(node, inputs=tuple(inputs), attributes=kept)]

    def _range(self, node: Node) -> list[Node]:
        """Make a Range's limits scalars.

        Runtimes accept limits of shape [1], but ONNX's checker requires scalars.
        """
        made, inputs = [], list(node.inputs)
        for index, name in enumerate(node.inputs):
            if (value := self._model.value(name)).shape:
                inputs[index] = self._tensor(f"{name}/scalar", replace(value, shape=()))
                made.append(make_node("Reshape", [name, self._sizes(node)], inputs[index]))
        return [*made, replace(node, inputs=tuple(inputs))] if made else [node]

    def _without_full_lengths(self, node: Node) -> Node:
        """Drop `sequence_lens` if every sequence has full length. With it, TensorRT needs FP32."""
        shape = self._model.value(node.inputs[0]).shape
        if not has_lengths(node) or not shape:
            return node
        steps = shape[min(node.attribute("layout", 0), len(shape) - 1)]
        weight = self.weights.get(self._model.origin(node.inputs[_LENGTHS], ("Expand", "Tile")))
        if not (weight and isinstance(steps, int) and np.all(weight.array() == steps)):
            return node
        return replace(node, inputs=(*node.inputs[:_LENGTHS], "", *node.inputs[_INITIAL_STATE:]))

    def _with_state(self, node: Node) -> list[Node]:
        """Add a missing initial state.

        TensorRT would create the default initial state of a GRU or an RNN in FP32.
        """
        hidden, batch_first = node.attribute("hidden_size"), bool(node.attribute("layout"))
        needless = node.op == "LSTM" or any(node.inputs[_LENGTHS:])
        if needless or not hidden or self._model.opset < FIRST_WITH_EXPAND:
            return [node]
        stem = f"{node.name}/state"
        shape, batch, sizes = (self._tensor(stem, Value(TensorProto.INT64)) for _ in range(3))
        state = self._tensor(stem, Value(self._model.dtype(node.inputs[0])))
        count = self._sizes(node, 2 if node.attribute("direction") == b"bidirectional" else 1)
        parts = [batch, count] if batch_first else [count, batch]
        return [
            make_node("Shape", node.inputs[:1], shape),
            make_node("Gather", [shape, self._sizes(node, int(not batch_first))], batch),
            make_node("Concat", [*parts, self._sizes(node, hidden)], sizes, axis=0),
            make_node("Expand", [self._like(node, "zero", 0), sizes], state),
            replace(node, inputs=(*(*node.inputs, "", "")[:_INITIAL_STATE], state)),
        ]

    def _tensor(self, wish: str, value: Value) -> str:
        self.values[name := self._names.fresh(wish)] = value
        return name

    def _sizes(self, node: Node, *sizes: int) -> str:
        name = self._names.fresh(f"{node.name}/sizes")
        self.weights[name] = Weight.of(np.array(sizes, np.int64))
        return name

    def _like(self, node: Node, label: str, value: float) -> str:
        name = self._names.fresh(f"{node.name}/{label}")
        self.weights[name] = Weight.of(
            np.array(value, numpy_type(self._model.dtype(node.inputs[0])))
        )
        return name
