"""The forms of a model that the search may choose from."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from precfix.calibration.ranges import SUMMING
from precfix.calibration.special_constants import SpecialConstants, find_special_constants
from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import Model
from precfix.model.legalize.dla import legalize_for_dla
from precfix.model.legalize.dla.arrangement import arrange_for_dla
from precfix.model.precision.structure import Structure
from precfix.plan import Plan
from precfix.repairs.int8.equalize import equalized
from precfix.repairs.rewrites import applicable, rewritten
from precfix.repairs.rewrites.dequantize import without_quantizers
from precfix.repairs.rewrites.matching import Editor
from precfix.samples.shapes import Profile
from precfix.search.problem import Problem
from precfix.workflow.prepare import at_fixed_shapes
from precfix.workflow.session import Session

# The rewrites that depend on more than the model: on the platform and shapes, on samples, and on
# the original of a quantized model.
ARRANGE, FOR_DLA = "arrange-for-dla", "legalize-for-dla"
EQUALIZE, UNQUANTIZE = "equalize-channels", "remove-quantizers"


def as_planned(model: Model, plan: Plan, profile: Profile) -> Model:
    """Apply the plan's rewrites, which gives the model that its node names refer to."""
    for name in plan.rewrites:
        if name == ARRANGE:
            model = arrange_for_dla(at_fixed_shapes(model, profile)).model
        elif name == FOR_DLA:
            model = legalize_for_dla(at_fixed_shapes(model, profile), plan.platform).model
        elif name == EQUALIZE:
            model = equalized(model, plan.channel_exponents)
        elif name == UNQUANTIZE:
            model = without_quantizers(Editor(model), plan.activations)
        else:
            model = rewritten(model, name)
    return model


def rewritten_problems(
    session: Session, original: Problem, *stages: Iterable[str]
) -> Iterator[Problem]:
    """Lazily yield the problem after each stage of rewrites that changes the model."""
    options, stats, made = original.options, original.stats, original.rewrites
    for stage in stages if "rewrite" in options.strategies else ():
        names, model = applicable(
            stats.model, stage, session.platform, original.named, session.progress
        )
        if names:
            stats = statistics_of(session, Structure(model, stats.structure.target), stats)
            made += names
            yield replace(original, stats=stats, rewrites=made, placer=None)


def with_model(session: Session, problem: Problem, model: Model, *rewrites: str) -> Problem:
    """Return the problem for `model`, which is the result of these further `rewrites`."""
    stats = statistics_of(session, Structure(model, problem.stats.structure.target), problem.stats)
    return replace(problem, stats=stats, rewrites=(*problem.rewrites, *rewrites))


def statistics_of(session: Session, rewritten: Structure, known: Statistics) -> Statistics:
    """Return the ranges of a rewritten model, reusing the `known` ones that are still valid."""
    model = rewritten.model
    specials = (
        find_special_constants(model)
        if "constants" in session.options.strategies
        else SpecialConstants()
    )
    if _has_same_ranges(known.model, model):
        return replace(known, structure=rewritten, specials=specials)
    before, after = known.specials.windows, specials.windows
    same = {n: stats for n, stats in known.ranges.items() if before.get(n) == after.get(n)}
    return session.calibration.observe(rewritten, specials, known=same)


def _has_same_ranges(original: Model, model: Model) -> bool:
    """Whether every float tensor is known already, and no accumulator has changed."""
    return all(
        name in original.producers
        and (node.kind not in SUMMING or original.producers[name].name == node.name)
        for name, node in model.producers.items()
        if model.is_float(name)
    )
