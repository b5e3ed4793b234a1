"""Replace an operator by the function with which ONNX defines it."""

from dataclasses import replace
from typing import Any

import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from precfix.model.graph.edit import Steps, require
from precfix.model.graph.model import Model, Node, schema_of
from precfix.model.onnx_io.export import node_proto, value_info
from precfix.model.onnx_io.functions import inlined
from precfix.model.onnx_io.parse import from_proto

_CALLS = "precfix.definitions"


def by_definition(steps: Steps) -> list[Node]:
    """Inline the node's ONNX function, and name its nodes and tensors after the node."""
    node, graph = steps.node, gs.import_onnx(inlined(_call(steps.model, steps.node)))
    nested = any(isinstance(value, gs.Graph) for n in graph.nodes for value in n.attrs.values())
    require(not nested, "ONNX defines it with control flow")
    for name, tensor in graph.tensors().items():
        if name not in (*node.inputs, *node.outputs):
            tensor.name = steps.fresh(name.split("__")[0])
    for inner in graph.nodes:
        last = node.outputs[0] in (tensor.name for tensor in inner.outputs)
        inner.name = node.name if last else steps.fresh(inner.op)
    body = from_proto(gs.export_onnx(graph, do_type_check=False))
    steps.editor.adopt(body.weights)
    return list(body.graph.nodes)


def _call(model: Model, node: Node) -> onnx.ModelProto:
    """Make a model whose only node calls the operator's definition as a local function."""
    schema = schema_of(node.op, model.opset)
    assert schema
    defaults = {k: a.default_value for k, a in schema.attributes.items() if a.default_value.type}
    call = node_proto(replace(node, attributes={**defaults, **node.attributes}))
    infos = [value_info(name, model.value(name)) for name in node.inputs]
    types = [info.type.SerializeToString() for info in infos]
    function = _definition(schema, model.opset, call.SerializeToString(), types)
    require(function.node, "ONNX gives no definition for these inputs")
    opsets = [helper.make_opsetid("", model.opset), helper.make_opsetid(_CALLS, 1)]
    call.domain = function.domain = _CALLS
    del function.opset_import[:]
    function.opset_import.extend(opsets)
    results = [value_info(name, model.value(name)) for name in node.outputs if name]
    inputs = {info.name: info for info in infos if info.name}.values()
    graph = helper.make_graph([call], node.op, list(inputs), results)
    return helper.make_model(graph, opset_imports=opsets, functions=[function])


def _definition(schema: Any, opset: int, call: bytes, types: list[bytes]) -> onnx.FunctionProto:
    """Return ONNX's definition of an operator.

    The definition can depend on the opset, and on the node's attributes and input types.
    """
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        body = schema.get_context_dependent_function_with_opset_version(version, call, types)
    else:
        body = schema.get_function_with_opset_version(version)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    return function
