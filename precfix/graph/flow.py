"""Follow a large constant through the graph, to see whether it is a mask."""

from precfix.graph.model import SHAPE_READERS, Model, Node
from precfix.graph.rules import COMPARISONS, MOVEMENT

BOUNDED = COMPARISONS | {"Clip", "Min", "Max"}
_CARRIERS = MOVEMENT | {"Add", "Sub", "Sum", "Neg", "Min", "Max", "Clip", "Cast", "Mul", "Div"}
_ABSORBERS = (COMPARISONS | SHAPE_READERS).union(
    {"Softmax", "LogSoftmax", "Sigmoid", "Tanh", "Exp", "Relu", "IsNaN", "IsInf"},
    {"ArgMax", "ArgMin", "TopK", "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool"},
)
_ATTENTION_MASK = 3


def mask_carriers(model: Model, node: Node, index: int) -> frozenset[str] | None:
    """The tensors that an operand passes through, if each path ends where its size is no matter."""
    if not _carries(model, node, index):
        return None
    reached, pending = set(), list(node.outputs)
    while pending:
        if (name := pending.pop()) in reached:
            continue
        reached.add(name)
        if name in model.graph.outputs:
            return None
        for user, slot in model.uses(name):
            if _absorbs(model, user, slot):
                continue
            if not _carries(model, user, slot):
                return None
            pending.extend(user.outputs)
    return frozenset(reached)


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
    """Whether a tensor is made from constants, integers and inputs by the simplest arithmetic."""
    level = {tensor}
    for _ in range(depth + 1):
        nodes = [model.producers[n] for n in level if n in model.producers and model.is_float(n)]
        if not nodes or any(node.kind not in _CARRIERS for node in nodes):
            return not nodes
        level = {name for node in nodes for name in node.inputs}
    return False
