"""The one search: start from what is free, rank the moves, promote, prune, and choose."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from precfix.errors import BackendError
from precfix.legalize.dla.limits import CHIPS
from precfix.repairs.headroom import accumulator_excess
from precfix.results import Trial
from precfix.search.evaluator import EngineEvaluator, Evaluator
from precfix.search.int8 import in_int8, no_faster_in_int8
from precfix.search.problem import Move, Problem, Proposal, to_fp32
from precfix.search.promote import promote
from precfix.search.ranking import Ranked, ranked_for_fp16, ranked_for_fp32
from precfix.search.starts import accuracy_of, most_promising, starts, with_rounded_weights
from precfix.targets.formats import DLA_TARGETS, INT8_TARGETS, gpu_label

# Free repairs and a few layers can make up for so much more error in a faster start.
_WITHIN_REACH = 1.5
# Among the many sets of moves that are tried, some look steady by chance. Their spread counts as at
# least this, over the root of the number of samples.
_LUCK = 0.8
# The bound lies about this many spreads above the mean.
_SPREADS = 3


class Search:
    """Afterwards, `start` is the free repair that the result grew from, and `ranking` its moves.

    `free` is that start with any rounded weights: the best that was had with no move. For INT8,
    those are of the search in FP16, and `all_int8` and `sensitivity` are their like.

    Under `weak` typing the builder may pick FP32 anywhere, so an engine's pass proves no layer safe
    in FP16. What the emulator needs then stays.
    """

    def __init__(
        self,
        emulator: Evaluator,
        indices: Sequence[int],
        engines: EngineEvaluator | None = None,
        *,
        weak: bool = False,
    ) -> None:
        self.emulator, self.engines, self.evaluator = emulator, engines, engines or emulator
        self.indices, self._weak = list(indices), weak
        self.start: Proposal | None = None
        self.free: Proposal | None = None
        self.ranking: list[Ranked] = []
        self.all_int8: Proposal | None = None
        self.sensitivity: list[Ranked] = []

    def run(self, original: Problem, problems: Iterable[Problem]) -> Proposal | None:
        """Search for the best plan.

        The `original` model gives the baselines. None if the budget allows no measurement.
        """
        pools: list[list[Proposal]] = []
        for problem in problems:
            pools.append(starts(problem, self.emulator))
            best = most_promising(pools[-1], self.emulator)
            if not self.engines and self.emulator.holds(best) and not best.plan.pinned:
                break  # with no latency to go by, a rewrite is kept only if it saves FP32
        return self._finish(original, pools)

    def resume(self, original: Problem, earlier: Proposal) -> Proposal | None:
        """Keep the rewrites, scales and weights of a result for which there is more evidence."""
        start = earlier.making(move for move in earlier.moves if move[0].reason != "rounding")
        self.emulator.measure([start])
        return self._finish(original, [[start]])

    def confirm(
        self, original: Problem, found: Proposal, engines: EngineEvaluator
    ) -> Proposal | None:
        """Build the emulator's result and the baselines, and search on only if it does not hold."""
        self.engines = self.evaluator = engines
        return self._on_engines(original, [found], engines)

    def _finish(self, original: Problem, pools: list[list[Proposal]]) -> Proposal | None:
        if self.engines:
            return self._on_engines(original, self._finalists(pools), self.engines)
        found = self._emulated([proposal for pool in pools for proposal in pool])
        quantizes = original.options.target in INT8_TARGETS and not found.planner.int8
        if not quantizes or not self.emulator.holds(found):
            return found
        self.all_int8 = in_int8(found, self.emulator, self.indices, weak=self._weak)
        return self._mend(self.all_int8, self.emulator)

    def _emulated(self, pool: list[Proposal]) -> Proposal:
        """Find the best plan on the emulator.

        A broken start with less FP32 than the best may still be the cheaper one to mend.
        """
        best, least = most_promising(pool, self.emulator), min(p.price for p in pool)
        cheapest = most_promising([p for p in pool if p.price == least], self.emulator)
        mended = [self._mend(start, self.emulator) for start in dict.fromkeys((cheapest, best))]
        if holding := list(filter(self.emulator.holds, mended)):
            return min(holding, key=lambda proposal: proposal.price)
        return _least_wrong(mended, self.emulator)

    def _mend(self, start: Proposal, evaluator: Evaluator, *, free_only: bool = False) -> Proposal:
        self.start = self.start if start.planner.int8 else start
        if evaluator.accuracy(start) and evaluator.holds(start):
            return promote(start, start.moves, evaluator, ranked=False)
        rounded = with_rounded_weights(start, evaluator, self.indices)
        self.free = self.free if start.planner.int8 else rounded
        if evaluator.holds(rounded) or free_only:
            return (
                promote(rounded, rounded.moves, evaluator) if evaluator.holds(rounded) else rounded
            )
        tried = [rounded]
        for base, moves, ranked in self._remedies(rounded, evaluator):
            if evaluator.accuracy(everything := base.making(moves)):
                tried.append(everything)
            if evaluator.holds(everything):
                evaluator.explain(f"All {len(moves)} moves together hold, so the fewest are sought")
                if ranked:  # the other faults are there or not, whatever the luck
                    evaluator.reckon_with(
                        self._with_luck(rounded, evaluator, len(moves)), everything
                    )
                found = promote(base, moves, evaluator, ranked=ranked)
                return self._without_idle_weights(start, found, evaluator)
        return _least_wrong(tried, evaluator)

    def _with_luck(self, start: Proposal, evaluator: Evaluator, choices: int) -> float:
        """Widen the spread for a choice among many sets.

        The best of many sets also has a mean that is low by chance, by a part of the spread. But
        FP32 makes nothing worse, so luck can hide no more than the margin that `start` lacks.
        """
        count, spread = len(self.indices), evaluator.least_spread
        luck = spread * math.sqrt(math.log(max(1, choices)) / count)
        lacking = math.log(max(1, accuracy_of(start, evaluator).bound))
        return max(spread + min(luck, lacking) / _SPREADS, _LUCK / math.sqrt(count))

    def _without_idle_weights(
        self, start: Proposal, found: Proposal, evaluator: Evaluator
    ) -> Proposal:
        if found.planner is start.planner or not accuracy_of(start, evaluator).broken:
            return found
        evaluator.measure([plainer := replace(found, planner=start.planner)], "rejected")
        return promote(plainer, plainer.moves, evaluator) if evaluator.holds(plainer) else found

    def _remedies(
        self, start: Proposal, evaluator: Evaluator
    ) -> Iterator[tuple[Proposal, list[Move], bool]]:
        """Each kind of move, the cheapest first, with whether their order is informative."""
        problem, accuracy = start.problem, accuracy_of(start, evaluator)
        if (
            start.placer
            and evaluator is self.engines
            and problem.allows("fallback")
            and (not start.plan.int8 or accuracy.unstable)
        ):
            reason = "unstable on DLA" if accuracy.unstable else "wrong on DLA"
            moves = start.placer.fallbacks(start.plan, reason)
            yield _unlimited(start), [*start.moves, *moves], False
        on_gpu = _on_gpu(start)
        if start.plan.int8:
            evaluator.explain(f"Nothing free makes {start} hold, so its layers are ranked for FP16")
            ranking = ranked_for_fp16(start, self.emulator)
            self.sensitivity = self.sensitivity or ranking
            evaluator.least_spread = 0.0 if accuracy.broken else accuracy.spread
            yield start, [*start.moves, *(entry.move for entry in ranking)], True
            evaluator.measure([start := start.without_int8])
            if not evaluator.trial(start):
                return
            accuracy = accuracy_of(start, evaluator)
        if not problem.allows("pin") or (on_gpu and evaluator.holds(on_gpu[0])):
            return  # the fault is DLA's, and FP32 would only hide a move to the GPU
        evaluator.explain(f"Nothing free makes {start} hold, so its layers are ranked for FP32")
        self.ranking = ranked_for_fp32(start, self.emulator)
        moves = [entry.move for entry in self.ranking]
        emulated = self.emulator.accuracy(start)
        dominant = [entry.move for entry in self.ranking if entry.gain > 1]
        # Neither plan was picked from many. Every trial has its own spread, so the lesser will do.
        after = (
            self.emulator.accuracy(start.making(dominant)) if dominant or accuracy.broken else None
        )
        sound = (each.spread for each in (accuracy, after) if each and not each.broken)
        evaluator.least_spread = min(sound, default=0.0)
        # Only the engine shows a fault inside a kernel, so sums near the limit are suspected first.
        hidden = (
            emulated is not None and not emulated.broken and (accuracy.broken or accuracy.unstable)
        )
        if hidden:
            stats, exponents = start.planner.stats, start.plan.exponents
            moves.sort(
                key=lambda move: -max(accumulator_excess(stats, x.name, exponents) for x in move)
            )
            moves = [to_fp32((layer.name for layer in move), "kernel") for move in moves]
        elif dominant and after and after.holds:
            # This set was not picked from many, and so owes nothing to luck.
            yield start, [*start.moves, *dominant], False
        yield start, [*start.moves, *moves], not hidden
        if evaluator is self.engines and problem.platform.forces_tf32:
            evaluator.explain("This TensorRT rounds FP32 products to TF32, so they are split")
            yield replace(start, split=True), [*start.moves, *moves], not hidden

    def _on_engines(
        self, original: Problem, finalists: list[Proposal], engines: EngineEvaluator
    ) -> Proposal | None:
        finalists = [_within_limit(proposal, engines) for proposal in finalists]
        plain = finalists[0].without_int8 if finalists[0].plan.int8 else original.plain
        baselines = [*(_on_gpu(finalists[0]) or [original.fp32]), plain]
        engines.measure([finalists[0], *baselines, *finalists[1:]])
        if not any(map(engines.holds, finalists)):
            engines.measure([original.fp32])  # TensorRT itself may be at fault
        if not (finalists := list(filter(engines.trial, finalists))):
            return _as_fp32(original, "unresolved") if engines.trial(original.fp32) else None
        _check_that_any_ran(original, engines)
        if not any(map(engines.holds, finalists)):
            finalists += self._unrounded(finalists[0], engines)
        engines.time([*finalists, *baselines])
        start = _fastest(_within_reach(finalists, engines) or finalists, engines)
        unbuilt = start.plan.int8 and not accuracy_of(start, engines).samples
        if not engines.holds(start) and not (unbuilt and engines.holds(plain)):
            finalists += self._mend_engine(start, engines, any(map(engines.holds, finalists)))
        holding = list(filter(engines.holds, finalists))
        finalists += [faster for p in holding for faster in _for_speed(p, engines)]
        engines.time([*finalists, *baselines, *filter(None, [self.free])])
        holding = list(filter(engines.holds, finalists))
        best = _fastest(holding, engines) if holding else _least_wrong(finalists, engines)
        best = _unless_no_faster(best, plain, engines) if best.plan.int8 else best
        return _or_fp32(best, original, engines)

    def _finalists(self, pools: list[list[Proposal]]) -> list[Proposal]:
        """Fused kernels round less often than the emulator, so a near miss is built too."""
        emulator = self.emulator
        best = [most_promising(pool, emulator) for pool in pools]
        self.start = most_promising(best, emulator)
        ordered = dict.fromkeys([self.start, *best])
        sound = [p for p in ordered if not accuracy_of(p, emulator).broken]
        pruned = [self._mend(p, emulator) if self._weak or emulator.holds(p) else p for p in sound]
        return pruned or [self._emulated([proposal for pool in pools for proposal in pool])]

    def _unrounded(self, finalist: Proposal, engines: EngineEvaluator) -> list[Proposal]:
        """The finalist with the model's own weights, if it is built, as a baseline, and holds."""
        bare = finalist.making([]).with_weights(())
        if not engines.holds(bare):
            return []
        if self._weak and not ((emulated := self.emulator.accuracy(bare)) and emulated.holds):
            return []
        return [promote(bare, (), engines)]

    def _mend_engine(
        self, start: Proposal, engines: EngineEvaluator, has_alternative: bool
    ) -> list[Proposal]:
        """Repair a plan whose engine does not hold.

        Against a slower candidate that holds, only free repairs are worth their builds.
        """
        if self._weak:
            made = (layer for move in start.moves for layer in move)
            start = replace(start, requires=(*start.requires, *made), moves=())
        if start.placer and (build := engines.backend.built(start.candidate)):
            start = replace(start, placer=start.placer.as_built(start.plan, build.on_gpu))
            engines.measure([start])
        if not engines.trial(start):
            return []
        mended = self._mend(start, engines, free_only=has_alternative)
        limited = _within_limit(replace(mended, placer=start.placer), engines)
        return [limited if engines.trial(limited) else mended]


def _check_that_any_ran(original: Problem, engines: EngineEvaluator) -> None:
    ran = any(trial.accuracy.samples for trial in engines.trials.values())
    if not ran and engines.trial(original.fp32) and (fp32 := engines.accuracy(original.fp32)):
        raise BackendError(
            f"TensorRT cannot run this model even in FP32: {fp32.failure}. Export it "
            "with operators that this TensorRT supports, or use --backend emulator."
        )


def _within_reach(finalists: list[Proposal], engines: EngineEvaluator) -> list[Proposal]:
    found = {proposal: accuracy_of(proposal, engines) for proposal in finalists}
    reach = _WITHIN_REACH * max(1, min(accuracy.bound for accuracy in found.values()))
    return [p for p, accuracy in found.items() if accuracy.bound <= reach and not accuracy.unstable]


def _unlimited(start: Proposal) -> Proposal:
    """Lift the limit on segments.

    While faults are sought, only a move takes a node off DLA, so that none is blamed wrongly.
    """
    assert start.placer
    loadables = CHIPS[str(start.problem.platform.dla)].loadables
    placer = replace(start.placer, limit=loadables, prunes=False)
    return replace(start, placer=placer, requires=(*start.requires, *start.plan.gpu_nodes))


def _within_limit(proposal: Proposal, engines: EngineEvaluator) -> Proposal:
    """Build a plan for DLA, and place it anew while the engine has too many segments."""
    while placer := proposal.placer:
        engines.measure([proposal])
        build, plan = engines.backend.built(proposal.candidate), proposal.plan
        if not build or len(build.on_dla) <= placer.limit:
            break
        engines.explain(f"The engine of {proposal} has {len(build.on_dla)} segments on DLA")
        placer = placer.as_built(plan, build.on_gpu).tightened(plan, build.on_dla)
        tighter = replace(proposal, placer=placer)
        if engines.trial(tighter) or not engines.accuracy(tighter):
            return tighter if engines.trial(tighter) else proposal
        proposal = tighter
    return proposal


def _on_gpu(proposal: Proposal) -> list[Proposal]:
    """The baseline that tells a fault of DLA's from one of the plan's."""
    if not proposal.placer:
        return []
    target = (base := proposal.planner.base).target
    planner = replace(proposal.planner, base=replace(base, target=DLA_TARGETS[target]))
    return [replace(proposal, label=gpu_label(target), planner=planner, placer=None)]


def _for_speed(proposal: Proposal, engines: EngineEvaluator) -> Iterator[Proposal]:
    """Moves that only an engine can judge: slow layers out of INT8, and plugins out of FP32."""
    if proposal.plan.int8 and (slower := no_faster_in_int8(proposal, engines)):
        engines.measure([fewer := proposal.making([*proposal.moves, *slower])])
        yield fewer
    if plugins := [(layer,) for layer in proposal.requires if layer.reason == "plugin"]:
        others = tuple(layer for layer in proposal.requires if layer.reason != "plugin")
        yield promote(replace(proposal, requires=others), [*plugins, *proposal.moves], engines)


def _or_fp32(best: Proposal, original: Problem, engines: EngineEvaluator) -> Proposal:
    """Choose between the best plan and FP32.

    The whole FP32 engine wins where nothing else holds, or where it is faster beyond noise.
    """
    fp32, ours = engines.trial(original.fp32), engines.trials[best.candidate.fingerprint]
    if not fp32 or original.unpinnable or original.placer:
        return best
    if not ours.accuracy.holds:
        better = _least_wrong([best, original.fp32], engines) is not best and fp32.accuracy.passed
        return _as_fp32(original, "unresolved") if better else best
    engines.explain(f"Chose {best}: no other that holds is faster beyond noise")
    faster = fp32.accuracy.holds and ours.latency and _is_slower(ours, fp32)
    return replace(_as_fp32(original, "speed"), minimal_on=engines.name) if faster else best


def _unless_no_faster(int8: Proposal, fp16: Proposal, engines: EngineEvaluator) -> Proposal:
    ours, theirs = engines.trial(int8), engines.trial(fp16)
    if not ours or not theirs or not theirs.accuracy.holds:
        return int8
    return int8 if ours.accuracy.holds and _is_slower(theirs, ours) else fp16


def _as_fp32(problem: Problem, reason: str) -> Proposal:
    kept = {name: why for name, why in problem.required.items() if why == "user"}
    layers = (replace(x, reason=kept.get(x.name, reason)) for x in problem.fp32.requires)
    return replace(problem.fp32, requires=tuple(layers))


def _fastest(proposals: list[Proposal], engines: EngineEvaluator) -> Proposal:
    """Within timing noise of the fastest, the least FP32 wins, and then the largest margin."""
    trials = {p: engines.trials[p.candidate.fingerprint] for p in proposals}
    timed = [trial for trial in trials.values() if trial.latency]
    level = [p for p, t in trials.items() if not any(_is_slower(t, other) for other in timed)]
    return most_promising(level, engines, by_margin=True)


def _is_slower(trial: Trial, other: Trial) -> bool:
    return not trial.latency or bool(other.latency and trial.latency.exceeds(other.latency))


def _least_wrong(proposals: list[Proposal], evaluator: Evaluator) -> Proposal:
    measured = {p: trial.accuracy for p in proposals if (trial := evaluator.trial(p))}
    return min(measured, key=lambda p: (not (a := measured[p]).samples, not a.passed, a.bound))
