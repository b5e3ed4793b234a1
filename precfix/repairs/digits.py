"""Give the FP32 products of a typed model the forms that its plan asks for."""

from collections.abc import Collection

from precfix.graph.model import Model, Node, make_node
from precfix.graph.opset import FIRST_WITH_AXES_INPUT
from precfix.graph.rules import CONVS
from precfix.plan import Plan
from precfix.repairs.expansion import Expansion
from precfix.repairs.narrow import joined_convs, with_narrow_products
from precfix.repairs.products import sum_in, with_split_products


def with_product_forms(original: Model, typed: Model, plan: Plan) -> Model:
    split, narrow = frozenset(plan.split_products), frozenset(plan.narrow_products)
    if not (split or narrow):
        return typed
    sums = {
        name: found for name in split - narrow if (found := sum_in(original, original.nodes[name]))
    }
    typed = with_split_products(_with_sums_apart(typed, split | narrow, narrow), sums)
    return with_narrow_products(typed, narrow, split)


def _with_sums_apart(model: Model, changed: Collection[str], narrow: Collection[str]) -> Model:
    """Fused into the later of two Convs, their Add races with the earlier in TensorRT-RTX 1.4."""
    steps = Expansion(model, "apart")

    def rule(node: Node) -> Node:
        if not _adds_convs(model, node, changed) or joined_convs(model, node, narrow):
            return node
        axes = steps.integers("axes", 0)
        both = [steps.add("Unsqueeze", name, axes) for name in node.inputs]
        stack = steps.add("Concat", *both, axis=0)
        return make_node("ReduceSum", (stack, axes), node.outputs[0], node.name, keepdims=0)

    return steps.finish(rule)


def _adds_convs(model: Model, node: Node, changed: Collection[str]) -> bool:
    """Whether the node adds a changed Conv's result to that of another, of the same shape."""
    if node.kind != "Add" or model.opset < FIRST_WITH_AXES_INPUT:
        return False
    makers = (model.producers.get(name) for name in node.inputs)
    convs = [maker.name for maker in makers if maker and maker.kind in CONVS]
    first, second = (model.value(name).static_shape for name in node.inputs)
    return len(convs) == 2 and any(c in changed for c in convs) and bool(first) and first == second
