"""Make a model into one that a given release of TensorRT reads rightly. Its function is kept."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from precfix.model.graph.model import Model, Node, schema_of
from precfix.model.graph.plugins import is_plugin
from precfix.model.legalize.definitions import by_definition
from precfix.model.legalize.einsum import EINSUMS, einsum_refusals
from precfix.model.legalize.forms import FORMS, at_opset_17
from precfix.model.legalize.operands import operand_refusals
from precfix.model.legalize.operators import LOWERINGS
from precfix.model.legalize.pools import POOLS, pool_refusals
from precfix.model.legalize.quantizers import QUANTIZATION, REQUANTIZATIONS, quantizer_refusals
from precfix.model.legalize.refusals import (
    LAST_OPSET_OF_8,
    NEVER,
    Refusal,
    operator_refusals,
    strong_typing_refusal,
)
from precfix.model.legalize.rounds import LegalizationRule, Legalized, with_rules
from precfix.model.legalize.types import RETYPINGS, type_refusals
from precfix.model.legalize.uint8 import uint8_refusals, with_uint8_at_the_ends
from precfix.targets.platforms import NEWEST, Release, show_release

# Of two refusals that last equally long, the earlier one here is reported.
_CHECKS = (
    *(quantizer_refusals, pool_refusals, einsum_refusals, operator_refusals),
    *(operand_refusals, uint8_refusals, type_refusals),
)
_RULES = {**FORMS, **POOLS, **EINSUMS, **RETYPINGS, **REQUANTIZATIONS}


def legalize(model: Model, release: Release, dropped: Collection[str] = ()) -> Legalized:
    """Apply the rule for each refusal that has one.

    `worst_refusal` tells whether any other is left. The Q and DQ nodes in `dropped` stay as they
    are, since they will not reach the parser.
    """
    floats = with_uint8_at_the_ends(model)
    rules = partial(_rules, release=release, dropped=dropped)
    legal = with_rules(floats.model, rules, floats.origins)
    left = list(_refusals(legal.model, release, dropped))
    too_new = release < (10, 0) and legal.model.opset > LAST_OPSET_OF_8
    if too_new and all(refusal.reason == "spelling" for refusal in left):
        respelled = {refusal.node.name: refusal.node for refusal in left}
        return Legalized(at_opset_17(legal.model), {**respelled, **legal.origins})
    return legal


def with_mod_as_parsed(model: Model) -> Model:
    """Compute each Mod of floats as every parser does: x - y * trunc(x / y).

    That loses the remainder where the quotient is large, whereas ONNX Runtime's Mod is exact.
    """

    def rules(model: Model) -> Iterator[tuple[Node, LegalizationRule]]:
        for node in model.nodes.values():
            if node.kind == "Mod" and model.is_float(node.inputs[0]):
                yield node, LOWERINGS["Mod"]

    return with_rules(model, rules).model


def with_definitions(model: Model) -> Model:
    """Write each operator that a rule would lower as the function by which ONNX defines it."""

    def rules(model: Model) -> Iterator[tuple[Node, LegalizationRule]]:
        for node in model.nodes.values():
            schema: Any = schema_of(node.op, model.opset) if node.kind in LOWERINGS else None
            if schema and (schema.has_function or schema.has_context_dependent_function):
                yield node, by_definition

    return with_rules(model, rules).model


def _rules(
    model: Model, release: Release, dropped: Collection[str]
) -> Iterator[tuple[Node, LegalizationRule]]:
    for refusal in _refusals(model, release, dropped):
        node, reason = refusal.node, refusal.reason
        lowers = reason in ("missing", "unparsed form")
        if rule := LOWERINGS.get(node.kind) if lowers else _RULES.get(reason):
            yield node, rule


def _refusals(model: Model, release: Release, dropped: Collection[str] = ()) -> Iterator[Refusal]:
    for node in model.nodes.values():
        for refusal in _of_node(model, node):
            spared = refusal.reason == QUANTIZATION and node.name in dropped
            if release < refusal.until and not spared:
                yield refusal


def _of_node(model: Model, node: Node) -> Iterator[Refusal]:
    """Yield what any release would refuse or misread. Only a board's registry knows plugins."""
    if is_plugin(node):
        return
    if node.domain:
        remedy = "Export the model without ONNX Runtime's optimizations"
        yield Refusal(node, "missing", NEVER, "it is not a standard operator", remedy)
        return
    for check in _CHECKS:
        yield from check(model, node)


def worst_refusal(
    model: Model, release: Release, *, strong: bool = False, plugins: bool = False
) -> Refusal | None:
    """Find the refusal that lasts longest, from this release on.

    With `plugins`, an operator that the parser lacks may be one of them.
    """
    found = [r for r in _refusals(model, release) if not (plugins and r.reason == "missing")]
    mixed = (strong_typing_refusal(model, node) for node in model.nodes.values() if strong)
    found += [refusal for refusal in mixed if refusal and release < refusal.until]
    return max(found, key=lambda r: (r.reason != "spelling", r.until), default=None)


def explained(refusal: Refusal) -> str:
    """The end of a sentence that begins with a release's name."""
    later = f", or use TensorRT {show_release(refusal.until)}" if refusal.until < NEWEST else ""
    node = f"the node '{refusal.node.name}' ({refusal.node.kind})"
    return f"cannot build {node} rightly: {refusal.what}. {refusal.remedy}{later}"
