"""Find the outputs that depend on comparing or ranking floats, or on random operators."""

from collections.abc import Iterable, Iterator

from precfix.model.graph.model import SHAPE_READERS, Model, Node
from precfix.model.graph.operators import COMPARISONS, RANDOM

NMS = "NonMaxSuppression"
_DECISIONS = (COMPARISONS - {"Equal"}) | {"ArgMax", "ArgMin", "TopK", NMS}
# The number of rows that these operators return depends on their input values.
COUNTING = frozenset({NMS, "NonZero", "Compress", "Unique"})


def deciding_nodes(model: Model, tensors: Iterable[str]) -> Iterator[Node]:
    """Yield the nodes that compare or rank floats to produce these tensors.

    The search goes backwards through integer and boolean tensors only.
    """
    seen, pending = set(), list(tensors)
    while pending:
        node = model.producers.get(pending.pop())
        if node is None or node.name in seen or node.kind in SHAPE_READERS:
            continue
        seen.add(node.name)
        if node.kind in _DECISIONS | {"Relu"} and model.is_float(node.inputs[0]):
            yield node
        # NonZero also tests floats, and then a Relu before it makes the decision.
        pending.extend(n for n in node.operands if node.kind == "NonZero" or not model.is_float(n))


def selectors(model: Model) -> dict[str, list[Node]]:
    """Return, for each output, the nodes that select and order its rows by float values."""
    found: dict[str, list[Node]] = {}
    for node in model.nodes.values():
        if node.kind in COUNTING | {"TopK"} and any(deciding_nodes(model, node.outputs)):
            reached = model.downstream(node.outputs)
            for name in reached.intersection(model.graph.outputs):
                found.setdefault(name, []).append(node)
    return found


def random_outputs(model: Model) -> dict[str, Node]:
    """Map each output that differs from run to run to a random node that it depends on."""
    return {
        name: node
        for node in reversed(list(model.nodes.values()))
        if _is_random(model, node)
        for name in model.downstream(node.outputs).intersection(model.graph.outputs)
    }


def shaped_by_chance(model: Model) -> set[str]:
    """Return the tensors whose shape may differ from run to run."""
    nodes = model.nodes.values()
    drawn = model.downstream(n for node in nodes if _is_random(model, node) for n in node.outputs)
    counting = (node for node in nodes if node.kind in COUNTING or node.bodies)
    return model.downstream(n for node in counting for n in drawn.intersection(node.outputs))


def _is_random(model: Model, node: Node) -> bool:
    if node.kind != "Dropout":
        return node.kind in RANDOM
    _, ratio, training = (*node.inputs, "", "")[:3]
    return bool(training) and model.scalar(training) != 0 and model.scalar(ratio) != 0


def counted(model: Model) -> set[str]:
    """Return the tensors whose length may depend on the input values."""
    nodes = (node for node in model.nodes.values() if node.kind in COUNTING)
    return model.downstream(name for node in nodes for name in node.outputs)
