"""What a repair for INT8 adds: the check of its inputs, and the account of its result."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from precfix.errors import InputError
from precfix.repairs.int8.groups import multiply_adds, weight_axis
from precfix.results import Int8Use, Sensitivity
from precfix.search.outcome import Outcome
from precfix.workflow.session import Session


def check_int8(session: Session) -> None:
    if session.samples.random:
        raise InputError(
            "INT8's ranges come from the samples, so made-up ones will not do. Give real ones with "
            "--inputs: 8 or more, and better a few dozen."
        )
    if session.is_quantized and not session.options.reference:
        raise InputError(
            "The model is quantized already, so it cannot be its own reference. Give its FP32 "
            "original with --reference."
        )


def int8_use(outcome: Outcome) -> Int8Use:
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
    """Divide the `ratio` to the limit that all in INT8 has among the groups, by their shares."""
    start, ladder = outcome.chosen.start, outcome.ladder
    squares = defaultdict[tuple[str, ...], float](float)
    for each, share in ladder.shares.under(start.precision):
        if each.cause.startswith("INT8"):
            squares[start.planner.int8_groups[each.node]] += share
    for names, square in squares.items():
        error = ratio * square**0.5 / ladder.rungs[0].error
        yield Sensitivity(names, error, work.get(names[0], 0), names[0] in outcome.best.plan.int8)


def _dropped(outcome: Outcome) -> str | None:
    if outcome.best.plan.int8:
        return None
    if not outcome.chosen.start.plan.int8:
        return "no layer is of a size that gains by it"
    if not outcome.evaluator.has_margin(outcome.best):
        return "not even FP16 holds"
    split = outcome.emulator.comparator.reference.split
    if not (split.held_out or split.scored):
        return "the samples count as one, so none is left to check its ranges. Give more scenes"
    built = [t for t in outcome.evaluator.trials.values() if outcome.engines and t.int8_nodes]
    if any(trial.accuracy.has_margin for trial in built):
        return "the INT8 engine was no faster than FP16"
    if built and not any(trial.accuracy.samples for trial in built):
        return f"TensorRT did not build it: {built[0].accuracy.failure}"
    if outcome.emulator.budget.ended:
        return "the budget ended the search before any was found to hold"
    if split.scored:
        return "no layer stays within the budget in it. A larger --max-drop would allow more"
    return "no layer holds in it. A task check, or a looser --tolerance, would allow more"
