"""Put several nodes in the place of one, in a model that has its types already."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from precfix.graph.model import Model, Names, Node, Value, make_node
from precfix.graph.weights import FLOAT, Array, Weight


class Expansion:
    """Collects what is added to one model. New names begin with that of the node being replaced."""

    def __init__(self, model: Model, label: str) -> None:
        self.model, self._label, self._names = model, label, Names.beside(model)
        self._values, self._weights = dict(model.values), dict(model.weights)
        self._prefix = label
        self._made: list[Node] = []

    def constant(self, role: str, held: Array | Weight) -> str:
        name = self._names.fresh(f"{self._prefix}/{role}")
        self._weights[name] = held if isinstance(held, Weight) else Weight.of(held)
        return name

    def integers(self, role: str, *values: int) -> str:
        return self.constant(role, np.array(values, np.int64))

    def add(self, op: str, *inputs: str, dtype: int = FLOAT, **attributes: object) -> str:
        self._values[name := self._names.fresh(f"{self._prefix}/{op}")] = Value(dtype)
        self._made.append(make_node(op, inputs, name, name, **attributes))
        return name

    def head(self, tensor: str, coarsener: Array) -> str:
        """Adding and taking away 2**n times a number leaves 24 - n of its bits.

        Casts there and back would be simpler, but TensorRT-RTX drops them.
        """
        large = self.add("Mul", tensor, self.constant("coarsener", coarsener))
        return self.add("Sub", self.add("Add", tensor, large), large)

    def finish(self, rule: Callable[[Node], Node]) -> Model:
        """`rule` gives the node that follows those which it adds. Unused nodes are dropped."""

        def expanded(node: Node) -> tuple[Node, ...]:
            self._prefix, self._made = f"{node.name}/{self._label}", []
            last = rule(node)
            return (*self._made, last)

        graph = self.model.graph.expand(expanded)
        return replace(self.model, graph=graph, values=self._values, weights=self._weights).pruned()
