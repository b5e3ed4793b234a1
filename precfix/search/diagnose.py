"""Join what the ranges show with what only the search can find."""

from precfix.analysis.causes import inheritors, range_faults, rounding_fault
from precfix.analysis.sentinels import Sentinels
from precfix.results import Diagnosis, Fault
from precfix.samples.store import SampleSet
from precfix.search.problem import Problem, Proposal
from precfix.search.screen import Screen
from precfix.search.suspects import probes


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
    values = probes(seen.model, samples.get(0)) if pinned else {}
    for pin in pinned:
        fault = rounding_fault(seen, seen.model.nodes[pin.name], values)
        if pin.reason == "kernel":
            detail = "only the engine shows this fault, so it lies inside a kernel"
            fault = Fault(fault.node, fault.op, "accumulator", fault.peak, None, detail)
        faults.append(fault)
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
