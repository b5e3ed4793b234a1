"""Warnings about what a result does not prove."""

import math
from collections.abc import Iterator
from dataclasses import replace

from precfix.output.report.words import count
from precfix.repairs.cost import CLASSIC, Costs
from precfix.results import DlaUse, Verification
from precfix.search.budget import Budget
from precfix.search.outcome import Outcome
from precfix.workflow.session import Session


def unreached(session: Session) -> list[str]:
    """Return a warning if some layers were not run by any sample."""
    if not (nodes := session.stats.unreached):
        return []
    return [
        f"No sample reached {count(len(nodes), 'layer')}, such as '{nodes[0]}', so that part of "
        "the model has no ranges and is unverified. Add samples that take that branch."
    ]


def _inexact_form(outcome: Outcome) -> str | None:
    """If no plan passes with margin, return how the all-FP32 model fails on the CPU, if it does."""
    if outcome.evaluator.has_margin(outcome.best) or outcome.original.platform.forces_tf32:
        return None
    return outcome.emulator.check(outcome.original.fp32).failure


def _form_warning(session: Session, outcome: Outcome) -> Iterator[str]:
    """Warn if the model fails even in FP32 because of how TensorRT expresses an operator."""
    nodes = outcome.original.stats.model.nodes.values()
    changed = dict.fromkeys([*session.legalized, *(n.op for n in nodes if n.kind == "Mod")])
    if changed and not session.options.reference and (failure := _inexact_form(outcome)):
        remedy = (
            "TensorRT computes Mod as x - y * trunc(x / y), which loses the remainder of a large "
            "x. Reduce x before it enters the model."
            if "Mod" in changed
            else "Export the model without these operators."
        )
        yield (
            f"No precision can help: the model fails even in FP32 ({failure}) because of how "
            f"{', '.join(changed)} must be computed for {session.platform}. {remedy}"
        )


def _slower_on_a_board(outcome: Outcome) -> Iterator[str]:
    """Warn if an INT8 plan for no particular release would lose time under classic TensorRT."""
    best, platform = outcome.best, outcome.original.platform
    if platform.tensorrt or platform.dla or not best.plan.int8:
        return
    costs = Costs(best.planner.stats, CLASSIC)
    classic = replace(best, planner=replace(best.planner, costs=costs))
    if (ratio := classic.time / classic.without_int8.time) > 1:
        yield (
            f"On a Jetson, this plan is estimated to take {ratio:.2f} times as long as FP16, "
            "because TensorRT converts between INT8 and FP16 in separate kernels. Give --jetpack "
            "or --tensorrt to get the fastest plan for your release."
        )


def engine_warnings(outcome: Outcome) -> Iterator[str]:
    """Warn about faults in TensorRT itself.

    No layer can be blamed for an error unless the FP32 engine is correct.
    """
    engines, winner = outcome.engines, outcome.best
    trial = engines.trial(outcome.original.fp32) if engines else None
    if trial is None or (sound := trial.accuracy).passed or _inexact_form(outcome):
        return
    if not sound.samples:
        yield f"There is no FP32 engine, so TensorRT itself was not checked: {sound.failure}."
    elif winner.plan.split_products and outcome.evaluator.has_margin(winner):
        fault = "it uses TF32 for FP32 Conv and GEMM layers"
        if sound.unstable:
            fault = "its kernels have a race condition"
        yield (
            f"TensorRT itself causes the error: {fault}, so even its FP32 engine fails. The plan "
            "works around that by running layers in 3xTF32, which adds latency. Another TensorRT "
            "release, or a looser --tolerance, would give a faster engine."
        )
    elif not outcome.evaluator.has_margin(winner):
        yield (
            f"TensorRT itself causes the error: even its FP32 engine fails ({sound.failure}). Try "
            "another TensorRT release."
        )


def dla_warnings(use: DlaUse, emulated: str | None) -> Iterator[str]:
    """Warn if little of the model runs on DLA, or if the DLA chip was only `emulated`."""
    if emulated:
        yield (
            f"No DLA was used. The emulator applies saturation and {emulated.title()}'s documented "
            "layer limits, but cannot see hardware faults. Run `precfix repair` on the board, or "
            "with --host."
        )
    if not use.share:
        who = "The engine has" if use.confirmed else "The builder would put"
        yield f"{who} every layer on the GPU, so nothing runs on DLA. The report gives the reasons."
    if use.share < 0.5:
        yield "Less than half of the work can run on DLA, so use the GPU alone with --target fp16."


def plan_warnings(
    session: Session, outcome: Outcome, checked: Verification, budget: Budget
) -> list[str]:
    """Return the warnings about the chosen plan's headroom, margin and search."""
    winner = outcome.best
    warnings, options, pinned = unreached(session), session.options, winner.plan.pinned
    warnings += _form_warning(session, outcome)
    warnings += _slower_on_a_board(outcome)
    fastest = outcome.trial(outcome.chosen.start)
    promotes = winner.promoted or winner.is_baseline
    if promotes and fastest and fastest.accuracy.passed and fastest.accuracy.outlier_rows:
        warnings.append(
            "A faster plan passed on every sample, but was rejected because outlier rows of "
            f"'{fastest.accuracy.outlier_rows}' amplify rounding errors, so it may fail on new "
            "inputs. If your task tolerates that, a tolerance about "
            f"{math.ceil(fastest.accuracy.bound * 10) / 10:.1f} times as large lets that plan pass."
        )
    if unfit := [name for name in winner.planner.unfit if name not in pinned]:
        warnings.append(
            f"The options rule out a headroom of {options.headroom:g} in "
            f"{count(len(unfit), 'layer')}, such as '{unfit[0]}'. Slightly larger or smaller "
            "inputs may fail there."
        )
    elif checked.evidence and (gain := checked.overflow_factor) and gain < 0.95 * options.headroom:
        warnings.append(
            f"Inputs only {gain:.1f} times larger than the samples would overflow, and no "
            "zero-overhead scale can prevent that. If such inputs occur, add some to the samples."
        )
    if inexact := [item for item in winner.planner.stats.exact.items() if item[0] not in pinned]:
        warnings.append(
            "The options keep '{}' out of FP32, although {}. Some inputs may fail.".format(
                *inexact[0]
            )
        )
    if "constants" not in options.strategies:
        smallest, plan = session.structure.target.smallest, winner.plan
        for epsilon in session.specials.epsilons:
            node = session.structure.model.nodes[epsilon.use[0]]
            stored = epsilon.value / 2.0 ** plan.exponents.get(node.outputs[0], 0)
            if node.name not in plan.pinned and stored <= smallest / 2:
                warnings.append(
                    f"The epsilon of '{node.name}' rounds to zero, so an all-zero row will give "
                    "NaN. Add `constants` to --strategies."
                )
                break
    if winner.planner.solution.failed:
        warnings.append(
            "The solver found no scales, so the plan has none and may be slow. Please report this."
        )
    if budget.ended:
        warnings.append("The search ran out of budget, so a faster or smaller plan may exist.")
    return warnings
