"""Assemble the HTML report of a result."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from precfix.output.report.cause import cause_text
from precfix.output.report.fix import chosen_trial
from precfix.output.report.html import figure, tables
from precfix.output.report.html.candidate_chart import candidate_chart
from precfix.output.report.html.gallery import Pair
from precfix.output.report.html.page import fill
from precfix.output.report.html.tensor_charts import error_chart, range_chart
from precfix.output.report.ladder import ladder_legend
from precfix.output.report.measure import deciding_ratio, is_task_check, limit_name, ratio_name
from precfix.output.report.summary import summary
from precfix.output.report.verdict import where_text
from precfix.output.report.words import count, error_text, ratio_text, work_text
from precfix.results import Result
from precfix.targets.formats import plain_label

# These lines of the summary have a place of their own on the page.
_SHOWN_ELSEWHERE = ("Ladder", "", "Rung", "Verdict", "Bindings", "Wrote", "On GPU")


def render(result: Result, gallery: Sequence[Pair] = ()) -> str:
    """Return the report's HTML. Sections for which the result has no data are left out."""
    checked, lines = result.verification, summary(result)
    tolerance = checked.tolerance
    return fill(
        "report.html",
        result=result,
        gallery=gallery,
        label=result.plan.format.label,
        plain=plain_label(result.plan.target),
        verdict=dict(lines)["Verdict"],
        tone="failed" if not result.passed else checked.verdict,
        lines=[line for line in lines if line[0].split(" ")[0] not in _SHOWN_ELSEWHERE],
        figures=list(_figures(result)),
        faults=tables.faults(result.diagnosis.faults if result.diagnosis else ()),
        cause=result.diagnosis and cause_text(result.diagnosis),
        trace=_trace(result, tolerance) if result.tensors and tolerance else None,
        outputs=tables.outputs(checked.accuracy),
        candidates=tables.candidates(result.candidates),
        candidate_chart=result.candidates
        and tolerance
        and candidate_chart(result.candidates, tolerance),
        ladder=tables.ladder(result),
        ladder_legend=ladder_legend(checked),
        is_task_check=is_task_check(checked),
        error_sources=tables.error_sources(result.error_sources),
        classes=tables.classes(checked.accuracy.score if checked.accuracy else None),
        changes=tables.changes(result),
        segments=result.dla and tables.segments(result.dla, result),
        bindings=tables.bindings(result),
        environment=tables.environment(result),
        off_dla=result.dla and tables.off_dla(result.dla),
        sensitivity=result.int8 and tables.sensitivity(result.int8),
        count=count,
        work_text=work_text,
    )


def _trace(result: Result, tolerance: float) -> dict[str, Any]:
    tensors, target = result.tensors, result.plan.format
    onset = next((i for i, tensor in enumerate(tensors) if tensor.error_before > tolerance), None)
    reduced = (tensor for tensor in tensors if tensor.stored_as != "fp32")
    return {
        "ranges": range_chart(tensors, target, result.verification.headroom or 1.0),
        "errors": error_chart(tensors, tolerance, onset),
        "margins": (figure.LEFT / figure.WIDTH, figure.RIGHT / figure.WIDTH),
        "over_before": sum(tensor.peak > target.largest for tensor in tensors),
        "over_after": sum(t.peak * 2.0**-t.exponent > target.largest for t in reduced),
        "onset": None if onset is None else tensors[onset],
        "steps": tables.error_steps(tensors, onset),
        "table": tables.tensors(tensors, target.largest),
    }


def _figures(result: Result) -> Iterator[tuple[str, str]]:
    """Yield the main numbers for the page's header, each with its caption."""
    checked, plan = result.verification, result.plan
    if accuracy := checked.accuracy:
        where = where_text(checked)
        if score := accuracy.score:
            yield (
                f"{score.score:.1f}",
                f"{score.name}, {where}, against {score.reference:.1f} in FP32",
            )
        if accuracy.error == math.inf:
            yield error_text(accuracy), f"result, {where}"
        elif not (checked.by_labels or checked.only_spread):
            ratio = ratio_text(deciding_ratio(checked, accuracy))
            yield ratio, f"of {limit_name(checked)}: {ratio_name(checked)}, {where}"
        if metric := accuracy.metric:
            yield f"{metric.score:.4g}", f"{metric.name}, against {metric.reference:.4g} in FP32"
    if checked.latency:
        yield f"{checked.latency.median_ms:.3f} ms", "median latency"
    elif not result.dla and (chosen := chosen_trial(result)):
        yield f"{chosen.estimated_cost:.2f}x", f"estimated time against {plain_label(plan.target)}"
    yield count(len(plan.fp32_nodes), "layer"), "kept in FP32"
    yield count(len(plan.exponents), "tensor"), "scaled by a power of two"
    if result.int8:
        yield work_text(result.int8.share), "of the multiply-adds in INT8"
    if result.dla:
        yield (
            work_text(result.dla.share),
            "on DLA" + ("" if result.dla.confirmed else ", predicted"),
        )
