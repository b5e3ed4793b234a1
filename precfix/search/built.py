"""The search on engines, which goes on from the emulator's rungs and chooses by latency."""

from collections.abc import Iterator
from dataclasses import replace

from precfix.errors import BackendError
from precfix.plan import Layer
from precfix.repairs.int8.fallback import NO_KERNEL
from precfix.results import Trial
from precfix.search.climb import climb
from precfix.search.dla import on_gpu, within_limit
from precfix.search.emulated import Found, Ladders, fp32_baseline, is_acceptable, least_wrong
from precfix.search.evaluator import EngineEvaluator
from precfix.search.faults import buildable, with_needed, without_faults
from precfix.search.int8 import no_faster_in_int8
from precfix.search.ladder import Rung
from precfix.search.problem import Problem, Proposal
from precfix.search.starts import accuracy_of

# No engine that was measured has erred so many times more than the emulator, by rounding alone.
_UNEXPLAINED = 4


def engine_search(
    original: Problem,
    found: list[Found],
    ladders: Ladders,
    engines: EngineEvaluator,
    *,
    explore: bool,
) -> Found:
    """Build what the emulator has found and the baselines, and choose the fastest that passes.

    To `explore` is to try faster rungs than the emulator's too.
    """
    found = [replace(each, best=within_limit(each.best, engines)) for each in found]
    first = found[0].best
    plain = first.without_int8 if first.plan.int8 else original.plain
    baselines = [*(on_gpu(first) or [original.fp32]), plain]
    engines.measure([first, *baselines, *(each.best for each in found[1:])])
    built = [replace(x, best=buildable(x.best, engines)) for x in found if engines.trial(x.best)]
    if not any(engines.holds(each.best) for each in built):
        engines.measure([original.fp32])  # TensorRT itself may be at fault
        _check_that_any_ran(original, engines)
    tried: dict[Proposal, Found] = {}
    for each in built:
        has_rival = any(map(engines.holds, (*tried, *(other.best for other in built))))
        if not has_rival:
            engines.accuracy(each.best)  # which refuses to go on from a build that was killed
        falls_back = each.best.plan.int8 and engines.holds(plain)
        tried[each.best] = each
        if explore or not has_rival:
            tried |= dict.fromkeys(_next_rungs(each, ladders, engines, explore=explore), each)
        if not has_rival and not (falls_back and not accuracy_of(each.best, engines).samples):
            tried |= dict.fromkeys(_mended(each, [*tried], engines), each)
    for proposal in list(filter(engines.holds, tried)):
        tried |= dict.fromkeys(_for_speed(proposal, engines), tried[proposal])
    rivals = [plain if first.plan.int8 else None, fp32_baseline(original)]
    rivals += [found[0].scaled if not original.weak and not first.placer else None]
    tried |= {p: found[0] for p in rivals if p and p not in tried and engines.trial(p)}
    engines.time([*tried, *baselines, *(each.start for each in built)])
    acceptable = [proposal for proposal in tried if is_acceptable(proposal, engines)]
    best = _fastest(acceptable, engines) if acceptable else least_wrong(tried, engines)
    return replace(tried[best], best=best)


def _has_fault(proposal: Proposal, engines: EngineEvaluator) -> bool:
    """Whether the engine is wrong by more than rounding can explain."""
    accuracy = accuracy_of(proposal, engines)
    on_dla_alone = not accuracy.has_margin and any(map(engines.holds, on_gpu(proposal)))
    emulated = engines.emulator.trial(proposal)
    unexplained = emulated and accuracy.typical > _UNEXPLAINED * emulated.accuracy.typical
    if emulated and accuracy.score:
        unexplained = accuracy.ratio > _UNEXPLAINED * max(1.0, emulated.accuracy.ratio)
    if accuracy.broken or accuracy.unstable or (unexplained and not accuracy.passed):
        return True
    return on_dla_alone and not proposal.plan.int8


def _next_rungs(
    found: Found, ladders: Ladders, engines: EngineEvaluator, *, explore: bool
) -> Iterator[Proposal]:
    """An engine that errs more than predicted moves up the ladder, and one that errs less, down."""
    best, baseline = found.best, fp32_baseline(found.best.problem)
    descends = explore and not best.problem.weak and best is not found.start
    if _has_fault(best, engines) or (is_acceptable(best, engines) and not descends):
        return
    ladder = ladders.of(found.start)
    unbuilt = [layer for layer in best.requires if layer.reason == NO_KERNEL]

    def as_built(proposal: Proposal) -> Proposal:
        return replace(proposal, placer=best.placer, requires=(*proposal.requires, *unbuilt))

    rungs = [Rung(as_built(rung.proposal), rung.error) for rung in ladder.rungs]
    here = Rung(best, ladder.error_of(best))
    below = [rung for rung in rungs if rung.proposal.time < best.time and descends]
    above = [rung for rung in rungs if rung.proposal.time > best.time and rung.error < here.error]
    if is_acceptable(best, engines):
        above = []
    elif baseline and is_acceptable(baseline, engines):
        above = [rung for rung in above if rung.proposal.time < baseline.time]
    if accepted := climb([*below, here, *above], engines, len(below)):
        limited = within_limit(accepted, engines)
        yield limited if engines.trial(limited) else accepted
    yield from (rung.proposal for rung in above if engines.trial(rung.proposal) and not accepted)


def _mended(found: Found, tried: list[Proposal], engines: EngineEvaluator) -> Iterator[Proposal]:
    start = found.best
    if any(map(engines.holds, tried)) or not _has_fault(start, engines):
        return
    if start.is_baseline:
        start = found.start
    if start.placer and (build := engines.backend.built(start.candidate)):
        start = replace(start, placer=start.placer.as_built(start.plan, build.on_gpu))
    for proposal in without_faults(start, engines):
        placed = replace(proposal, placer=start.placer)
        limited = within_limit(placed, engines) if engines.holds(proposal) else proposal
        yield limited if engines.trial(limited) else proposal


def _check_that_any_ran(original: Problem, engines: EngineEvaluator) -> None:
    ran = any(trial.accuracy.samples for trial in engines.trials.values())
    if not ran and engines.trial(original.fp32) and (fp32 := engines.accuracy(original.fp32)):
        raise BackendError(
            f"TensorRT cannot run this model even in FP32: {fp32.failure}. Export it "
            "with operators that this TensorRT supports, or use --backend emulator."
        )


def _for_speed(proposal: Proposal, engines: EngineEvaluator) -> Iterator[Proposal]:
    """What only an engine can judge: slow layers out of INT8, and plugins out of FP32."""
    if proposal.plan.int8 and (slower := no_faster_in_int8(proposal, engines)):
        engines.measure([fewer := replace(proposal, requires=(*proposal.requires, *slower))])
        yield from [fewer] if engines.trial(fewer) else []
    if plugins := [layer for layer in proposal.requires if layer.reason == "plugin"]:
        others = tuple(layer for layer in proposal.requires if layer.reason != "plugin")
        fewer = with_needed(replace(proposal, requires=others), plugins, engines)
        yield _with_untested_plugins(fewer, plugins, engines)


def _with_untested_plugins(
    proposal: Proposal, plugins: list[Layer], engines: EngineEvaluator
) -> Proposal:
    """Pin the plugins again that a weakly typed engine is not known to have run in FP16.

    Its pass says nothing of their FP16 path, which the next build may choose.
    """
    trial = engines.trial(proposal)
    if not trial or not (types := trial.engine_types):
        return proposal
    untested = {*types.fp32, *types.unread} - proposal.plan.pinned
    added = (layer for layer in plugins if layer.name in untested)
    engines.measure([pinned := replace(proposal, requires=(*proposal.requires, *added))])
    return pinned


def _fastest(proposals: list[Proposal], engines: EngineEvaluator) -> Proposal:
    """Within timing noise of the fastest, the fewest FP32 layers win, and then the fewest INT8."""
    trials = {p: trial for p in proposals if (trial := engines.trial(p))}
    timed = [trial for trial in trials.values() if trial.latency]
    level = [p for p, t in trials.items() if not any(_is_slower(t, other) for other in timed)]
    return min(level, key=lambda p: (trials[p].fp32_nodes, bool(p.plan.int8), p.price))


def _is_slower(trial: Trial, other: Trial) -> bool:
    return not trial.latency or bool(other.latency and trial.latency.exceeds(other.latency))
