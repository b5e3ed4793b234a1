"""Bring a model into the one form that the rest of precfix handles. Its function is kept."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from precfix.formats import FP32
from precfix.graph.model import Model, Names, Node, Value
from precfix.graph.weights import FLOAT, FLOATS, NARROW, Weight, numpy_type, onnx_type

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_FIRST_OPSET_WITH_EXPAND = 8


def retype(model: Model, old: frozenset[int], new: int) -> Model:
    """Give every tensor of an `old` type the `new` one. The declared interface is remembered."""

    def node_rule(node: Node) -> Iterator[Node]:
        changed = {name: new for name in _TYPE_ATTRIBUTES if node.attribute(name) in old}
        node = node.with_attributes(**changed) if changed and not node.domain else node
        if node.kind == "ConstantOfShape" and "value" in node.attributes:
            fill = Weight.of(numpy_helper.to_array(node.attribute("value")))
            if fill.dtype in old:
                node = node.with_attributes(value=numpy_helper.from_array(fill.cast(new).array()))
        yield node

    def value_rule(value: Value) -> Value:
        if value.container is not None:
            return Value(container=_retype_container(value.container, old, new))
        return replace(value, dtype=new) if value.dtype in old else value

    return replace(
        model,
        graph=model.graph.expand(node_rule),
        values={name: value_rule(value) for name, value in model.values.items()},
        weights={
            name: Weight.of(weight.cast(new).array()) if weight.dtype in old else weight
            for name, weight in model.weights.items()
        },
    )


def widen(model: Model) -> Model:
    """Undo an earlier conversion to FP16 or BF16, as far as that can be done."""
    return retype(model, NARROW, FLOAT)


def expose_constants(model: Model) -> Model:
    """Turn values that hide in attributes or types into weights, which a plan can edit.

    CastLike becomes Cast, a float ConstantOfShape an Expand, and an old Clip's floor a Max.
    """
    weights, names = dict(model.weights), Names.beside(model)

    def rule(node: Node) -> Iterator[Node]:
        if node.kind == "CastLike" and (target := model.dtype(node.inputs[1])):
            node = replace(node, op="Cast", inputs=node.inputs[:1]).with_attributes(to=target)
        elif node.kind == "ConstantOfShape" and model.opset >= _FIRST_OPSET_WITH_EXPAND:
            given = node.attribute("value")
            fill = np.zeros((), np.float32) if given is None else numpy_helper.to_array(given)
            if onnx_type(fill) in FLOATS:
                name = names.fresh(f"{node.outputs[0]}/fill")
                weights[name] = Weight.of(fill.reshape(()))
                node = replace(node, op="Expand", inputs=(name, *node.inputs), attributes={})
        elif node.kind == "Clip" and model.opset >= _FIRST_OPSET_WITH_EXPAND:
            floor = node.attribute("min", 0.0)
            if floor > 0 and node.attribute("max", FP32.largest) >= FP32.largest:
                name = names.fresh(f"{node.outputs[0]}/floor")
                weights[name] = Weight.of(np.array(floor, numpy_type(model.dtype(node.inputs[0]))))
                node = replace(node, op="Max", inputs=(*node.inputs, name), attributes={})
        yield node

    return replace(model, graph=model.graph.expand(rule), weights=weights)


def _retype_container(proto: onnx.TypeProto, old: frozenset[int], new: int) -> onnx.TypeProto:
    if proto.HasField("sequence_type"):
        inner = _retype_container(proto.sequence_type.elem_type, old, new)
        return helper.make_sequence_type_proto(inner)
    if proto.HasField("optional_type"):
        inner = _retype_container(proto.optional_type.elem_type, old, new)
        return helper.make_optional_type_proto(inner)
    result: onnx.TypeProto = onnx.TypeProto.FromString(proto.SerializeToString())
    if result.HasField("tensor_type") and result.tensor_type.elem_type in old:
        result.tensor_type.elem_type = new
    return result
