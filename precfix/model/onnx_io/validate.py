"""Validate a model before it is used, and name the cause if it is damaged.

ONNX's own model checker is too strict: it rejects unsorted nodes, plugins, deprecated operators and
stale shapes, all of which TensorRT accepts.
"""

from collections import Counter
from collections.abc import Iterator

import onnx
from onnx import TensorProto

from precfix.errors import InputError, first_line
from precfix.model.graph.model import Model, Node, schema_of
from precfix.model.onnx_io.export import node_proto
from precfix.model.onnx_io.parse import graphs


def check_names(proto: onnx.ModelProto) -> None:
    """Check that all names are valid text, and that no graph defines a tensor twice."""
    for graph in graphs(proto.graph):
        if bad := next((name for name in _texts(proto, graph) if not isinstance(name, str)), None):
            raise _invalid(f"the text {bad!r:.80} is not UTF-8")
        given = {value.name for value in (*graph.input, *graph.initializer)}
        made = (name for node in graph.node for name in node.output if name)
        for names in ((*given, *made), (value.name for value in graph.input)):
            for name, count in Counter(names).most_common(1):
                if count > 1:
                    raise _invalid(f"it defines the tensor '{name}' {count} times")
        if "" in given or not all(value.name for value in graph.output):
            raise _invalid("an input, an output or a weight has no name")


def _texts(proto: onnx.ModelProto, graph: onnx.GraphProto) -> Iterator[str]:
    yield from (graph.name, proto.producer_name, proto.producer_version, proto.domain)
    yield from (proto.doc_string, *(opset.domain for opset in proto.opset_import))
    yield from (weight.name for weight in graph.initializer)
    yield from (weight.values.name for weight in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.value_info):
        yield value.name
        yield from (size.dim_param for size in value.type.tensor_type.shape.dim)
    for node in graph.node:
        yield from (node.name, node.op_type, node.domain, *node.input, *node.output)
        yield from (attribute.name for attribute in node.attribute)


def check_nodes(model: Model) -> None:
    """Check each standard node against its ONNX schema."""
    context = onnx.checker.C.CheckerContext()
    context.ir_version = min(model.header.ir_version, onnx.IR_VERSION)
    context.opset_imports = opsets = {o.domain: o.version for o in model.header.opset_import}
    for node in model.nodes.values():
        if node.domain not in opsets or not node.op:
            raise _invalid(f"it imports no opset for node '{node.name}' ({node.kind})")
        schema = schema_of(node.op, opsets[node.domain], node.domain)
        if schema is not None and schema.deprecated:
            continue
        try:
            if onnx.defs.has(node.op, node.domain):
                onnx.checker.check_node(node_proto(node), context)
        except (onnx.checker.ValidationError, ValueError) as error:
            raise _invalid(f"node '{node.name}' fails with: {first_line(error)}") from error
        _check_bodies(model, node)


def _check_bodies(model: Model, node: Node) -> None:
    given, made = len(node.inputs), len(node.outputs)
    wanted = {"If": (0, made), "Loop": (given, made + 1)}.get(node.kind)
    if node.kind == "Scan" and model.opset >= 9:
        wanted = given, made
        if not 0 < node.attribute("num_scan_inputs") <= given:
            raise _invalid(f"node '{node.name}' scans inputs that it does not have")
    for name, body in node.bodies.items() if wanted else ():
        if (found := (len(body.inputs), len(body.outputs))) != wanted:
            raise _invalid(
                f"the {name} of node '{node.name}' has {found} inputs and outputs, not {wanted}"
            )


def check_types(model: Model) -> None:
    """Check that every input has a type, and that every type is one that ONNX defines."""
    known = set(TensorProto.DataType.values())
    for name, value in model.values.items():
        untyped = name in model.graph.inputs and not value.dtype and value.container is None
        if untyped or value.dtype not in known:
            raise _invalid(f"the tensor '{name}' has no known type")


def _invalid(why: str) -> InputError:
    return InputError(f"The model is not valid ONNX: {why}. Export it again.")
