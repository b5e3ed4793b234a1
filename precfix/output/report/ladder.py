"""Show the ladder of plans as a table, so that the user can trade accuracy for time."""

import math
from collections.abc import Iterator
from dataclasses import replace

from precfix.output.report.fix import slowdown
from precfix.output.report.measure import deciding_ratio, is_task_check, limit_name, ratio_name
from precfix.output.report.words import Line, Verbatim, rate_text, ratio_text
from precfix.results import ListedRung, Result, Verification
from precfix.targets.formats import FP32_LABEL

# One plan is clearly slower than another if it takes more than this many times as long.
_CLEARLY_SLOWER = 1.1


def offers_a_choice(result: Result) -> bool:
    """Whether a clearly faster rung was rejected, or the chosen one has a real cost."""
    chosen = next((rung for rung in result.ladder if rung.chosen), None)
    if not chosen or len(result.ladder) < 2 or result.verification.verdict == "failed":
        return False
    fastest = min(rung.time for rung in result.ladder)
    return chosen.time > _CLEARLY_SLOWER * fastest or slowdown(result) > _CLEARLY_SLOWER


def ladder_columns(result: Result, *, brief: bool = False) -> dict[str, list[str]]:
    """Return the cells of the table by their heading. Columns with no data are left out."""
    rungs = [_as_verified(rung, result) if rung.chosen else rung for rung in result.ladder]
    rows = [dict(_cells(rung, result, brief=brief)) for rung in rungs]
    headings = dict.fromkeys(key for row in sorted(rows, key=len, reverse=True) for key in row)
    return {heading: [row.get(heading, "") for row in rows] for heading in headings}


def _as_verified(rung: ListedRung, result: Result) -> ListedRung:
    """Give the chosen rung the verdict's figures, since the search may have used fewer samples."""
    checked = result.verification
    if not (accuracy := checked.accuracy):
        return rung
    rate = None if rung.failure_rate is None else accuracy.failure_rate
    ratio = deciding_ratio(checked, accuracy)
    return replace(rung, error=accuracy.error, ratio=ratio, failure_rate=rate, score=accuracy.score)


def _cells(rung: ListedRung, result: Result, *, brief: bool) -> Iterator[tuple[str, str]]:
    checked = result.verification
    if not result.dla:  # DLA's speed cannot be estimated
        has_baseline = any(each.latency for each in result.ladder if each.label == FP32_LABEL)
        yield "Time vs FP32", f"{'' if rung.latency and has_baseline else 'est. '}{rung.time:.2f}x"
    if rung.latency and (result.dla or not brief):
        yield "Latency", f"{rung.latency.median_ms:.3f} ms"
    if score := rung.score:
        yield f"{score.name} drop", f"{round(score.drop, 1) + 0:.1f}"
        yield "Images", str(score.pictures)
        if not brief:
            yield score.name, f"{score.score:.1f}"
            yield "95% interval of the drop", f"{score.low:.1f} to {score.high:.1f}"
    if rung.ratio is not None and not checked.by_labels:
        yield "Error", "NaN or Inf" if rung.error == math.inf else ratio_text(rung.ratio)
    if rung.failure_rate is not None:
        # With no error at all, the rate only reflects the number of samples.
        is_exact = rung.backend and rung.ratio == 0
        yield "Est. failures", "none seen" if is_exact else rate_text(rung.failure_rate)
    if rung.error is not None and not brief:
        yield "L2 error" + " (for information)" * is_task_check(checked), f"{rung.error:.1e}"
    not_run = "on the CPU" if rung.score else "not run" if rung.error is None else "predicted"
    yield "Source", {None: not_run, "emulator": "emulated"}.get(rung.backend, "engine")
    if rung.file:
        yield "File", rung.file
    if not brief:
        yield "Plan", rung.label


def ladder_legend(checked: Verification) -> str:
    """Explain the table's measure of accuracy."""
    if checked.by_labels:
        return "The drop is in points."
    return f"Error is the {ratio_name(checked)} as a share of {limit_name(checked)}."


def ladder_lines(result: Result, *, brief: bool) -> Iterator[Line]:
    columns = [[heading, *cells] for heading, cells in ladder_columns(result, brief=brief).items()]
    columns.append(["", *(_mark(rung, brief=brief) for rung in result.ladder)])
    aligned = ([cell.ljust(max(map(len, column))) for cell in column] for column in columns)
    legend = ladder_legend(result.verification)
    yield "Ladder", f"to use another plan, give its file to `precfix apply`. {legend}"
    for number, cells in enumerate(zip(*aligned, strict=True)):
        yield f"Rung {number}" if number else "", Verbatim("  ".join(cells).rstrip())


def _mark(rung: ListedRung, *, brief: bool) -> str:
    """Mark the chosen rung, and the FP32 baseline where the table does not name the plans."""
    if rung.chosen:
        return "CHOSEN"
    return FP32_LABEL if brief and rung.label == FP32_LABEL else ""
