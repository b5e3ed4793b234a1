"""Give the FP32 products of a typed model the forms that its plan asks for."""

from collections.abc import Collection

from precfix.graph.edit import Edit, Steps
from precfix.graph.model import Model, Node
from precfix.graph.rules import CONVS
from precfix.plan import Plan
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
    return with_narrow_products(typed, narrow, split & narrow)


def _with_sums_apart(model: Model, changed: Collection[str], narrow: Collection[str]) -> Model:
    """Fused into the later of two Convs, their Add races with the earlier in TensorRT-RTX 1.4."""
    edit = Edit(model)

    def replacement(node: Node) -> list[Node] | None:
        if not _adds_convs(model, node, changed) or joined_convs(model, node, narrow):
            return None
        steps, (first, second) = Steps(edit, node), node.inputs
        if not all(model.value(name).static_shape for name in node.inputs):
            first = steps.add("Expand", first, steps.add("Shape", second))
            second = steps.add("Expand", second, steps.add("Shape", first))
        both = [steps.along("Unsqueeze", name, 0) for name in (first, second)]
        stack = steps.add("Concat", *both, axis=0)
        return steps.end("Identity", steps.along("ReduceSum", stack, 0, keepdims=0))

    return edit.finish(replacement)


def _adds_convs(model: Model, node: Node, changed: Collection[str]) -> bool:
    """Whether the node adds a changed Conv's result to another's, and their shapes may be equal."""
    makers = (model.producers.get(name) for name in node.inputs if node.kind == "Add")
    convs = [maker.name for maker in makers if maker and maker.kind in CONVS]
    if len(convs) != 2 or not any(name in changed for name in convs):
        return False
    first, second = (model.value(name).shape or () for name in node.inputs)
    return len(first) == len(second) and all(
        a == b or 1 not in (a, b) for a, b in zip(first, second, strict=True)
    )
