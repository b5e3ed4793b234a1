"""Join what the ranges show with what only the search can find."""

import math
from collections.abc import Iterator
from dataclasses import replace

from precfix.backends.base import FixedModel
from precfix.backends.emulator import with_exact_activations, with_exact_weights
from precfix.diagnosis.causes import exactness_faults, inheritors, range_faults, rounding_fault
from precfix.graph.operators import MOVEMENT
from precfix.results import Diagnosis, Fault, Rounding
from precfix.search.flow import Search
from precfix.search.problem import Problem, Proposal
from precfix.workflow.session import Session

# A layer is named as a cause of rounding if it has this share of the squared error by itself.
_DOMINANT = 0.2
_SAMPLES = 4


def diagnosis(session: Session, problem: Problem, search: Search, repaired: Proposal) -> Diagnosis:
    """Gather the faults.

    `repaired` tells which faults matter: most underflow does not, and no scale answers it.
    """
    stats, plan, headroom = problem.stats, repaired.plan, problem.options.headroom
    session.progress("Emulating plain conversion on all samples")
    plain = search.emulator.comparator.check(problem.plain.candidate, range(len(session.samples)))
    reasons = [scale.reason for scale in plan.scales] + [layer.reason for layer in plan.layers]
    lifted = any(reason.startswith("underflow") for reason in reasons)
    faults = list(range_faults(stats, session.specials, headroom, underflow=False))
    rounding = _rounding(search)
    if not plain.passed and (lifted or not (faults or rounding)):
        faults = list(range_faults(stats, session.specials, headroom, underflow=True))
    faults += exactness_faults(stats)
    faults += _measured_faults(search, repaired) if rounding or search.engines else ()
    by_node = {fault.node: fault for fault in reversed(faults)}
    faults = [by_node[name] for name in stats.model.nodes if name in by_node]
    return Diagnosis(
        target=problem.options.target,
        faults=tuple(faults),
        inheritors=inheritors(stats, faults),
        unreached=stats.unreached,
        plain=plain,
        random_inputs=session.samples.random,
        rounding=rounding,
    )


def _rounding(search: Search) -> Rounding | None:
    """Round only the weights, and then only the activations, on a few samples."""
    start, emulator = search.start, search.emulator
    trial = start and emulator.trial(start)
    if not start or not trial or trial.accuracy.holds:
        return None
    if (error := trial.accuracy.error) is None or not math.isfinite(error):
        return None
    if not {layer.name for layer in start.requires}.issuperset(start.planner.unfit):
        return None  # the options have ruled out a repair of the ranges
    weights, activations = (
        emulator.comparator.check(
            FixedModel(alone(start.candidate.model)), search.indices[:_SAMPLES]
        ).typical
        for alone in (with_exact_activations, with_exact_weights)
    )
    share = math.sin(math.atan2(weights, activations)) ** 2
    return Rounding(error, share)


def _measured_faults(search: Search, repaired: Proposal) -> Iterator[Fault]:
    """The few layers that an engine or the ranking singles out. A spread error has none."""
    stats, pinned = repaired.planner.stats, repaired.plan.pinned
    total = sum(entry.gain for entry in search.ranking)
    dominant = (entry for entry in search.ranking if entry.gain >= min(_DOMINANT * total, 10))
    named = {layer.name for entry in dominant for layer in entry.move}
    for layer in repaired.plan.fp32_nodes:
        if (node := stats.model.nodes[layer.name]).kind in MOVEMENT and len(pinned) > 1:
            continue
        if layer.reason == "kernel" and repaired.minimal_on:
            detail = "only the engine shows this fault, so it lies inside a kernel"
            yield replace(
                rounding_fault(stats, node), cause="accumulator", share=None, detail=detail
            )
        elif layer.reason == "rounding" and layer.name in named and repaired.minimal_on:
            yield rounding_fault(stats, node)
