"""The forms of a model that the search may choose from."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from precfix.calibration.ranges import SUMMING
from precfix.calibration.special_constants import Sentinels, find_sentinels
from precfix.calibration.statistics import Observations
from precfix.graph.model import Model
from precfix.legalize.dla import legalize_for_dla
from precfix.plan import Plan
from precfix.precision.structure import Structure
from precfix.repairs.int8.equalize import equalized
from precfix.rewrites import applicable, rewritten
from precfix.samples.shapes import Profile
from precfix.search.problem import Problem
from precfix.workflow.prepare import at_fixed_shapes
from precfix.workflow.session import Session

# The rewrites that depend on more than the model: on the platform and shapes, and on samples.
FOR_DLA, EQUALIZE = "legalize-for-dla", "equalize-channels"


def as_planned(model: Model, plan: Plan, profile: Profile) -> Model:
    """The model that the plan's names refer to."""
    for name in plan.rewrites:
        if name == FOR_DLA:
            model = legalize_for_dla(at_fixed_shapes(model, profile), plan.platform).model
        elif name == EQUALIZE:
            model = equalized(model, plan.channel_exponents)
        else:
            model = rewritten(model, name)
    return model


def rewritten_problems(
    session: Session, original: Problem, *stages: Iterable[str]
) -> Iterator[Problem]:
    """The model after each stage of rewrites that changes it, prepared only when asked for."""
    options, seen, made = original.options, original.seen, original.rewrites
    for stage in stages if "rewrite" in options.strategies else ():
        names, model = applicable(
            seen.model, stage, session.platform, original.named, session.progress
        )
        if names:
            seen = observations(session, Structure(model, seen.structure.target), seen)
            made += names
            yield replace(original, seen=seen, rewrites=made, placer=None)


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
