"""The summary's lines on what the verdict is based on: the samples, the checks and the margin."""

import math
from collections.abc import Iterator

from precfix.output.report.measure import drop_text, is_task_check, metric_text
from precfix.output.report.verdict import FEWEST_SAMPLES, evidence_samples, remedy_text
from precfix.output.report.words import Line, count, ratio_text
from precfix.results import Accuracy, Environment, Evidence, LabelScore, Verification

_MOST_CLASSES = 3


def evidence_lines(checked: Verification, environment: Environment) -> Iterator[Line]:
    if (accuracy := checked.accuracy) is None:
        return
    where = "the CPU emulator, which predicts an engine's results but runs no engine"
    if checked.backend == "tensorrt":
        where = f"{environment.gpu} with {environment.module} {environment.version}"
    yield "Verified", f"{_samples(checked, accuracy)} on {where}"
    if checked.reference:
        yield "Against", checked.reference
    if accuracy.score:
        yield "Score", _score(accuracy.score)
    if accuracy.metric:
        yield "Metric", metric_text(accuracy.metric)
    if checked.checks:
        yield "Checks", "; ".join(f"{name}: {rule}" for name, rule in checked.checks.items())
    if accuracy.error is not None and math.isfinite(accuracy.error):
        yield "L2 error", _l2_error(checked, accuracy)
    if accuracy.rule:
        share = f", at {ratio_text(accuracy.ratio)} of its limit" * math.isfinite(accuracy.ratio)
        yield "Rule", f"the worst error was found by the check on {accuracy.rule}{share}"
    if checked.evidence:
        yield "Evidence", _evidence(checked, accuracy, checked.evidence)
    if remedy := remedy_text(checked):
        yield "Unproven", remedy


def _samples(checked: Verification, accuracy: Accuracy) -> str:
    kind = "synthetic" if checked.random_inputs else "real"
    text = count(accuracy.samples - checked.derived, f"{kind} sample")
    if checked.sequences:
        text += f" in {count(checked.sequences, 'sequence')} with the state fed back"
        text += f" for up to {count(checked.longest_sequence, 'step')}"
    if checked.derived:
        text += f" and {checked.derived} derived from them"
    if accuracy.score:
        return f"{count(accuracy.score.pictures, 'labelled image')}, and {text} for the ranges,"
    return text + f" ({checked.held_out} held out from fitting)" * bool(checked.held_out)


def _score(score: LabelScore) -> str:
    text = f"{drop_text(score)} (95% interval of the drop: {score.low:.1f} to {score.high:.1f})"
    classes = ", ".join(f"{name} ({points:.1f})" for name, points in score.classes[:_MOST_CLASSES])
    return f"{text}. The classes that lose most are {classes}" if classes else text


def _l2_error(checked: Verification, accuracy: Accuracy) -> str:
    text = f"{accuracy.error:.1e} on the worst sample"
    if accuracy.worst_row_error is not None:
        text += f", {accuracy.worst_row_error:.1e} on the worst row"
    if is_task_check(checked):
        return f"for information, since a task check decides: {text}"
    return f"{text}; the tolerance is {checked.tolerance:g}"


def _evidence(checked: Verification, accuracy: Accuracy, evidence: Evidence) -> str:
    samples = evidence_samples(checked, evidence)
    if not evidence.bound:  # with no error at all, there is no distribution to fit
        return (
            f"nothing that is checked differed on {samples}, so the chance that a new input fails "
            f"is estimated at 1 in {evidence.samples + 1}"
        )
    if math.isinf(evidence.bound):
        return "the plan was fitted to every sample, so none of them predicts new inputs"
    if output := accuracy.outlier_rows:
        return (
            f"outlier rows of '{output}' have far larger errors than the rest ({samples}), so over "
            "1 in 100 new inputs may fail; check a few hundred with `precfix verify`"
        )
    if checked.too_few_values:
        return f"an error that comes from so few values cannot be predicted from only {samples}"
    within = f"within {ratio_text(evidence.bound)} of the limit"
    if evidence.samples < FEWEST_SAMPLES:
        return (
            f"the next input should stay {within}, but that is based on only {samples}; "
            f"{FEWEST_SAMPLES} or more predict 99 in 100 inputs, and may allow a faster plan"
        )
    text = f"99 in 100 new inputs like these {samples} are predicted to stay {within}"
    if evidence.bound > 1:
        remedy = "more samples may prove the plan" if evidence.wants_samples else "some may fail"
        return f"{text}; {remedy}"
    if checked.headroom is None:  # `verify` and `apply` do not search for a plan
        return text
    verb = "may" if evidence.wants_samples else "would not"
    return f"{text}; more samples {verb} allow a faster plan"


def covered_text(checked: Verification) -> str | None:
    """Say which inputs, beyond the samples, cannot overflow."""
    if checked.verdict == "failed" or not checked.accuracy:
        return None
    if checked.clips:
        return "only inputs like the samples, since INT8 clips whatever exceeds its ranges"
    if ranges := checked.input_ranges:
        fit = ["0..1"] * checked.random_inputs + [label for label in ranges if ranges[label]]
        others = ", ".join(label for label in ranges if not ranges[label])
        text = f"no overflow on inputs in these ranges: {', '.join(fit) or 'none'}"
        return f"{text}; not covered: {others}" if others else text
    if checked.overflow_factor is None or not checked.headroom:
        return None
    gain = min(checked.overflow_factor, checked.headroom)
    return f"no overflow on float inputs up to {gain:.3g} times as large as the samples"
