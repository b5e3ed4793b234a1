"""Follow a large constant through the graph, to see where its value ends up."""

from dataclasses import dataclass

from precfix.model.graph.model import SHAPE_READERS, Model, Node
from precfix.model.graph.operators import COMPARISONS, MOVEMENT

BOUNDED = COMPARISONS | {"Clip", "Min", "Max"}
# Each output value of these operators is one of their input values.
SELECTING = MOVEMENT | frozenset(
    """Min Max Clip Cast ReduceMax ReduceMin MaxPool GlobalMaxPool TopK Relu Pad ScatterND
    ScatterElements""".split()  # noqa: SIM905
)
_CARRIERS = SELECTING | {"Add", "Sub", "Sum", "Neg", "Mul", "Div", "LogSoftmax"}
_ABSORBERS = (COMPARISONS | SHAPE_READERS).union(
    {"Softmax", "Sigmoid", "Tanh", "Exp", "IsNaN", "IsInf", "ArgMax", "ArgMin"}
)
_ATTENTION_MASK = 3


@dataclass(frozen=True)
class Flow:
    """The tensors that a constant's value can reach.

    `carriers` are all of them. `ends` are those where the constant's magnitude affects the result.
    """

    carriers: frozenset[str]
    ends: frozenset[str]


def flow_of(model: Model, node: Node, index: int, *, negative: bool) -> Flow | None:
    """Follow one input of a node through the graph. Return None if the node does not pass it on."""
    if not _carries(model, node, index):
        return None
    reached, ends = set[tuple[str, bool]](), set[str]()
    pending = [(node.outputs[0], negative != _negates(model, node, index))]
    while pending:
        if (state := pending.pop()) in reached:
            continue
        reached.add(state)
        name, below_zero = state
        ends.update([name] if name in model.graph.outputs else [])
        for user, slot in model.uses(name):
            if _absorbs(model, user, slot) or (user.kind == "Relu" and below_zero):
                continue
            if _carries(model, user, slot):
                pending.append((user.outputs[0], below_zero != _negates(model, user, slot)))
            else:
                ends.add(name)
    return Flow(frozenset(name for name, _ in reached), frozenset(ends))


def _negates(model: Model, node: Node, index: int) -> bool:
    if node.kind in ("Mul", "Div"):
        return (model.scalar(node.inputs[1 - index]) or 0) < 0
    return node.kind == "Neg" or (node.kind == "Sub" and index == 1)


def _absorbs(model: Model, node: Node, index: int) -> bool:
    if node.kind == "Attention":
        return index == _ATTENTION_MASK
    return node.kind in _ABSORBERS or (node.kind == "Cast" and not _carries(model, node, 0))


def _carries(model: Model, node: Node, index: int) -> bool:
    if node.kind == "Div":
        return index == 0 and node.inputs[1] in model.weights
    if node.kind == "Mul":
        return _is_selector(model, node.inputs[1 - index])
    return node.kind in _CARRIERS and model.is_float(node.outputs[0])


def _is_selector(model: Model, tensor: str, depth: int = 12) -> bool:
    """Whether a tensor is computed from constants, integers and inputs by simple arithmetic."""
    level = {tensor}
    for _ in range(depth + 1):
        nodes = [model.producers[n] for n in level if n in model.producers and model.is_float(n)]
        if not nodes or any(node.kind not in _CARRIERS for node in nodes):
            return not nodes
        level = {name for node in nodes for name in node.inputs}
    return False
