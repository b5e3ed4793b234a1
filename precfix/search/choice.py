"""Decide which measured plans are acceptable, and which of them is the best."""

from collections.abc import Iterable

from precfix.results import Accuracy, Trial
from precfix.search.evaluator import EngineEvaluator, Evaluator
from precfix.search.problem import Problem, Proposal


def fp32_baseline(original: Problem) -> Proposal | None:
    """Return FP32 as trtexec builds it, if the options allow that as a result."""
    return None if original.unpinnable or original.placer else original.fp32


def is_acceptable(proposal: Proposal, evaluator: Evaluator) -> bool:
    """Whether a plan has passed with margin.

    FP32 is what the user would otherwise ship, so it only has to pass the samples.
    """
    if not (trial := evaluator.trial(proposal)):
        return False
    return trial.accuracy.passed if proposal.is_baseline else trial.accuracy.holds


def sort_key(proposal: Proposal, emulator: Evaluator) -> tuple[bool, tuple[float, ...], int]:
    """Order acceptable plans by their estimated time, and then the others by their error."""
    fp32_nodes = len(proposal.plan.pinned)
    if is_acceptable(proposal, emulator):
        return False, (proposal.time,), fp32_nodes
    return True, _error_key(emulator.measured(proposal)), fp32_nodes


def least_wrong(proposals: Iterable[Proposal], evaluator: Evaluator) -> Proposal:
    """Return the measured plan that comes closest to passing."""
    measured = {p: trial.accuracy for p in proposals if (trial := evaluator.trial(p))}
    return min(measured, key=lambda proposal: _error_key(measured[proposal]))


def _error_key(accuracy: Accuracy) -> tuple[float, ...]:
    return not accuracy.samples, not accuracy.passed, max(accuracy.bound, accuracy.ratio)


def fastest_engine(proposals: Iterable[Proposal], engines: EngineEvaluator) -> Proposal:
    """Return the plan with the lowest measured latency.

    Within timing noise of that, the fewest FP32 layers win, and then a plan without INT8.
    """
    trials = {p: trial for p in proposals if (trial := engines.trial(p))}
    timed = [trial for trial in trials.values() if trial.latency]
    tied = [p for p, t in trials.items() if not any(_is_slower(t, other) for other in timed)]
    return min(tied, key=lambda p: (trials[p].fp32_nodes, bool(p.plan.int8), p.price))


def _is_slower(trial: Trial, other: Trial) -> bool:
    return not trial.latency or bool(other.latency and trial.latency.exceeds(other.latency))
