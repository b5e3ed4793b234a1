"""Nodes that only a TensorRT plugin can compute."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import onnx

from precfix.graph.model import Model, Node
from precfix.graph.precision import Precisions, Slots, precisions
from precfix.graph.structure import Structure

_RUNTIME_DOMAINS = ("com.microsoft", "ai.onnx")
# ONNX Runtime has these in the default domain at every opset, though ONNX does not.
_RUNTIME_OPERATORS = frozenset({"SimplifiedLayerNormalization", "Affine", "Crop", "ImageScaler"})


def is_plugin(node: Node) -> bool:
    known = node.domain.startswith(_RUNTIME_DOMAINS) or node.kind in _RUNTIME_OPERATORS
    return not known and not onnx.defs.has(node.op, node.domain)


def plugin_nodes(model: Model) -> list[Node]:
    return [node for node in model.nodes.values() if is_plugin(node)]


def without_plugins(model: Model) -> Model:
    """A model that the CPU can run, given what each plugin returned as further inputs."""
    if not (plugins := plugin_nodes(model)):
        return model

    def rule(node: Node) -> Iterator[Node]:
        yield from () if is_plugin(node) else (node,)

    results = tuple(name for node in plugins for name in node.outputs if name)
    graph = replace(model.graph.expand(rule), inputs=model.graph.inputs + results)
    return replace(model, graph=graph)


class PluginStructure(Structure):
    """Lets a plan choose a plugin's type. It has no scaling rule, so no scale passes through."""

    @cached_property
    def precisions(self) -> Precisions:
        model, found = self.model, precisions(self.model, self.target)
        typed = {
            node.name: Slots(
                frozenset(i for i, name in enumerate(node.inputs) if model.is_float(name)),
                frozenset(i for i, name in enumerate(node.outputs) if model.is_float(name)),
            )
            for node in plugin_nodes(model)
            if found.fixed.get(node.name) == "operator"
        }
        free = {
            name: typed.get(name) or found.free[name]
            for name in model.nodes
            if name in typed or name in found.free
        }
        return Precisions(free, {k: why for k, why in found.fixed.items() if k not in typed})
