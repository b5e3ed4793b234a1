"""The lines of a summary that give the verdict, and say what it rests on."""

import math
from collections.abc import Iterator

from precfix.output.report.words import Line, count, error_text, score_text
from precfix.results import (
    FEWEST_PICTURES,
    FEWEST_STEPS,
    Environment,
    Evidence,
    LabelScore,
    Verification,
)

# From so many samples on, benchmarks/coverage.py finds that the bound keeps its promise.
_FEWEST_FOR_A_PROMISE = 8
_MOST_CLASSES = 3


def verdict_text(checked: Verification) -> str:
    unmet = checked.strict and not checked.passed and checked.verdict != "failed"
    return _outcome(checked) + ("; --strict needs real inputs on a real engine" if unmet else "")


def _outcome(checked: Verification) -> str:
    if checked.accuracy is None:
        return "NOT CHECKED: nothing was run"
    where = "on the engine" if checked.backend == "tensorrt" else "emulated"
    if checked.verdict == "failed":
        return f"FAILED ({where}): {checked.accuracy.failure}"
    figures = error_text(checked.accuracy)
    if (score := checked.accuracy.score) and checked.by_labels:
        figures = f"{score_text(score)}, within --max-drop {score.budget:g}"
    elif checked.by_labels and (metric := checked.accuracy.metric):
        figures = f"{metric.name} {metric.score:.4g}, against {metric.reference:.4g} in FP32"
    elif checked.checks:
        figures += ", under " + "; ".join(f"{k}: {rule}" for k, rule in checked.checks.items())
    else:
        figures += f", tolerance {checked.tolerance:g}"
    if checked.verdict != "unproven":
        return f"PASSED ({where}): {figures}"
    if score and score.pictures < FEWEST_PICTURES:
        return f"UNPROVEN ({where}): {figures}, but on only {count(score.pictures, 'picture')}"
    if checked.evidence:
        return f"UNPROVEN ({where}): {figures}, but with too little margin for new inputs"
    if checked.against_itself:
        return f"UNPROVEN ({where}): {figures}, but the quantized model was its own reference"
    if checked.only_spread:
        return f"UNPROVEN ({where}): every output is random, so only its spread was compared"
    if checked.nothing_found and not checked.random_inputs:
        return f"UNPROVEN ({where}): no sample has anything for the task check to look at"
    if checked.too_short and not checked.random_inputs:
        steps = count(checked.longest_sequence, "step")
        return f"UNPROVEN ({where}): {figures}, but sequences of {steps} cannot show drift"
    kind = "made-up" if checked.random_inputs else "all-zero"
    return f"UNPROVEN ({where}): {figures}, but only on {kind} inputs"


def verified_lines(checked: Verification, environment: Environment) -> Iterator[Line]:
    if checked.accuracy is None:
        return
    kind = "made-up" if checked.random_inputs else "real"
    samples = count(checked.accuracy.samples - checked.derived, f"{kind} sample")
    if checked.sequences:
        samples += f" in {count(checked.sequences, 'sequence')} with the state fed back"
        samples += f" for up to {count(checked.longest_sequence, 'step')}"
    if checked.derived:
        samples += f" and {checked.derived} derived from them"
    if score := checked.accuracy.score:
        samples = f"{count(score.pictures, 'labelled picture')}, and {samples} for the ranges,"
    elif checked.held_out:
        samples += f" ({checked.held_out} held out of the fit)"
    where = "the CPU emulator, which predicts an engine but runs none"
    if checked.backend == "tensorrt":
        where = f"{environment.gpu} with {environment.module} {environment.version}"
    row = checked.accuracy.worst_row_error
    compared = row is not None and not checked.by_labels and checked.accuracy.error != math.inf
    yield "Verified", f"{samples} on {where}" + (f"; worst row {row:.1e}" if compared else "")
    if checked.reference:
        yield "Against", checked.reference
    if score:
        yield "Score", _drop(score)
    if metric := checked.accuracy.metric:
        yield (
            "Metric",
            f"{metric.name} scores {metric.score:.4g}, and {metric.reference:.4g} in FP32",
        )
    if rule := checked.accuracy.rule:
        ratio = checked.accuracy.ratio
        yield "Rule", f"{rule} decided" + (f", at {ratio:.2g} of its limit" * math.isfinite(ratio))
    if checked.evidence:
        yield "Evidence", _evidence(checked, checked.evidence)
    if covered := _covered(checked):
        yield "Covers", covered
    if checked.random_inputs:
        yield "Unproven", "Give real samples with --inputs."
    elif score and score.pictures < FEWEST_PICTURES:
        yield "Unproven", "Give a few hundred labelled pictures."
    elif checked.too_short:
        yield (
            "Unproven",
            f"Give sequences as long as those in use, and of at least {FEWEST_STEPS} steps, each "
            "in a folder of its own.",
        )


def _drop(score: LabelScore) -> str:
    change = f"{'loses' if score.drop >= 0 else 'gains'} {abs(score.drop):.2f} points"
    text = f"{score.name} {change} (95% interval of the drop: {score.low:.1f} to {score.high:.1f})"
    classes = ", ".join(f"{name} ({points:.1f})" for name, points in score.classes[:_MOST_CLASSES])
    return f"{text}. The classes that lose most are {classes}" if classes else text


def _evidence(checked: Verification, evidence: Evidence) -> str:
    unit = "stream part" if checked.sequences else "distinct sample"
    basis = f"by {count(evidence.samples, unit)}"
    if not evidence.bound:  # no error at all, and so no margin to go by
        return (
            f"nothing that is checked differed, which {basis} leaves a new input a chance of "
            f"1 in {evidence.samples + 1} to fail"
        )
    if math.isinf(evidence.bound):
        return (
            "the plan was fitted to every sample, so none can tell how new inputs do; give others"
        )
    if checked.accuracy and (output := checked.accuracy.outlier_rows):
        return (
            f"rare rows of '{output}' err far more than the rest, {basis}, so over 1 in 100 new "
            "inputs may fail; try a few hundred with `precfix verify`"
        )
    if evidence.samples < _FEWEST_FOR_A_PROMISE:
        return (
            f"the next input should stay within {evidence.bound:.2g} of the limit, but only "
            f"{basis}; give {_FEWEST_FOR_A_PROMISE} or more for 99 in 100, and maybe a faster plan"
        )
    text = f"99 in 100 new inputs like these stay within {evidence.bound:.2g} of the limit, {basis}"
    if evidence.bound > 1:
        remedy = "more samples may prove it" if evidence.wants_samples else "some may fail"
        return f"{text}; {remedy}"
    if checked.headroom is None:  # no search
        return text
    return (
        f"{text}; more samples {'may' if evidence.wants_samples else 'would not'} buy a faster plan"
    )


def _covered(checked: Verification) -> str | None:
    """What cannot overflow, beyond the samples."""
    if checked.verdict == "failed":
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
