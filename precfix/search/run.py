"""The whole search: screen on the emulator, let the engines decide, and account for the result."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from precfix.errors import BackendError
from precfix.results import Accuracy, Latency, Trial
from precfix.search.contest import Contest, slower
from precfix.search.problem import Problem, Proposal
from precfix.search.screen import Measured, Screen, describe

# With FP32 and plain conversion, that makes six builds.
_MOST_FINALISTS = 4


@dataclass(frozen=True)
class Outcome:
    winner: Proposal
    accuracy: Accuracy
    latency: Latency | None = None
    warnings: tuple[str, ...] = ()


def on_emulator(problems: Sequence[Problem], screen: Screen) -> list[Measured]:
    """The best proposal for each form of the model, best first. The first form is the original.

    With no latency to go by, a rewrite comes first only if it leaves fewer nodes in FP32.
    """
    found = [screen.best(problem) for problem in problems]

    def rank(entry: Measured) -> tuple[float, int, int]:
        error = 0.0 if entry.accuracy.passed else entry.accuracy.error or 1.0
        return error, entry.proposal.cost.heavy_fp32, entry.proposal.cost.fp32_nodes

    return sorted(found, key=rank)


def on_engines(
    problems: Sequence[Problem],
    screened: Sequence[Measured],
    screen: Screen,
    contest: Contest,
    timing_sample: int,
) -> Outcome:
    original = problems[0]
    wide, plain = original.baseline(wide=True), original.baseline(wide=False)
    first = screened[0].proposal
    finalists = [first, *(entry.proposal for entry in screened[1:] if entry.accuracy.passed)]
    if _may_gain_from_pins(original, first):
        pinned = screen.best(original, scaled=False)
        finalists += [pinned.proposal] if pinned.accuracy.passed else []
    finalists = finalists[:_MOST_FINALISTS]
    contest.measure([first, wide, plain, *finalists[1:]])

    warnings = []
    sound = contest.accuracy(wide)
    if sound and not sound.passed:
        if not any(entry.accuracy.samples for entry in contest.history.values()):
            raise BackendError(
                f"TensorRT cannot run this model even in FP32: {sound.failure}. Export it with "
                "operators that this TensorRT supports, or use --backend emulator."
            )
        warnings.append(
            f"TensorRT itself is at fault: even its FP32 engine fails ({sound.failure}). "
            "No precision plan cures that; try another TensorRT release."
        )
    if not _passing(contest, finalists) and sound and sound.passed and original.allows("pin"):
        problem = next(p for p in problems if p.seen is first.planner.seen)
        order = screen.suspects(first, contest.accuracy(first) or screened[0].accuracy)
        finalists.append(contest.localise(problem, first, order))
        contest.measure(finalists[-1:])
    contest.time([*finalists, wide, plain], timing_sample)

    passing = _passing(contest, finalists)
    winner = contest.fastest(passing) if passing else _least_wrong(contest, finalists)
    if sound and sound.passed and not original.unpinnable:
        winner = _or_fp32(contest, original, winner if passing else None, wide)
    accuracy = contest.accuracy(winner)
    assert accuracy  # the first finalist is always measured
    return Outcome(winner, accuracy, contest.latency(winner), tuple(warnings))


def _may_gain_from_pins(problem: Problem, first: Proposal) -> bool:
    """Scales that fold into weights are free. Where Muls were inserted, pins may be faster."""
    return bool(first.cost.inserted) and problem.allows("pin")


def _passing(contest: Contest, proposals: Sequence[Proposal]) -> list[Proposal]:
    return [p for p in proposals if (accuracy := contest.accuracy(p)) and accuracy.passed]


def _least_wrong(contest: Contest, proposals: Sequence[Proposal]) -> Proposal:
    measured = [(p, accuracy) for p in proposals if (accuracy := contest.accuracy(p))]
    return min(measured, key=lambda entry: (not entry[1].samples, entry[1].error))[0]


def _or_fp32(
    contest: Contest, problem: Problem, winner: Proposal | None, wide: Proposal
) -> Proposal:
    """FP32 wins where nothing else passed, or where it is the faster engine."""
    ours, theirs = winner and contest.latency(winner), contest.latency(wide)
    if winner and not (ours and theirs and slower(ours, theirs)):
        return winner
    pins = dict.fromkeys(wide.pins, "speed" if winner else "unresolved")
    pins |= dict.fromkeys(problem.kept_wide, "user")
    return wide.with_pins(pins, "tensorrt" if winner else None)


def trials(
    problem: Problem, screen: Screen, contest: Contest | None, winner: Proposal
) -> Iterator[Trial]:
    """Every candidate that was measured, the emulated ones first."""
    plain, wide = problem.baseline(wide=False), problem.baseline(wide=True)
    names = {baseline.candidate.fingerprint: baseline.label for baseline in (wide, plain)}

    def trial(key: str, entry: Measured, backend: str, decides: bool) -> Trial:
        cost = entry.proposal.cost
        return Trial(
            label=names.get(key) or describe(entry.proposal),
            backend=backend,
            accuracy=entry.accuracy,
            fp32_nodes=len(entry.proposal.pins),
            inserted_nodes=cost.inserted,
            estimated_cost=cost.estimate / plain.cost.estimate if plain.cost.estimate else 1.0,
            chosen=decides and key == winner.candidate.fingerprint,
        )

    for key, entry in screen.history.items():
        yield trial(key, entry, "emulator", contest is None)
    for key, entry in contest.history.items() if contest else ():
        assert contest
        build = contest.builds.get(key)
        yield replace(
            trial(key, entry, "tensorrt", True),
            latency=contest.latencies.get(key),
            build_seconds=build.seconds if build else None,
            engine_bytes=build.bytes if build else None,
        )
