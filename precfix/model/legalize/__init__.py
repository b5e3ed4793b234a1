"""Rewrite a model so that a given TensorRT release parses it correctly.

The rewritten model computes the same function. A `Refusal` describes a node that the parser rejects
or misreads, and a rule replaces that node with ones that the parser supports.

Legalization runs before any range is measured, so scales and precision constraints cover the new
nodes too. An operator with no rule of its own, such as Attention, is replaced by the function that
defines it in ONNX. The names of those nodes can change with the `onnx` package.
"""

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

# If two refusals are fixed in the same release, the one from the earlier check is reported.
_CHECKS = (
    *(quantizer_refusals, pool_refusals, einsum_refusals, operator_refusals),
    *(operand_refusals, uint8_refusals, type_refusals),
)
_RULES = {**FORMS, **POOLS, **EINSUMS, **RETYPINGS, **REQUANTIZATIONS}


def legalize(model: Model, release: Release, dropped: Collection[str] = ()) -> Legalized:
    """Apply the rule for each refusal that has one.

    Use `worst_refusal` to find out whether any refusal remains. The Q and DQ nodes in `dropped` are
    left unchanged, since they are removed before the model reaches the parser.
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
    """Compute each floating-point Mod as TensorRT's parsers do: x - y * trunc(x / y).

    That loses the remainder when the quotient is large, whereas ONNX Runtime's Mod is exact.
    """

    def rules(model: Model) -> Iterator[tuple[Node, LegalizationRule]]:
        for node in model.nodes.values():
            if node.kind == "Mod" and model.is_float(node.inputs[0]):
                yield node, LOWERINGS["Mod"]

    return with_rules(model, rules).model


def with_definitions(model: Model) -> Model:
    """Replace each operator that has a lowering rule by its ONNX function, if it has one."""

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
    """Yield everything in a node that some TensorRT release rejects or misreads.

    Plugins are skipped, since only the target's plugin registry knows which ones exist.
    """
    if is_plugin(node):
        return
    if node.domain:
        remedy = "Export the model without ONNX Runtime's optimizations"
        yield Refusal(node, "missing", NEVER, "the operator is not standard ONNX", remedy)
        return
    for check in _CHECKS:
        yield from check(model, node)


def worst_refusal(
    model: Model, release: Release, *, strong: bool = False, plugins: bool = False
) -> Refusal | None:
    """Return the refusal that affects this release and is fixed latest, or None if there is none.

    With `plugins`, missing operators are not reported, since a plugin may provide them.
    """
    found = [r for r in _refusals(model, release) if not (plugins and r.reason == "missing")]
    mixed = (strong_typing_refusal(model, node) for node in model.nodes.values() if strong)
    found += [refusal for refusal in mixed if refusal and release < refusal.until]
    return max(found, key=lambda r: (r.reason != "spelling", r.until), default=None)


def explained(refusal: Refusal) -> str:
    """Describe a refusal, as the rest of a sentence that begins with a release's name."""
    later = f", or use TensorRT {show_release(refusal.until)}" if refusal.until < NEWEST else ""
    node = f"the layer '{refusal.node.name}' ({refusal.node.kind})"
    return f"cannot build {node} correctly: {refusal.what}. {refusal.remedy}{later}"
