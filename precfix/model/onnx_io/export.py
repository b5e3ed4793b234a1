"""Convert a `Model` back to an ONNX proto or file."""

import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import onnx
from onnx import TensorProto, helper, numpy_helper

from precfix.model.graph.model import Graph, Model, Names, Node, Value, is_standard, make_node
from precfix.model.graph.weights import Weight

# Shape inference reads the values of small constants, so they always stay inside the file.
INLINE_ELEMENTS = 1024
# A protocol buffer is limited to 2 GiB. This leaves some of that for the nodes.
SINGLE_FILE_BYTES = 2**31 - 2**26
# External weights are aligned, so that a reader can memory-map each one without copying it.
_ALIGNMENT = 64
_GRAPH_TAG = bytes([onnx.ModelProto.GRAPH_FIELD_NUMBER << 3 | 2])  # 2: a length follows

WeightPlacement = Callable[[str, Weight], onnx.TensorProto | None]


def is_large(weight: Weight) -> bool:
    return weight.size > INLINE_ELEMENTS and weight.dtype != TensorProto.STRING


def value_info(name: str, value: Value) -> onnx.ValueInfoProto:
    if value.container is not None:
        return helper.make_value_info(name, value.container)
    if not value.dtype:
        return helper.make_empty_tensor_value_info(name)
    return helper.make_tensor_value_info(name, value.dtype, value.shape)


def external(
    name: str, weight: Weight, location: str, offset: int, length: int
) -> onnx.TensorProto:
    """Describe a weight whose bytes are kept in another file."""
    tensor = TensorProto(name=name, data_type=weight.dtype, dims=weight.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor


def to_proto(model: Model, place: WeightPlacement | None = None) -> onnx.ModelProto:
    """Convert a model to a proto.

    `place` returns the tensor to store for each large weight, or None to make it a graph input.
    Without `place`, all weights are stored in the proto.
    """
    model, proto = _with_own_results(model), onnx.ModelProto()
    proto.CopyFrom(model.header)
    _fill_graph(proto.graph, model.graph, model)
    for name, weight in model.weights.items():
        if place is None or not is_large(weight):
            proto.graph.initializer.append(numpy_helper.from_array(weight.array(), name))
        elif (tensor := place(name, weight)) is not None:
            proto.graph.initializer.append(tensor)
        else:
            proto.graph.input.append(value_info(name, model.value(name)))
    return proto


def skeleton(model: Model) -> onnx.ModelProto:
    """Return the proto with its large weights as inputs, which is enough for ONNX's own passes."""
    return to_proto(model, lambda name, weight: None)


def fingerprint(model: Model) -> str:
    """Return a hash that two models share only if their saved files would be equal."""
    proto = to_proto(model, lambda name, weight: external(name, weight, weight.digest, 0, 0))
    return hashlib.sha256(proto.SerializeToString(deterministic=True)).hexdigest()


def save(model: Model, path: Path) -> list[Path]:
    """Save the model, with external data if it is too large for one file, and return the files."""
    if sum(weight.nbytes for weight in model.weights.values()) < SINGLE_FILE_BYTES:
        _write_whole(model, path)
        return [path]
    data = path.with_name(f"{path.name}.data")
    with data.open("wb") as stream:

        def append(name: str, weight: Weight) -> onnx.TensorProto:
            stream.write(bytes(-stream.tell() % _ALIGNMENT))
            offset = stream.tell()
            return external(name, weight, data.name, offset, stream.write(raw_bytes(weight)))

        path.write_bytes(to_proto(model, append).SerializeToString())
    return [data, path]


def _write_whole(model: Model, path: Path) -> None:
    """Write a single file one weight at a time. `onnx.save` needs three times their total memory.

    Protobuf allows fields in any order, but the graph's length must precede the graph. The graph is
    therefore written to a temporary file first.
    """
    proto = to_proto(model, lambda name, weight: TensorProto())
    proto.graph.ClearField("initializer")
    with tempfile.TemporaryFile(dir=path.parent) as graph, path.open("wb") as stream:
        graph.write(proto.graph.SerializeToString())
        for name, weight in model.weights.items():
            tensor = numpy_helper.from_array(weight.array(), name)
            graph.write(onnx.GraphProto(initializer=[tensor]).SerializeToString())
        proto.ClearField("graph")
        stream.write(proto.SerializeToString() + _GRAPH_TAG + _varint(graph.tell()))
        graph.seek(0)
        shutil.copyfileobj(graph, stream)


def _varint(number: int) -> bytes:
    """Encode a number as a protobuf varint: seven bits per byte, starting with the lowest."""
    rest, low = divmod(number, 128)
    return bytes([low + 128]) + _varint(rest) if rest else bytes([low])


def raw_bytes(weight: Weight) -> bytes:
    """Return the weight's bytes as ONNX stores them, with four-bit types packed."""
    return bytes(numpy_helper.from_array(weight.array()).raw_data)


def node_proto(node: Node) -> onnx.NodeProto:
    """Export the node alone, with empty bodies."""
    proto = onnx.NodeProto(name=node.name, op_type=node.op, domain=node.domain or None)
    proto.input.extend(node.inputs)
    proto.output.extend(node.outputs)
    proto.attribute.extend(node.attributes.values())
    for name in node.bodies:
        proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g.name = name
    return proto


def _with_own_results(model: Model) -> Model:
    """Add an Identity for each result that a body cannot return as it is.

    A body may return only what its own nodes compute, and each such tensor only once.
    """
    if not any(node.bodies for node in model.graph.nodes):
        return model
    names, values = Names.beside(model), dict(model.values)

    def completed(body: Graph) -> Graph:
        own = {name for node in body.nodes for name in node.outputs}
        nodes, outputs = list(body.nodes), []
        for name in body.outputs:
            if name in own:
                own.remove(name)
                outputs.append(name)
            else:
                outputs.append(copy := names.fresh(f"{name}/result"))
                nodes.append(make_node("Identity", [name], copy))
                values[copy] = model.value(name)
        return replace(body, outputs=tuple(outputs), nodes=tuple(nodes))

    def rule(node: Node) -> Iterator[Node]:
        bodies = {key: completed(body) for key, body in node.bodies.items()}
        yield replace(node, bodies=bodies) if bodies else node

    return replace(model, graph=model.graph.expand(rule), values=values)


def _fill_graph(proto: onnx.GraphProto, graph: Graph, model: Model) -> None:
    proto.name = graph.name or "graph"
    proto.input.extend(value_info(name, model.value(name)) for name in graph.inputs)
    proto.output.extend(value_info(name, model.value(name)) for name in graph.outputs)
    for node in graph.nodes:
        proto.node.append(node_proto(node))
        for attribute in proto.node[-1].attribute if node.bodies else ():
            if body := node.bodies.get(attribute.name):
                _fill_graph(attribute.g, body, model)
        if not is_standard(node.op, node.domain):  # ONNX cannot infer its outputs' types
            inner = (name for name in node.outputs if name and name not in graph.outputs)
            proto.value_info.extend(value_info(name, model.value(name)) for name in inner)
