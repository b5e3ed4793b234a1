"""Join what the ranges show with what only the search can find."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from precfix.analysis.causes import inheritors, range_faults, rounding_fault
from precfix.analysis.sentinels import Sentinels
from precfix.graph.rules import MOVEMENT
from precfix.plan import Placement
from precfix.results import Diagnosis, Fault
from precfix.samples.store import SampleSet
from precfix.search.problem import Problem, Proposal
from precfix.search.screen import Screen

_MOST_SUSPECTS = 5


def diagnosis(
    problem: Problem, sentinels: Sentinels, screen: Screen, repaired: Proposal, samples: SampleSet
) -> Diagnosis:
    """`repaired` tells which faults matter: only what had to be mended is blamed on rounding."""
    seen, plan = problem.seen, repaired.candidate.plan
    plain = screen.glance(problem.baseline(wide=False))
    lifted = any(scale.reason.startswith("underflow") for scale in plan.scales)
    pinned = [p for p in plan.fp32_nodes if p.reason in ("rounding", "underflow", "kernel")]
    faults = list(range_faults(seen, sentinels, problem.options.headroom, underflow=False))
    if not plain.passed and (lifted or pinned or not faults):
        faults = list(range_faults(seen, sentinels, problem.options.headroom, underflow=True))
    named = {fault.node for fault in faults}
    pinned = [pin for pin in pinned if pin.name not in named and pin.name in seen.model.nodes]
    if pinned:
        faults += _pinned_faults(screen, repaired, pinned)
    order = {name: position for position, name in enumerate(seen.model.nodes)}
    faults.sort(key=lambda fault: order[fault.node])
    return Diagnosis(
        target=problem.options.target,
        faults=tuple(faults),
        inheritors=inheritors(seen, faults),
        unreached=seen.unreached,
        plain=plain,
        random_inputs=samples.random,
    )


def _pinned_faults(screen: Screen, repaired: Proposal, pins: list[Placement]) -> Iterator[Fault]:
    """Every node of a minimal set is at fault, unless it only moves values.

    Of any other set, only the few at which the error grows most are named, and as suspects.
    """
    seen, nodes = repaired.planner.seen, repaired.planner.seen.model.nodes
    reasons = {pin.name: pin.reason for pin in pins if nodes[pin.name].kind not in MOVEMENT}
    if repaired.minimal_on is None:
        order = screen.last_suspects or screen.suspects(repaired.with_pins({}))
        suspects = (rounding_fault(seen, nodes[name]) for name in order if name in reasons)
        detail = "a suspect: the error grows here, but the search did not narrow it down"
        for fault in islice(filter(lambda fault: fault.share != 0, suspects), _MOST_SUSPECTS):
            yield replace(fault, detail=detail)
        return
    for name, reason in reasons.items():
        fault = rounding_fault(seen, nodes[name])
        if reason == "kernel":
            detail = "only the engine shows this fault, so it lies inside a kernel"
            fault = replace(fault, cause="accumulator", share=None, detail=detail)
        yield fault
