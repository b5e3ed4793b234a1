"""Choose and order the lines of the summary that ends `repair`, `apply` and `verify`.

A `brief` summary says whether the result passed, what was wrong, what the fix is and costs, and
what to run next. It adds only what the user must not miss. The full one has every detail.
"""

import math
import shlex
from collections.abc import Iterator

from precfix.output.report import deployment
from precfix.output.report.cause import cause_and_baseline, source_text
from precfix.output.report.evidence import covered_text, evidence_lines
from precfix.output.report.fix import cost_text, fix_text
from precfix.output.report.invocation import Invocation
from precfix.output.report.ladder import ladder_lines, offers_a_choice
from precfix.output.report.measure import is_task_check
from precfix.output.report.next_step import after_check, after_result
from precfix.output.report.verdict import verdict_text
from precfix.output.report.words import Line, binding_text, count, ratio_text
from precfix.results import Binding, Check, Result, TaskHint, Verification

_MOST_SOURCES = 2


def summary(result: Result, typed: Invocation | None = None, *, brief: bool = False) -> list[Line]:
    """Summarize `repair` or `apply`. The next step is given only for a command that was `typed`."""
    lines = list(_main_lines(result, brief=brief))
    if not brief:
        lines += _details(result)
    if typed:
        lines += after_result(result, typed)
    if offers_a_choice(result) if brief else result.ladder:
        lines += ladder_lines(result, brief=brief)
    return lines


def _main_lines(result: Result, *, brief: bool) -> Iterator[Line]:
    checked, hint = result.verification, result.task_hint
    yield "Verdict", verdict_text(checked)
    if result.diagnosis:
        yield "Cause", cause_and_baseline(result, result.diagnosis)
    yield "Fix", fix_text(result)
    if cost := cost_text(result):
        yield "Cost", cost
    if result.int8:
        yield "INT8", deployment.int8_text(result.int8)
    if result.dla:
        yield "DLA", deployment.dla_text(result.dla)
    if result.assumed:
        yield "Assumed", result.assumed
    if hint and (hint.accuracy.holds or not brief):
        yield "Task", _task_hint(hint)
    # Without real samples, the ranges that are covered are all that the run has shown.
    if (covered := covered_text(checked)) and (checked.input_ranges or not brief):
        yield "Covers", covered
    if engine := deployment.engine_caveat(result) if brief else deployment.engine_text(result):
        yield "Engine", engine


def _task_hint(hint: TaskHint) -> str:
    found, kind = hint.accuracy, "" if hint.measured else "an estimated "
    outcome = f"fails: {found.failure}"
    if found.passed:
        state = "passes" if found.holds else "has too little margin"
        outcome = f"{state}, at {ratio_text(found.bound)} of that check's limit"
    return (
        f"meeting the default check takes {kind}{hint.cost:.2f}x the time of the plan with no FP32 "
        f"fallback. With --check {shlex.quote(hint.check)}, that plan {outcome}"
    )


def _details(result: Result) -> Iterator[Line]:
    if result.error_sources and result.diagnosis and result.diagnosis.rounding:
        yield "Error", "; ".join(map(source_text, result.error_sources[:_MOST_SOURCES]))
    if result.dla:
        yield from deployment.off_dla_lines(result.dla.off_dla)
    if result.platform.is_classic:
        yield "For", deployment.platform_text(result)
    if result.engine_types:
        yield "Ran", deployment.engine_types_text(result, result.engine_types)
    yield from _timing(result.verification)
    yield from evidence_lines(result.verification, result.environment)
    yield "Bindings", " -> ".join(map(deployment.bindings_text, (result.inputs, result.outputs)))
    if result.files:
        names = ", ".join(path.name for path in result.files)
        took = f"{result.seconds:.0f} s, {count(result.builds, 'engine build')}"
        yield "Wrote", f"{result.files[0].parent}: {names} ({took})"


def _timing(checked: Verification) -> Iterator[Line]:
    if latency := checked.latency:
        spread = f"an interquartile range of {latency.spread_ms:.3f} ms"
        yield "Timing", f"a median of {latency.median_ms:.3f} ms, with {spread}"


def check_summary(
    check: Check, typed: Invocation | None = None, *, brief: bool = False
) -> list[Line]:
    """Summarize `verify`. The next step is given only for a command that was `typed`."""
    checked, observed = check.verification, check.observed
    lines = [("Verdict", verdict_text(checked))]
    if observed and not observed.passed:
        lines = [("Verdict", f"FAILED (your program): {observed.failure}")]
        lines.append(("Candidate", verdict_text(checked)))
    elif observed:
        lines.append(("Observed", "your program's outputs pass the same check"))
    lines += [("Cause", finding) for finding in check.findings]
    if checked.latency:
        lines.append(("Cost", f"measured {checked.latency.median_ms:.3f} ms"))
    if check.assumed:
        lines.append(("Assumed", check.assumed))
    if check.from_plan:
        lines.append(("Plan", f"took {' '.join(check.from_plan)} from {check.plan_file}"))
    if not brief:
        lines += (*_timing(checked), *evidence_lines(checked, check.environment))
        if observed and observed.passed and observed.error is not None:
            lines.append(("Program", f"its outputs have an L2 error of {observed.error:.1e}"))
    lines += _binding_lines(check, brief=brief)
    return [*lines, *after_check(check, typed)] if typed else lines


def _binding_lines(check: Check, *, brief: bool) -> Iterator[Line]:
    """Yield the bindings. In brief, only outputs that fail, unless the user's program is wrong."""
    checked, wants_all = check.verification, bool(check.findings) or not brief
    errors = checked.accuracy.outputs if checked.accuracy else {}
    if wants_all:
        yield from (("Input", binding_text(binding)) for binding in check.inputs)
    for binding in check.outputs:
        if wants_all or (binding.name in errors and errors[binding.name].failed):
            yield "Output", _output_text(checked, binding, brief=brief)


def _output_text(checked: Verification, binding: Binding, *, brief: bool) -> str:
    text, accuracy = binding_text(binding), checked.accuracy
    if not accuracy or not (found := accuracy.outputs.get(binding.name)):
        return text
    if brief and not found.failed:
        return text
    text += f": fails on {found.failed} of {count(accuracy.samples, 'sample')}"
    if found.median in (None, math.inf) or (brief and is_task_check(checked)):
        return text
    return f"{text}; median error {found.median:.1e}, worst {found.worst:.1e}"
