"""An immutable model whose node and tensor names are unique across all nested graphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any

import onnx
from onnx import helper

from precfix.model.graph.weights import FLOATS, Array, Weight

Dimension = int | str | None
Shape = tuple[Dimension, ...]
Sample = Mapping[str, Array]


@dataclass(frozen=True)
class Value:
    """A tensor's type. Sequences, maps and optionals have `dtype` 0 and keep their `container`."""

    dtype: int = 0
    shape: Shape | None = None
    container: onnx.TypeProto | None = None

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.shape is None:
            return None
        sizes = tuple(size for size in self.shape if isinstance(size, int))
        return sizes if len(sizes) == len(self.shape) else None

    def unsized(self) -> Value:
        """Return the same type and rank, with every dimension unknown."""
        return self if self.shape is None else replace(self, shape=(None,) * len(self.shape))


@dataclass(frozen=True, eq=False)
class Node:
    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)
    bodies: Mapping[str, Graph] = field(default_factory=dict)
    domain: str = ""

    @property
    def kind(self) -> str:
        """The operator with its domain, so that a custom `Conv` differs from the standard one."""
        return f"{self.domain}::{self.op}" if self.domain else self.op

    @cached_property
    def operands(self) -> tuple[str, ...]:
        """The node's inputs, followed by the outputs of its subgraphs.

        These are all the tensors that must have the node's own precision.
        """
        return self.inputs + tuple(name for body in self.bodies.values() for name in body.outputs)

    @cached_property
    def results(self) -> tuple[str, ...]:
        """The tensors that the node defines: its outputs, then the inputs of its subgraphs."""
        return self.outputs + tuple(name for body in self.bodies.values() for name in body.inputs)

    @cached_property
    def needs(self) -> tuple[str, ...]:
        """The node's inputs, and the outer tensors that its subgraphs read."""
        captured = (name for body in self.bodies.values() for name in body.captures)
        return tuple(dict.fromkeys(name for name in (*self.inputs, *captured) if name))

    def attribute(self, name: str, default: Any = None) -> Any:
        if name not in self.attributes:
            return default
        return helper.get_attribute_value(self.attributes[name])

    def with_attributes(self, **values: Any) -> Node:
        made = {name: helper.make_attribute(name, value) for name, value in values.items()}
        return replace(self, attributes={**self.attributes, **made})


def make_node(op: str, inputs: Iterable[str], output: str, name: str = "", **values: Any) -> Node:
    """Make a node with one output, named after that output unless `name` is given."""
    return Node(name or output, op, tuple(inputs), (output,)).with_attributes(**values)


@dataclass(frozen=True, eq=False)
class Graph:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]

    @cached_property
    def captures(self) -> tuple[str, ...]:
        """Tensors that are read here and defined outside, weights included."""
        defined = {*self.inputs, *(name for node in self.nodes for name in node.outputs)}
        read = (*(name for node in self.nodes for name in node.needs), *self.outputs)
        return tuple(dict.fromkeys(name for name in read if name not in defined))

    def walk(self) -> Iterator[Node]:
        """Yield every node in order. The nodes of a subgraph come before the node that owns it."""
        for node in self.nodes:
            for body in node.bodies.values():
                yield from body.walk()
            yield node

    def expand(self, rule: Callable[[Node], Iterable[Node]]) -> Graph:
        """Replace each node, at every depth, by the nodes that `rule` gives for it."""
        nodes: list[Node] = []
        for node in self.nodes:
            if node.bodies:
                node = replace(node, bodies={k: b.expand(rule) for k, b in node.bodies.items()})
            nodes.extend(rule(node))
        return replace(self, nodes=tuple(nodes))

    def pruned(self) -> Graph:
        """Drop the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                if node.bodies:
                    node = replace(node, bodies={k: b.pruned() for k, b in node.bodies.items()})
                needed.update(node.needs)
                kept.append(node)
        return replace(self, nodes=tuple(reversed(kept)))


@dataclass(frozen=True, eq=False)
class Model:
    """A graph with its weights and types.

    `header` has the opsets and metadata. `interface` has the inputs and outputs as declared.
    `reduced_nodes` has the type of each node that was FP16 or BF16 before conversion to FP32.
    """

    graph: Graph
    weights: Mapping[str, Weight]
    values: Mapping[str, Value]
    interface: Mapping[str, Value]
    header: onnx.ModelProto
    reduced_nodes: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def opset(self) -> int:
        return max((int(o.version) for o in self.header.opset_import if not o.domain), default=1)

    @cached_property
    def nodes(self) -> Mapping[str, Node]:
        return {node.name: node for node in self.graph.walk()}

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes.values() for name in node.results if name}

    @cached_property
    def _uses(self) -> Mapping[str, list[tuple[Node, int]]]:
        uses = defaultdict(list)
        for node in self.nodes.values():
            for index, name in enumerate(node.operands):
                uses[name].append((node, index))
        return dict(uses)

    def uses(self, tensor: str) -> list[tuple[Node, int]]:
        """Return each node that reads `tensor`, with its position among the node's operands."""
        return self._uses.get(tensor, [])

    def origin(self, tensor: str, through: Container[str]) -> str:
        """Follow a tensor back through the first inputs of the given operators."""
        while (producer := self.producers.get(tensor)) and producer.kind in through:
            tensor = producer.inputs[0]
        return tensor

    def value(self, tensor: str) -> Value:
        if weight := self.weights.get(tensor):
            return Value(weight.dtype, weight.shape)
        return self.values.get(tensor) or Value()

    def dtype(self, tensor: str) -> int:
        return self.value(tensor).dtype

    def is_float(self, tensor: str) -> bool:
        return self.dtype(tensor) in FLOATS

    def computed_inputs(self, node: Node) -> list[str]:
        """Return the node's inputs that are neither omitted nor constant."""
        return [name for name in node.inputs if name and name not in self.weights]

    def has_constant_weights(self, node: Node) -> bool:
        return all(name in self.weights for name in node.inputs[1:] if name)

    def scalar(self, tensor: str) -> float | None:
        """Return the value of a constant with one element, or None for any other tensor."""
        weight = self.weights.get(tensor)
        if weight is None or weight.size != 1 or weight.array().dtype.kind in "Oc":
            return None
        return float(weight.array().reshape(()))

    def downstream(self, tensors: Iterable[str]) -> set[str]:
        """Return the given tensors and all whose values, not just shapes, depend on them."""
        reached, pending = set(), list(tensors)
        while pending:
            if (name := pending.pop()) and name not in reached:
                reached.add(name)
                for node, _ in self.uses(name):
                    pending.extend(() if node.kind in SHAPE_READERS else node.results)
        return reached

    def pruned(self) -> Model:
        graph = self.graph.pruned()
        weights = {name: self.weights[name] for name in graph.captures if name in self.weights}
        return replace(self, graph=graph, weights=weights)


SHAPE_READERS = frozenset({"Shape", "Size"})


@cache
def is_standard(op: str, domain: str) -> bool:
    """Whether ONNX defines the operator. Plugins often use the default domain too."""
    return bool(onnx.defs.has(op, domain))


@cache
def schema_of(op: str, opset: int, domain: str = "") -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):  # TypeError if the opset is out of range
        return None


class Names:
    """Generates names that clash with no tensor or node of a model."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._repeats: dict[str, int] = {}

    @classmethod
    def beside(cls, model: Model) -> Names:
        """Make a generator that avoids every name in this model."""
        return cls((*model.graph.inputs, *model.producers, *model.weights, *model.nodes))

    def fresh(self, base: str) -> str:
        """Reserve and return `base`, with a suffix such as `__2` if it is already taken."""
        name = base
        while name in self._taken:
            self._repeats[base] = self._repeats.get(base, 1) + 1
            name = f"{base}__{self._repeats[base]}"
        self._taken.add(name)
        return name
