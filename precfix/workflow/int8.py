"""The extra steps of an INT8 repair: check its inputs, and describe how the plan uses INT8."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from precfix.errors import InputError
from precfix.repairs.int8.groups import multiply_adds, weight_axis
from precfix.results import Int8Use, Sensitivity
from precfix.search.int8 import int8_groups
from precfix.search.outcome import Outcome
from precfix.workflow.session import Session


def check_int8(session: Session) -> None:
    """Refuse synthetic samples, and a quantized model that comes without its FP32 original."""
    if session.samples.random:
        raise InputError(
            "INT8 ranges are calibrated on the samples, so synthetic inputs cannot be used. Give "
            "real samples with --inputs: at least 8, and preferably a few dozen."
        )
    if session.is_quantized and not session.options.reference:
        raise InputError(
            "The model is quantized already, so it cannot be its own reference. Give its FP32 "
            "original with --reference."
        )


def int8_use(outcome: Outcome) -> Int8Use:
    """Describe how much of the chosen plan runs in INT8, and which layers are sensitive to it."""
    start, plan = outcome.chosen.start, outcome.best.plan
    stats, work = start.planner.stats, {}
    for node in stats.model.nodes.values():
        tensors = [stats.ranges.get(name) for name in (*node.inputs[:1], *node.outputs[:1])]
        if weight_axis(stats.model, node) is not None and all(tensors):
            work[node.name] = multiply_adds(stats.model, node, *(t.size for t in tensors if t))
    total = sum(work.values()) or 1.0
    shares = {name: value / total for name, value in work.items()}
    trial = outcome.emulator.trial(start) if start.plan.int8 else None
    sensitivity = (
        _sensitivity(outcome, shares, trial.accuracy.typical or trial.accuracy.ratio)
        if trial
        else ()
    )
    return Int8Use(
        share=sum(value for name, value in work.items() if name in plan.int8) / total,
        layers=len(plan.int8.intersection(work)),
        products=len(work),
        all_int8=trial.accuracy if trial else None,
        sensitivity=tuple(sorted(sensitivity, key=lambda each: -each.error)),
        dropped=_dropped(outcome),
    )


def _sensitivity(
    outcome: Outcome, work: Mapping[str, float], ratio: float
) -> Iterator[Sensitivity]:
    """Attribute the all-INT8 plan's error/tolerance `ratio` to the groups of layers."""
    start, ladder = outcome.chosen.start, outcome.ladder
    squares = defaultdict[tuple[str, ...], float](float)
    for each, share in ladder.shares.under(start.precision):
        if each.cause.startswith("INT8"):
            squares[start.planner.int8_groups[each.node]] += share
    for names, square in squares.items():
        error = ratio * square**0.5 / ladder.rungs[0].error
        yield Sensitivity(names, error, work.get(names[0], 0), names[0] in outcome.best.plan.int8)


def _dropped(outcome: Outcome) -> str | None:
    """Return the reason why the plan has no INT8 layer, or None if it has some."""
    if outcome.best.plan.int8:
        return None
    built = [t for t in outcome.evaluator.trials.values() if outcome.engines and t.int8_nodes]
    if not (built or outcome.chosen.start.plan.int8):
        if int8_groups(outcome.chosen.scaled):
            return (
                "the conversions to and from INT8 would take more time than INT8 saves (estimated)"
            )
        return "no layer has a size at which INT8 is faster"
    if not outcome.evaluator.has_margin(outcome.best):
        return "not even FP16 passes with margin"
    split = outcome.emulator.comparator.reference.split
    if not (split.held_out or split.scored):
        return (
            "the samples count as one, so none is left to check the INT8 ranges. Give samples of "
            "more scenes"
        )
    if any(trial.accuracy.holds for trial in built):
        return "the INT8 engine was no faster than FP16"
    if built and not any(trial.accuracy.samples for trial in built):
        return f"TensorRT could not build the INT8 engine: {built[0].accuracy.failure}"
    if outcome.emulator.budget.ended:
        return "the search ran out of budget before an INT8 plan passed with margin"
    if split.scored:
        return "no INT8 plan stays within the accuracy budget. Try a larger --max-drop"
    return "no INT8 plan passes with margin. Try a task check or a looser --tolerance"
