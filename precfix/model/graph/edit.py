"""Put several nodes in the place of one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from precfix.model.graph.model import Model, Names, Node, Value, make_node
from precfix.model.graph.operators import FIRST_WITH_AXES_INPUT
from precfix.model.graph.weights import Array, Weight

Replacement = Callable[[Node], Sequence[Node] | None]


class NotApplicable(Exception):
    """A rule matches a node, but must leave it as it is. The message gives the reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotApplicable(reason)


class Edit:
    """Collects the weights and tensors that replacements add to one model."""

    def __init__(self, model: Model) -> None:
        self.model, self.names = model, Names.beside(model)
        self._weights, self._values = dict(model.weights), dict(model.values)

    def weight(self, wish: str, values: Array | Weight) -> str:
        held = values if isinstance(values, Weight) else Weight.of(values)
        self._weights[name := self.names.fresh(wish)] = held
        return name

    def array(self, name: str) -> Array:
        """The values of one of the model's weights, or of an added one."""
        return self._weights[name].array()

    def declare(self, node: Node) -> None:
        """Give an added node's result a type: for most operators, that of the first operand."""
        source = node.inputs[-1 if node.op == "Where" else 0]
        known = self._weights.get(source) or self._values.get(source) or Value()
        dtype = TensorProto.INT64 if node.op == "Shape" else node.attribute("to", known.dtype)
        self._values[node.outputs[0]] = Value(dtype)

    def finish(self, replacement: Replacement) -> Model:
        """Put in each node's replacement, where it has one. Nodes left unused are dropped.

        With no replacement at all, the result is the very same model.
        """
        changed = False

        def rule(node: Node) -> Iterator[Node]:
            nonlocal changed
            nodes = replacement(node)
            changed |= nodes is not None
            yield from [node] if nodes is None else nodes

        graph = self.model.graph.expand(rule)
        if not changed:
            return self.model
        return replace(self.model, graph=graph, weights=self._weights, values=self._values).pruned()


class Steps:
    """The nodes that replace one node. The last takes over its name and its output."""

    def __init__(self, editor: Edit, node: Node) -> None:
        self.editor, self.node = editor, node
        self.nodes: list[Node] = []

    def _fresh(self, op: str) -> str:
        return self.editor.names.fresh(f"{self.node.name}/{op}")

    def constant(self, role: str, values: Array | Weight) -> str:
        return self.editor.weight(f"{self.node.name}/{role}", values)

    def integers(self, role: str, *values: int) -> str:
        return self.constant(role, np.array(values, np.int64))

    def add(self, op: str, *inputs: str, **attributes: object) -> str:
        name = self._fresh(op)
        return self._append(make_node(op, inputs, name, name, **attributes))

    def along(self, op: str, tensor: str, axis: int, **attributes: object) -> str:
        """Add a ReduceSum or an Unsqueeze, whose axes are an attribute in older opsets."""
        if self.editor.model.opset < FIRST_WITH_AXES_INPUT:
            return self.add(op, tensor, axes=[axis], **attributes)
        return self.add(op, tensor, self.integers("axes", axis), **attributes)

    def reshape(self, tensor: str, *sizes: int) -> str:
        return self.add("Reshape", tensor, self.integers("shape", *sizes))

    def cut(self, tensor: str, cuts: Mapping[int, slice]) -> str:
        """Slice along the axes that `cuts` names. A stop of 0 is the end, like None."""
        return self.add(
            "Slice",
            tensor,
            self.integers("starts", *(cut.start or 0 for cut in cuts.values())),
            self.integers("ends", *(cut.stop or np.iinfo(np.int32).max for cut in cuts.values())),
            self.integers("axes", *cuts),
            self.integers("steps", *(cut.step or 1 for cut in cuts.values())),
        )

    def repeat(self, node: Node, source: str) -> str:
        """Add a copy of a node that reads `source` as its first input."""
        name = self._fresh(node.op)
        inputs = (source, *node.inputs[1:])
        return self._append(replace(node, name=name, inputs=inputs, outputs=(name,)))

    def _append(self, node: Node) -> str:
        self.editor.declare(node)
        self.nodes.append(node)
        return node.outputs[0]

    def end(self, op: str, *inputs: str, **attributes: object) -> list[Node]:
        last = make_node(op, inputs, self.node.outputs[0], self.node.name, **attributes)
        return [*self.nodes, last]
