"""Make a model into one that a given release of TensorRT reads rightly. Its function is kept."""

from collections.abc import Iterator
from functools import partial

from precfix.graph.model import Model, Node
from precfix.legalize.forms import FORMS, at_opset_17
from precfix.legalize.operators import LOWERINGS
from precfix.legalize.refusals import (
    LAST_OPSET_OF_8,
    Refusal,
    refusals,
    strong_typing_refusal,
)
from precfix.legalize.rounds import Legalized, with_rules
from precfix.legalize.surgery import LegalizationRule
from precfix.targets.platforms import NEWEST, Release, show_release


def legalize(model: Model, release: Release) -> Legalized:
    """Apply the rule for each refusal that has one.

    `worst_refusal` tells whether any other is left.
    """
    legal = with_rules(model, partial(_rules, release=release))
    left = list(_refusals(legal.model, release))
    too_new = release < (10, 0) and legal.model.opset > LAST_OPSET_OF_8
    if too_new and all(refusal.reason == "spelling" for refusal in left):
        respelled = {refusal.node.name: refusal.node for refusal in left}
        return Legalized(at_opset_17(legal.model), {**respelled, **legal.origins})
    return legal


def _rules(model: Model, release: Release) -> Iterator[tuple[Node, LegalizationRule]]:
    for refusal in _refusals(model, release):
        node, reason = refusal.node, refusal.reason
        if rule := LOWERINGS.get(node.kind) if reason == "missing" else FORMS.get(reason):
            yield node, rule


def _refusals(model: Model, release: Release) -> Iterator[Refusal]:
    for node in model.nodes.values():
        yield from (refusal for refusal in refusals(model, node) if release < refusal.until)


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
