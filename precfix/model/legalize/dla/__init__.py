"""Rewrite a model so that more of it runs on DLA. Its function and bindings stay the same."""

from collections.abc import Collection, Iterator
from functools import partial

from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import FLOAT
from precfix.model.legalize.dla.arithmetic import ARITHMETIC
from precfix.model.legalize.dla.layouts import ELEMENTWISE, refused_routes, without_route
from precfix.model.legalize.dla.limits import dla_refusals
from precfix.model.legalize.dla.windows import WINDOWS, padded_conv
from precfix.model.legalize.rounds import LegalizationRule, Legalized, with_rules
from precfix.targets.platforms import Platform

_RULES = {**ARITHMETIC, **WINDOWS}
# The other refusals have no exact fix.
_FIXABLE = frozenset({"missing", "release", "window", "bounds", "padding"})


def legalize_for_dla(model: Model, platform: Platform) -> Legalized:
    """Replace the nodes that DLA does not support with equivalent ones that it does.

    The model's shapes must be static. A node is left unchanged if DLA would not support its
    replacement either.
    """
    kept: set[str] = set()
    while True:
        legal = with_rules(model, partial(_rules, platform=platform, kept=kept))
        refused = (refusal.node for refusal in dla_refusals(legal.model, platform).values())
        futile = {legal.origins[n.name].name for n in refused if _is_futile(n, legal)} - kept
        if not futile:
            return legal
        kept |= futile


def _is_futile(refused: Node, legal: Legalized) -> bool:
    """Whether a rule created this unsupported node, and so gained nothing.

    There are two exceptions: the Reshape that flattens the result, and an unsupported elementwise
    operator that was only moved in front of such a Reshape.
    """
    if not (origin := legal.origins.get(refused.name)):
        return False
    return refused.op != "Reshape" and not (refused.op == origin.op and origin.op in ELEMENTWISE)


def _rules(
    model: Model, platform: Platform, kept: Collection[str]
) -> Iterator[tuple[Node, LegalizationRule]]:
    refused = dla_refusals(model, platform)
    # A Concat of one tensor is left to `arrange_for_dla`.
    routes = refused_routes(
        model, {name for name, why in refused.items() if why.reason != "single"}
    )
    for node in model.graph.nodes:
        if node.name in kept or not node.inputs or model.dtype(node.outputs[0]) != FLOAT:
            continue
        if not routes.keys().isdisjoint((*node.inputs, *node.outputs)):
            yield node, partial(without_route, routes=routes)
        if len(model.value(node.inputs[0]).static_shape or ()) != 4:
            continue
        if node.kind == "Conv":
            yield node, padded_conv
        elif node.kind in _RULES and node.name in refused and refused[node.name].reason in _FIXABLE:
            yield node, _RULES[node.kind]
