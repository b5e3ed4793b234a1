"""Nodes that only a TensorRT plugin can compute."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from precfix.graph.model import Model, Node, Value, is_standard, make_node
from precfix.graph.precision import Precisions, float_slots, precisions
from precfix.graph.structure import Structure
from precfix.graph.weights import FLOAT

_RUNTIME_DOMAINS = ("com.microsoft", "ai.onnx")
# ONNX Runtime has these in the default domain at every opset, though ONNX does not.
_RUNTIME_OPERATORS = frozenset({"SimplifiedLayerNormalization", "Affine", "Crop", "ImageScaler"})


def is_plugin(node: Node) -> bool:
    known = node.domain.startswith(_RUNTIME_DOMAINS) or node.kind in _RUNTIME_OPERATORS
    return not known and not is_standard(node.op, node.domain)


def plugin_nodes(model: Model) -> list[Node]:
    return [node for node in model.nodes.values() if is_plugin(node)]


def recorded_results(node: Node) -> dict[str, str]:
    """For each result, the key under which a sample holds it. Converting a model keeps the keys."""
    return {name: f"{node.name}::result{i}" for i, name in enumerate(node.outputs) if name}


def without_plugins(model: Model) -> Model:
    """A model that the CPU can run, given what each plugin returned as further inputs."""
    keys = {k: v for node in plugin_nodes(model) for k, v in recorded_results(node).items()}
    if not keys:
        return model

    def rule(node: Node) -> Iterator[Node]:
        if not is_plugin(node):
            yield node
            return
        for name, key in recorded_results(node).items():
            yield make_node("Cast", [key], name, key, to=model.dtype(name))

    given = {k: Value(FLOAT if model.is_float(n) else model.dtype(n)) for n, k in keys.items()}
    graph = replace(model.graph.expand(rule), inputs=(*model.graph.inputs, *given))
    return replace(model, graph=graph, values={**model.values, **given})


class PluginStructure(Structure):
    """Lets a plan choose a plugin's type. It has no scaling rule, so no scale passes through."""

    @cached_property
    def precisions(self) -> Precisions:
        model, found = self.model, precisions(self.model, self.target)
        typed = {
            node.name: float_slots(model, node)
            for node in plugin_nodes(model)
            if found.fixed.get(node.name) == "operator"
        }
        free = {
            name: typed.get(name) or found.free[name]
            for name in model.nodes
            if name in typed or name in found.free
        }
        return Precisions(free, {k: why for k, why in found.fixed.items() if k not in typed})
