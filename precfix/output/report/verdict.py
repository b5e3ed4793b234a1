"""The summary's first line: whether the result passed, and the figure that decided."""

import math
from collections.abc import Iterator

from precfix.output.report.measure import (
    deciding_ratio,
    drop_text,
    metric_text,
    of_limit,
    ratio_name,
)
from precfix.output.report.words import count
from precfix.results import FEWEST_PICTURES, FEWEST_STEPS, Accuracy, Evidence, Verification

# benchmarks/coverage.py finds that the predicted 99th percentile is reliable from so many samples.
FEWEST_SAMPLES = 8


def verdict_text(checked: Verification) -> str:
    unmet = checked.strict and not checked.passed and checked.verdict != "failed"
    return _outcome(checked) + ("; --strict needs real inputs on a real engine" if unmet else "")


def _outcome(checked: Verification) -> str:
    if (accuracy := checked.accuracy) is None:
        return "NOT CHECKED: nothing was run"
    start = f"{checked.verdict.upper()} ({where_text(checked)})"
    if checked.verdict == "failed":
        has_ratio = 1 < accuracy.ratio < math.inf and not (checked.by_labels or accuracy.score)
        worst = f"; the worst error is {of_limit(checked, accuracy)}" if has_ratio else ""
        return f"{start}: {accuracy.failure}{worst}"
    figures = "; ".join(_figures(checked, accuracy))
    if checked.verdict == "passed":
        return f"{start}: {figures}"
    if checked.only_spread:
        return f"{start}: every output is random, so only its spread was compared"
    if checked.nothing_found and not checked.random_inputs:
        return f"{start}: no sample has anything for the task check to compare"
    return f"{start}: {figures}, but {_doubt(checked, accuracy)[0]}"


def where_text(checked: Verification) -> str:
    """Say whether the verdict was measured or emulated."""
    return "on the engine" if checked.backend == "tensorrt" else "emulated"


def _figures(checked: Verification, accuracy: Accuracy) -> Iterator[str]:
    if score := accuracy.score:
        yield (
            f"{drop_text(score)}, from {score.reference:.1f} in FP32 to {score.score:.1f}, within "
            f"--max-drop {score.budget:g} ({count(score.pictures, 'labelled image')})"
        )
    if accuracy.metric:
        yield metric_text(accuracy.metric)
    if checked.by_labels and (score or accuracy.metric):
        return
    samples = count(accuracy.samples - checked.derived, "sample")
    if checked.evidence and math.isfinite(checked.evidence.bound):
        samples = evidence_samples(checked, checked.evidence)
        if checked.evidence.samples < FEWEST_SAMPLES:
            samples = f"only {samples}; a reliable prediction needs {FEWEST_SAMPLES}"
    passing = _passing_checks(checked, accuracy)
    if deciding_ratio(checked, accuracy):
        yield f"{passing}{ratio_name(checked)} is {of_limit(checked, accuracy)} ({samples})"
    else:
        yield f"{passing}nothing that is checked differs from FP32 ({samples})"


def evidence_samples(checked: Verification, evidence: Evidence) -> str:
    """Count the samples, or the parts of sequences, on which the prediction is based."""
    return count(evidence.samples, "sequence part" if checked.sequences else "sample")


def _passing_checks(checked: Verification, accuracy: Accuracy) -> str:
    rules = [rule for rule in dict.fromkeys(checked.checks.values()) if rule != "ignore"]
    if not rules:
        return ""
    if accuracy.outputs.keys() - checked.checks.keys():
        rules.append("default")
    return f"the {' and '.join(rules)} {'checks pass' if rules[1:] else 'check passes'}; "


def remedy_text(checked: Verification) -> str | None:
    """Say what the user must give to turn an unproven verdict into a proven one."""
    if checked.verdict != "unproven" or not checked.accuracy:
        return None
    if checked.only_spread:
        return "give a --metric that can judge random outputs"
    if checked.nothing_found and not checked.random_inputs:
        return "give samples in which the model finds something"
    return _doubt(checked, checked.accuracy)[1]


def _doubt(checked: Verification, accuracy: Accuracy) -> tuple[str, str]:
    """Return the reason why passing samples prove nothing, and its remedy."""
    if accuracy.score and accuracy.score.pictures < FEWEST_PICTURES:
        return "that is too few images", "give a few hundred labelled images"
    if checked.evidence and math.isinf(checked.evidence.bound):
        return "the plan was fitted to every sample", "give other samples"
    if checked.too_few_values:
        return "the error of so few values varies widely between inputs", "give more samples"
    if checked.evidence:
        return "that is too little margin for new inputs", "give more samples"
    if checked.against_itself:
        return "the quantized model was its own reference", "give its FP32 original as --reference"
    if checked.too_short and not checked.random_inputs:
        return (
            f"sequences of {count(checked.longest_sequence, 'step')} cannot show drift",
            f"give sequences as long as those in use, and of at least {FEWEST_STEPS} steps, each "
            "in a folder of its own",
        )
    kind = "synthetic" if checked.random_inputs else "all-zero"
    return f"only on {kind} inputs", "give real samples with --inputs"
