"""Guess which nodes TensorRT runs as one kernel, and which therefore change their type together."""

from collections.abc import Iterable

from precfix.graph.model import Model, Node
from precfix.graph.operators import COMPUTE_BOUND, MOVEMENT, NORMS

_EPILOGUE = frozenset({"Relu", "LeakyRelu", "Clip", "BatchNormalization"})
_ALONE = COMPUTE_BOUND | NORMS | {"Softmax", "LogSoftmax", "LSTM", "GRU", "RNN"}
_LARGEST = 12


def fusion_groups(model: Model, names: Iterable[str]) -> list[list[str]]:
    """Group the nodes.

    A product takes its bias and its activation; elementwise nodes join those that feed them.
    `names` are in the graph's order, and so are the groups.
    """
    groups: list[list[str]] = []
    homes: dict[str, int] = {}  # of each tensor
    for node in map(model.nodes.__getitem__, names):
        home = max((homes[name] for name in node.inputs if name in homes), default=None)
        if home is None or not _joins(model, node, groups[home]):
            home = len(groups)
            groups.append([])
        groups[home].append(node.name)
        homes |= dict.fromkeys(node.outputs, home)
    return groups


def _joins(model: Model, node: Node, group: list[str]) -> bool:
    if node.kind in _ALONE or node.bodies or len(group) >= _LARGEST:
        return False
    first = model.nodes[group[0]]
    if first.kind not in _ALONE:
        return not first.bodies
    is_bias = node.kind == "Add" and any(name in model.weights for name in node.inputs)
    return node.kind in MOVEMENT or (
        first.kind in COMPUTE_BOUND and (is_bias or node.kind in _EPILOGUE)
    )
