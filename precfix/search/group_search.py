"""Try groups of pins on engines, for an error that is spread over many nodes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from precfix.repairs.narrow import can_be_narrow, splits_for_free
from precfix.search.contest import Contest
from precfix.search.problem import Problem, Proposal
from precfix.search.spread import Groups, release_regions

# Whether a proposal's engine is as fast as that of plain conversion.
IsFast = Callable[[Proposal], bool]

_REGION_TRIALS = 8


class GroupSearch:
    """Shrinking a result would take a build or more for each node in it, so none is minimal."""

    def __init__(self, contest: Contest, problem: Problem, share: float, is_fast: IsFast) -> None:
        """A set of pins suffices if the error is within `share` of the tolerance."""
        self._contest, self._problem, self._share = contest, problem, share
        self._is_fast = is_fast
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
        """Each shorter way is less exact, so none is sought once the speed is plain FP16's."""
        at_depth = partial(self._at_depth, proposal)
        names = self._groups.shallowest(
            lambda names: self._suffices(at_depth(names)),
            self._groups.depth_of(proposal.narrow),
            lambda names: bool(proposal.narrow) and self._is_fast(at_depth(names)),
        )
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
