"""Apply rules to a model, round after round, until none has more to do."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from precfix.model.graph.edit import NotApplicable
from precfix.model.graph.model import Model, Names, Node
from precfix.model.legalize.surgery import LegalizationRule, Surgery
from precfix.model.normalize.fold import fold
from precfix.model.normalize.infer import infer
from precfix.model.normalize.types import expose_constants


@dataclass(frozen=True)
class Legalized:
    """A model after legalization.

    `origins` has, for each node that a rule made, the node of the given model that it serves.
    """

    model: Model
    origins: Mapping[str, Node]


def with_rules(
    model: Model,
    rules: Callable[[Model], Iterable[tuple[Node, LegalizationRule]]],
    earlier: Mapping[str, Node] | None = None,
) -> Legalized:
    """Legalize a model. Of the `rules` for one node, the first that fits is applied.

    `earlier` has the origins of the nodes that other rules have made before.
    """
    origins = dict(earlier or {})
    while (changed := _round(model, rules(model), origins)) is not model:
        model = settled(model, changed)
    return Legalized(model, {name: node for name, node in origins.items() if name in model.nodes})


def settled(before: Model, changed: Model) -> Model:
    """Infer the types of the new nodes and fold the constant ones. The outputs keep their types."""
    model = fold(expose_constants(infer(changed)))
    ends = {name: before.value(name) for name in before.graph.outputs}
    return replace(model, values={**model.values, **ends})


def _round(
    model: Model, rules: Iterable[tuple[Node, LegalizationRule]], origins: dict[str, Node]
) -> Model:
    names, weights, parts = Names.beside(model), dict(model.weights), dict[str, Model]()
    for node, rule in rules:
        if node.name not in parts:
            try:
                parts[node.name] = part = rule(Surgery(model, node, names))
            except NotApplicable:
                continue  # the refusal stands
            weights |= part.weights
            origins |= dict.fromkeys(part.nodes, origins.get(node.name, node))
    if not parts:
        return model
    graph = model.graph.expand(lambda n: parts[n.name].graph.nodes if n.name in parts else [n])
    return replace(model, graph=graph, weights=weights).pruned()
