"""The element types that TensorRT's parsers reject, and rules that compute in another type."""

from collections.abc import Iterator, Mapping

import numpy as np
from onnx import TensorProto

from precfix.model.graph.edit import Steps
from precfix.model.graph.model import SHAPE_READERS, Model, Node
from precfix.model.graph.operators import MOVEMENT
from precfix.model.graph.weights import FLOAT, FLOATS, Array, type_name
from precfix.model.legalize.quantizers import QUANTIZERS
from precfix.model.legalize.refusals import NEVER, Refusal
from precfix.model.legalize.rounds import LegalizationRule
from precfix.targets.platforms import OLDEST, Release

_BOOL, _INT8, _INT32, _INT64 = (
    TensorProto.BOOL,
    TensorProto.INT8,
    TensorProto.INT32,
    TensorProto.INT64,
)
_INTEGERS = frozenset({_INT8, _INT32, _INT64})
# The first release that supports each type. No release supports the others. 0 means unknown.
_TYPES: Mapping[int, Release] = {
    **dict.fromkeys((0, _BOOL, *_INTEGERS, *FLOATS), OLDEST),
    TensorProto.UINT8: (8, 5),
    **dict.fromkeys((TensorProto.BFLOAT16, TensorProto.FLOAT8E4M3FN, TensorProto.INT4), (10, 0)),
    TensorProto.FLOAT4E2M1: (10, 8),
}
# The first release in which each operator accepts booleans, or integers, as its data.
_WITH_BOOLEANS: Mapping[str, Release] = {
    **dict.fromkeys(("Equal", "Where", "Gather", "GatherElements", "GatherND"), (8, 5)),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "DepthToSpace", "SpaceToDepth", "Resize"), NEVER),
}
_WITH_INTEGERS: Mapping[str, Release] = {
    "Resize": (8, 5),
    **dict.fromkeys(("ArgMax", "ArgMin", "TopK"), (8, 6)),
    "Sign": (10, 0),
    "Pow": (10, 12),
    **dict.fromkeys(("Relu", "MatMul", "Gemm", "PRelu"), NEVER),
}
_ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div", "Mod"})


def type_refusals(model: Model, node: Node) -> Iterator[Refusal]:
    if node.op in QUANTIZERS:
        return
    for dtype in dict.fromkeys(map(model.dtype, (*node.inputs, *node.outputs))):
        if (since := _TYPES.get(dtype, NEVER)) > OLDEST:
            remedy = "Export the model with float32 or int32 instead"
            yield Refusal(node, "type", since, f"it supports no {type_name(dtype)}", remedy)
    ends = (name for name in (*node.inputs, *node.outputs) if name in model.interface)
    if any(model.interface[name].container for name in ends):
        what, remedy = (
            "inputs and outputs must be tensors",
            "Export the model with a tensor for each item",
        )
        yield Refusal(node, "type", NEVER, what, remedy)
    data = model.dtype(node.inputs[-1 if node.op == "Where" else 0]) if node.inputs else 0
    what, remedy = f"it supports no {type_name(data)} here", "Cast the operands to float32 first"
    if data == _BOOL and node.op in _WITH_BOOLEANS:
        yield Refusal(node, "booleans", _WITH_BOOLEANS[node.op], what, remedy)
    if data == _INT8 and node.op not in MOVEMENT | SHAPE_READERS:
        until = NEVER if node.op in ("Clip", "Mod") else (10, 0)
        yield Refusal(node, "type", until, what, "Export the model with int32 instead")
    if data in _INTEGERS and node.op in _WITH_INTEGERS:
        reason = f"integer {node.op}"
        yield Refusal(node, reason, _WITH_INTEGERS[node.op], what, remedy)
    elif node.op == "Pow" and not model.is_float(node.inputs[1]) and model.dtype(node.inputs[1]):
        yield Refusal(node, "integer exponent", (10, 8), "it supports no integer exponent", remedy)
    for name in node.inputs if node.op in _ARITHMETIC and data == _INT64 else ():
        if name in model.weights and exceeds_int32(model.weights[name].array()):
            what = f"it computes in int32, and the constant '{name}' does not fit in int32"
            yield Refusal(node, "type", (10, 0), what, "Compute that part in your program")


def exceeds_int32(values: Array) -> bool:
    return bool((values != values.astype(np.int32)).any())


def _on_floats(steps: Steps) -> list[Node]:
    """Run a node with boolean inputs on the floats 0.0 and 1.0.

    Reducing no elements gives an infinity, whose sign makes the final comparison correct.
    """
    node = steps.node
    operands = [
        steps.add("Cast", name, to=FLOAT)
        if steps.model.dtype(name) == _BOOL and (node.op, slot) != ("Where", 0)
        else name
        for slot, name in enumerate(node.inputs)
    ]
    if node.op == "Equal":
        return steps.end_alike(*operands)
    return steps.end(
        "Greater", steps.add(node.op, *operands, **steps.attributes), np.array(0.5, "f")
    )


def _extreme_index(steps: Steps) -> list[Node]:
    """ArgMax(x) = ArgMax(x == max(x)). Unlike a Cast of x, this is exact for every integer."""
    op = "ReduceMax" if steps.node.op == "ArgMax" else "ReduceMin"
    hits = steps.add("Equal", steps.x, steps.reduce(op, steps.x, [steps.node.attribute("axis", 0)]))
    return steps.end("ArgMax", steps.add("Cast", hits, to=FLOAT), **steps.attributes)


def _float_exponent(steps: Steps) -> list[Node]:
    return steps.end_alike(steps.x, steps.add("Cast", steps.inputs[1], to=FLOAT))


RETYPINGS: Mapping[str, LegalizationRule] = {
    "booleans": _on_floats,
    "integer ArgMax": _extreme_index,
    "integer ArgMin": _extreme_index,
    "integer Relu": lambda steps: steps.end("Max", steps.x, 0.0),
    "integer Sign": lambda steps: steps.end("Min", steps.add("Max", steps.x, -1.0), 1.0),
    "integer exponent": _float_exponent,
}
