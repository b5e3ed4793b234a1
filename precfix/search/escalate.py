"""Go on searching for pins when no finalist has passed on the engine."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from precfix.repairs.headroom import loads
from precfix.repairs.narrow import can_be_narrow, splits_for_free
from precfix.results import Accuracy
from precfix.search.contest import Contest
from precfix.search.judge import COMFORTABLE, ROOMY
from precfix.search.problem import Problem, Proposal
from precfix.search.screen import Measured, Screen
from precfix.search.spread import Groups, release_regions

_REGION_TRIALS = 8
# An FP32 engine that is further off than this has rounded its products to TF32.
_TRUE_FP32 = 2.0**-14


def escalate(
    contest: Contest, screen: Screen, problem: Problem, start: Measured, sound: Accuracy | None
) -> Iterator[Proposal]:
    """Yield measured proposals. `start` has its emulated accuracy, and `sound` is FP32's."""
    proposal = start.proposal
    if sound and sound.samples and not sound.passed:
        if sound.unstable or screen.is_rounding(sound):
            yield from _with_splits(contest, screen, problem, proposal, sound)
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
        search = _GroupSearch(contest, problem, ROOMY)
        yield from search.cheaply(coarse) or search.by_depth(coarse) or search.by_regions(proposal)
    else:
        yield localise(contest, problem, proposal, screen.suspects(proposal, accuracy))


def _with_splits(
    contest: Contest, screen: Screen, problem: Problem, start: Proposal, sound: Accuracy
) -> Iterator[Proposal]:
    """For a model that fails even as an FP32 engine.

    One that enlarges TF32's rounding so much does that very unevenly, so it needs more room.
    """
    failure, proposal = contest.accuracy(start), replace(start, splits=True)
    spread = any(screen.is_spread(found, problem) for found in (sound, failure) if found)
    search = _GroupSearch(contest, problem, COMFORTABLE)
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


class _GroupSearch:
    """Shrinking a result would take a build or more for each node in it, so none is minimal."""

    def __init__(self, contest: Contest, problem: Problem, share: float) -> None:
        """A set of pins suffices if the error is within `share` of the tolerance."""
        self._contest, self._problem, self._share = contest, problem, share
        self._groups = Groups(problem.seen.model, problem.pinnable)
        self._tried: list[Proposal] = []

    def cheaply(self, proposal: Proposal) -> list[Proposal]:
        self._contest.forgo_minimality()
        cheap = [proposal.pinning(names, proposal.pins) for names in self._groups.cheap()]
        self._contest.measure(cheap)
        self._tried += filter(self._contest.has_passed, cheap)
        return [trial for trial in cheap if self._contest.has_room(trial, self._share)]

    def by_depth(self, proposal: Proposal) -> list[Proposal]:
        """Narrow Convs come first: they are much faster, but keep fewer digits than split TF32."""
        narrow = self._narrowable(proposal)
        found = self._shallowest(replace(proposal, narrow=narrow)) if narrow else []
        return found or self._shallowest(proposal)

    def _shallowest(self, proposal: Proposal) -> list[Proposal]:
        at_depth = partial(self._at_depth, proposal)
        names = self._groups.shallowest(lambda names: self._suffices(at_depth(names)))
        return [at_depth(names)] if names else []

    def _narrowable(self, proposal: Proposal) -> frozenset[str]:
        """Convs that have room in FP16, as has what they are added to."""
        model = self._problem.seen.model
        if not proposal.splits or self._problem.options.target != "fp16":
            return frozenset()
        wide = {name for name, reason in proposal.pins.items() if reason != "rounding"}
        return frozenset(
            node.name
            for node in map(model.nodes.__getitem__, self._problem.pinnable)
            if can_be_narrow(model, node)
            and node.name not in wide
            and wide.isdisjoint(reader.name for reader, _ in model.uses(node.outputs[0]))
        )

    def _at_depth(self, proposal: Proposal, names: frozenset[str]) -> Proposal:
        """Beyond the way in, Convs still add up in FP32, since that costs little."""
        model, beyond = self._problem.seen.model, proposal.narrow.difference(names, proposal.pins)
        whole = frozenset(name for name in beyond if not splits_for_free(model, model.nodes[name]))
        pins = self._groups.with_light_nodes(names | proposal.narrow)
        return replace(proposal, whole=whole).pinning(pins, proposal.pins)

    def by_regions(self, proposal: Proposal) -> list[Proposal]:
        def suffices(names: frozenset[str]) -> bool:
            return self._suffices(proposal.pinning(names, proposal.pins))

        work = proposal.cost.by_node
        pinned = release_regions(self._problem.pinnable, work, suffices, _REGION_TRIALS)
        self._contest.measure([found := proposal.pinning(pinned, proposal.pins)])
        return [found] if self._contest.has_passed(found) else [found, *self.most_accurate()]

    def most_accurate(self) -> list[Proposal]:
        """Where the search was cut short, a narrow pass is better than none."""
        return [self._contest.least_wrong(self._tried)] if self._tried else []

    def _suffices(self, trial: Proposal) -> bool:
        self._contest.forgo_minimality()
        if self._contest.passes(trial):
            self._tried.append(trial)
        return self._contest.has_room(trial, self._share)
