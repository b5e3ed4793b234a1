"""The whole search: screen on the emulator, let the engines decide, and account for the result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from precfix.errors import BackendError
from precfix.results import Accuracy, DlaUse, Latency
from precfix.search.contest import Contest, slower
from precfix.search.emulations import Measured
from precfix.search.escalate import escalate
from precfix.search.judge import COMFORTABLE
from precfix.search.minimise import minimise
from precfix.search.problem import Problem, Proposal
from precfix.search.screen import Screen

# With FP32 and plain conversion, that makes six builds.
_MOST_FINALISTS = 4


@dataclass(frozen=True)
class Outcome:
    winner: Proposal
    accuracy: Accuracy
    latency: Latency | None = None
    warnings: tuple[str, ...] = ()
    dla: DlaUse | None = None


def on_emulator(original: Problem, rewritten: Iterable[Problem], screen: Screen) -> Outcome:
    """With no latency to go by, a rewrite is kept only if it leaves fewer nodes in FP32."""
    found = [(original, screen.best(original, localise=False))]
    if not found[0][1].accuracy.passed or found[0][1].proposal.cost.fp32_nodes:
        found += [(problem, screen.best(problem, localise=False)) for problem in rewritten]
    problem, best = min(found, key=lambda entry: _rank(entry[1]))
    if not best.accuracy.passed:
        problem = problem if screen.is_near(best.accuracy) else original
        best = screen.best(problem)
    return Outcome(best.proposal, best.accuracy)


def _rank(entry: Measured) -> tuple[float, int, int]:
    error = 0.0 if entry.accuracy.passed else entry.accuracy.error or 1.0
    return error, entry.proposal.cost.heavy_fp32, entry.proposal.cost.fp32_nodes


def on_engines(
    problems: Sequence[Problem], screen: Screen, contest: Contest, timing_sample: int
) -> Outcome:
    """The first problem is the original model."""
    original = problems[0]
    wide, plain = original.baseline(wide=True), original.baseline(wide=False)
    screened = _finalists(problems, screen)
    finalists = [entry.proposal for entry in screened]
    contest.measure([finalists[0], wide, plain, *finalists[1:]])
    warnings = tuple(distrust(contest, wide))
    sound = contest.accuracy(wide)
    # Where even FP32 rounds too much, a narrow pass is luck, which the next input will not have.
    wary = bool(sound and not sound.passed and screen.is_spread(sound, original))
    if not _passing(contest, finalists, wary) and original.allows("pin"):
        start = _starting_point(contest, screened, problems)
        is_fast = partial(contest.keeps_pace, other=plain, sample=timing_sample)
        finalists += escalate(contest, screen, *start, sound, is_fast)
    for proposal in _passing(contest, finalists)[:1]:
        finalists.insert(0, _narrow_plugins(contest, proposal))
    contest.time([*finalists, wide, plain], timing_sample)
    passing = _passing(contest, finalists, wary) or _passing(contest, finalists)
    winner = contest.fastest(passing) if passing else contest.least_wrong(finalists)
    if sound and sound.passed and not original.unpinnable:
        winner = _or_fp32(contest, original, winner if passing else None, wide)
    accuracy = contest.accuracy(winner)
    assert accuracy  # the first finalist is always measured
    if sound and not sound.passed and accuracy.passed and winner.splits:
        warnings = (_split_for(sound),)
    return Outcome(winner, accuracy, contest.latency(winner), warnings)


def _finalists(problems: Sequence[Problem], screen: Screen) -> list[Measured]:
    """Fused kernels round less often than the emulator, so a near miss is left to the engine."""
    found = [screen.best(problem, localise=False) for problem in problems]
    if not any(screen.is_near(entry.accuracy) for entry in found):
        found = [screen.best(problem) for problem in (problems[0], *problems[1:][-1:])]
    found.sort(key=_rank)
    if _may_gain_from_pins(problems[0], found[0].proposal):
        found.append(screen.best(problems[0], scaled=False, localise=False))
    hopeful = [e for e in found[1:] if screen.is_near(e.accuracy)]
    return [found[0], *hopeful][:_MOST_FINALISTS]


def distrust(contest: Contest, wide: Proposal) -> Iterator[str]:
    """Before any layer is blamed, TensorRT must be right in FP32."""
    if (sound := contest.accuracy(wide)) is None or sound.passed:
        return
    if not any(entry.accuracy.samples for entry in contest.history.values()):
        raise BackendError(
            f"TensorRT cannot run this model even in FP32: {sound.failure}. Export it with "
            "operators that this TensorRT supports, or use --backend emulator."
        )
    if not sound.samples:
        yield f"The FP32 engine is missing, so TensorRT itself is unchecked: {sound.failure}."
    else:
        yield (
            f"TensorRT itself is at fault: even its FP32 engine fails ({sound.failure}). "
            "Try another TensorRT."
        )


def _split_for(sound: Accuracy) -> str:
    fault = "its kernels race" if sound.unstable else "it rounds FP32 products to TF32"
    return (
        f"TensorRT itself is at fault: {fault}, so even its FP32 engine fails. The plan makes up "
        "for that by splitting products, which costs time. Another TensorRT, or a looser "
        "--tolerance, would give a faster engine. Such a model's error varies widely from input "
        "to input, so run `precfix verify` on many."
    )


def _starting_point(
    contest: Contest, screened: Sequence[Measured], problems: Sequence[Problem]
) -> tuple[Problem, Measured]:
    """The most rewritten finalist of those that are about as wrong as the best."""
    least = contest.accuracy(contest.least_wrong([entry.proposal for entry in screened]))
    assert least

    def is_level(accuracy: Accuracy | None) -> bool:
        return accuracy is least or bool(
            accuracy and accuracy.samples and accuracy.error < 2 * least.error
        )

    return next(
        (problem, entry)
        for problem in reversed(problems)
        for entry in screened
        if entry.proposal.planner.seen is problem.seen
        and is_level(contest.accuracy(entry.proposal))
    )


def _narrow_plugins(contest: Contest, proposal: Proposal) -> Proposal:
    """Return to the narrow type each plugin with which the engine still passes."""

    def keeping(kept: frozenset[str]) -> Proposal:
        pins = {k: why for k, why in proposal.pins.items() if why != "plugin" or k in kept}
        return proposal.with_pins(pins, proposal.minimal_on)

    plugins = [name for name in proposal.pinned if proposal.pins[name] == "plugin"]
    found = minimise(plugins, lambda kept: contest.passes(keeping(kept)), ranked=False)
    return keeping(found.items) if len(found.items) < len(plugins) else proposal


def _may_gain_from_pins(problem: Problem, first: Proposal) -> bool:
    """Scales that fold into weights are free. Where Muls were inserted, pins may be faster."""
    return bool(first.cost.inserted) and problem.allows("pin")


def _passing(contest: Contest, proposals: Sequence[Proposal], wary: bool = False) -> list[Proposal]:
    if wary:
        return [proposal for proposal in proposals if contest.has_room(proposal, COMFORTABLE)]
    return list(filter(contest.has_passed, proposals))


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
