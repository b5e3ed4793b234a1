"""Warnings on what a result leaves unproven."""

import math
from collections.abc import Iterator

from precfix.results import DlaUse, Verification
from precfix.search.budget import Budget
from precfix.search.outcome import Outcome
from precfix.workflow.session import Session


def unreached(session: Session) -> list[str]:
    if not (nodes := session.stats.unreached):
        return []
    return [
        f"No sample reached {len(nodes)} of the nodes, such as '{nodes[0]}', so they have no "
        "ranges and are unverified. Add samples that take that branch."
    ]


def _inexact_form(outcome: Outcome) -> str | None:
    """Why the model fails on the CPU with every layer in FP32, where no plan holds."""
    if outcome.evaluator.has_margin(outcome.best) or outcome.original.platform.forces_tf32:
        return None
    return outcome.emulator.check(outcome.original.fp32).failure


def _form_warning(session: Session, outcome: Outcome) -> Iterator[str]:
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
            f"No precision can help: in the form that {session.platform} has for "
            f"{', '.join(changed)}, the model fails even in FP32 ({failure}). {remedy}"
        )


def engine_warnings(outcome: Outcome) -> Iterator[str]:
    """Warn of faults in TensorRT itself.

    Before any layer is blamed, TensorRT must be right in FP32.
    """
    engines, winner = outcome.engines, outcome.best
    trial = engines.trial(outcome.original.fp32) if engines else None
    if trial is None or (sound := trial.accuracy).passed or _inexact_form(outcome):
        return
    if not sound.samples:
        yield f"The FP32 engine is missing, so TensorRT itself is unchecked: {sound.failure}."
    elif winner.plan.split_products and outcome.evaluator.has_margin(winner):
        fault = "its kernels race" if sound.unstable else "it rounds FP32 products to TF32"
        yield (
            f"TensorRT itself is at fault: {fault}, so even its FP32 engine fails. The plan makes "
            "up for that by splitting products, which costs time. Another TensorRT, or a looser "
            "--tolerance, would give a faster engine."
        )
    elif not outcome.evaluator.has_margin(winner):
        yield (
            f"TensorRT itself is at fault: even its FP32 engine fails ({sound.failure}). "
            "Try another TensorRT."
        )


def dla_warnings(use: DlaUse, emulated: str | None) -> Iterator[str]:
    if emulated:
        yield (
            f"No DLA was used. The emulator applies saturation and {emulated.title()}'s "
            "documented layer limits, and cannot see hardware faults. Repair on the board, or "
            "with --host."
        )
    if not use.share:
        who = "The engine has" if use.confirmed else "The builder would put"
        yield f"{who} every layer on the GPU, so nothing runs on DLA. The report gives the reasons."
    if use.share < 0.5:
        yield "Less than half of the work can be on DLA, so use the GPU alone: --target fp16."


def plan_warnings(
    session: Session, outcome: Outcome, checked: Verification, budget: Budget
) -> list[str]:
    winner = outcome.best
    warnings, options, pinned = unreached(session), session.options, winner.plan.pinned
    warnings += _form_warning(session, outcome)
    free = outcome.trial(outcome.chosen.start)
    promotes = winner.promoted or winner.is_baseline
    if promotes and free and free.accuracy.passed and free.accuracy.outlier_rows:
        warnings.append(
            f"Rare rows of '{free.accuracy.outlier_rows}' amplify rounding, so a faster plan that "
            "passed every sample was not trusted with new inputs. If your task bears it, a "
            f"tolerance about {math.ceil(free.accuracy.bound * 10) / 10:.1f} times as large lets "
            "that plan pass."
        )
    if unfit := [name for name in winner.planner.unfit if name not in pinned]:
        warnings.append(
            f"The options rule out a headroom of {options.headroom:g} at {len(unfit)} of the "
            f"nodes, such as '{unfit[0]}'. Slightly larger or smaller inputs may fail there."
        )
    elif checked.evidence and (gain := checked.overflow_factor) and gain < 0.95 * options.headroom:
        warnings.append(
            f"Inputs only {gain:.1f} times larger than the samples would overflow, and no scale "
            "can prevent that for free. If such inputs occur, add some to the samples."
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
                    "NaN. Allow the strategy `constants`."
                )
                break
    if winner.planner.solution.failed:
        warnings.append(
            "The solver found no scales, so the plan has none and may be slow. Please report this."
        )
    if budget.ended:
        warnings.append("The budget ended the search, so a faster or smaller plan may exist.")
    return warnings
