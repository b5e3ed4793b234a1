"""Rewrite activations that do not commute with a factor, so that per-channel factors pass through.

With z = x / s, each of these forms computes f(x) / s in nodes that TensorRT can fuse:

    x g(x)         z g(z s)                     SiLU, and decomposed hard-swish or GELU
    Clip(x, a, b)  Min(Max(z, a / s), b / s)    for a = 0 with a Relu, which fuses into the Conv
    any other      f(z s) / s                   HardSwish, Gelu and the like, as one node

If a squeeze-and-excitation gate e follows the activation, the factor is applied to the gate
instead, so that the added Mul works on only one value for each channel: f(x) e / s = f(x) (e / s).
"""

from precfix.model.graph.edit import Steps
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import COMPUTE_BOUND
from precfix.model.graph.weights import Array
from precfix.model.legalize.dla.limits import clip_bounds

_CURVED = frozenset({"HardSwish", "Gelu", "Mish", "Elu", "Selu", "Celu"})
_SIGMOIDS = frozenset({"Sigmoid", "HardSigmoid"})
_BOUNDED = _SIGMOIDS | {"Tanh", "Erf", "Clip"}
_NO_BOUND = 1e30


def is_activation(model: Model, node: Node) -> bool:
    """Whether `scaled_activation` has a form for the node."""
    return node.kind in _CURVED or (node.kind == "Clip" and clip_bounds(model, node) is not None)


def passing_operand(model: Model, mul: Node) -> int | None:
    """Return the index of the input of a Mul that carries the channels, which the other gates.

    If neither input is bounded, as in SwiGLU, it is the one that comes straight from a Conv or GEMM
    layer.
    """
    if len(set(model.computed_inputs(mul))) != 2:
        return None
    makers = [model.producers.get(name) for name in mul.inputs]
    origins = [_behind_constants(model, maker) for maker in makers]
    for gates in (
        [bool(node and node.kind in _SIGMOIDS) for node in makers],
        [bool(node and node.kind in _BOUNDED) for node in origins],
        [not (node and node.kind in COMPUTE_BOUND) for node in origins],
    ):
        if sum(gates) == 1:
            return gates.index(False)
    return None


def excitation_slot(model: Model, mul: Node) -> int | None:
    """Return the index of a Mul's input that gates an activation with one value per channel."""
    if mul.kind != "Mul" or (slot := passing_operand(model, mul)) is None:
        return None
    maker, gate = model.producers.get(mul.inputs[slot]), mul.inputs[1 - slot]
    if not maker or {*(model.value(gate).shape or ())[2:]} != {1}:
        return None
    is_self_gated = maker.kind == "Mul" and any(
        reader.kind in _SIGMOIDS and reader.outputs[0] in maker.inputs
        for operand in maker.inputs
        for reader, _ in model.uses(operand)
    )
    return 1 - slot if is_self_gated or is_activation(model, maker) else None


def scaled_excitation(steps: Steps, slot: int, factors: Array) -> list[Node]:
    """Write a Mul whose output is divided by `factors`, by scaling its input with index `slot`."""
    inputs = list(steps.node.inputs)
    inputs[slot] = steps.add("Mul", inputs[slot], steps.constant("inverse", 1 / factors))
    return steps.end("Mul", *inputs)


def _behind_constants(model: Model, node: Node | None) -> Node | None:
    while node and node.kind in ("Add", "Mul", "Div") and len(model.computed_inputs(node)) == 1:
        node = model.producers.get(model.computed_inputs(node)[0])
    return node


def scaled_activation(steps: Steps, true: str, factors: Array) -> list[Node]:
    """Write an activation whose input and output are divided by `factors`.

    `true` is the name of the unscaled input.
    """
    node, scaled = steps.node, steps.node.inputs[0]
    bounds = clip_bounds(steps.editor.model, node) if node.op == "Clip" else None
    if not bounds:
        return steps.end("Mul", steps.repeat(node, true), steps.constant("inverse", 1 / factors))
    low, high = bounds
    if low == 0:
        scaled = steps.add("Relu", scaled)
    elif low > -_NO_BOUND:
        scaled = steps.add("Max", scaled, steps.constant("lower", low / factors))
    if high < _NO_BOUND:
        return steps.end("Min", scaled, steps.constant("upper", high / factors))
    return steps.end("Identity", scaled)
