"""Go on searching for pins when no finalist has passed on the engine."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from precfix.repairs.headroom import loads
from precfix.results import Accuracy
from precfix.search.contest import Contest
from precfix.search.problem import Problem, Proposal
from precfix.search.screen import Measured, Screen
from precfix.search.spread import cheap_pins, release_regions

_REGION_TRIALS = 8
# An FP32 engine that is further off than this has rounded its products to TF32.
_TRUE_FP32 = 2.0**-14


def escalate(
    contest: Contest, screen: Screen, problem: Problem, start: Measured, sound: Accuracy | None
) -> Iterator[Proposal]:
    """Yield measured proposals. `start` has its emulated accuracy, and `sound` is FP32's."""
    proposal, coarse = start.proposal, bool(sound and sound.error > _TRUE_FP32)
    if sound and sound.samples and not sound.passed:
        if not (sound.unstable or screen.is_rounding(sound)):
            return
        proposal = replace(proposal, splits=True)
        everything = proposal.pinning(problem.pinnable, proposal.pins)
        contest.measure([everything] if everything.candidate.plan.split_products else [])
        if not contest.has_passed(everything):
            return
        yield everything
    elif not start.accuracy.passed:  # the emulator sees the fault too, and costs no build
        proposal = screen.best(problem).proposal
        contest.measure([proposal])
        yield proposal
    accuracy = contest.accuracy(proposal) or contest.accuracy(start.proposal)
    if accuracy is None or accuracy.passed:
        return
    if screen.is_spread(accuracy, problem):
        found = _by_groups(contest, problem, proposal, coarse)
    else:
        found = [localise(contest, problem, proposal, screen.suspects(proposal, accuracy))]
    contest.measure(found)
    yield from found


def localise(
    contest: Contest, problem: Problem, proposal: Proposal, order: Sequence[str]
) -> Proposal:
    """Find the pins that the engine needs beyond those of a proposal that the emulator passed.

    Such faults lie inside kernels, so nodes whose inner sums come nearest the limit go first.
    """
    seen, exponents = problem.seen, proposal.planner.solution.exponents

    def strain(name: str) -> int:
        node = seen.model.nodes[name]
        hidden = (load for load in loads(seen, node, 1.0) if load.hidden)
        bits = max((load.least_exponent for load in hidden), default=-99)
        return max(bits - exponents.get(node.outputs[0], 0), -2)

    rest = sorted((n for n in order if n not in proposal.pins), key=lambda n: -strain(n))
    suspects, reason = [*proposal.pinned, *rest], "rounding" if proposal.splits else "kernel"
    return problem.shrink(proposal, suspects, contest.passes, "tensorrt", reason, ranked=False)


def _by_groups(
    contest: Contest, problem: Problem, proposal: Proposal, coarse: bool
) -> list[Proposal]:
    """Shrinking the result would take a build or more for each node in it, so it is not minimal."""
    contest.forgo_minimality()
    cheap = [
        replace(proposal, splits=coarse).pinning(names, proposal.pins)
        for names in cheap_pins(problem.seen.model, problem.pinnable)
    ]
    contest.measure(cheap)
    if roomy := list(filter(contest.has_room, cheap)):
        return roomy

    def suffices(names: Iterable[str]) -> bool:
        trial = proposal.pinning(names, proposal.pins)
        return contest.passes(trial) and contest.has_room(trial)

    pinned = release_regions(problem.pinnable, proposal.cost.by_node, suffices, _REGION_TRIALS)
    return [proposal.pinning(pinned, proposal.pins)]
