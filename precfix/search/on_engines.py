"""Continue the search on real engines, from the emulator's rungs, and choose by latency."""

from collections.abc import Iterator
from dataclasses import replace

from precfix.errors import BackendError
from precfix.plan import Layer
from precfix.repairs.int8.fallback import NO_KERNEL
from precfix.search.choice import fastest_engine, fp32_baseline, is_acceptable, least_wrong
from precfix.search.climb import climb
from precfix.search.dla import on_gpu, within_limit
from precfix.search.evaluator import EngineEvaluator
from precfix.search.faults import buildable, with_needed, without_faults
from precfix.search.int8 import no_faster_in_int8
from precfix.search.ladder import Rung
from precfix.search.ladders import Ladders
from precfix.search.outcome import Finalist
from precfix.search.problem import Problem, Proposal

# Rounding alone has never given an engine this many times the emulator's error.
_UNEXPLAINED = 4


def search_on_engines(
    original: Problem,
    finalists: list[Finalist],
    ladders: Ladders,
    engines: EngineEvaluator,
    *,
    explore: bool,
    unrefined: Finalist | None,
) -> Finalist:
    """Build the emulator's finalists and the baselines, and return the fastest plan that passes.

    With `explore`, rungs that are faster than the emulator's choice are tried too. If equalization
    has added nodes to the finalist, `unrefined` is the best plan without them. The FP16 baseline is
    then made from that plan, because the added nodes slow FP16 down too.
    """
    finalists = [replace(each, best=within_limit(each.best, engines)) for each in finalists]
    first = finalists[0]
    plain = first.best.without_int8 if first.best.plan.int8 else original.plain
    if unrefined:
        plain = within_limit(unrefined.best.without_int8, engines)
    baselines = [*(on_gpu(first.best) or [original.fp32]), plain]
    engines.measure([first.best, *baselines, *(each.best for each in finalists[1:])])
    built = _built(original, finalists, engines)
    tried = _with_alternatives(built, plain, ladders, engines, explore=explore)
    rivals = [plain if first.best.plan.int8 else None, fp32_baseline(original)]
    rivals += [first.scaled if not original.weak and not first.best.placer else None]
    tried |= {p: first for p in rivals if p and p not in tried and engines.trial(p)}
    if unrefined and plain in tried:
        tried[plain] = unrefined
    engines.time([*tried, *baselines, *(each.start for each in built)])
    acceptable = [proposal for proposal in tried if is_acceptable(proposal, engines)]
    best = fastest_engine(acceptable, engines) if acceptable else least_wrong(tried, engines)
    return replace(tried[best], best=best)


def _built(
    original: Problem, finalists: list[Finalist], engines: EngineEvaluator
) -> list[Finalist]:
    """Return the finalists that the budget allowed, with FP16 where INT8 failed to build."""
    built = [
        replace(x, best=buildable(x.best, engines)) for x in finalists if engines.trial(x.best)
    ]
    if not any(engines.has_margin(each.best) for each in built):
        engines.measure([original.fp32])  # TensorRT itself may cause the error
        _check_that_any_ran(original, engines)
    return built


def _with_alternatives(
    built: list[Finalist],
    plain: Proposal,
    ladders: Ladders,
    engines: EngineEvaluator,
    *,
    explore: bool,
) -> dict[Proposal, Finalist]:
    """Try other rungs, fixes for kernel faults, and faster variants of the plans that pass.

    The result maps each measured plan to the finalist that it came from.
    """
    tried: dict[Proposal, Finalist] = {}
    for each in built:
        any_passes = any(map(engines.has_margin, (*tried, *(other.best for other in built))))
        if not any_passes:
            engines.accuracy(each.best)  # this raises if the build was killed
        has_fp16_fallback = each.best.plan.int8 and engines.has_margin(plain)
        tried[each.best] = each
        if explore or not any_passes:
            tried |= dict.fromkeys(_next_rungs(each, ladders, engines, explore=explore), each)
        if not any_passes and (engines.measured(each.best).samples or not has_fp16_fallback):
            tried |= dict.fromkeys(_fault_fixes(each, [*tried], engines), each)
    for proposal in list(filter(engines.has_margin, tried)):
        tried |= dict.fromkeys(_faster_variants(proposal, engines), tried[proposal])
    return tried


def _has_fault(proposal: Proposal, engines: EngineEvaluator) -> bool:
    """Whether the engine is wrong by more than rounding can explain."""
    accuracy = engines.measured(proposal)
    on_dla_alone = not accuracy.holds and any(map(engines.has_margin, on_gpu(proposal)))
    emulated = engines.emulator.trial(proposal)
    unexplained = emulated and accuracy.typical > _UNEXPLAINED * emulated.accuracy.typical
    if emulated and accuracy.score:
        unexplained = accuracy.ratio > _UNEXPLAINED * max(1.0, emulated.accuracy.ratio)
    if accuracy.broken or accuracy.unstable or (unexplained and not accuracy.passed):
        return True
    return on_dla_alone and not proposal.plan.int8


def _next_rungs(
    finalist: Finalist, ladders: Ladders, engines: EngineEvaluator, *, explore: bool
) -> Iterator[Proposal]:
    """Yield the other rungs that were tried.

    The search moves up the ladder if the engine's error is larger than predicted. With `explore`,
    it moves down if the error is smaller.
    """
    best, baseline = finalist.best, fp32_baseline(finalist.best.problem)
    descends = explore and not best.problem.weak and best is not finalist.start
    if _has_fault(best, engines) or (is_acceptable(best, engines) and not descends):
        return
    ladder = ladders.of(finalist.start)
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


def _fault_fixes(
    finalist: Finalist, tried: list[Proposal], engines: EngineEvaluator
) -> Iterator[Proposal]:
    start = finalist.best
    if any(map(engines.has_margin, tried)) or not _has_fault(start, engines):
        return
    if start.is_baseline:
        start = finalist.start
    if start.placer and (build := engines.backend.built(start.candidate)):
        start = replace(start, placer=start.placer.as_built(start.plan, build.on_gpu))
    for proposal in without_faults(start, engines):
        placed = replace(proposal, placer=start.placer)
        limited = within_limit(placed, engines) if engines.has_margin(proposal) else proposal
        yield limited if engines.trial(limited) else proposal


def _check_that_any_ran(original: Problem, engines: EngineEvaluator) -> None:
    ran = any(trial.accuracy.samples for trial in engines.trials.values())
    if not ran and engines.trial(original.fp32) and (fp32 := engines.accuracy(original.fp32)):
        raise BackendError(
            f"TensorRT cannot run this model even in FP32: {fp32.failure}. Export it "
            "with operators that this TensorRT supports, or use --backend emulator."
        )


def _faster_variants(proposal: Proposal, engines: EngineEvaluator) -> Iterator[Proposal]:
    """Yield the variants that only an engine can judge.

    One has FP16 for the layers that are slower in INT8, and the other has FP16 for plugins.
    """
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
    """Return to FP32 the plugins that a weakly typed engine is not known to have run in FP16.

    Its pass says nothing about their FP16 path, which the next build may choose.
    """
    trial = engines.trial(proposal)
    if not trial or not (types := trial.engine_types):
        return proposal
    untested = {*types.fp32, *types.unread} - proposal.plan.pinned
    added = (layer for layer in plugins if layer.name in untested)
    engines.measure([pinned := replace(proposal, requires=(*proposal.requires, *added))])
    return pinned
