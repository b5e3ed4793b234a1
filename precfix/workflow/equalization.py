"""Choose the form of the model that is quantized."""

from dataclasses import replace

from precfix.repairs.int8.equalize import channel_exponents, equalized
from precfix.rewrites import SAFER, applicable
from precfix.search.problem import Problem
from precfix.workflow.session import Session
from precfix.workflow.variants import EQUALIZE, with_model


def for_int8(session: Session, problem: Problem) -> Problem:
    """Folded and equalized. Neither changes what FP16 computes by more than rounding."""
    if problem.quantized or not problem.allows("rewrite"):
        return problem
    stage = [name for name in SAFER if name not in problem.rewrites and not problem.placer]
    names, model = applicable(
        problem.stats.model, stage, problem.platform, problem.named, session.progress
    )
    session.progress("Measuring each channel")
    exponents = channel_exponents(model, map(session.complete_samples.get, session.split.fitted))
    if exponents:
        names, model = (*names, EQUALIZE), equalized(model, exponents)
    problem = replace(problem, base=replace(problem.base, channel_exponents=exponents))
    return with_model(session, problem, model, *names) if names else problem
