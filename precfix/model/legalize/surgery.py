"""Write the nodes that take one node's place, with onnx-graphsurgeon."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs
from onnx import helper

from precfix.model.graph.edit import NotApplicable
from precfix.model.graph.model import Model, Names, Node, schema_of
from precfix.model.graph.operators import FIRST_WITH_REDUCE_AXES_INPUT
from precfix.model.graph.weights import Array, numpy_type
from precfix.model.onnx_io.export import node_proto, value_info
from precfix.model.onnx_io.functions import inlined
from precfix.model.onnx_io.parse import from_proto

Tensor = Any  # one of onnx-graphsurgeon's, which has no types
_CALLS = "precfix.definitions"


class Surgery:
    """A graph of its own for one node, so that the model's weights need not be loaded.

    In `add` and `end`, a float is a constant of the node's type, and a list one of INT64.
    """

    def __init__(self, model: Model, node: Node, names: Names) -> None:
        self.model, self.node, self._names = model, node, names
        self._graph = gs.Graph(opset=model.opset)
        self._given: dict[str, Tensor] = {}
        self.inputs = [self.outer(name) if name else None for name in node.inputs]
        self.x = self.inputs[0]
        self.attributes = {name: node.attribute(name) for name in node.attributes}

    def input(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    @property
    def rank(self) -> int:
        if (shape := self.model.value(self.node.inputs[0]).shape) is None:
            raise NotApplicable("the rank of its input is unknown")
        return len(shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shape_of(self.node.inputs[0])

    def shape_of(self, tensor: str) -> tuple[int, ...]:
        if (shape := self.model.value(tensor).static_shape) is None:
            raise NotApplicable("a shape is not fixed")
        return shape

    def array(self, index: int) -> Array:
        if (weight := self.model.weights.get(self.node.inputs[index])) is None:
            raise NotApplicable(f"its input {index} is not a constant")
        return weight.array()

    def constant(self, index: int) -> list[int]:
        return [int(value) for value in self.array(index).flat]

    def outer(self, name: str) -> Tensor:
        """Any tensor that the model has made before the node."""
        return self._given.setdefault(name, gs.Variable(name, np.float32))

    def add(self, op: str, *inputs: Any, **attributes: Any) -> Tensor:
        name = self.fresh(op)
        return self._layer(op, name, inputs, [name], attributes)[0]

    def reduce(self, op: str, tensor: Tensor, axes: list[int]) -> Tensor:
        if self.model.opset >= FIRST_WITH_REDUCE_AXES_INPUT:
            return self.add(op, tensor, axes)
        return self.add(op, tensor, axes=axes)

    def like_input(self, values: float | Array) -> Array:
        """Give constants the type of the node's first input."""
        return np.array(values).astype(numpy_type(self.model.dtype(self.node.inputs[0])))

    def end(self, op: str, *inputs: Any, **attributes: Any) -> Model:
        """Add the last node, which takes over the name and the outputs, and return all."""
        if any(self.node.outputs[1:]) and op != self.node.op:
            raise NotApplicable("it has more than one output")
        outputs = [name for name in self.node.outputs if name]
        self._graph.outputs = self._layer(op, self.node.name, inputs, outputs, attributes)
        return self._exported()

    def end_with(self, *results: Tensor) -> Model:
        """Make these the node's outputs. The node that makes the first takes over its name."""
        outputs = [name for name in self.node.outputs if name]
        if len(results) != len(outputs):
            raise NotApplicable("it has more than one output")
        self._graph.outputs = [
            each if each.inputs else self.add("Identity", each) for each in results
        ]
        for tensor, name in zip(self._graph.outputs, outputs, strict=True):
            tensor.name = name
        self._graph.outputs[0].inputs[0].name = self.node.name
        return self._exported()

    def end_reshaped(self, result: Tensor) -> Model:
        return self.end("Reshape", result, list(self.shape_of(self.node.outputs[0])))

    def _exported(self) -> Model:
        self._graph.inputs = list(self._given.values())
        return from_proto(gs.export_onnx(self._graph, do_type_check=False))

    def end_alike(self, *inputs: Any, without: str = "", **changed: Any) -> Model:
        """End with the same operator and, but for the changes, the same attributes."""
        kept = {name: value for name, value in self.attributes.items() if name != without}
        return self.end(self.node.op, *(inputs or self.inputs), **kept | changed)

    def by_definition(self) -> Model:
        """The function by which ONNX itself defines the operator."""
        graph = gs.import_onnx(inlined(self._call()))
        if any(isinstance(value, gs.Graph) for n in graph.nodes for value in n.attrs.values()):
            raise NotApplicable("ONNX defines it with control flow")
        for name, tensor in graph.tensors().items():
            if name not in (*self.node.inputs, *self.node.outputs):
                tensor.name = self.fresh(name.split("__")[0])
        for node in graph.nodes:
            last = self.node.outputs[0] in (tensor.name for tensor in node.outputs)
            node.name = self.node.name if last else self.fresh(node.op)
        return from_proto(gs.export_onnx(graph, do_type_check=False))

    def _call(self) -> onnx.ModelProto:
        model, node = self.model, self.node
        schema = schema_of(node.op, model.opset)
        assert schema
        defaults = {
            k: a.default_value for k, a in schema.attributes.items() if a.default_value.type
        }
        call = node_proto(replace(node, attributes={**defaults, **node.attributes}))
        infos = [value_info(name, model.value(name)) for name in node.inputs]
        types = [info.type.SerializeToString() for info in infos]
        function = _definition(schema, model.opset, call.SerializeToString(), types)
        if not function.node:
            raise NotApplicable("ONNX gives no definition for these inputs")
        opsets = [helper.make_opsetid("", model.opset), helper.make_opsetid(_CALLS, 1)]
        call.domain = function.domain = _CALLS
        del function.opset_import[:]
        function.opset_import.extend(opsets)
        results = [value_info(name, model.value(name)) for name in node.outputs if name]
        inputs = {info.name: info for info in infos if info.name}.values()
        graph = helper.make_graph([call], node.op, list(inputs), results)
        return helper.make_model(graph, opset_imports=opsets, functions=[function])

    def fresh(self, role: str) -> str:
        return self._names.fresh(f"{self.node.name}/{role}")

    def _layer(
        self, op: str, name: str, inputs: Any, outputs: list[str], attributes: dict[str, Any]
    ) -> list[Tensor]:
        operands, results = list(map(self._tensor, inputs)), [gs.Variable(n) for n in outputs]
        self._graph.layer(op=op, name=name, inputs=operands, outputs=results, attrs=attributes)
        return results

    def _tensor(self, given: Any) -> Tensor:
        if given is None:
            return gs.Variable.empty()
        if isinstance(given, gs.Tensor):
            return given
        if isinstance(given, float):
            given = self.like_input(given)
        values = given if isinstance(given, np.ndarray) else np.array(given, np.int64)
        return gs.Constant(self.fresh("constant"), values)


LegalizationRule = Callable[[Surgery], Model]


def _definition(schema: Any, opset: int, call: bytes, types: list[bytes]) -> onnx.FunctionProto:
    """Get ONNX's own definition of an operator.

    An operator may be defined anew for each opset, and for each node.
    """
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        body = schema.get_context_dependent_function_with_opset_version(version, call, types)
    else:
        body = schema.get_function_with_opset_version(version)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(body)
    return function
