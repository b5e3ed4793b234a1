"""Small steps from which patterns are matched and replaced."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from precfix.graph.infer import infer
from precfix.graph.model import Model, Names, Node, make_node
from precfix.graph.weights import FLOAT, Array, Weight


class Editor:
    """Reads one model, and collects the weights that replacements add to it."""

    def __init__(self, model: Model, overlooked: Collection[str] = ()) -> None:
        """Operators in `overlooked` do not count among a tensor's readers."""
        self._overlooked = overlooked
        self.model, self.names = model, Names.beside(model)
        self._weights = dict(model.weights)

    def origin(self, tensor: str) -> str:
        """Look through nodes that change nothing."""
        while (node := self.model.producers.get(tensor)) and self._is_transparent(node):
            tensor = node.inputs[0]
        return tensor

    def _is_transparent(self, node: Node) -> bool:
        same_type = node.inputs and self.model.dtype(node.inputs[0]) == FLOAT
        return bool(same_type) and node.kind in ("Identity", "Cast") and self.is_wide(node)

    def is_wide(self, node: Node) -> bool:
        return self.model.dtype(node.outputs[0]) == FLOAT

    def made_by(self, tensor: str, *kinds: str) -> Node | None:
        node = self.model.producers.get(self.origin(tensor))
        return node if node and node.kind in kinds else None

    def sole_reader(self, tensor: str, *kinds: str) -> Node | None:
        uses = [use for use in self.model.uses(tensor) if use[0].kind not in self._overlooked]
        if len(uses) != 1 or tensor in self.model.interface:
            return None
        node = uses[0][0]
        if self._is_transparent(node):
            return self.sole_reader(node.outputs[0], *kinds)
        return node if node.kind in kinds else None

    def with_constant(self, node: Node | None) -> tuple[str, Array] | None:
        """For a node of two inputs of which one is constant: the other, and the constant."""
        for variable, constant in either_way(node):
            if constant in self.model.weights and variable not in self.model.weights:
                return variable, self.model.weights[constant].array()
        return None

    def rank(self, tensor: str) -> int | None:
        shape = self.model.value(tensor).shape
        return None if shape is None else len(shape)

    def axes(self, reduction: Node) -> list[int] | None:
        if len(reduction.inputs) > 1 and reduction.inputs[1]:
            given = self.model.weights.get(reduction.inputs[1])
            return None if given is None else [int(axis) for axis in given.array().reshape(-1)]
        return list(reduction.attribute("axes", [])) or None

    def weight(self, wish: str, values: Array | Weight) -> str:
        held = values if isinstance(values, Weight) else Weight.of(values)
        self._weights[name := self.names.fresh(wish)] = held
        return name

    def array(self, name: str) -> Array:
        """The values of one of the model's weights, or of an added one."""
        return self._weights[name].array()

    def finish(self, replacement: Callable[[Node], Sequence[Node] | None]) -> Model:
        """Put in each node's replacement, where it has one. Nodes left unused are dropped."""
        changed = False

        def rule(node: Node) -> Iterator[Node]:
            nonlocal changed
            nodes = replacement(node)
            changed |= nodes is not None
            yield from [node] if nodes is None else nodes

        graph = self.model.graph.expand(rule)
        if not changed:
            return self.model
        return infer(replace(self.model, graph=graph, weights=self._weights).pruned())


class Steps:
    """The nodes that replace one node. The last takes over its name and its output."""

    def __init__(self, editor: Editor, node: Node) -> None:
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
        self.nodes.append(make_node(op, inputs, name, name, **attributes))
        return name

    def reshape(self, tensor: str, *sizes: int) -> str:
        return self.add("Reshape", tensor, self.integers("shape", *sizes))

    def repeat(self, node: Node, source: str) -> str:
        """Add a copy of a node that reads `source` as its first input."""
        name = self._fresh(node.op)
        self.nodes.append(
            replace(node, name=name, inputs=(source, *node.inputs[1:]), outputs=(name,))
        )
        return name

    def end(self, op: str, *inputs: str, **attributes: object) -> list[Node]:
        last = make_node(op, inputs, self.node.outputs[0], self.node.name, **attributes)
        return [*self.nodes, last]


def either_way(node: Node | None) -> list[tuple[str, str]]:
    """A commutative node's two inputs, in both orders."""
    if node is None or len(node.inputs) != 2:
        return []
    return [(node.inputs[0], node.inputs[1]), (node.inputs[1], node.inputs[0])]
