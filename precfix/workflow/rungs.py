"""Select the rungs that a result lists, and find the roundings that cause most of the error."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from precfix.checks.risk import assess
from precfix.results import Accuracy, ErrorCause, ErrorSource, ListedRung, Trial
from precfix.search.ladder import Rung
from precfix.search.outcome import Outcome
from precfix.search.problem import Proposal
from precfix.storage.output_folder import MOST_RUNGS

_FEWEST_RUNGS = 3
_MOST_SOURCES, _LEAST_SHARE = 10, 0.01


def listed_rungs(outcome: Outcome, *, has_evidence: bool) -> Iterator[ListedRung]:
    """List the fastest rung, the chosen one and its neighbours, FP32, and some in between."""
    ladder, best, fp32 = outcome.ladder, outcome.best, outcome.original.fp32
    baseline = Rung(fp32, ladder.error_of(fp32))
    chosen = baseline if best.is_baseline else Rung(best, ladder.error_of(best))
    below = [rung for rung in ladder.rungs if rung.proposal.time < best.time]
    below = [rung for rung in below if not _is_broken(outcome.trial(rung.proposal))]
    above = [r for r in ladder.rungs if r.proposal.time > best.time and r.error < chosen.error]
    above = [rung for rung in above if rung.proposal.time < fp32.time] or above
    wanted = [chosen, baseline, *below[:1], *below[-1:], *above[:1]]
    wanted += [rungs[len(rungs) * k // 3] for k in (1, 2) for rungs in (below, above) if rungs]
    if outcome.emulator.comparator.scoring:
        wanted = _scored(outcome, [chosen, baseline, *below, *above], wanted)
    distinct: dict[str, Rung] = {}
    for rung in wanted:
        if len(distinct) < MOST_RUNGS:
            distinct.setdefault(rung.proposal.candidate.fingerprint, rung)
    measured = [
        rung for rung in (*distinct.values(), *ladder.rungs[:1]) if _is_sound(outcome, rung)
    ]
    has_rate = has_evidence and not outcome.emulator.comparator.reference.split.scored
    for rung in sorted(distinct.values(), key=lambda rung: rung.proposal.time):
        yield _listed(outcome, rung, measured, chosen=rung is chosen, has_rate=has_rate)


def _scored(outcome: Outcome, rungs: list[Rung], spare: list[Rung]) -> list[Rung]:
    """Keep the rungs that the search has scored. Score `spare` ones only if those are too few."""

    def listed() -> dict[str, Rung]:
        known = (r for r in rungs if r.proposal.is_baseline or outcome.trial(r.proposal))
        return {rung.proposal.candidate.fingerprint: rung for rung in known}

    for rung in (rung for rung in spare if not rung.proposal.is_baseline):
        if len(listed()) < _FEWEST_RUNGS and outcome.emulator.budget.grants_step():
            outcome.emulator.measure([rung.proposal])
    return [*listed().values()]


def _is_broken(trial: Trial | None) -> bool:
    return bool(trial and trial.accuracy.broken)


def _is_sound(outcome: Outcome, rung: Rung) -> bool:
    """Whether a rung was measured and is not broken, so that others can be estimated from it."""
    trial = outcome.trial(rung.proposal)
    return bool(trial and rung.error and not trial.accuracy.broken)


def _listed(
    outcome: Outcome, rung: Rung, measured: list[Rung], *, chosen: bool, has_rate: bool
) -> ListedRung:
    """Describe a rung. If it was not measured, estimate its error from the nearest measured one."""
    proposal, fp32 = rung.proposal, outcome.original.fp32
    trial, baseline = outcome.trial(proposal), outcome.trial(fp32)
    time, latency = proposal.time / fp32.time, trial.latency if trial else None
    if latency and baseline and baseline.latency:
        time = latency.median_ms / baseline.latency.median_ms
    listed = ListedRung(
        proposal.description, proposal.plan, time, None, None, None, latency, chosen
    )
    if trial:
        accuracy = trial.accuracy
        listed = replace(listed, error=accuracy.error, backend=trial.backend, score=accuracy.score)
        listed = replace(listed, ratio=accuracy.bound if has_rate else accuracy.ratio)
        return replace(listed, failure_rate=accuracy.failure_rate if has_rate else None)
    if (best := outcome.trial(outcome.best)) and (score := best.accuracy.score):
        # With labels, only FP32 is listed without a trial, and its score is the reference score.
        own = replace(score, score=score.reference, low=0.0, high=0.0, deviation=0.0, classes=())
        return replace(listed, score=own)
    nearest = min(measured, key=lambda each: abs(each.error - rung.error), default=None)
    if not nearest or not (trial := outcome.trial(nearest.proposal)):
        return listed
    factor = rung.error / nearest.error
    rate = _scaled_rate(trial.accuracy, factor) if has_rate else None
    error = trial.accuracy.error and trial.accuracy.error * factor
    ratio = factor * (trial.accuracy.bound if has_rate else trial.accuracy.ratio)
    return replace(listed, error=error, failure_rate=rate, ratio=ratio)


def _scaled_rate(accuracy: Accuracy, factor: float) -> float:
    """Return the predicted failure rate if every error were `factor` times as large."""
    errors = (
        replace(each, ratio=each.ratio * factor, rows=tuple(row * factor for row in each.rows))
        for each in accuracy.errors
    )
    return assess(errors, accuracy.shared_ratio * factor).rate if factor else 0.0


def error_sources(outcome: Outcome) -> Iterator[ErrorSource]:
    """Yield the largest sources of the fastest rung's error, and how much of each remains."""
    start, best = outcome.chosen.start, outcome.best
    nodes = start.planner.stats.model.nodes

    def by_cause(proposal: Proposal) -> dict[tuple[str, ErrorCause], float]:
        found = defaultdict[tuple[str, ErrorCause], float](float)
        for each, share in outcome.ladder.shares_of(proposal).under(proposal.precision):
            found[each.node, each.cause] += share
        return found

    before = by_cause(start)
    after = by_cause(outcome.ladder.like(best))
    total = sum(before.values())
    for key in sorted(before, key=before.__getitem__, reverse=True)[:_MOST_SOURCES]:
        if before[key] >= _LEAST_SHARE * total:
            left = min(1.0, after[key] / before[key])
            yield ErrorSource(key[0], nodes[key[0]].op, key[1], before[key] / total, left)
