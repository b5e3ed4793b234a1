"""Build the report's tables from a result. Their cells are plain text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import starmap

from precfix.output.report.ladder import ladder_columns
from precfix.output.report.words import (
    count,
    error_text,
    rounded_text,
    share_text,
    work_text,
)
from precfix.results import (
    Accuracy,
    DlaUse,
    ErrorSource,
    Fault,
    Int8Use,
    LabelScore,
    OutputErrors,
    Result,
    TensorProfile,
    Trial,
)
from precfix.targets.precision import Precision

_WIDEST_NAMES = 56
_MOST_STEPS = 8
_LEAST_GROWTH = 2.0
_ROUNDING = 2.0**-10  # an error this small is ordinary FP16 rounding
_ENVIRONMENT_LABELS = {
    "module": "TensorRT module",
    "version": "TensorRT version",
    "builds": "Builds engines",
    "runs": "Runs engines",
    "obstacle": "Why no engine runs",
}
_ACRONYMS = ("gpu", "cuda", "dla")


@dataclass(frozen=True)
class Row:
    """A table's row. A cell is text, or a tuple of names. `mark` is a class in the style sheet."""

    cells: tuple[str | tuple[str, ...], ...]
    mark: str = ""


@dataclass(frozen=True)
class Table:
    """A table. A heading that ends in `#` marks a column of numbers, and `@` one of names."""

    headings: tuple[str, ...]
    rows: tuple[Row, ...]

    @property
    def columns(self) -> list[tuple[str, str]]:
        kinds = {"#": "figure", "@": "name"}
        return [(heading.rstrip("#@"), kinds.get(heading[-1], "")) for heading in self.headings]

    def width(self, column: int) -> int:
        """Return the width, in characters, at which few of the names in a column wrap."""
        cells = (row.cells[column] for row in self.rows)
        longest = max(len(cell if isinstance(cell, str) else "".join(cell[:1])) for cell in cells)
        return min(longest, _WIDEST_NAMES // sum(name.endswith("@") for name in self.headings))


def table(headings: str, rows: Iterable[Row]) -> Table:
    """Make a table from headings that are separated by `|`, and leave out its empty columns."""
    names, found = headings.split("|"), tuple(rows)
    used = [i for i in range(len(names)) if any(row.cells[i] for row in found)]
    if len(used) < len(names):
        found = tuple(Row(tuple(row.cells[i] for i in used), row.mark) for row in found)
    return Table(tuple(names[i] for i in used), found)


def faults(found: Sequence[Fault]) -> Table:
    rows = (
        Row((f.node, f.op, f.cause, f"{f.peak:.3g}", share_text(f.share), f.detail)) for f in found
    )
    return table("Layer@|Operator|Cause|Peak#|Share#|What happens", rows)


def tensors(profiles: Sequence[TensorProfile], largest: float) -> Table:
    def row(position: int, t: TensorProfile) -> Row:
        stored = t.stored_as.upper() + (f" / 2^{t.exponent}" if t.exponent else "")
        sizes = (f"{size:.3g}" for size in (t.finest, t.peak, t.peak * 2.0**-t.exponent))
        errors = f"{t.error_before:.1e}", f"{t.error_after:.1e}"
        cells = str(position), t.node, t.name, t.op, stored, *sizes, *errors
        return Row(cells, "bad" if t.peak > largest else "")

    return table(
        "No.#|Layer@|Tensor@|Operator|Stored as|Smallest#|Peak#|Stored peak#"
        "|Error before#|Error after#",
        (row(position, tensor) for position, tensor in enumerate(profiles, 1)),
    )


def error_steps(profiles: Sequence[TensorProfile], onset: int | None) -> Table:
    """List the tensors at which plain conversion's error grows most, in graph order."""
    worst, steps = 0.0, []
    for index, tensor in enumerate(profiles):
        growth = tensor.error_before / max(worst, _ROUNDING)
        if growth >= _LEAST_GROWTH or index == onset:
            steps.append((math.inf if index == onset else growth, index, worst))
        worst = max(worst, tensor.error_before)
    rows = []
    for _, index, earlier in sorted(sorted(steps)[-_MOST_STEPS:], key=lambda step: step[1]):
        t = profiles[index]
        errors = (f"{error:.1e}" for error in (earlier, t.error_before, t.error_after))
        rows.append(Row((str(index + 1), t.node, t.op, *errors), "bad" if index == onset else ""))
    return table("No.#|Layer@|Operator|Worst until then#|Error here#|After the repair#", rows)


def outputs(accuracy: Accuracy | None) -> Table:
    def row(name: str, found: OutputErrors) -> Row:
        errors = ("" if error is None else f"{error:.1e}" for error in (found.median, found.worst))
        return Row((name, str(found.failed), *errors), "bad" if found.failed else "")

    rows = starmap(row, accuracy.outputs.items() if accuracy else ())
    return table("Output@|Failing samples#|Median L2 error#|Worst L2 error#", rows)


def candidates(trials: Sequence[Trial]) -> Table:
    def row(number: int, t: Trial) -> Row:
        state = t.accuracy.failure or "passed"
        if t.accuracy.passed and not t.accuracy.holds and not t.chosen:
            state = "too little margin for new inputs"
        cells = (
            str(number),
            t.label,
            "emulator" if t.backend == "emulator" else "engine",
            f"chosen; {state}" if t.chosen else state,
            error_text(t.accuracy).removeprefix("error "),
            f"{t.latency.median_ms:.3f}" if t.latency else "",
            f"{t.latency.spread_ms:.3f}" if t.latency else "",
            f"{t.estimated_cost:.2f}x",
            str(t.fp32_nodes),
            str(t.inserted_nodes),
            "" if t.build_seconds is None else f"{t.build_seconds:.0f} s",
            "" if t.engine_bytes is None else f"{t.engine_bytes / 2**20:,.1f} MiB",
        )
        return Row(cells, "chosen" if t.chosen else "")

    return table(
        "No.#|Candidate|Checked on|Result|L2 error#|Latency, ms#|Spread, ms#|Estimated cost#"
        "|FP32 layers#|Inserted layers#|Build#|Engine size#",
        (row(number, trial) for number, trial in enumerate(trials, 1)),
    )


def ladder(result: Result) -> Table:
    columns = ladder_columns(result)
    headings = (name + "#" * (name not in ("Source", "File", "Plan")) for name in columns)
    rows = zip(result.ladder, zip(*columns.values(), strict=True), strict=True)
    return Table(tuple(headings), tuple(Row(cells, "chosen" * rung.chosen) for rung, cells in rows))


def classes(score: LabelScore | None) -> Table:
    rows = (Row((name, f"{points:.1f}")) for name, points in (score.classes if score else ()))
    return table("Class|Points lost#", rows)


def error_sources(sources: Sequence[ErrorSource]) -> Table:
    rows = (
        Row((s.node, s.op, rounded_text(s.cause), share_text(s.share), f"{s.left:.0%}"))
        for s in sources
    )
    return table("Layer@|Operator|What is rounded|Share#|Left in the chosen plan#", rows)


def changes(result: Result) -> Table:
    return table("Change|Where@|Reason", (Row(cells) for cells in _changes(result)))


def _changes(result: Result) -> Iterator[tuple[str, str | tuple[str, ...], str]]:
    plan = result.plan
    for rewrite in plan.rewrites:
        yield "Rewritten", rewrite, "the same function, in a form that suits the target"
    if plan.io_dtype:
        yield f"Typed as {plan.io_dtype.upper()}", "float inputs and outputs", "--io-dtype"
    for scale in plan.scales:
        how = f"divided by 2^{scale.exponent}"
        if scale.exponent < 0:
            how = f"multiplied by 2^{-scale.exponent}"
        yield f"{count(len(scale.tensors), 'tensor')} {how}", scale.tensors, scale.reason
    for rescale in plan.rescales:
        what = f"Input {rescale.input} read at a scale of 2^{rescale.exponent}"
        yield what, rescale.node, "the neighbouring scales allow more than one value"
    for edit in plan.constants:
        verb, why = "clamped", f"the {edit.reason} must stay finite in {plan.format.label}"
        if edit.reason == "epsilon":
            verb, why = "raised", "an epsilon that rounds to zero gives NaN on a zero row"
        yield f"Input {edit.input} {verb} to {edit.value:.4g}", edit.node, why
    for kept in plan.fp32_nodes:
        yield f"Kept in {kept.dtype.label}", kept.name, kept.reason
    if summed := tuple(x.name for x in plan.layers if x.dtype is Precision.FP16_FP32_SUM):
        yield "Accumulates in FP32", summed, "an FP16 accumulator is rounded at every step"
    for name in plan.split_products:
        yield "Uses 3xTF32", name, "TensorRT rounds the inputs of FP32 Conv and GEMM layers to TF32"
    if in_int8 := tuple(layer.name for layer in plan.layers if layer.name in plan.int8):
        yield "Quantized to INT8", in_int8, "the plan passes with margin with these layers in INT8"
    if rounded := [w.node for w in plan.weights_in_use if w.input == 1]:
        yield "Weights rounded with compensation", tuple(rounded), "their rounding errors cancel"
    for moved in plan.gpu_nodes:
        yield "Runs on the GPU", moved.name, moved.reason
    for name, reason in result.fixed_nodes.items():
        yield "Type left unchanged", name, reason


def segments(dla: DlaUse, result: Result) -> Table:
    reasons = {moved.name: moved.reason for moved in result.plan.gpu_nodes} | dict(dla.reasons)
    rows = []
    for number, part in enumerate(dla.segments, 1):
        why = "; ".join(dict.fromkeys(reasons[name] for name in part.nodes if name in reasons))
        rows.append(Row((str(number), part.device.upper(), work_text(part.share), part.nodes, why)))
    return table("No.#|Device|Share#|Layers@|Why on the GPU", rows)


def sensitivity(use: Int8Use) -> Table:
    rows = (
        Row(
            (
                each.nodes,
                f"{each.error:.2f}",
                work_text(each.share),
                "INT8" if each.in_int8 else "FP16",
            )
        )
        for each in use.sensitivity
    )
    return table("Layer@|Error/tolerance ratio of this layer alone#|Multiply-adds#|Runs in", rows)


def off_dla(dla: DlaUse) -> Table:
    rows = [
        Row((each.op or "any", str(each.nodes), work_text(each.share), each.reason, each.remedy))
        for each in dla.off_dla
    ]
    return table("Operator|Layers#|Share#|Why on the GPU|What to change", rows)


def bindings(result: Result) -> Table:
    def shape(sizes: Iterable[object] | None) -> str:
        return "" if sizes is None else f"[{', '.join(map(str, sizes))}]"

    rows = []
    for side, found in (("input", result.inputs), ("output", result.outputs)):
        for b in found:
            bounds = (result.shapes.get(key, {}).get(b.name) for key in ("min", "opt", "max"))
            size = "" if b.bytes is None else f"{b.bytes:,}"
            rows.append(Row((b.name, side, b.type, shape(b.shape), *map(shape, bounds), size)))
    return table("Name@|Direction|Type|Shape|Min|Opt|Max|Bytes#", rows)


def environment(result: Result) -> Iterator[tuple[str, str]]:
    for field in fields(result.environment):
        value = getattr(result.environment, field.name)
        unprobed = field.name in ("gpu_present", "dla_cores") and not result.environment.machine
        if value is None or value in ("", ()) or unprobed:
            continue
        words = (word.upper() if word in _ACRONYMS else word for word in field.name.split("_"))
        label = _ENVIRONMENT_LABELS.get(field.name) or " ".join(words)
        if isinstance(value, bool):
            value = "yes" if value else "no"
        elif isinstance(value, tuple | list):
            value = ", ".join(map(str, value))
        yield label[0].upper() + label[1:], str(value)
