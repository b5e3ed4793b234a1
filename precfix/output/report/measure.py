"""Describe any candidate's accuracy in the measure that decided the verdict.

The measure is the score on labelled images, the user's metric, or the error as a share of its
limit. The plan and its baselines are all described in it, so that their figures can be compared.
"""

import math

from precfix.output.report.words import error_text, ratio_text
from precfix.results import Accuracy, LabelScore, MetricScore, Verification


def is_task_check(checked: Verification) -> bool:
    """Whether labels, --check or --metric decided, so that the relative L2 error did not."""
    has_metric = bool(checked.accuracy and checked.accuracy.metric)
    return checked.by_labels or bool(checked.checks) or has_metric


def deciding_ratio(checked: Verification, accuracy: Accuracy) -> float:
    """Return a candidate's error as a share of its limit.

    It is the predicted 99th percentile if the verdict rests on one, and otherwise the worst error.
    """
    return accuracy.bound if _has_prediction(checked) else accuracy.ratio


def ratio_name(checked: Verification) -> str:
    """Name the error that `deciding_ratio` returns."""
    return "predicted 99th-percentile error" if _has_prediction(checked) else "worst error"


def limit_name(checked: Verification) -> str:
    """Name the limit that `deciding_ratio` is a share of."""
    return "the check's limit" if is_task_check(checked) else "the tolerance"


def _has_prediction(checked: Verification) -> bool:
    return bool(checked.evidence and math.isfinite(checked.evidence.bound))


def of_limit(checked: Verification, accuracy: Accuracy) -> str:
    """Format a candidate's error, such as "40% of the tolerance"."""
    return f"{ratio_text(deciding_ratio(checked, accuracy))} of {limit_name(checked)}"


def drop_text(score: LabelScore) -> str:
    """Format the change in a score, such as "top-1 drops by 0.5 points"."""
    return f"{score.name} {'drops' if score.drop >= 0 else 'rises'} by {abs(score.drop):.1f} points"


def metric_text(metric: MetricScore) -> str:
    return f"{metric.name} scores {metric.score:.4g}, against {metric.reference:.4g} in FP32"


def outcome_text(checked: Verification, accuracy: Accuracy) -> str:
    """Say how a baseline did, in words that follow its name, such as "gives NaN or Inf"."""
    if accuracy.error == math.inf or not accuracy.samples:
        return f"gives {error_text(accuracy)}"
    state = "passes" if accuracy.passed else "fails"
    if accuracy.passed and not accuracy.holds and _has_prediction(checked):
        state = "has too little margin"
    figures = [drop_text(accuracy.score)] if accuracy.score else []
    figures += [metric_text(accuracy.metric)] if accuracy.metric else []
    if not checked.by_labels and math.isfinite(deciding_ratio(checked, accuracy)):
        return " and ".join([f"{state}, at {of_limit(checked, accuracy)}", *figures])
    return f"{state}, as {' and '.join(figures)}" if figures else state
