"""Find which tensors take their node's precision, and which nodes must stay in FP32."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx

from precfix.model.graph.model import SHAPE_READERS, Model, Node, schema_of
from precfix.model.graph.operators import MOVEMENT, RANDOM
from precfix.model.graph.plugins import plugin_nodes
from precfix.model.graph.weights import FLOATS
from precfix.model.normalize.dialects import has_factors, has_lengths
from precfix.model.onnx_io.containers import type_proto
from precfix.model.onnx_io.export import node_proto
from precfix.targets.formats import BF16, FP32, Format

# Operands that ONNX would allow in FP16 although they are geometry or settings, not data.
_SETTINGS = {
    "Resize": {1, 2},
    "Upsample": {1},
    "Dropout": {1},
    "OneHot": {0, 1},
    "Range": {0, 1, 2},
    "BitCast": {0},
}
# ONNX allows these in reduced precision, but TensorRT-RTX 1.4's parser does not.
_UNPARSED = frozenset({"Celu", "MeanVarianceNormalization", "STFT"})
_UNPARSED_IN_BF16 = frozenset(
    {"GRU", "GlobalLpPool", "LpPool", "LpNormalization", "HardSwish", "Mish"}
)
_QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
_TYPE_STRINGS = {"fp16": "tensor(float16)", "bf16": "tensor(bfloat16)", "fp32": "tensor(float)"}


@dataclass(frozen=True)
class Slots:
    """Positions in a node's `operands` and `results` whose type is the node's precision."""

    operands: frozenset[int]
    results: frozenset[int]


@dataclass(frozen=True)
class Precisions:
    """The nodes whose precision a plan can set, and those whose precision it cannot.

    `free` has the slots of each node of the first kind. `fixed` has the reason for each of the
    rest.
    """

    free: Mapping[str, Slots]
    fixed: Mapping[str, str]


def precisions(model: Model, target: Format) -> Precisions:
    """Find the nodes whose precision a plan for this format can set."""
    free, fixed = {}, {}
    for node in model.nodes.values():
        floats = any(map(model.is_float, (*node.operands, *node.results)))
        if not floats or node.kind in SHAPE_READERS:
            continue
        if _is_unparsed(node, target):
            fixed[node.name] = "TensorRT's parser"
        elif slots := _slots(model, node, target):
            free[node.name] = slots
        else:
            fixed[node.name] = "operator"
    fixed |= dict.fromkeys(_shape_arithmetic(model, free), "shape arithmetic")
    region = quantized_region(model)
    # A quantized region that is already in the target format may stay so, or be kept in FP32.
    kept = {name for name in region if model.reduced_nodes.get(name) == target.onnx_type}
    for node in model.nodes.values() if region else ():
        if node.name in kept and node.name in free:
            fixed.pop(node.name, None)
        elif node.name in region and (node.name in free or node.name in fixed):
            fixed[node.name] = "quantized"
    # A plan may choose a plugin's type. It has no scaling rule, so no scale passes through.
    for node in plugin_nodes(model):
        if fixed.get(node.name) == "operator":
            free[node.name] = _float_slots(model, node)
            del fixed[node.name]
    in_order = (name for name in model.nodes if name in free and name not in fixed)
    return Precisions({name: free[name] for name in in_order}, fixed)


def _is_unparsed(node: Node, target: Format) -> bool:
    if target == BF16 and node.kind in _UNPARSED_IN_BF16:
        return True
    return target != FP32 and (node.kind in _UNPARSED or has_lengths(node) or has_factors(node))


def _float_slots(model: Model, node: Node) -> Slots:
    return Slots(
        frozenset(i for i, name in enumerate(node.operands) if model.is_float(name)),
        frozenset(i for i, name in enumerate(node.results) if model.is_float(name)),
    )


def _slots(model: Model, node: Node, target: Format) -> Slots | None:
    schema = None if node.domain else schema_of(node.op, model.opset)
    tensors = [name for name in (*node.operands, *node.results) if name]
    if schema is None or not all(map(model.dtype, tensors)):
        return None
    floats = _float_slots(model, node)
    if node.bodies or node.op in _QUANTIZERS:
        return floats
    wanted = _TYPE_STRINGS[target.name]
    inputs = {i: schema.inputs[min(i, len(schema.inputs) - 1)] for i in floats.operands}
    outputs = {i: schema.outputs[min(i, len(schema.outputs) - 1)] for i in floats.results}
    settings = _SETTINGS.get(node.op, set())
    operands = {i for i, formal in inputs.items() if wanted in formal.types and i not in settings}
    bound = {inputs[i].type_str for i in operands}
    results = {
        i
        for i, formal in outputs.items()
        if formal.type_str in bound or (node.op == "Cast" and wanted in formal.types)
    }
    unbound = {i for i, formal in outputs.items() if wanted in formal.types} - results
    if operands and unbound and node.op not in RANDOM:
        results |= unbound & _following(model, node, schema, operands, target)
    if "dtype" in node.attributes or (outputs and not results) or not (operands or results):
        return None
    return Slots(frozenset(operands), frozenset(results))


def _following(
    model: Model, node: Node, schema: onnx.defs.OpSchema, operands: set[int], target: Format
) -> set[int]:
    """Find the outputs that take these inputs' type, although the schema does not say so."""
    values = {name: model.value(name) for name in node.inputs if name}
    values |= {
        node.inputs[i]: replace(values[node.inputs[i]], dtype=target.onnx_type) for i in operands
    }
    types = {name: type_proto(value) for name, value in values.items()}
    try:
        found = onnx.shape_inference.infer_node_outputs(
            schema, node_proto(node), types, opset_imports=list(model.header.opset_import)
        )
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return set()
    reduced = {name for name in found if found[name].tensor_type.elem_type == target.onnx_type}
    return {index for index, name in enumerate(node.outputs) if name in reduced}


def _shape_arithmetic(model: Model, free: Mapping[str, Slots]) -> set[str]:
    """Find the float nodes that compute integers or settings from shapes and constants alone."""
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


def quantized_region(model: Model) -> set[str]:
    """Find the Q and DQ nodes, the nodes that read a DQ, and all between a DQ and the next Q.

    A Cast anywhere among them would keep TensorRT from fusing the region into integer kernels.
    """
    nodes = list(model.nodes.values())
    after: set[str] = set()
    before: set[str] = set()
    direct: set[str] = set()
    for node in nodes:
        if node.op == "DequantizeLinear":
            direct.update(_consumers(model, node.outputs[0]))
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


def _consumers(model: Model, tensor: str) -> set[str]:
    """Find the nodes that read a tensor, directly or through nodes that only move data."""
    found, pending = set(), [tensor]
    while pending:
        for node, index in model.uses(pending.pop()):
            if node.name not in found and node.kind in MOVEMENT and index == 0:
                pending += filter(None, node.outputs)
            found.add(node.name)
    return found
