"""Join what the ranges show with what only the search can find."""

import math
from collections.abc import Iterator
from dataclasses import replace

from precfix.backends.base import Given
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
    """`repaired` tells which faults matter: most underflow does not, and no scale answers it."""
    seen, plan, headroom = problem.seen, repaired.plan, problem.options.headroom
    session.progress("Emulating plain conversion on all samples")
    plain = search.emulator.judge.check(problem.plain.candidate, range(len(session.samples)))
    reasons = [scale.reason for scale in plan.scales] + [layer.reason for layer in plan.layers]
    lifted = any(reason.startswith("underflow") for reason in reasons)
    faults = list(range_faults(seen, session.sentinels, headroom, underflow=False))
    rounding = _rounding(search)
    if not plain.passed and (lifted or not (faults or rounding)):
        faults = list(range_faults(seen, session.sentinels, headroom, underflow=True))
    faults += exactness_faults(seen)
    faults += _measured_faults(search, repaired) if rounding or search.engines else ()
    by_node = {fault.node: fault for fault in reversed(faults)}
    faults = [by_node[name] for name in seen.model.nodes if name in by_node]
    return Diagnosis(
        target=problem.options.target,
        faults=tuple(faults),
        inheritors=inheritors(seen, faults),
        unreached=seen.unreached,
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
        emulator.judge.check(Given(alone(start.candidate.model)), search.indices[:_SAMPLES]).typical
        for alone in (with_exact_activations, with_exact_weights)
    )
    share = math.sin(math.atan2(weights, activations)) ** 2
    return Rounding(error, share)


def _measured_faults(search: Search, repaired: Proposal) -> Iterator[Fault]:
    """The few layers that an engine or the ranking singles out. A spread error has none."""
    seen, pinned = repaired.planner.seen, repaired.plan.pinned
    total = sum(entry.gain for entry in search.ranking)
    grave = (entry for entry in search.ranking if entry.gain >= min(_DOMINANT * total, 10))
    named = {layer.name for entry in grave for layer in entry.move}
    for layer in repaired.plan.fp32_nodes:
        if (node := seen.model.nodes[layer.name]).kind in MOVEMENT and len(pinned) > 1:
            continue
        if layer.reason == "kernel" and repaired.minimal_on:
            detail = "only the engine shows this fault, so it lies inside a kernel"
            yield replace(
                rounding_fault(seen, node), cause="accumulator", share=None, detail=detail
            )
        elif layer.reason == "rounding" and layer.name in named and repaired.minimal_on:
            yield rounding_fault(seen, node)
