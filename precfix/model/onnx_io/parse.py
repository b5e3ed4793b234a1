"""Build a `Model` from a proto, giving every node and tensor one stable, unique name."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import onnx
from onnx import AttributeProto

from precfix.errors import InputError
from precfix.model.graph.model import Dimension, Graph, Model, Names, Node, Value
from precfix.model.graph.weights import Weight
from precfix.model.onnx_io.limits import MAX_NESTING, too_deep
from precfix.model.onnx_io.tensors import TensorReader

# The opset for a model that imports only other domains. It needs one, since Casts may be added.
_DEFAULT_OPSET = 13


def read_value(proto: onnx.TypeProto) -> Value:
    """Convert an ONNX type to a `Value`."""
    if not proto.HasField("tensor_type"):
        return Value(container=_detached(proto)) if proto.WhichOneof("value") else Value()
    tensor = proto.tensor_type
    if not tensor.HasField("shape"):
        return Value(tensor.elem_type)
    return Value(tensor.elem_type, tuple(map(_dimension, tensor.shape.dim)))


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph and all the bodies nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                yield from graphs(attribute.g)


def from_proto(
    proto: onnx.ModelProto, source: Path | None = None, held: Mapping[str, Weight] | None = None
) -> Model:
    """Convert a proto to a `Model`. `held` supplies the weights that a skeleton lists as inputs."""
    reader = _Reader(proto.graph, source, held or {})
    graph = reader.graph(proto.graph, ChainMap(), 0)
    header = onnx.ModelProto(
        ir_version=max(proto.ir_version, 4),  # before 4, each weight must also be an input
        producer_name=proto.producer_name,
        producer_version=proto.producer_version,
        domain=proto.domain,
        model_version=proto.model_version,
        doc_string=proto.doc_string,
    )
    header.metadata_props.extend(proto.metadata_props)
    opsets = {_domain(o.domain): o.version for o in proto.opset_import}
    if not all(0 < version < 2**31 for version in opsets.values()):
        raise InputError(f"The model's opset versions are invalid ({opsets}). Export it again.")
    opsets.setdefault("", _DEFAULT_OPSET)
    for domain, version in opsets.items():
        header.opset_import.add(domain=domain, version=version)
    interface = {name: reader.values.get(name, Value()) for name in (*graph.inputs, *graph.outputs)}
    return Model(graph, reader.weights, reader.values, interface, header)


class _Reader:
    def __init__(
        self, root: onnx.GraphProto, source: Path | None, held: Mapping[str, Weight]
    ) -> None:
        self.weights = dict(held)
        self.values: dict[str, Value] = {}
        self._tensors = TensorReader(source)
        self._seen_tensors: set[str] = set()
        self._seen_nodes: set[str] = set()
        self._tensor_names = Names(name for graph in graphs(root) for name in _defined(graph))
        self._node_names = Names(node.name for graph in graphs(root) for node in graph.node)

    def graph(self, proto: onnx.GraphProto, outer: ChainMap[str, str], depth: int) -> Graph:
        if depth > MAX_NESTING:
            raise too_deep()
        scope = outer.new_child({name: self._tensor_name(name) for name in _defined(proto)})
        for tensor in proto.initializer:
            self.weights[scope[tensor.name]] = Weight.of(self._tensors.dense(tensor))
        for sparse in proto.sparse_initializer:
            self.weights[scope[sparse.values.name]] = Weight.of(self._tensors.sparse(sparse))
        for info in (*proto.value_info, *proto.output, *proto.input):
            if info.name in scope.maps[0]:
                self.values[scope[info.name]] = read_value(info.type)
        nodes = []
        for node in proto.node:
            if node.op_type == "Constant" and not _domain(node.domain):
                array = self._tensors.constant(node)
                self.weights[scope[node.output[0]]] = Weight.of(array)
            else:
                nodes.append(self._node(node, scope, depth))
        inputs = tuple(scope[v.name] for v in proto.input if scope[v.name] not in self.weights)
        outputs = tuple(_resolve(scope, v.name, "The model's output list") for v in proto.output)
        return _sorted(Graph(proto.name, inputs, outputs, tuple(nodes)))

    def _tensor_name(self, name: str) -> str:
        unique = self._tensor_names.fresh(name) if name in self._seen_tensors else name
        self._seen_tensors.add(name)
        return unique

    def _node(self, proto: onnx.NodeProto, scope: ChainMap[str, str], depth: int) -> Node:
        name = proto.name
        if not name or name in self._seen_nodes:
            first = next(filter(None, proto.output), "")
            name = self._node_names.fresh(name or f"{proto.op_type}_{first}")
        self._seen_nodes.add(name)
        attributes, bodies = {}, {}
        for attribute in proto.attribute:
            if attribute.type == AttributeProto.GRAPH:
                bodies[attribute.name] = self.graph(attribute.g, scope, depth + 1)
            elif attribute.HasField("g") or attribute.graphs or attribute.ref_attr_name:
                raise InputError(
                    f"The attribute '{attribute.name}' of node '{name}' is a list of graphs, an "
                    "unresolved reference or damaged. Export the model with plain attributes."
                )
            else:
                attributes[attribute.name] = self._tensors.attribute(attribute)
        inputs = tuple(_resolve(scope, tensor, f"Node '{name}'") for tensor in proto.input)
        outputs = tuple(tensor and scope[tensor] for tensor in proto.output)
        return Node(name, proto.op_type, inputs, outputs, attributes, bodies, _domain(proto.domain))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _detached(proto: onnx.TypeProto) -> onnx.TypeProto:
    copy = onnx.TypeProto()
    copy.CopyFrom(proto)
    return copy


def _dimension(proto: onnx.TensorShapeProto.Dimension) -> Dimension:
    if proto.HasField("dim_value") and proto.dim_value >= 0:
        return int(proto.dim_value)
    return proto.dim_param or None


def _defined(graph: onnx.GraphProto) -> list[str]:
    names = [value.name for value in graph.input] + [tensor.name for tensor in graph.initializer]
    names += [sparse.values.name for sparse in graph.sparse_initializer]
    names += [name for node in graph.node for name in node.output if name]
    return list(dict.fromkeys(names))


def _resolve(scope: Mapping[str, str], tensor: str, reader: str) -> str:
    if tensor and tensor not in scope:
        raise InputError(
            f"{reader} needs the tensor '{tensor}', which nothing in the model defines. "
            "The file is damaged: export it again."
        )
    return tensor and scope[tensor]


def _sorted(graph: Graph) -> Graph:
    """Put producers before their consumers. A graph that is in order keeps its order."""
    position = {name: i for i, node in enumerate(graph.nodes) for name in node.outputs}
    if all(position.get(n, -1) < i for i, node in enumerate(graph.nodes) for n in node.needs):
        return graph
    before = {
        index: [position[name] for name in node.needs if name in position]
        for index, node in enumerate(graph.nodes)
    }
    try:
        order = list(TopologicalSorter(before).static_order())
    except CycleError as error:
        raise InputError(
            f"Node '{graph.nodes[error.args[1][0]].name}' depends on its own output, so the "
            "model cannot run. Export it again."
        ) from error
    return replace(graph, nodes=tuple(graph.nodes[index] for index in order))
