"""Apply legalization rules to a model in rounds, until no rule changes it any more."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from precfix.model.graph.edit import Changes, Edit, NotApplicable, Steps
from precfix.model.graph.model import Model, Node
from precfix.model.normalize.fold import fold
from precfix.model.normalize.infer import infer
from precfix.model.normalize.types import expose_constants

LegalizationRule = Callable[[Steps], list[Node]]


@dataclass(frozen=True)
class Legalized:
    """A model after legalization.

    `origins` maps the name of each node that a rule created to the original node that it replaces.
    """

    model: Model
    origins: Mapping[str, Node]


def with_rules(
    model: Model,
    rules: Callable[[Model], Iterable[tuple[Node, LegalizationRule]]],
    earlier: Mapping[str, Node] | None = None,
) -> Legalized:
    """Legalize a model. Of the `rules` for one node, the first that is applicable is used.

    `earlier` has the origins of the nodes that earlier passes created.
    """
    origins = dict(earlier or {})
    while (changed := _round(model, rules(model), origins)) is not model:
        # The types of the new tensors come from inference alone.
        model = settled(model, replace(changed, values=model.values))
    return Legalized(model, {name: node for name, node in origins.items() if name in model.nodes})


def settled(before: Model, changed: Model) -> Model:
    """Infer the types of the new nodes and fold the constant ones. The outputs keep their types."""
    model = fold(expose_constants(infer(changed)))
    ends = {name: before.value(name) for name in before.graph.outputs}
    return replace(model, values={**model.values, **ends})


def _round(
    model: Model, rules: Iterable[tuple[Node, LegalizationRule]], origins: dict[str, Node]
) -> Model:
    by_node = defaultdict(list)
    for node, rule in rules:
        by_node[node.name].append(rule)

    def first_applicable(edit: Edit, node: Node) -> Changes:
        for rule in by_node[node.name]:
            with suppress(NotApplicable):
                nodes = rule(Steps(edit, node))
                origin = origins.get(node.name, node)
                origins.update({each.name: origin for each in nodes})
                return nodes
        return None

    return Edit(model).apply(first_applicable)
