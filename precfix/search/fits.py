"""Fit compensated weight rounding and INT8 ranges to the samples.

Each is fitted to half of the samples, so that the other half can validate it. Where that half is
small, a twin plan is fitted to it in turn, which is two-fold cross-validation.

Scales need no held-out samples, and come from the ranges of all of them. They are powers of two,
which leave the mantissa unchanged, and `--headroom` is their margin.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from precfix.plan import RoundedWeight
from precfix.repairs.compensation import compensated_weights
from precfix.repairs.int8.ranges import activation_ranges
from precfix.repairs.planner import Planner, Quantization
from precfix.search.evaluator import Evaluator
from precfix.search.int8 import in_fastest_form, int8_groups
from precfix.search.ladders import Ladders
from precfix.search.problem import Proposal
from precfix.targets.formats import INT8_TARGETS

# Rounded weights are kept if they remove this fraction of the squared error, or of its limit.
_WORTH_ROUNDING = 0.03


def fitted_to_samples(scaled: Proposal, ladders: Ladders, emulator: Evaluator) -> Proposal:
    """Return the first rung of a ladder, which has been measured on the emulator."""
    start, quantizes = scaled, scaled.problem.options.target in INT8_TARGETS
    # Compared with INT8's error, the rounding of FP16 weights does not affect a score on labels.
    if not (quantizes and emulator.comparator.reference.split.scored):
        emulator.measure([scaled])
        if not emulator.has_margin(scaled):
            start = _rounded_if_it_helps(scaled, ladders, emulator)
    if quantizes:
        emulator.measure([start := _in_int8(start, emulator)])
    return start


def _rounded_if_it_helps(scaled: Proposal, ladders: Ladders, emulator: Evaluator) -> Proposal:
    """Use compensated rounding if it passes, or if the error model predicts a gain.

    A trial alone cannot show the gain where another, larger error hides it.
    """
    rounded = _with_rounded_weights(scaled, emulator)
    if rounded is scaled or not (after := emulator.accuracy(rounded)) or not after.samples:
        return scaled
    if after.holds:
        return rounded
    shares, tolerance = ladders.of(rounded).shares, scaled.problem.options.effective_tolerance
    before, left = (each.error(scaled.precision) for each in (shares.before_compensation, shares))
    if before**2 - left**2 > _WORTH_ROUNDING * min(before, tolerance) ** 2:
        return rounded
    ladders.without_compensation(rounded, scaled)
    return scaled


def _with_rounded_weights(start: Proposal, emulator: Evaluator) -> Proposal:
    """Round the weights of the layers that the start has in reduced precision."""

    def fit(planner: Planner, indices: Sequence[int]) -> Planner:
        weights = _rounded_weights(planner, emulator, indices)
        kept = tuple(each for each in weights if each.node not in start.plan.pinned)
        return replace(planner, base=replace(planner.base, rounded_weights=kept))

    if start.planner.base.rounded_weights or not _may_round(start, emulator):
        return start
    emulator.explain(f"{start} leaves too little margin, so compensated weight rounding is tried")
    return _fitted(start, emulator, fit)


def _in_int8(start: Proposal, emulator: Evaluator) -> Proposal:
    """Return the start with INT8 for every layer that can gain from it. FP32 layers stay."""
    problem, model, on_dla = start.problem, start.planner.stats.model, bool(start.placer)
    groups = tuple(tuple(node.name for node in group) for group in int8_groups(start))
    for_score = emulator.comparator.reference.split.scored
    layers, rounds = [name for group in groups for name in group], _may_round(start, emulator)

    def fit(planner: Planner, indices: Sequence[int]) -> Planner:
        emulator.progress("Choosing the ranges for INT8")
        samples = map(emulator.comparator.reference.samples.get, indices)
        ranges = activation_ranges(model, layers, samples, on_dla=on_dla, for_score=for_score)
        ranges |= problem.quantized.ranges if problem.quantized else {}
        weights = _rounded_weights(planner, emulator, indices, set(layers)) if rounds else ()
        return replace(planner, int8=Quantization(groups, ranges, True, weights))

    if not groups:
        return start
    # Equalization has fitted the model itself to the samples, so no twin would be independent.
    fitted = _fitted(start, emulator, fit, has_twin=not start.plan.channel_exponents)
    return in_fastest_form(fitted)


def _fitted(
    start: Proposal,
    emulator: Evaluator,
    fit: Callable[[Planner, Sequence[int]], Planner],
    *,
    has_twin: bool = True,
) -> Proposal:
    reference = emulator.comparator.reference
    split, planner = reference.split, fit(start.planner, reference.split.fitted)
    marks = tuple(map(reference.samples.mark, split.fitted))
    planner = replace(planner, base=replace(planner.base, fitted_to=marks))
    has_twin = has_twin and split.wants_twin(split.held_out)
    twin = fit(start.twin or start.planner, split.held_out) if has_twin else None
    return replace(start, planner=planner, twin=twin)


def _may_round(start: Proposal, emulator: Evaluator) -> bool:
    """Whether rounding is allowed, and held-out samples exist to show that it generalizes."""
    split = emulator.comparator.reference.split
    judged = split.scored or bool(split.held_out)
    return start.problem.allows("round") and judged and emulator.budget.grants_step()


def _rounded_weights(
    planner: Planner,
    emulator: Evaluator,
    indices: Sequence[int],
    int8: Collection[str] | None = None,
) -> tuple[RoundedWeight, ...]:
    structure, samples = planner.stats.structure, emulator.comparator.reference.samples
    given = map(samples.get, indices)
    return compensated_weights(
        structure, planner.reads, given, len(indices), emulator.progress, int8
    )
