"""Change a model's float types, and turn constants in attributes into weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from precfix.model.graph.model import Model, Names, Node, Value, make_node
from precfix.model.graph.operators import FIRST_WITH_EXPAND
from precfix.model.graph.weights import FLOAT, FLOATS, REDUCED, Weight, numpy_type, onnx_type
from precfix.model.onnx_io.containers import element_type, type_proto, with_elements
from precfix.model.onnx_io.parse import read_value
from precfix.targets.formats import FP32

# These attributes set the type of a node's output. The others below set its compute type.
RESULT_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")
_TYPE_ATTRIBUTES = (*RESULT_TYPE_ATTRIBUTES, "stash_type", "precision", "softmax_precision")


def retype(model: Model, old: frozenset[int], new: int) -> Model:
    """Give every tensor of an `old` type the `new` one. `model.interface` is left as it is."""
    names = Names.beside(model)

    def value_rule(value: Value) -> Value:
        return with_elements(value, new) if element_type(value) in old else value

    values = {name: value_rule(value) for name, value in model.values.items()}

    def same_bits(node: Node) -> Iterator[Node]:
        """Put Casts around a BitCast, whose result depends on its original types."""
        (source,), (result,) = node.inputs, node.outputs
        if model.dtype(source) in old:
            node = replace(node, inputs=(names.fresh(f"{source}/bits"),))
            values[node.inputs[0]] = model.value(source)
            yield make_node("Cast", [source], node.inputs[0], to=model.dtype(source))
        if model.dtype(result) in old:
            node = replace(node, outputs=(names.fresh(f"{result}/bits"),))
            values[node.outputs[0]] = model.value(result)
        yield node
        if node.outputs[0] != result:
            yield make_node("Cast", node.outputs, result, names.fresh(result), to=new)

    def node_rule(node: Node) -> Iterator[Node]:
        if node.kind == "BitCast":
            yield from same_bits(node)
            return
        given = () if node.domain else node.attributes.keys() & _TYPE_ATTRIBUTES
        changed: dict[str, object] = {n: new for n in sorted(given) if node.attribute(n) in old}
        if node.kind == "ConstantOfShape" and "value" in node.attributes:
            fill = Weight.of(numpy_helper.to_array(node.attribute("value")))
            if fill.dtype in old:
                changed["value"] = numpy_helper.from_array(fill.cast(new).array())
        elif node.kind == "Optional" and "type" in node.attributes:
            changed["type"] = type_proto(value_rule(read_value(node.attribute("type"))))
        yield node.with_attributes(**changed) if changed else node

    return replace(
        model,
        graph=model.graph.expand(node_rule),
        values=values,
        weights={
            name: Weight.of(weight.cast(new).array()) if weight.dtype in old else weight
            for name, weight in model.weights.items()
        },
    )


def upcast(model: Model) -> Model:
    """Undo an earlier conversion to FP16 or BF16 as far as possible, and remove its Casts."""
    types = {element_type(value) for value in model.values.values()}
    if REDUCED.isdisjoint(types | {weight.dtype for weight in model.weights.values()}):
        return model
    reduced, casts = dict(model.reduced_nodes), set()
    for node in model.nodes.values():
        used = {model.dtype(name) for name in (*node.operands, *node.results)} & FLOATS
        if len(used) == 1 and used <= REDUCED:
            reduced[node.name] = min(used)
        if node.kind == "Cast" and used & REDUCED:
            ends = {model.dtype(node.inputs[0]), node.attribute("to")}
            casts.update([node.name] if ends <= REDUCED | {FLOAT} else [])
    return _without(replace(retype(model, REDUCED, FLOAT), reduced_nodes=reduced), casts)


def _without(model: Model, idle: set[str]) -> Model:
    """Remove the `idle` nodes, which return their input. The model's I/O names are preserved."""
    alias: dict[str, str] = {}
    removed = set()
    local = {name for node in model.graph.nodes for name in node.outputs}
    for node in (node for node in model.nodes.values() if node.name in idle):
        source, result = _resolved(alias, node.inputs[0]), node.outputs[0]
        if result not in model.interface:
            alias[result] = source
        elif source in local and source not in model.interface:
            alias[source] = result
        else:
            continue
        removed.add(node.name)

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(_resolved(alias, name) for name in names)

    def rule(node: Node) -> Iterator[Node]:
        if node.name not in removed:
            bodies = {k: replace(b, outputs=renamed(b.outputs)) for k, b in node.bodies.items()}
            inputs, outputs = renamed(node.inputs), renamed(node.outputs)
            yield replace(node, inputs=inputs, outputs=outputs, bodies=bodies)

    return replace(model, graph=model.graph.expand(rule))


def _resolved(alias: Mapping[str, str], name: str) -> str:
    while name in alias:
        name = alias[name]
    return name


def expose_constants(model: Model) -> Model:
    """Make implicit constants and types explicit, so that a plan can edit them.

    CastLike becomes Cast, and a float ConstantOfShape becomes Expand. A Clip that has only a
    positive `min` attribute, as in older opsets, becomes Max.
    """
    weights, names = dict(model.weights), Names.beside(model)

    def rule(node: Node) -> Iterator[Node]:
        if node.kind == "CastLike" and (target := model.dtype(node.inputs[1])):
            node = replace(node, op="Cast", inputs=node.inputs[:1]).with_attributes(to=target)
        elif node.kind == "ConstantOfShape" and model.opset >= FIRST_WITH_EXPAND:
            given = node.attribute("value")
            fill = np.zeros((), np.float32) if given is None else numpy_helper.to_array(given)
            if onnx_type(fill) in FLOATS and fill.size == 1:
                name = names.fresh(f"{node.outputs[0]}/fill")
                weights[name] = Weight.of(fill.reshape(()))
                node = replace(node, op="Expand", inputs=(name, *node.inputs), attributes={})
        elif node.kind == "Clip" and model.opset >= FIRST_WITH_EXPAND:
            floor = node.attribute("min", 0.0)
            unbounded = node.attribute("max", FP32.largest) >= FP32.largest
            if floor > 0 and unbounded and model.is_float(node.inputs[0]):
                name = names.fresh(f"{node.outputs[0]}/floor")
                weights[name] = Weight.of(np.array(floor, numpy_type(model.dtype(node.inputs[0]))))
                node = replace(node, op="Max", inputs=(*node.inputs, name), attributes={})
        yield node

    return replace(model, graph=model.graph.expand(rule), weights=weights)
