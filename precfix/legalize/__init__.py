"""Make a model into one that a given release of TensorRT reads rightly. Its function is kept."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from precfix.graph.fold import fold
from precfix.graph.infer import infer
from precfix.graph.model import Model, Names, Node
from precfix.graph.normalize import expose_constants
from precfix.legalize.forms import FORMS, at_opset_17
from precfix.legalize.operators import LOWERINGS
from precfix.legalize.refusals import (
    LAST_OPSET_OF_8,
    Refusal,
    refusals,
    strong_typing_refusal,
)
from precfix.legalize.surgery import Surgery, Unfit
from precfix.platforms import NEWEST, Release, show_release


@dataclass(frozen=True)
class Legalized:
    """`origins` has, for each node that a rule made, the node of the given model that it serves."""

    model: Model
    origins: Mapping[str, Node]


def legalize(model: Model, release: Release) -> Legalized:
    """Apply the rule for each refusal that has one. `obstacle` tells whether any other is left."""
    origins, ends = dict[str, Node](), {name: model.value(name) for name in model.graph.outputs}
    while (changed := _with_rules(model, release, origins)) is not model:
        model = fold(expose_constants(infer(changed)))
        model = replace(model, values={**model.values, **ends})
    left = {refusal.reason for refusal in _refusals(model, release)}
    if release < (10, 0) and model.opset > LAST_OPSET_OF_8 and left <= {"spelling"}:
        model = at_opset_17(model)
    return Legalized(model, {name: node for name, node in origins.items() if name in model.nodes})


def _with_rules(model: Model, release: Release, origins: dict[str, Node]) -> Model:
    names, weights, parts = Names.beside(model), dict(model.weights), dict[str, Model]()
    for refusal in _refusals(model, release):
        node = refusal.node
        rule = (
            LOWERINGS.get(node.kind) if refusal.reason == "missing" else FORMS.get(refusal.reason)
        )
        if rule and node.name not in parts:
            try:
                parts[node.name] = part = rule(Surgery(model, node, names))
            except Unfit:
                continue  # the refusal stands
            weights |= part.weights
            origins |= dict.fromkeys(part.nodes, origins.get(node.name, node))
    if not parts:
        return model
    graph = model.graph.expand(lambda n: parts[n.name].graph.nodes if n.name in parts else [n])
    return replace(model, graph=graph, weights=weights).pruned()


def _refusals(model: Model, release: Release) -> Iterator[Refusal]:
    for node in model.nodes.values():
        yield from (refusal for refusal in refusals(model, node) if release < refusal.until)


def obstacle(
    model: Model, release: Release, *, strong: bool = False, plugins: bool = False
) -> Refusal | None:
    """Of the refusals from this release on, the one that lasts longest.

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
