"""Which tensors take their node's precision, and which nodes cannot leave FP32 at all."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import onnx

from precfix.formats import Format
from precfix.graph.model import SHAPE_READERS, Model, Node
from precfix.graph.weights import FLOATS

# Operands that ONNX would allow in FP16 although they are geometry or settings, not data.
_SETTINGS = {"Resize": {1, 2}, "Upsample": {1}, "Dropout": {1}, "OneHot": {0, 1}}
_QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
_TYPE_STRINGS = {"fp16": "tensor(float16)", "bf16": "tensor(bfloat16)", "fp32": "tensor(float)"}


@dataclass(frozen=True)
class Slots:
    """Positions in a node's `operands` and `results` whose type is the node's precision."""

    operands: frozenset[int]
    results: frozenset[int]


@dataclass(frozen=True)
class Precisions:
    """`free` has each node that a plan can type. `fixed` says why others stay as they are."""

    free: Mapping[str, Slots]
    fixed: Mapping[str, str]


def precisions(model: Model, target: Format) -> Precisions:
    free, fixed = {}, {}
    for node in model.nodes.values():
        floats = any(map(model.is_float, (*node.operands, *node.results)))
        if not floats or node.kind in SHAPE_READERS:
            continue
        if slots := _slots(model, node, target):
            free[node.name] = slots
        else:
            fixed[node.name] = "operator"
    fixed |= dict.fromkeys(_shape_arithmetic(model, free), "shape arithmetic")
    fixed |= dict.fromkeys(_quantized(model) & {*free, *fixed}, "quantized")
    return Precisions({name: slots for name, slots in free.items() if name not in fixed}, fixed)


@cache
def _schema(op: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset, "")
    except onnx.defs.SchemaError:
        return None


def _slots(model: Model, node: Node, target: Format) -> Slots | None:
    schema = None if node.domain else _schema(node.op, model.opset)
    tensors = [name for name in (*node.operands, *node.results) if name]
    if schema is None or not all(map(model.dtype, tensors)):
        return None
    operands = {i for i, name in enumerate(node.operands) if model.is_float(name)}
    results = {i for i, name in enumerate(node.results) if model.is_float(name)}
    if node.bodies:
        return Slots(frozenset(operands), frozenset(results))
    wanted = _TYPE_STRINGS[target.name]
    inputs = {i: schema.inputs[min(i, len(schema.inputs) - 1)] for i in operands}
    outputs = {i: schema.outputs[min(i, len(schema.outputs) - 1)] for i in results}
    settings = _SETTINGS.get(node.op, set())
    operands = {i for i, formal in inputs.items() if wanted in formal.types and i not in settings}
    bound = {inputs[i].type_str for i in operands}
    results = {
        i
        for i, formal in outputs.items()
        if formal.type_str in bound or (node.op == "Cast" and wanted in formal.types)
    }
    if "dtype" in node.attributes or (outputs and not results) or not (operands or results):
        return None
    return Slots(frozenset(operands), frozenset(results))


def _shape_arithmetic(model: Model, free: Mapping[str, Slots]) -> set[str]:
    """Nodes that compute integers or settings, in floats, from shapes and constants alone."""
    data = model.downstream(model.graph.inputs)
    outputs = set(model.graph.outputs)
    found: set[str] = set()

    def is_setting(tensor: str) -> bool:
        return tensor not in outputs and all(
            node.name in found or node.name not in free or index not in free[node.name].operands
            for node, index in model.uses(tensor)
        )

    for node in reversed(list(model.nodes.values())):
        if node.name in free and not node.bodies and not data.intersection(node.inputs):
            floats = [name for name in node.outputs if model.dtype(name) in FLOATS]
            if all(map(is_setting, floats)):
                found.add(node.name)
    return found


def _quantized(model: Model) -> set[str]:
    """Q and DQ nodes, their direct consumers, and all on a path from a DQ to the next Q.

    A Cast anywhere in there would keep TensorRT from fusing the region into integer kernels.
    """
    nodes = list(model.nodes.values())
    after: set[str] = set()
    before: set[str] = set()
    direct: set[str] = set()
    for node in nodes:
        if node.op == "DequantizeLinear":
            direct.update(user.name for user, _ in model.uses(node.outputs[0]))
        if node.op == "DequantizeLinear" or after.intersection(node.operands):
            after.update(filter(model.is_float, node.results))
    for node in reversed(nodes):
        if node.op == "QuantizeLinear" or before.intersection(node.results):
            before.update(filter(model.is_float, node.operands))
    return direct | {
        node.name
        for node in nodes
        if node.op in _QUANTIZERS
        or (after.intersection(node.operands) and before.intersection(node.results))
    }
