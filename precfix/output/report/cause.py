"""Say what was wrong with the model, and how it does without a fix."""

import math

from precfix.output.report.measure import drop_text, outcome_text
from precfix.output.report.words import rounded_text, share_text
from precfix.results import Accuracy, Diagnosis, ErrorSource, Fault, Result
from precfix.targets.formats import plain_label

# Causes that produce NaN come first, and those that have done no damage yet come last.
_SEVERITY = (
    "overflow",
    "constant",
    "underflow",
    "exactness",
    "plugin",
    "rounding",
    "accumulator",
    "headroom",
)
_CAUSE_NAMES = {
    "constant": "a constant out of range",
    "plugin": "a plugin that is wrong in FP16",
    "headroom": "too little headroom",
}


def cause_text(diagnosis: Diagnosis) -> str | None:
    """Name the main cause, or return None if the diagnosis has found none.

    Rounding is the main cause if fixing the ranges leaves most of plain conversion's error.
    """
    faults, rounding, plain = diagnosis.faults, diagnosis.rounding, diagnosis.plain
    if rounding and (not faults or (plain and (plain.error or math.inf) <= 2 * rounding.error)):
        share, named = rounding.weights_share, [f for f in faults if f.cause == "rounding"]
        source = "weights" if share >= 0.5 else "activations and accumulators"
        place = "spread over many layers"
        if named and (share < 0.5 or named[0].op in ("Conv", "Gemm", "MatMul")):
            place = f"most at {named[0].node} ({named[0].op})"
        return f"rounding of {source} ({max(share, 1 - share):.0%} of the error), {place}"
    if not faults:
        return None
    first = min(faults, key=lambda fault: _SEVERITY.index(fault.cause))
    text = _fault_text(first) + (f" and {len(faults) - 1} more" if faults[1:] else "")
    return f"{text}: {first.detail}" if first.cause in ("headroom", "exactness") else text


def _fault_text(fault: Fault) -> str:
    share = f", {share_text(fault.share)} of values" if fault.share is not None else ""
    cause = _CAUSE_NAMES.get(fault.cause, fault.cause)
    return f"{cause} at {fault.node} ({fault.op}, peak {fault.peak:.3g}{share})"


def cause_and_baseline(result: Result, diagnosis: Diagnosis) -> str:
    """Name the cause, and say how plain conversion does in the measure of the verdict.

    For an INT8 target, also say what happens with every layer in INT8. Plain FP16 is then
    mentioned only if it has a problem of its own.
    """
    cause, baseline = _cause_in_fp16(result, diagnosis)
    parts = [cause or "none found", baseline]
    if (use := result.int8) and (all_int8 := use.all_int8):
        outcome = f"with every eligible layer in INT8, {_int8_outcome(result, all_int8)} (emulated)"
        if all_int8.holds:
            parts = [*parts, f"after the fix, {outcome}"] if cause else ["none found", outcome]
        else:
            worst = f", most at {use.sensitivity[0].nodes[0]}" if use.sensitivity else ""
            parts = [f"INT8 rounding{worst}: {outcome}", *(parts if cause else ())]
    return "; ".join(filter(None, parts))


def _cause_in_fp16(result: Result, diagnosis: Diagnosis) -> tuple[str | None, str | None]:
    """Return the cause of plain conversion's error and its outcome, as far as each is known."""
    checked, label, emulated = result.verification, plain_label(diagnosis.target), diagnosis.plain
    engines = (t for t in result.candidates if t.label == label and t.backend != "emulator")
    built = next(engines, None)
    plain, where = (built.accuracy, "on the engine") if built else (emulated, "emulated")
    cause = cause_text(diagnosis)
    if not plain or (checked.by_labels and plain.passed and not (plain.score or plain.metric)):
        # The search scores plain conversion on the labelled images only if it needs to.
        return cause, None
    baseline = f"{label} {outcome_text(checked, plain)} ({where})"
    if built and built.engine_types and plain.passed and emulated and emulated.broken:
        baseline += ", but only by chance: this build chose FP32 for some layers, and without them "
        baseline += f"it {outcome_text(checked, emulated)} (emulated)"
    if not cause and not plain.holds and (checked.evidence or not plain.passed):
        cause = "no single layer causes the error"
        if emulated and emulated.holds and not plain.broken:
            cause = "rounding inside the kernels, which the emulator does not show"
    return cause, baseline


def _int8_outcome(result: Result, all_int8: Accuracy) -> str:
    """Say how the plan with no fallback from INT8 did in the search.

    A pass gets no figure, because the verdict gives one that may come from more samples.
    """
    if all_int8.holds:
        failed_later = result.verification.verdict == "failed"
        return "the check passed during the search" if failed_later else "the check passes"
    if all_int8.score:
        return drop_text(all_int8.score)
    return "the margin is too small" if all_int8.passed else "the check fails"


def source_text(source: ErrorSource) -> str:
    """Say how much of the error one layer's rounding causes."""
    rounded = rounded_text(source.cause)
    return f"{share_text(source.share)} is from the {rounded} of {source.node} ({source.op})"
