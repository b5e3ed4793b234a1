"""The forms of a model that the search may choose from."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from precfix.analysis.ranges import SUMMING
from precfix.analysis.reference import Observations
from precfix.analysis.sentinels import Sentinels, find_sentinels
from precfix.graph.model import Model
from precfix.graph.patterns import matching
from precfix.graph.plugins import PluginStructure
from precfix.graph.structure import Structure
from precfix.repairs.rewrites import applicable
from precfix.search.problem import Problem
from precfix.workflow.session import Session


def rewritten_problems(session: Session, *stages: Iterable[str]) -> Iterator[Problem]:
    """The model after each stage of rewrites that changes it, prepared only when asked for."""
    options, seen, made = session.options, session.seen, tuple[str, ...]()
    chosen = matching(seen.model, (*options.keep_fp32, *options.keep_fp16))
    for stage in stages if "rewrite" in options.strategies else ():
        names, model = applicable(seen.model, stage, session.platform, chosen)
        if names:
            seen = observations(session, PluginStructure(model, seen.structure.target), seen)
            made += names
            yield Problem(seen, options, session.platform, made)


def observations(session: Session, rewritten: Structure, known: Observations) -> Observations:
    model = rewritten.model
    sentinels = find_sentinels(model) if "constants" in session.options.strategies else Sentinels()
    if _has_same_ranges(known.model, model):
        return replace(known, structure=rewritten, sentinels=sentinels)
    before, after = known.sentinels.windows, sentinels.windows
    same = {n: seen for n, seen in known.ranges.items() if before.get(n) == after.get(n)}
    return session.calibration.observe(rewritten, sentinels, known=same)


def _has_same_ranges(original: Model, model: Model) -> bool:
    """Whether every float tensor is known already, and no sum inside a kernel has changed."""
    return all(
        name in original.producers
        and (node.kind not in SUMMING or original.producers[name].name == node.name)
        for name, node in model.producers.items()
        if model.is_float(name)
    )
