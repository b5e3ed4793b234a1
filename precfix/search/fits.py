"""The repairs that are fitted to samples: compensated rounding, and INT8's ranges.

Each is fitted to half of the samples, so that the others can judge it. Where those are few, a twin
is fitted to them in turn.

Scales need no held-out samples, and come from the ranges of all of them. They are powers of two,
which change no digit, and `--headroom` is their margin.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from precfix.plan import RoundedWeight
from precfix.repairs.compensation import compensated_weights
from precfix.repairs.int8.ranges import activation_ranges
from precfix.repairs.planner import Planner, Quantization
from precfix.search.evaluator import Evaluator
from precfix.search.int8 import in_fastest_form, int8_groups
from precfix.search.problem import Proposal


def with_rounded_weights(start: Proposal, emulator: Evaluator) -> Proposal:
    """Round the weights of the layers that the start has in reduced precision."""

    def fit(planner: Planner, indices: Sequence[int]) -> Planner:
        weights = _rounded_weights(planner, emulator, indices)
        kept = tuple(each for each in weights if each.node not in start.plan.pinned)
        return replace(planner, base=replace(planner.base, rounded_weights=kept))

    if start.planner.base.rounded_weights or not _may_round(start, emulator):
        return start
    emulator.explain(f"{start} leaves too little margin, so its weights are rounded to cancel")
    return _fitted(start, emulator, fit)


def in_int8(start: Proposal, emulator: Evaluator) -> Proposal:
    """The start with every layer in INT8 that can gain by it. Its FP32 layers stay."""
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
    # Equalization has changed the model itself, so no twin of this plan is free of its samples.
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
    """With no sample held out, nothing could show that the errors cancel on other inputs."""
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
