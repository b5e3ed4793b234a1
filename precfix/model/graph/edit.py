"""Edit a model by replacing some of its nodes.

`Steps` builds the nodes and constants that replace one node, and `Edit` applies such replacements
to a model. Stored plans refer to the generated names, so the way they are made must not change.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from onnx import TensorProto

from precfix.model.graph.model import Model, Names, Node, Value, make_node
from precfix.model.graph.operators import FIRST_WITH_AXES_INPUT, FIRST_WITH_REDUCE_AXES_INPUT
from precfix.model.graph.weights import Array, Weight, numpy_type

Replacement = Callable[[Node], Sequence[Node] | None]
# What a rule returns: the nodes that replace the matched node, the replacements for several nodes
# by name, or None if the rule does not match.
Changes = list[Node] | dict[str, list[Node]] | None
# The name of a tensor, or the values of a new constant.
Input = str | float | list[int] | Array

E = TypeVar("E", bound="Edit")
T = TypeVar("T")


class NotApplicable(Exception):
    """Raised by a rule that matches a node but cannot replace it. The message gives the reason."""


def require(condition: object, reason: str) -> None:
    """Raise `NotApplicable` with this reason unless the condition is true."""
    if not condition:
        raise NotApplicable(reason)


class Edit:
    """Applies replacements to one model, and collects the weights and tensors that they add.

    `refusals` gives, by node name, the reason why a rule left a matching node unchanged.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.names = model, Names.beside(model)
        self.refusals: dict[str, str] = {}
        self._weights, self._values = dict(model.weights), dict(model.values)

    def weight(self, name: str, values: Array | Weight) -> str:
        """Add a constant and return its name, which gets a suffix if `name` is taken."""
        weight = values if isinstance(values, Weight) else Weight.of(values)
        self._weights[unique := self.names.fresh(name)] = weight
        return unique

    def adopt(self, weights: Mapping[str, Weight]) -> None:
        """Add constants whose names were already reserved from `names`."""
        self._weights |= weights

    def array(self, name: str) -> Array:
        """Return the values of one of the model's weights, or of an added one."""
        return self._weights[name].array()

    def declare(self, node: Node) -> None:
        """Record the type of an added node's output: for most operators, that of the first input.

        This is only an estimate for callers that do not run shape inference afterwards.
        """
        source = node.inputs[-1 if node.op == "Where" else 0]
        known = self._weights.get(source) or self._values.get(source) or Value()
        dtype = TensorProto.INT64 if node.op == "Shape" else node.attribute("to", known.dtype)
        self._values[node.outputs[0]] = Value(dtype)

    def matches(self: E, rule: Callable[[E, Node], T | None]) -> Iterator[tuple[Node, T]]:
        """Yield each node that the rule matches and does not refuse, with the rule's result."""
        for node in self.model.nodes.values():
            try:
                if found := rule(self, node):
                    yield node, found
            except NotApplicable as reason:
                self.refusals[node.name] = str(reason)

    def apply(self: E, rule: Callable[[E, Node], Changes]) -> Model:
        """Run the rule on every node, and return the model with all of its changes."""
        changes: dict[str, list[Node]] = {}
        for node, found in self.matches(rule):
            changes |= found if isinstance(found, dict) else {node.name: found}
        return self.finish(lambda node: changes.get(node.name))

    def finish(self, replacement: Replacement) -> Model:
        """Replace each node that has a replacement, and drop the nodes that become unused.

        If no node is replaced, the same model object is returned.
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
    """Builds the nodes that replace one node.

    The new nodes are called `NAME/Operator`, except that the last takes over the name and the
    outputs of the replaced node. Where a new node's input is not a tensor's name, it becomes a
    constant: a float has the type of the replaced node's first input, and a list is INT64.

    The methods that describe the replaced node raise `NotApplicable` if the answer is not known.
    """

    def __init__(self, editor: Edit, node: Node) -> None:
        self.editor, self.model, self.node = editor, editor.model, node
        self.nodes: list[Node] = []

    # The node that is being replaced

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.node.inputs

    @property
    def x(self) -> str:
        """The first input."""
        return self.inputs[0]

    def input(self, index: int) -> str:
        """Return the name of an optional input, which is empty if the input is omitted."""
        return self.inputs[index] if index < len(self.inputs) else ""

    @property
    def attributes(self) -> dict[str, Any]:
        return {name: self.node.attribute(name) for name in self.node.attributes}

    @property
    def rank(self) -> int:
        """The rank of the first input."""
        if (shape := self.model.value(self.x).shape) is None:
            raise NotApplicable("the rank of its input is unknown")
        return len(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The static shape of the first input."""
        return self.shape_of(self.x)

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        if (shape := self.model.value(tensor).static_shape) is None:
            raise NotApplicable("a shape is not static")
        return shape

    def input_array(self, index: int) -> Array:
        """Return the values of a constant input."""
        if (weight := self.model.weights.get(self.inputs[index])) is None:
            raise NotApplicable(f"its input {index} is not a constant")
        return weight.array()

    def input_integers(self, index: int) -> list[int]:
        return [int(value) for value in self.input_array(index).flat]

    # New constants and nodes

    def fresh(self, role: str) -> str:
        """Reserve a unique name of the form `NAME/role`."""
        return self.editor.names.fresh(f"{self.node.name}/{role}")

    def constant(self, role: str, values: Array | Weight) -> str:
        """Add a constant called `NAME/role`, and return its name."""
        return self.editor.weight(f"{self.node.name}/{role}", values)

    def integers(self, role: str, *values: int) -> str:
        return self.constant(role, np.array(values, np.int64))

    def like_input(self, values: float | Array) -> Array:
        """Convert values to the type of the first input."""
        return np.array(values).astype(numpy_type(self.model.dtype(self.x)))

    def add(self, op: str, *inputs: Input, **attributes: object) -> str:
        """Add a node with one output, and return the name of that output."""
        name = self.fresh(op)
        return self._append(make_node(op, map(self._tensor, inputs), name, name, **attributes))

    def along(self, op: str, tensor: str, axis: int, **attributes: object) -> str:
        """Add a ReduceSum, Squeeze or Unsqueeze, whose axes are an attribute before opset 13."""
        if self.model.opset < FIRST_WITH_AXES_INPUT:
            return self.add(op, tensor, axes=[axis], **attributes)
        return self.add(op, tensor, self.integers("axes", axis), **attributes)

    def reduce(self, op: str, tensor: str, axes: list[int]) -> str:
        """Add a reduction other than ReduceSum, whose axes are an attribute before opset 18."""
        if self.model.opset < FIRST_WITH_REDUCE_AXES_INPUT:
            return self.add(op, tensor, axes=axes)
        return self.add(op, tensor, axes)

    def reshape(self, tensor: str, *sizes: int) -> str:
        return self.add("Reshape", tensor, self.integers("shape", *sizes))

    def sliced(self, tensor: str, cuts: Mapping[int, slice]) -> str:
        """Add a Slice along the axes that `cuts` names. A stop of 0 means the end, like None."""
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
        name = self.fresh(node.op)
        inputs = (source, *node.inputs[1:])
        return self._append(replace(node, name=name, inputs=inputs, outputs=(name,)))

    def _tensor(self, given: Input) -> str:
        if isinstance(given, str):
            return given
        if isinstance(given, float):
            given = self.like_input(given)
        dtype = given.dtype if isinstance(given, np.ndarray) else np.int64
        return self.constant("constant", np.asarray(given, dtype, order="C"))

    def _append(self, node: Node) -> str:
        self.editor.declare(node)
        self.nodes.append(node)
        return node.outputs[0]

    # Ways to finish. Each returns all the new nodes.

    def end(self, op: str, *inputs: Input, **attributes: object) -> list[Node]:
        """Add the last node, which takes over the name and the outputs of the replaced node."""
        outputs = list(self.node.outputs)
        require(op == self.node.op or not any(outputs[1:]), "it has more than one output")
        while outputs and not outputs[-1]:  # an empty name before a used output keeps its position
            outputs.pop()
        last = Node(self.node.name, op, tuple(map(self._tensor, inputs)), tuple(outputs))
        return [*self.nodes, last.with_attributes(**attributes)]

    def end_alike(self, *inputs: Input, without: str = "", **changed: object) -> list[Node]:
        """End with the same operator and, apart from the given changes, the same attributes."""
        kept = {name: value for name, value in self.attributes.items() if name != without}
        return self.end(self.node.op, *(inputs or self.inputs), **kept | changed)

    def end_reshaped(self, result: str) -> list[Node]:
        """End with a Reshape to the static shape of the replaced node's output."""
        return self.end("Reshape", result, list(self.shape_of(self.node.outputs[0])))

    def end_with(self, *results: str) -> list[Node]:
        """Make these tensors the outputs. The node that computes the first takes over the name."""
        outputs = [name for name in self.node.outputs if name]
        require(len(results) == len(outputs), "it has more than one output")
        added = {node.outputs[0] for node in self.nodes}
        ends = [name if name in added else self.add("Identity", name) for name in results]
        renamed = dict(zip(ends, outputs, strict=True))
        return [
            replace(
                node,
                name=self.node.name if node.outputs[0] == ends[0] else node.name,
                inputs=tuple(renamed.get(name, name) for name in node.inputs),
                outputs=tuple(renamed.get(name, name) for name in node.outputs),
            )
            for node in self.nodes
        ]
