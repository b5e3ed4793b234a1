"""The search on a real DLA: which nodes must move to the GPU, found by measurement alone."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from precfix.repairs.dla_limits import Chip
from precfix.repairs.placement import by_crossings, over_limit, segments
from precfix.results import DlaUse
from precfix.search.contest import Contest, slower
from precfix.search.escalate import localise
from precfix.search.minimise import minimise
from precfix.search.problem import Problem, Proposal
from precfix.search.run import Outcome, distrust
from precfix.search.screen import Screen

# A DLA segment with less of the work than this may cost more in crossings than it saves.
_SMALL_SEGMENT = 0.002


class Placer:
    """`refused` are the nodes that DLA does not take: as documented, or as the builder found."""

    def __init__(
        self, problem: Problem, chip: Chip, refused: Collection[str] | None = None
    ) -> None:
        self._model, self._limit = problem.seen.model, chip.loadables
        self._work = problem.baseline(wide=False).cost.by_node
        self.documented = chip.unsupported
        self._refused = set(self.documented if refused is None else refused)

    def on_gpu(self, proposal: Proposal) -> set[str]:
        return {*self._refused, *proposal.pins, *proposal.moved}

    def moving(self, proposal: Proposal, moved: Mapping[str, str]) -> Proposal:
        """Move these nodes, and any more that the limit on loadables then asks for."""
        proposal = replace(proposal, moved=moved)
        surplus = over_limit(self._model, self.on_gpu(proposal), self._work, self._limit)
        reason = f"loadables: a DLA core holds {self._limit}"
        return replace(proposal, moved={**dict.fromkeys(surplus, reason), **moved})

    def suspects(self, proposal: Proposal) -> list[str]:
        return by_crossings(self._model, self.on_gpu(proposal), self._work)

    def islands(self, proposal: Proposal) -> list[str]:
        parts = segments(self._model, self.on_gpu(proposal), self._work)[1:-1]
        small = (p for p in parts if p.device == "dla" and p.share < _SMALL_SEGMENT)
        return [name for part in small for name in part.nodes]

    def use(self, proposal: Proposal, *, confirmed: bool) -> DlaUse:
        on_gpu = self.on_gpu(proposal)
        parts = segments(self._model, on_gpu, self._work)
        reasons = {
            name: proposal.moved.get(name)
            or (f"FP32, which DLA lacks ({proposal.pins[name]})" if name in proposal.pins else None)
            or self.documented.get(name, "the builder moved it")
            for part in parts
            if part.device == "gpu"
            for name in part.nodes
        }
        share = sum(part.share for part in parts if part.device == "dla")
        return DlaUse(share, tuple(parts), confirmed, reasons)


def on_emulated_dla(problem: Problem, chip: Chip, screen: Screen) -> Outcome:
    placer = Placer(problem, chip)
    found = screen.best(replace(problem, moved=placer.documented))
    placed = placer.moving(found.proposal, placer.documented)
    if placed.moved != found.proposal.moved:
        found = screen.confirm(placed)
    use = placer.use(found.proposal, confirmed=False)
    warning = (
        f"No DLA was used. The emulator applies saturation and {chip.name.title()}'s documented "
        "layer limits, and cannot see hardware faults. Repair on the board, or with --host."
    )
    return Outcome(found.proposal, found.accuracy, warnings=(warning, *_idle(use)), dla=use)


def on_dla(
    problem: Problem, chip: Chip, screen: Screen, contest: Contest, timing_sample: int
) -> Outcome:
    """Scale first, since DLA has no FP32. Move nodes only for what is still wrong on it."""
    start = screen.best(problem).proposal
    wide, plain, twin = problem.baseline(wide=True), problem.baseline(wide=False), _on_gpu(start)
    first = Placer(problem, chip).moving(start, {})
    contest.measure([first, twin, wide, plain])
    warnings = list(distrust(contest, wide))
    on_gpu = contest.accuracy(twin)
    if not contest.has_passed(first) and on_gpu and not on_gpu.passed and not warnings:
        twin = localise(contest, problem, twin, screen.suspects(twin, on_gpu))
        start = start.with_pins(twin.pins, twin.minimal_on)
        first = Placer(problem, chip).moving(start, {})
        contest.measure([first, twin])
    if contest.accuracy(first) is None:  # the budget ended between the two
        first = next(iter(contest.history.values())).proposal
    placer = Placer(problem, chip, _refused(contest, first))
    winner = first
    if not contest.has_passed(first) and contest.has_passed(twin) and problem.allows("fallback"):
        winner = _fall_back(placer, start, first, contest) or twin
    merged = placer.moving(
        winner, {**dict.fromkeys(placer.islands(winner), "speed"), **winner.moved}
    )
    rivals = [merged] if contest.has_passed(winner) and winner is not twin else []
    contest.measure(rivals)
    contest.time([winner, *rivals, twin, wide, plain], timing_sample)
    ours, theirs = contest.latency(winner), contest.latency(merged)
    if ours and theirs and contest.has_passed(merged) and slower(ours, theirs):
        winner = merged
    refused = problem.seen.model.nodes if winner is twin else _refused(contest, winner)
    use = Placer(problem, chip, refused).use(winner, confirmed=refused is not None)
    accuracy = contest.accuracy(winner)
    assert accuracy
    return Outcome(winner, accuracy, contest.latency(winner), (*warnings, *_idle(use)), use)


def _on_gpu(proposal: Proposal) -> Proposal:
    planner = proposal.planner
    planner = replace(planner, base=replace(planner.base, target="fp16"))
    return replace(proposal, label="GPU FP16", planner=planner, moved={})


def _refused(contest: Contest, proposal: Proposal) -> set[str] | None:
    """What the builder put on the GPU unasked, or None if the engine does not tell."""
    build = contest.builds.get(proposal.candidate.fingerprint)
    if build is None or build.on_gpu is None:
        return None
    return set(build.on_gpu) - proposal.moved.keys()


def _fall_back(
    placer: Placer, start: Proposal, failed: Proposal, contest: Contest
) -> Proposal | None:
    """None means that no placement with anything left on DLA could be verified."""
    accuracy = contest.accuracy(failed)
    reason = "unstable on DLA" if accuracy and accuracy.unstable else "wrong on DLA"

    def moving(names: Collection[str]) -> Proposal:
        return placer.moving(start, dict.fromkeys(names, reason))

    found = minimise(
        placer.suspects(start), lambda names: contest.passes(moving(names)), ranked=False
    )
    winner = replace(moving(found.items), minimal_on="tensorrt" if found.minimal else None)
    return winner if contest.has_passed(winner) else None


def _idle(use: DlaUse) -> Iterator[str]:
    if not use.share:
        who = "The engine has" if use.confirmed else "The builder would put"
        yield f"{who} every layer on the GPU, so nothing runs on DLA. The report gives the reasons."
