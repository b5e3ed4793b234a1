"""Which nodes DLA takes, by NVIDIA's documented layer limits.

With real hardware the builder decides, and these only explain its choices.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from precfix.graph.model import SHAPE_READERS, Model, Node

# How many separate subgraphs one DLA core can hold.
_LOADABLES = {"xavier": 8, "orin": 16}
_MOST_BATCH = {"xavier": 32, "orin": 4096}
_MOST_SIZE = 8192
_FREE = frozenset({"Cast", "Identity", "Dropout"})  # these become no layer
_ALWAYS = frozenset(
    {"Relu", "Sigmoid", "Tanh", "LeakyRelu", "BatchNormalization", "Abs"}
    | {"Add", "Sub", "Mul", "Max", "Min", "Sum"}
)
_ORIN_ONLY = frozenset(
    {"Softmax", "Reshape", "Flatten", "Transpose", "Slice", "Split", "Sin", "Cos", "ReduceMax"}
)


def computes(model: Model, node: Node) -> bool:
    """Whether a node becomes a layer that works on float data."""
    touches_floats = any(map(model.is_float, (*node.inputs, *node.outputs)))
    return touches_floats and node.kind not in _FREE | SHAPE_READERS


@dataclass(frozen=True)
class Chip:
    """`unsupported` has each node of one model that this DLA refuses, with the limit it breaks."""

    name: str
    loadables: int
    unsupported: Mapping[str, str]


def chip_for(model: Model, chip: str) -> Chip:
    """The model's shapes must be fixed."""
    inside = {n.name for top in model.graph.nodes for b in top.bodies.values() for n in b.walk()}
    found = {}
    for node in model.nodes.values():
        if computes(model, node):
            why = (
                "it lies in an If or a loop" if node.name in inside else _refusal(model, node, chip)
            )
            if why:
                found[node.name] = f"unsupported: {why}"
    return Chip(chip, _LOADABLES[chip], found)


def _refusal(model: Model, node: Node, chip: str) -> str | None:
    check = _CHECKS.get(node.kind)
    if check is None and node.kind not in _ALWAYS | _ORIN_ONLY:
        return f"DLA has no {node.op}"
    if node.kind in _ORIN_ONLY and chip != "orin":
        return f"only Orin's DLA has {node.op}"
    tensors = [
        n for n in (*node.inputs, *node.outputs) if model.is_float(n) and n not in model.weights
    ]
    for name in tensors:
        if (shape := model.value(name).static_shape) is None:
            return "its shape is not fixed"
        if len(shape) > 4:
            return "a tensor has more than 4 axes"
        if len(shape) == 4 and shape[0] > _MOST_BATCH[chip]:
            return f"its batch is over {_MOST_BATCH[chip]}"
        if max(shape, default=0) > _MOST_SIZE:
            return f"an axis is longer than {_MOST_SIZE}"
    return check(model, node) if check else None


def _shape(model: Model, tensor: str) -> tuple[int, ...]:
    return model.value(tensor).static_shape or ()


def _outside(values: Sequence[float], low: float, high: float, what: str) -> str | None:
    return None if all(low <= v <= high for v in values) else f"its {what} is outside {low}..{high}"


def _constant(model: Model, node: Node, index: int) -> list[float] | None:
    weight = model.weights.get(node.inputs[index]) if index < len(node.inputs) else None
    return None if weight is None else [float(value) for value in weight.array().reshape(-1)]


def _conv(model: Model, node: Node) -> str | None:
    kernel, pads = _shape(model, node.inputs[1])[2:], node.attribute("pads", [0])
    if node.inputs[1] not in model.weights or len(kernel) != 2:
        return "it is not a 2-D convolution with constant weights"
    if node.op == "ConvTranspose":
        plain = node.attribute("group", 1) == 1 and max(node.attribute("dilations", [1])) == 1
        if any(pads) or not plain:
            return "it has padding, groups or dilation"
        return _outside(kernel, 1, 22, "kernel") or _outside(
            node.attribute("strides", []), 1, 32, "stride"
        )
    if any(pad >= kernel[axis % 2] for axis, pad in enumerate(pads)):
        return "its padding is not smaller than its kernel"
    return (
        _outside(kernel, 1, 32, "kernel")
        or _outside(node.attribute("strides", []), 1, 8, "stride")
        or _outside(node.attribute("dilations", []), 1, 32, "dilation")
    )


def _pool(model: Model, node: Node) -> str | None:
    window = node.attribute("kernel_shape")
    if len(window) != 2:
        return "it is not 2-D"
    return (
        _outside(window, 1, 8, "window")
        or _outside(node.attribute("strides", []), 1, 16, "stride")
        or _outside(node.attribute("pads", []), 0, 7, "padding")
    )


def _constant_second(model: Model, node: Node) -> str | None:
    return None if node.inputs[1] in model.weights else "its second input is not constant"


def _clip(model: Model, node: Node) -> str | None:
    low = _constant(model, node, 1) or [node.attribute("min")]
    high = _constant(model, node, 2) or [node.attribute("max", 0.0)]
    return "its lower bound is not 0" if low != [0] else _outside(high, 1, 127, "upper bound")


def _concat(model: Model, node: Node) -> str | None:
    is_channels = len(_shape(model, node.outputs[0])) == 4 and node.attribute("axis") in (1, -3)
    return None if is_channels else "it does not join channels"


def _lrn(model: Model, node: Node) -> str | None:
    return None if node.attribute("size") in (3, 5, 7, 9) else "its window is not 3, 5, 7 or 9"


def _resize(model: Model, node: Node) -> str | None:
    before, after = _shape(model, node.inputs[0]), _shape(model, node.outputs[0])
    most = {b"nearest": 32, b"linear": 4}.get(node.attribute("mode", b"nearest"))
    whole = len(before) == 4 and all(a and b % a == 0 for a, b in zip(before, after, strict=True))
    if most is None or not whole or before[:2] != after[:2]:
        return "it is not a nearest or linear enlargement of height and width by a whole factor"
    return _outside([b // a for a, b in zip(before, after, strict=True)], 1, most, "factor")


def _keeps_batch(model: Model, node: Node) -> str | None:
    before = _shape(model, node.inputs[0])
    if any(_shape(model, name)[:1] != before[:1] for name in node.outputs):
        return "it changes the batch axis"
    if node.op in ("Slice", "Split") and len(before) != 4:
        return "it is not 4-D"
    return _outside(_constant(model, node, 4) or [], 1, 1, "step") if node.op == "Slice" else None


_CHECKS: dict[str, Callable[[Model, Node], str | None]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("MatMul", "Gemm", "PRelu"), _constant_second),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Reshape", "Flatten", "Transpose", "Slice", "Split"), _keeps_batch),
    "Clip": _clip,
    "Concat": _concat,
    "LRN": _lrn,
}
