"""The closing summary, as labelled lines of plain text."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from precfix.results import (
    FEWEST_PICTURES,
    FEWEST_STEPS,
    Accuracy,
    Binding,
    Check,
    Diagnosis,
    DlaUse,
    EngineTypes,
    Environment,
    ErrorSource,
    Evidence,
    Fault,
    Int8Use,
    LabelScore,
    Latency,
    ListedRung,
    OffDla,
    Result,
    TaskHint,
    Verification,
)
from precfix.targets.formats import FP32_LABEL, WITHOUT_INT8, gpu_label, plain_label
from precfix.targets.precision import Precision

Line = tuple[str, str]
# What makes NaN comes first, and what has done no damage yet comes last.
_GRAVITY = (
    "overflow",
    "constant",
    "underflow",
    "exactness",
    "plugin",
    "rounding",
    "accumulator",
    "headroom",
)
# From so many samples on, benchmarks/coverage.py finds that the bound keeps its promise.
_FEWEST_FOR_A_PROMISE = 8
_MOST_OFF_DLA, _MOST_SOURCES, _MOST_CLASSES = 4, 2, 3
RUNG = "Rung"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def error_text(accuracy: Accuracy) -> str:
    if accuracy.error is None and accuracy.samples:
        metric = accuracy.metric
        return f"a score of {metric.score:.4g}" if metric else "no value that was compared"
    if accuracy.error is not None and math.isfinite(accuracy.error):
        return f"error {accuracy.error:.1e}"
    return "NaN or Inf" if "NaN" in (accuracy.failure or "") else "no usable output"


def share_text(share: float | None) -> str:
    if share is None:
        return ""
    return f"{share:.0%}" if share >= 0.1 else f"{share * 100:.2g}%"


def score_text(score: LabelScore) -> str:
    return f"{score.name} {score.score:.1f}, against {score.reference:.1f} in FP32"


def fault_text(fault: Fault) -> str:
    share = f", {share_text(fault.share)} of values" if fault.share is not None else ""
    words = {"constant": "a constant out of range", "plugin": "a plugin that is wrong in FP16"}
    cause = words.get(fault.cause, fault.cause)
    return f"{cause} at {fault.node} ({fault.op}, peak {fault.peak:.3g}{share})"


def source_text(source: ErrorSource) -> str:
    return f"{share_text(source.share)} is from the {source.cause} of {source.node} ({source.op})"


def rate_text(rate: float) -> str:
    """The tails are fitted, so rates far below the accepted one are not told apart."""
    return "under 0.1%" if rate < 0.001 else share_text(rate)


def basis_text(rung: ListedRung) -> str:
    unrun = "on the CPU" if rung.score else "predicted"
    return {None: unrun, "emulator": "emulated"}.get(rung.backend, "engine")


def _rung(result: Result, rung: ListedRung) -> str:
    parts = [f"{rung.latency.median_ms:.3f} ms"] if rung.latency else []
    if not result.dla:  # nothing tells how fast DLA is
        parts.append(f"{'' if rung.latency else 'about '}{rung.time:.2f}x FP32")
    if score := rung.score:
        parts.append(f"{score.name} {score.score:.1f} ({-score.drop + 0:+.1f} on {score.pictures})")
    elif rung.error is not None:
        parts.append(f"error {rung.error:.1e}" if math.isfinite(rung.error) else "NaN or Inf")
    if rung.failure_rate is not None:
        parts.append(f"{rate_text(rung.failure_rate)} fail")
    return f"{'CHOSEN ' * rung.chosen}{', '.join(parts)} ({basis_text(rung)}): {rung.label}"


def summary(result: Result) -> list[Line]:
    """Lead with the verdict, the cause, the fix and the cost, then say what was verified."""
    lines = [("Verdict", verdict_text(result.verification))]
    if result.diagnosis:
        lines.append(("Cause", _cause(result, result.diagnosis)))
    lines.append(("Fix", _fix(result)))
    if cost := _cost(result):
        lines.append(("Cost", cost))
    if result.error_sources and result.diagnosis and result.diagnosis.rounding:
        lines.append(("Error", "; ".join(map(source_text, result.error_sources[:_MOST_SOURCES]))))
    lines += [(f"{RUNG} {i}", _rung(result, rung)) for i, rung in enumerate(result.ladder, 1)]
    if result.int8:
        lines.append(("INT8", _int8(result.int8)))
    if result.dla:
        lines += [("DLA", _dla(result.dla)), *_off_dla(result.dla.off_dla)]
    if result.platform.is_classic:
        lines.append(("For", _platform(result)))
    if result.engine_types:
        lines.append(("Ran", _ran(result, result.engine_types)))
    if result.task_hint:
        lines.append(("Task", _task(result.task_hint)))
    lines.extend(verified_lines(result.verification, result.environment))
    lines.append(("Bindings", f"{_bindings(result.inputs)} -> {_bindings(result.outputs)}"))
    lines.append(("Engine", _engine(result)))
    if result.files:
        names = ", ".join(path.name for path in result.files)
        took = f"{result.seconds:.0f} s, {count(result.builds, 'engine build')}"
        lines.append(("Wrote", f"{result.files[0].parent}: {names} ({took})"))
    return lines


def check_summary(check: Check) -> list[Line]:
    checked = check.verification
    lines = [("Verdict", verdict_text(checked))]
    if check.observed and not check.observed.passed:
        lines = [("Verdict", f"FAILED (your program): {check.observed.failure}")]
        lines.append(("Candidate", verdict_text(checked)))
    elif check.observed:
        lines.append(("Observed", f"your program's outputs pass with {error_text(check.observed)}"))
    lines += [("Cause", finding) for finding in check.findings]
    if checked.latency:
        lines.append(("Cost", _latency_text(checked.latency)))
    if check.from_plan:
        lines.append(("Plan", f"took {' '.join(check.from_plan)} from {check.plan_file}"))
    lines.extend(verified_lines(checked, check.environment))
    lines += [("Input", binding_text(binding)) for binding in check.inputs]
    outputs = (binding_text(each) + _errors(checked, each.name) for each in check.outputs)
    return lines + [("Output", text) for text in outputs]


def _errors(checked: Verification, output: str) -> str:
    if not checked.accuracy or not (found := checked.accuracy.outputs.get(output)):
        return ""
    text = f": fails on {found.failed} of {count(checked.accuracy.samples, 'sample')}"
    if found.median is None or found.worst is None:
        return text
    return f"{text}; median error {found.median:.1e}, worst {found.worst:.1e}"


def _platform(result: Result) -> str:
    nodes = ", ".join(f"{number} {op}" for op, number in result.legalized.items())
    return f"{result.platform}" + (f"; rewrote {nodes} for its parser" if nodes else "")


def _ran(result: Result, types: EngineTypes) -> str:
    chosen = len(set(types.fp32) - result.plan.pinned)
    text = f"{count(len(types.fp32), 'node')} in FP32" if types.fp32 else "no node seen in FP32"
    text += f", {chosen} by the builder's own choice" if chosen else ""
    if not types.unread:
        return text
    pins = len(result.plan.pinned.intersection(types.unread))
    text += f"; the engine does not tell the types of {count(len(types.unread), 'node')}"
    return text + (f", so {count(pins, 'pin')} cannot be confirmed" if pins else "")


def _task(hint: TaskHint) -> str:
    found, kind = hint.accuracy, "" if hint.measured else "an estimated "
    state = "passes" if found.holds else "passes, but with too little margin"
    outcome = (
        f"{state} ({found.ratio:.2g} of its limit)" if found.passed else f"fails: {found.failure}"
    )
    return (
        f"the default check costs {kind}{hint.cost:.2f}x the time. The outputs fit --check "
        f"{shlex.quote(hint.check)}, under which the plan with no layer promoted to FP32 {outcome}"
    )


def _latency_text(latency: Latency) -> str:
    return f"{latency.median_ms:.3f} ms (spread {latency.spread_ms:.3f})"


def _int8(use: Int8Use) -> str:
    layers = f"{use.layers} of {count(use.products, 'layer')}"
    text = f"{layers}, {work_text(use.share)} of the multiply-adds"
    text = f"none, since {use.dropped}" if use.dropped else text
    if not use.all_int8 or use.all_int8.holds:
        return text
    worst = f", most at {use.sensitivity[0].nodes[0]}" if use.sensitivity else ""
    score = use.all_int8.score
    gives = f"loses {score.drop:.1f} points" if score else f"gives {error_text(use.all_int8)}"
    return f"{text}; all in INT8 {gives} (emulated){worst}"


def _dla(use: DlaUse) -> str:
    text = f"{work_text(use.share)} of the work, in {count(use.loadables, 'segment')}"
    text += " (from the engine)" if use.confirmed else " (predicted)"
    before = f"{work_text(use.share_before)} in {use.loadables_before}"
    return f"{text}; as the model was given, {before}" + " (predicted)" * use.confirmed


def work_text(share: float) -> str:
    """Format a share of the work. Only all of the work reads as 100%, and only none as 0%."""
    if not 1e-9 < share < 1 - 1e-9:
        return f"{share:.0%}"
    return f"{share:.0%}" if 0.1 <= share <= 0.9 else f"{min(max(share, 0.001), 0.999):.1%}"


def _off_dla(groups: Sequence[OffDla]) -> Iterator[Line]:
    for each in groups[:_MOST_OFF_DLA]:
        nodes = f"{each.nodes} {each.op}" if each.op else count(each.nodes, "node")
        text = f"{nodes}, {work_text(each.share)} of the work: {each.reason}"
        yield "On GPU", f"{text}. {each.remedy}" if each.remedy else text
    if rest := groups[_MOST_OFF_DLA:]:
        others, share = sum(each.nodes for each in rest), sum(each.share for each in rest)
        yield "On GPU", f"{count(others, 'other node')}, {work_text(share)}: see report.html"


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


def _cause(result: Result, diagnosis: Diagnosis) -> str:
    label = plain_label(diagnosis.target)
    measured = (t for t in result.candidates if t.label == label and t.backend != "emulator")
    built, emulated = next(measured, None), diagnosis.plain
    accuracy, where = (built.accuracy, "engine") if built else (emulated, "emulated")
    state = f"{label} gives {error_text(accuracy)} ({where})" if accuracy else label
    if built and built.engine_types and built.accuracy.passed and emulated and emulated.broken:
        state += ", but by luck: this build chose FP32 layers, without which it gives "
        state += f"{error_text(emulated)} (emulated)"
    elif accuracy and accuracy.passed and not accuracy.holds:
        state += ", which leaves new inputs too little margin"
    if cause := cause_text(diagnosis):
        return f"{state}; {cause}"
    if accuracy and accuracy.holds:
        return f"none: {state}"
    if diagnosis.plain and diagnosis.plain.holds and accuracy and not accuracy.broken:
        return f"{state}; rounding inside the kernels, which the emulator does not show"
    return f"{state}; no single node is at fault"


def cause_text(diagnosis: Diagnosis) -> str | None:
    """Name the main cause.

    Rounding is the cause if mending the ranges leaves most of plain conversion's error.
    """
    faults, rounding, plain = diagnosis.faults, diagnosis.rounding, diagnosis.plain
    if rounding and (not faults or (plain and (plain.error or math.inf) <= 2 * rounding.error)):
        share, named = rounding.weights_share, [f for f in faults if f.cause == "rounding"]
        source = "weights" if share >= 0.5 else "activations and sums"
        place = "spread over many layers"
        if named and (share < 0.5 or named[0].op in ("Conv", "Gemm", "MatMul")):
            place = f"most at {named[0].node} ({named[0].op})"
        return f"rounding of {source} ({max(share, 1 - share):.0%} of the error), {place}"
    if not faults:
        return None
    first = min(faults, key=lambda fault: _GRAVITY.index(fault.cause))
    text = fault_text(first) + (f" and {len(faults) - 1} more" if faults[1:] else "")
    return f"{text}: {first.detail}" if first.cause in ("headroom", "exactness") else text


def _fix(result: Result) -> str:
    plan = result.plan
    steps = [f"rewrote {', '.join(plan.rewrites)}"] if plan.rewrites else []
    if plan.exponents:
        steps.append(f"scaled {count(len(plan.exponents), 'tensor')}")
    inserted = next((trial.inserted_nodes for trial in result.candidates if trial.chosen), 0)
    if inserted:
        steps.append(f"inserted {count(inserted, 'scaling node')}")
    if plan.constants:
        steps.append(f"rewrote {count(len(plan.constants), 'constant')}")
    if rounded := {weight.node for weight in plan.weights_in_use}:
        steps.append(f"rounded the weights of {count(len(rounded), 'layer')} so that errors cancel")
    if summed := plan.nodes_in(Precision.FP16_FP32_SUM):
        steps.append(f"made {count(len(summed), 'FP16 product')} add up in FP32")
    if plan.fp32_nodes:
        reasons = Counter(pin.reason for pin in plan.fp32_nodes)
        why = ", ".join(f"{number} {reason}" for reason, number in reasons.items())
        steps.append(f"kept {count(len(plan.fp32_nodes), 'node')} in FP32 ({why})")
        if plan.split_products:
            steps.append(f"split {count(len(plan.split_products), 'product')} against TF32")
    else:
        steps.append("no FP32 node" + (" by choice" if result.fixed_nodes else ""))
    if result.fixed_nodes:
        why = ", ".join(dict.fromkeys(result.fixed_nodes.values()))
        steps.append(f"{count(len(result.fixed_nodes), 'node')} left as they were ({why})")
    return "; ".join(steps)


def _cost(result: Result) -> str | None:
    latency, label = result.verification.latency, plain_label(result.plan.target)
    if latency is None:
        chosen = next((trial for trial in result.candidates if trial.chosen), None)
        if chosen is None or result.dla:  # nothing tells how fast DLA is
            return None
        fp32 = "".join(f", {rung.time:.2f}x FP32" for rung in result.ladder if rung.chosen)
        return f"about {chosen.estimated_cost:.2f}x {label}{fp32} (an estimate, not a latency)"
    others = {trial.label: trial.latency for trial in result.candidates if trial.latency}
    ratios = [
        f"{latency.median_ms / other.median_ms:.2f}x {name}"
        + f" ({other.median_ms:.3f} ms)" * name.startswith("GPU")
        for name in (label, WITHOUT_INT8, gpu_label(result.plan.target), FP32_LABEL)
        if (other := others.get(name))
    ]
    return ", ".join([_latency_text(latency), *ratios])


def binding_text(binding: Binding) -> str:
    size = "" if binding.bytes is None else f" {binding.bytes:,} B"
    return f"{binding.name} {binding.type}[{', '.join(map(str, binding.shape))}]{size}"


def _bindings(bindings: tuple[Binding, ...], most: int = 3) -> str:
    more = f" and {len(bindings) - most} more" if len(bindings) > most else ""
    return ", ".join(map(binding_text, bindings[:most])) + more


def _engine(result: Result) -> str:
    checked, environment = result.verification, result.environment
    elsewhere = "For a Jetson, give --jetpack, and run build_engine.py on the board"
    tensorrt = f"{environment.module} {environment.version}"
    if checked.engine == "absent":
        why = "" if environment.builds else f" ({environment.obstacle})"
        return f"none{why}. To get one, run build_engine.py or `precfix apply` on the board"
    gpus = "RTX GPUs" if environment.module == "tensorrt_rtx" else "this kind of GPU"
    where = f"loads only with {tensorrt} on {environment.machine} and {gpus}"
    if environment.machine != "aarch64":
        where += f". {elsewhere}"
    if checked.engine == "measured":
        return f"the one that was measured; {where}"
    return f"built, NOT RUN ({environment.obstacle or 'no check was asked for'}); {where}"
