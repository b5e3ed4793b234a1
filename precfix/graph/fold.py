"""Evaluate constant subgraphs in full precision, as TensorRT would when it builds.

Folding turns a transposed or shared weight into a plain one that can absorb a scale, and keeps
position tables and the like from being computed in FP16.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from precfix.graph.infer import infer
from precfix.graph.model import Model, Node, Shape
from precfix.graph.runtime import RuntimeFailure, Session, fragment
from precfix.graph.weights import Array, Weight

RANDOM = frozenset(
    {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
    | {"Bernoulli", "Multinomial"}
)
_NEVER = RANDOM | {"QuantizeLinear", "DequantizeLinear", "Dropout"}
# A result that is larger than this and than its operands is cheaper to compute than to store.
_MAX_GROWTH_ELEMENTS = 2**21
# Each round can reveal shapes that allow more folding. Whatever is left is still correct.
_MAX_ROUNDS = 12


def fold(model: Model) -> Model:
    for _ in range(_MAX_ROUNDS):
        folder = _Folder(model)
        graph = model.graph.expand(folder.visit)
        if len(folder.weights) == len(model.weights):
            break
        model = infer(replace(model, graph=graph, weights=folder.weights).pruned())
    return model


class _Folder:
    def __init__(self, model: Model) -> None:
        self.weights = dict(model.weights)
        self._model = model
        self._view = replace(model, weights=self.weights)
        self._outputs = frozenset(model.graph.outputs)

    def visit(self, node: Node) -> Iterator[Node]:
        results = None if self._outputs.intersection(node.outputs) else self._evaluate(node)
        if results is None:
            yield node
        else:
            self.weights.update(results)

    def _evaluate(self, node: Node) -> dict[str, Weight] | None:
        if node.domain or node.bodies or node.op in _NEVER:
            return None
        if (sizes := self._known_sizes(node)) is not None:
            return {node.outputs[0]: Weight.of(sizes)}
        if not all(name in self.weights for name in node.needs):
            return None
        if node.op == "Identity":
            return {node.outputs[0]: self.weights[node.inputs[0]]}
        limit = max(_MAX_GROWTH_ELEMENTS, sum(self.weights[name].size for name in node.needs))
        if self._expected_size(node) > limit:
            return None
        try:
            results = Session(fragment(self._view, (node,), {}), threads=1, lean=True).run({})
        except RuntimeFailure:
            return None
        if all(isinstance(v, np.ndarray) and v.size <= limit for v in results.values()):
            return {name: Weight.of(value) for name, value in results.items()}
        return None

    def _expected_size(self, node: Node) -> int:
        """The result's size, found before any memory is spent on it."""
        if node.op in ("Expand", "ConstantOfShape", "Tile"):
            asked = math.prod(map(int, self.weights[node.inputs[-1]].array().reshape(-1)))
            return asked * (self.weights[node.inputs[0]].size if node.op == "Tile" else 1)
        return math.prod(self._model.value(node.outputs[0]).static_shape or ())

    def _known_sizes(self, node: Node) -> Array | None:
        """Evaluate Shape or Size, or a Gather from a Shape, where the sizes are fixed."""
        if node.op == "Shape":
            return _as_array(self._shape_read_by(node))
        if node.op == "Size":
            sizes = self._view.value(node.inputs[0]).static_shape
            return None if sizes is None else np.array(math.prod(sizes), np.int64)
        if node.op == "Gather" and node.inputs[1] in self.weights:
            source = self._model.producers.get(node.inputs[0])
            shape = self._shape_read_by(source) if source and source.kind == "Shape" else None
            indices = self.weights[node.inputs[1]].array()
            if shape is not None and all(-len(shape) <= i < len(shape) for i in indices.flat):
                picked = _as_array(tuple(shape[i] for i in indices.flat))
                return None if picked is None else picked.reshape(indices.shape)
        return None

    def _shape_read_by(self, node: Node) -> Shape | None:
        shape = self._view.value(node.inputs[0]).shape
        return None if shape is None else shape[node.attribute("start") : node.attribute("end")]


def _as_array(shape: Shape | None) -> Array | None:
    fixed = shape is not None and all(isinstance(size, int) for size in shape)
    return np.array(shape, np.int64) if fixed else None
