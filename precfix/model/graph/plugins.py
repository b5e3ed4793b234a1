"""Nodes that only a TensorRT plugin can compute."""

from collections.abc import Iterator
from dataclasses import replace

from precfix.model.graph.model import Model, Node, Value, is_standard, make_node
from precfix.model.graph.weights import FLOAT

_RUNTIME_DOMAINS = ("com.microsoft", "ai.onnx")
# ONNX Runtime has these in the default domain at every opset, though ONNX does not.
_RUNTIME_OPERATORS = frozenset({"SimplifiedLayerNormalization", "Affine", "Crop", "ImageScaler"})


def is_plugin(node: Node) -> bool:
    known = node.domain.startswith(_RUNTIME_DOMAINS) or node.kind in _RUNTIME_OPERATORS
    return not known and not is_standard(node.op, node.domain)


def plugin_nodes(model: Model) -> list[Node]:
    return [node for node in model.nodes.values() if is_plugin(node)]


def recorded_results(node: Node) -> dict[str, str]:
    """Map each output of a plugin to the key under which a sample stores its recorded value.

    The keys stay the same when the model is converted.
    """
    return {name: f"{node.name}::result{i}" for i, name in enumerate(node.outputs) if name}


def without_plugins(model: Model) -> Model:
    """Return a model that runs on the CPU and takes the plugins' outputs as extra inputs."""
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
