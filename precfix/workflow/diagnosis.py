"""Combine the faults that the ranges show with those that only the search can find."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from precfix.output.diagnosis.causes import (
    exactness_faults,
    inheritors,
    range_faults,
    rounding_fault,
)
from precfix.results import Diagnosis, Fault, Rounding
from precfix.search.outcome import Outcome
from precfix.workflow.session import Session

# A layer is named as a cause of rounding if it alone makes this share of the squared error.
_DOMINANT = 0.2


def diagnosis(session: Session, outcome: Outcome) -> Diagnosis:
    """Collect the faults of plain conversion.

    The repair shows which faults matter. For example, most underflow is harmless, so underflow is
    listed only if the plan fixes some or if nothing else explains a failure.
    """
    problem = outcome.original
    stats, plan, headroom = problem.stats, outcome.best.plan, problem.options.headroom
    session.progress("Emulating plain conversion on all samples")
    emulator = outcome.emulator
    if emulator.comparator.scoring and not emulator.trial(problem.plain):
        plain = emulator.comparator.check(problem.plain.candidate)
    else:
        plain = emulator.check(problem.plain, to_the_end=True)
    reasons = [scale.reason for scale in plan.scales] + [layer.reason for layer in plan.layers]
    lifted = any(reason.startswith("underflow") for reason in reasons)
    faults = list(range_faults(stats, session.specials, headroom, underflow=False))
    rounding = _rounding(outcome)
    if not plain.passed and (lifted or not (faults or rounding)):
        faults = list(range_faults(stats, session.specials, headroom, underflow=True))
    faults += exactness_faults(stats)
    faults += [*_kernel_faults(outcome), *_plugin_faults(outcome)]
    faults += _rounding_faults(outcome) if rounding else ()
    by_node = {fault.node: fault for fault in reversed(faults)}
    faults = [by_node[name] for name in stats.model.nodes if name in by_node]
    return Diagnosis(
        target=problem.options.target,
        faults=tuple(faults),
        inheritors=inheritors(stats, faults),
        unreached=stats.unreached,
        plain=plain,
        random_inputs=session.samples.random,
        rounding=rounding,
    )


def _rounding(outcome: Outcome) -> Rounding | None:
    """Describe the rounding error that is left after the ranges are fixed, if it is too large."""
    start = outcome.chosen.scaled
    trial = outcome.emulator.trial(start)
    if not trial or trial.accuracy.holds:
        return None
    if (error := trial.accuracy.error) is None or not math.isfinite(error):
        return None
    if not start.layers.keys() >= start.planner.unfit.keys():
        return None  # the options have ruled out a repair of the ranges
    shares = list(outcome.ladder.shares.before_compensation.under(start.precision))
    of_weights = sum(share for each, share in shares if each.cause == "weights")
    return Rounding(error, of_weights / (sum(share for _, share in shares) or 1.0))


def _kernel_faults(outcome: Outcome) -> Iterator[Fault]:
    """Yield the layers that are kept in FP32 for an error that only the engine shows.

    A search that ran out of budget yields none, since it may have left correct layers in FP32.
    """
    stats, detail = (
        outcome.best.planner.stats,
        "only the engine shows this fault, so it is inside a kernel",
    )
    if outcome.evaluator.has_margin(outcome.best) and not outcome.evaluator.budget.ended:
        for layer in (layer for layer in outcome.best.plan.fp32_nodes if layer.reason == "kernel"):
            fault = rounding_fault(stats, stats.model.nodes[layer.name])
            yield replace(fault, cause="accumulator", share=None, detail=detail)


def _plugin_faults(outcome: Outcome) -> Iterator[Fault]:
    """Yield the plugins that are kept in FP32 because an engine failed without that constraint."""
    best, engines = outcome.best, outcome.engines
    pins = [layer for layer in best.requires if layer.reason == "plugin"]
    for pin in pins if engines else ():
        freed = replace(best, requires=tuple(layer for layer in best.requires if layer != pin))
        if (trial := outcome.evaluator.trial(freed)) and not trial.accuracy.passed:
            node, detail = best.planner.stats.model.nodes[pin.name], "its FP16 path is wrong"
            fault = rounding_fault(best.planner.stats, node)
            yield replace(fault, cause="plugin", share=None, detail=detail)


def _rounding_faults(outcome: Outcome) -> Iterator[Fault]:
    """Yield the layers that dominate the rounding error. An evenly spread error has none."""
    start, by_node = outcome.chosen.scaled, defaultdict[str, float](float)
    for each, share in outcome.ladder.shares.before_compensation.under(start.precision):
        by_node[each.node] += share
    stats, total = start.planner.stats, sum(by_node.values())
    for name, share in by_node.items():
        if (
            share >= _DOMINANT * total
            and outcome.ladder.like(outcome.best).precision(name).rank > start.precision(name).rank
        ):
            yield rounding_fault(stats, stats.model.nodes[name])
