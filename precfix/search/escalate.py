"""Go on searching for pins when no finalist has passed on the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from precfix.repairs.headroom import loads
from precfix.results import Accuracy
from precfix.search.contest import Contest
from precfix.search.emulations import Measured
from precfix.search.group_search import GroupSearch, IsFast
from precfix.search.judge import COMFORTABLE, ROOMY
from precfix.search.problem import Problem, Proposal
from precfix.search.screen import Screen

# An FP32 engine that is further off than this has rounded its products to TF32.
_TRUE_FP32 = 2.0**-14


def escalate(
    contest: Contest,
    screen: Screen,
    problem: Problem,
    start: Measured,
    sound: Accuracy | None,
    is_fast: IsFast,
) -> Iterator[Proposal]:
    """Yield measured proposals. `start` has its emulated accuracy, and `sound` is FP32's."""
    proposal = start.proposal
    if sound and sound.samples and not sound.passed:
        if sound.unstable or screen.is_rounding(sound):
            yield from _with_splits(contest, screen, problem, proposal, sound, is_fast)
        return
    if not start.accuracy.passed:  # the emulator sees the fault too, and costs no build
        proposal = screen.best(problem).proposal
        contest.measure([proposal])
        yield proposal
    accuracy = contest.accuracy(proposal) or contest.accuracy(start.proposal)
    if accuracy is None or accuracy.passed:
        return
    if screen.is_spread(accuracy, problem):
        coarse = replace(proposal, splits=bool(sound and sound.error > _TRUE_FP32))
        search = GroupSearch(contest, problem, ROOMY, is_fast)
        yield from search.cheaply(coarse) or search.by_depth(coarse) or search.by_regions(proposal)
    else:
        yield localise(contest, problem, proposal, screen.suspects(proposal, accuracy))


def _with_splits(
    contest: Contest,
    screen: Screen,
    problem: Problem,
    start: Proposal,
    sound: Accuracy,
    is_fast: IsFast,
) -> Iterator[Proposal]:
    """For a model that fails even as an FP32 engine.

    One that enlarges TF32's rounding so much does that very unevenly, so it needs more room.
    """
    failure, proposal = contest.accuracy(start), replace(start, splits=True)
    spread = any(screen.is_spread(found, problem) for found in (sound, failure) if found)
    search = GroupSearch(contest, problem, COMFORTABLE, is_fast)
    if spread and (found := search.by_depth(proposal)):
        yield from found
        return
    everything = proposal.pinning(problem.pinnable, proposal.pins)
    contest.measure([everything] if everything.candidate.plan.split_products else [])
    if not contest.has_passed(everything):
        yield from search.most_accurate()
        return
    yield everything
    if spread:
        yield from search.by_regions(proposal)
    elif failure:
        yield localise(contest, problem, proposal, screen.suspects(proposal, failure))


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
    found = problem.shrink(proposal, suspects, contest.passes, "tensorrt", reason, ranked=False)
    contest.measure([found])
    return found
