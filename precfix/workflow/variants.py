"""The forms of a model that the search may choose from."""

from collections.abc import Iterator

from precfix.analysis.ranges import SUMMING
from precfix.analysis.reference import Observations, observe
from precfix.analysis.sentinels import Sentinels, find_sentinels
from precfix.graph.model import Model
from precfix.graph.plugins import PluginStructure
from precfix.graph.structure import Structure
from precfix.repairs.rewrites import applicable
from precfix.search.problem import Problem, matching
from precfix.workflow.session import Session


def rewritten_problems(session: Session) -> Iterator[Problem]:
    """The model with every rewrite that applies, if any does. It is prepared only when asked for.

    Fused operators are used only where a TensorRT is at hand to say that it has them.
    """
    options, original = session.options, session.structure.model
    if "rewrite" not in options.strategies:
        return
    names, model = applicable(original, session.environment.operators)
    chosen = matching(original, (*options.keep_fp32, *options.keep_fp16))
    kept = all(
        name in model.nodes and model.nodes[name].op == original.nodes[name].op for name in chosen
    )
    if not names or not kept:
        return
    yield Problem(
        observations(session, PluginStructure(model, session.structure.target)), options, names
    )


def observations(session: Session, rewritten: Structure) -> Observations:
    model = rewritten.model
    sentinels = find_sentinels(model) if "constants" in session.options.strategies else Sentinels()
    if _has_same_ranges(session.structure.model, model):
        return Observations(rewritten, session.seen.ranges, sentinels)
    return observe(rewritten, sentinels, session.complete_samples, session.progress)


def _has_same_ranges(original: Model, model: Model) -> bool:
    """Whether every float tensor is known already, and no sum inside a kernel has changed."""
    return all(
        name in original.producers
        and (node.kind not in SUMMING or original.producers[name].name == node.name)
        for name, node in model.producers.items()
        if model.is_float(name)
    )
