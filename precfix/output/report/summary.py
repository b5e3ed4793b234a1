"""The closing summary, as labelled lines of plain text."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from precfix.output.report.verdict import verdict_text, verified_lines
from precfix.output.report.words import (
    Line,
    basis_text,
    count,
    error_text,
    rate_text,
    share_text,
    work_text,
)
from precfix.results import (
    Binding,
    Check,
    Diagnosis,
    DlaUse,
    EngineTypes,
    ErrorSource,
    Fault,
    Int8Use,
    Latency,
    ListedRung,
    OffDla,
    Result,
    TaskHint,
    Verification,
)
from precfix.targets.formats import FP32_LABEL, WITHOUT_INT8, gpu_label, plain_label
from precfix.targets.precision import Precision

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
_MOST_OFF_DLA, _MOST_SOURCES = 4, 2
RUNG = "Rung"


def fault_text(fault: Fault) -> str:
    share = f", {share_text(fault.share)} of values" if fault.share is not None else ""
    words = {"constant": "a constant out of range", "plugin": "a plugin that is wrong in FP16"}
    cause = words.get(fault.cause, fault.cause)
    return f"{cause} at {fault.node} ({fault.op}, peak {fault.peak:.3g}{share})"


def source_text(source: ErrorSource) -> str:
    return f"{share_text(source.share)} is from the {source.cause} of {source.node} ({source.op})"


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
    if result.assumed:
        lines.append(("Assumed", result.assumed))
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
    if check.assumed:
        lines.append(("Assumed", check.assumed))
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


def _off_dla(groups: Sequence[OffDla]) -> Iterator[Line]:
    for each in groups[:_MOST_OFF_DLA]:
        nodes = f"{each.nodes} {each.op}" if each.op else count(each.nodes, "node")
        text = f"{nodes}, {work_text(each.share)} of the work: {each.reason}"
        yield "On GPU", f"{text}. {each.remedy}" if each.remedy else text
    if rest := groups[_MOST_OFF_DLA:]:
        others, share = sum(each.nodes for each in rest), sum(each.share for each in rest)
        yield "On GPU", f"{count(others, 'other node')}, {work_text(share)}: see report.html"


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
