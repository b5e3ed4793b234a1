"""Infer each tensor's type and, where possible, its shape."""

from dataclasses import replace

import onnx

from precfix.model.graph.model import Model, Value, is_standard
from precfix.model.onnx_io.export import skeleton
from precfix.model.onnx_io.parse import graphs, read_value
from precfix.model.runtime.session import CpuSession, RuntimeFailure

# A Loop body's inputs are the iteration number, the condition and then the loop-carried values.
_FIRST_CARRIED = 2


def infer(model: Model) -> Model:
    """Infer types and shapes from the inputs alone, since a file's inner shapes are often stale."""
    values = {name: replace(value, shape=None) for name, value in model.values.items()}
    kept, ranked = [*model.graph.inputs], list[str]()
    for node in model.nodes.values():
        for body in node.bodies.values():
            # A loop-carried value may grow with each iteration, whatever the body declares.
            fixed = _FIRST_CARRIED if node.kind == "Loop" else len(body.inputs)
            kept += body.inputs[:fixed]
            ranked += (*body.inputs[fixed:], *body.outputs)
    values |= {name: model.value(name).unsized() for name in ranked if name in values}
    model = replace(model, values=values | {name: model.value(name) for name in kept})
    asked = False
    while True:
        model = replace(model, values={**model.values, **_inferred(model)})
        if not (untyped := _untyped_results(model)):
            return model
        found = {} if asked else _known_to_runtime(model, untyped)
        if not (found := found or _guesses(model, untyped)):
            return model
        model, asked = replace(model, values={**model.values, **found}), True


def _inferred(model: Model) -> dict[str, Value]:
    proto = skeleton(model)
    for graph in graphs(proto.graph):
        computed = {name for node in graph.node for name in node.output}
        for info in graph.output:
            node = model.producers.get(info.name)
            if info.name in computed and (node is None or is_standard(node.op, node.domain)):
                info.ClearField("type")  # a stale type would stop the inference
    found = {}
    for graph in graphs(_with_shapes(proto).graph):
        for info in (*graph.input, *graph.value_info, *graph.output):
            value = read_value(info.type)
            if info.name in model.producers and (value.dtype or value.container is not None):
                known = value.shape is not None or value.container is not None
                found[info.name] = (
                    value if known else Value(value.dtype, model.value(info.name).shape)
                )
    return found


def _with_shapes(proto: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(proto, data_prop=True)
    except onnx.shape_inference.InferenceError:  # data propagation fails on some valid models
        return onnx.shape_inference.infer_shapes(proto)


def _untyped_results(model: Model) -> list[str]:
    """List the outputs of custom operators that have no declared type."""
    return [
        name
        for node in model.nodes.values()
        if not is_standard(node.op, node.domain)
        for name in node.outputs
        if name and model.value(name) == Value()
    ]


def _known_to_runtime(model: Model, names: list[str]) -> dict[str, Value]:
    """Ask ONNX Runtime for the types of custom operators' outputs.

    ONNX Runtime knows the types of its own operators, such as those of `com.microsoft`.
    """
    visible = {name for node in model.graph.nodes for name in node.outputs}.intersection(names)
    graph = replace(model.graph, outputs=(*model.graph.outputs, *sorted(visible)))
    try:
        types = CpuSession(replace(model, graph=graph), threads=1, lean=True).output_types()
    except RuntimeFailure:
        return {}
    return {name: Value(types[name]) for name in sorted(visible) if types[name]}


def _guesses(model: Model, names: list[str]) -> dict[str, Value]:
    """Guess that each output has the type of its node's first float input, or else first input."""
    found = {}
    for name in names:
        inputs = model.producers[name].inputs
        source = next(filter(model.is_float, inputs), None)
        if source is None and all(model.dtype(tensor) for tensor in inputs if tensor):
            source = next(filter(None, inputs), None)
        if source:
            found[name] = Value(model.dtype(source))
    return found
