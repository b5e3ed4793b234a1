"""Work out each tensor's type and, where it can be known, its shape."""

from dataclasses import replace

import onnx

from precfix.graph.export import skeleton
from precfix.graph.model import Model, Value
from precfix.graph.parse import graphs, read_value


def infer(model: Model) -> Model:
    """Infer from the inputs alone, since the shapes that files declare inside are often stale."""
    inner = {name: replace(value, shape=None) for name, value in model.values.items()}
    given = [*model.graph.inputs]
    given += (name for n in model.nodes.values() for b in n.bodies.values() for name in b.inputs)
    model = replace(model, values=inner | {name: model.value(name) for name in given})
    while True:
        model = replace(model, values={**model.values, **_inferred(model)})
        if not (guesses := _custom_results(model)):
            return model
        model = replace(model, values={**model.values, **guesses})


def _inferred(model: Model) -> dict[str, Value]:
    proto = skeleton(model)
    try:
        proto = onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except onnx.shape_inference.InferenceError:  # value propagation trips over some valid models
        proto = onnx.shape_inference.infer_shapes(proto)
    found = {}
    for graph in graphs(proto.graph):
        for info in (*graph.input, *graph.value_info, *graph.output):
            value = read_value(info.type)
            if info.name in model.producers and (value.dtype or value.container is not None):
                found[info.name] = value
    return found


def _custom_results(model: Model) -> dict[str, Value]:
    """Take a custom operator's undeclared results to have the type of its first input."""
    return {
        name: Value(model.dtype(node.inputs[0]))
        for node in model.nodes.values()
        if node.inputs and model.dtype(node.inputs[0]) and not onnx.defs.has(node.op, node.domain)
        for name in node.outputs
        if name and model.value(name) == Value()
    }
