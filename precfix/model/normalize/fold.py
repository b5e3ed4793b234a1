"""Evaluate constant subgraphs in full precision, as TensorRT would when it builds.

Folding turns a transposed or shared weight into a plain one that can absorb a scale, and keeps
position tables and the like from being computed in FP16.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx

from precfix.model.graph.model import Model, Names, Node, Shape, is_standard, make_node
from precfix.model.graph.operators import RANDOM
from precfix.model.graph.weights import Array, Weight
from precfix.model.normalize.infer import infer
from precfix.model.onnx_io.export import skeleton
from precfix.model.onnx_io.parse import read_value
from precfix.model.runtime.session import CpuSession, RuntimeFailure, fragment

_NEVER = RANDOM | {"QuantizeLinear", "DequantizeLinear", "Dropout"}
# The size of these results depends on the data, but is at most a small multiple of the operand's.
_SELECTIONS = frozenset({"NonZero", "Compress", "Unique", "Slice", "Reshape", "Squeeze"})
# A result that is larger than this and than its operands is cheaper to compute than to store.
_MAX_GROWTH_ELEMENTS = 2**21
# The folded results together may use this many spare bytes plus a few times the weights' size.
_SPARE_BYTES, _COPIES = 2**28, 3
_TINY_ELEMENTS = 64
# Each round can reveal shapes that allow more folding. Whatever is left is still correct.
_MAX_ROUNDS = 12


def fold(model: Model) -> Model:
    """Replace the nodes that compute only from constants with their results."""
    room = _SPARE_BYTES + _COPIES * sum(weight.nbytes for weight in model.weights.values())
    for _ in range(_MAX_ROUNDS):
        folder = _Folder(model, room)
        graph = model.graph.expand(folder.visit)
        if not folder.changed:
            break
        model = infer(replace(model, graph=graph, weights=folder.weights).pruned())
        room = folder.room
    return model


class _Folder:
    def __init__(self, model: Model, room: int) -> None:
        self.weights, self.room, self.changed = dict(model.weights), room, False
        self._model, self._names = model, Names.beside(model)
        self._view = replace(model, weights=self.weights)
        self._outputs = frozenset(model.graph.outputs)

    def visit(self, node: Node) -> Iterator[Node]:
        if node.kind == "If" and (taken := self._view.scalar(node.inputs[0])) is not None:
            self.changed = True
            yield from self._branch(node, "then_branch" if taken else "else_branch")
            return
        results = None if self._outputs.intersection(node.outputs) else self._evaluate(node)
        if results is None:
            yield node
        else:
            self.changed = True
            self.weights.update(results)

    def _branch(self, node: Node, name: str) -> Iterator[Node]:
        body = node.bodies[name]
        yield from body.nodes
        for source, result in zip(body.outputs, node.outputs, strict=True):
            if result:
                label = self._names.fresh(f"{node.name}/{name}")
                yield from self.visit(make_node("Identity", [source], result, label))

    def _evaluate(self, node: Node) -> dict[str, Weight] | None:
        if node.domain or node.bodies or node.op in _NEVER or not is_standard(node.op, ""):
            return None
        if (sizes := self._known_sizes(node)) is not None:
            return {node.outputs[0]: Weight.of(sizes)}
        if not all(name in self.weights for name in node.needs):
            return None
        if node.op == "Identity":
            return {node.outputs[0]: self.weights[node.inputs[0]]}
        part = fragment(self._view, (node,), {})
        limit = max(_MAX_GROWTH_ELEMENTS, sum(self.weights[name].size for name in node.needs))
        if self._expected_size(node, part) > (limit if self.room > 0 else _TINY_ELEMENTS):
            return None
        try:
            results = CpuSession(part, threads=1, lean=True).run({})
        except RuntimeFailure:
            return None
        if not all(isinstance(v, np.ndarray) and v.size <= limit for v in results.values()):
            return None
        self.room -= sum(value.nbytes for value in results.values())
        return {name: Weight.of(value) for name, value in results.items()}

    def _expected_size(self, node: Node, part: Model) -> float:
        """Predict the size of the node's largest result, without computing it."""
        shapes = [self._model.value(name).static_shape for name in part.graph.outputs]
        if None in shapes:  # the operands have only just become constant
            try:
                outputs = onnx.shape_inference.infer_shapes(skeleton(part)).graph.output
            except (onnx.shape_inference.InferenceError, ValueError):
                return math.inf
            shapes = [read_value(info.type).static_shape for info in outputs]
        if None in shapes:
            return self.weights[node.inputs[0]].size if node.op in _SELECTIONS else math.inf
        return max((math.prod(shape or ()) for shape in shapes), default=math.inf)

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
