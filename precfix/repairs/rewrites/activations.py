"""Let a factor for each channel pass through an activation that is not homogeneous.

With z = x / s, each of these gives f(x) / s in nodes that TensorRT can join in one kernel:

    x g(x)         z g(z s)                     SiLU, and hard-swish or GELU spelled out
    Clip(x, a, b)  Min(Max(z, a / s), b / s)    with a Relu, which the Conv takes, for a = 0
    any other      f(z s) / s                   HardSwish, Gelu and the like, as one node

Where a squeeze-and-excitation gate e follows the activation, the factor joins that instead, and the
added Mul works on one value for each channel: f(x) e / s = f(x) (e / s).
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


def passing_operand(model: Model, product: Node) -> int | None:
    """Tell which of a Mul's two computed operands carries the channels, while the other gates it.

    Where neither is bounded, as in SwiGLU, it is the one that comes straight from a product.
    """
    if len(set(model.computed_inputs(product))) != 2:
        return None
    makers = [model.producers.get(name) for name in product.inputs]
    origins = [_behind_constants(model, maker) for maker in makers]
    for gates in (
        [bool(node and node.kind in _SIGMOIDS) for node in makers],
        [bool(node and node.kind in _BOUNDED) for node in origins],
        [not (node and node.kind in COMPUTE_BOUND) for node in origins],
    ):
        if sum(gates) == 1:
            return gates.index(False)
    return None


def excitation_slot(model: Model, product: Node) -> int | None:
    """Tell which operand of a Mul has one value for each channel, and gates an activation."""
    if product.kind != "Mul" or (slot := passing_operand(model, product)) is None:
        return None
    maker, gate = model.producers.get(product.inputs[slot]), product.inputs[1 - slot]
    if not maker or {*(model.value(gate).shape or ())[2:]} != {1}:
        return None
    is_self_gated = maker.kind == "Mul" and any(
        reader.kind in _SIGMOIDS and reader.outputs[0] in maker.inputs
        for operand in maker.inputs
        for reader, _ in model.uses(operand)
    )
    return 1 - slot if is_self_gated or is_activation(model, maker) else None


def scaled_excitation(steps: Steps, slot: int, factors: Array) -> list[Node]:
    """Write a Mul whose result is divided by `factors`, through its operand in that slot."""
    inputs = list(steps.node.inputs)
    inputs[slot] = steps.add("Mul", inputs[slot], steps.constant("inverse", 1 / factors))
    return steps.end("Mul", *inputs)


def _behind_constants(model: Model, node: Node | None) -> Node | None:
    while node and node.kind in ("Add", "Mul", "Div") and len(model.computed_inputs(node)) == 1:
        node = model.producers.get(model.computed_inputs(node)[0])
    return node


def scaled_activation(steps: Steps, true: str, factors: Array) -> list[Node]:
    """Write an activation whose operand and result are divided by `factors`.

    `true` names the operand with its true values.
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
