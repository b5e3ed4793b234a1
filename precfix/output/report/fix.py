"""Say what the plan changes in the model, and how much time that costs."""

from collections import Counter
from collections.abc import Iterator

from precfix.output.report.words import count
from precfix.results import Result, Trial
from precfix.targets.formats import FP32_LABEL, WITHOUT_INT8, gpu_label, plain_label
from precfix.targets.precision import Precision

_FP32_BASELINE = f"{FP32_LABEL} as trtexec builds it"


def chosen_trial(result: Result) -> Trial | None:
    """Return the trial of the plan that was chosen. A result of `apply` has none."""
    return next((trial for trial in result.candidates if trial.chosen), None)


def fix_text(result: Result) -> str:
    changes = list(_changes(result))
    if not changes:
        changes.append("none needed" if result.verification.verdict == "passed" else "none")
    if not result.plan.fp32_nodes:
        changes.append("no layer falls back to FP32")
    if fixed := result.fixed_nodes:
        why = ", ".join(dict.fromkeys(fixed.values()))
        changes.append(f"left the type of {count(len(fixed), 'layer')} unchanged ({why})")
    return "; ".join(changes)


def _changes(result: Result) -> Iterator[str]:
    plan = result.plan
    if plan.rewrites:
        yield f"rewrote the graph ({', '.join(plan.rewrites)})"
    if plan.exponents:
        yield f"rescaled {count(len(plan.exponents), 'tensor')}"
    if (chosen := chosen_trial(result)) and chosen.inserted_nodes:
        yield f"inserted {count(chosen.inserted_nodes, 'scaling layer')}"
    if plan.constants:
        yield f"changed {count(len(plan.constants), 'constant')}"
    if rounded := {weight.node for weight in plan.weights_in_use}:
        yield f"rounded the weights of {count(len(rounded), 'layer')} so that their errors cancel"
    if plan.int8:
        yield "quantized to INT8"
    if accumulating := plan.nodes_in(Precision.FP16_FP32_SUM):
        yield f"made {count(len(accumulating), 'FP16 layer')} accumulate in FP32"
    if plan.fp32_nodes:
        reasons = Counter(layer.reason for layer in plan.fp32_nodes)
        why = ", ".join(
            f"{reason}: {n}" if len(reasons) > 1 else reason for reason, n in reasons.items()
        )
        yield f"kept {count(len(plan.fp32_nodes), 'layer')} in FP32 ({why})"
    if plan.split_products:
        yield f"used 3xTF32 in {count(len(plan.split_products), 'layer')}"


def cost_text(result: Result) -> str | None:
    """Compare the plan's time with that of FP32 and of plain conversion."""
    latency, target = result.verification.latency, result.plan.target
    if latency is None:
        return _estimated_cost(result)
    others = {trial.label: trial.latency for trial in result.candidates if trial.latency}
    ratios = ", ".join(
        f"{latency.median_ms / other.median_ms:.2f}x {name.replace(FP32_LABEL, _FP32_BASELINE)}"
        + f" ({other.median_ms:.3f} ms)" * (name == gpu_label(target))
        for name in (FP32_LABEL, plain_label(target), WITHOUT_INT8, gpu_label(target))
        if (other := others.get(name))
    )
    return f"measured {latency.median_ms:.3f} ms" + f": {ratios}" * bool(ratios)


def _estimated_cost(result: Result) -> str | None:
    if not (chosen := chosen_trial(result)):
        return None
    if result.dla:
        return "unknown until an engine runs, since DLA's speed cannot be estimated"
    fp32 = "".join(f"{rung.time:.2f}x {_FP32_BASELINE}, " for rung in result.ladder if rung.chosen)
    plain = f"{chosen.estimated_cost:.2f}x {plain_label(result.plan.target)}"
    return f"estimated time: {fp32}{plain}"


def slowdown(result: Result) -> float:
    """Return the plan's time relative to plain conversion's: measured if both were timed."""
    label, latency = plain_label(result.plan.target), result.verification.latency
    plain = next((t.latency for t in result.candidates if t.label == label and t.latency), None)
    if latency and plain:
        return latency.median_ms / plain.median_ms
    return chosen.estimated_cost if (chosen := chosen_trial(result)) else 1.0
