"""Write the results into the docs: python -m benchmarks.tables"""

import json
import math
import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.int8.cases import CASES
from benchmarks.registry import EDGE, FOR_DLA, MODELS, OTHERS, RESULTS
from benchmarks.transfer import ROWS
from precfix.output.report.words import work_text
from precfix.repairs.rewrites import REWRITES

ROOT = Path(__file__).resolve().parent.parent

Record = dict[str, Any]


def _table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _ratio(record: Record, tool: str) -> float:
    return float(record["engines"][tool]["ratio"])


def _record(name: str) -> Record:
    """Both results of a model, each engine relative to the plain FP16 that was timed beside it."""
    merged: Record = {"tools": {}, "engines": {}}
    for part in (_read(f"{OTHERS.name}/{name}"), _read(name)):
        plain = part["engines"]["fp16"]["median_ms"]
        merged["tools"] |= part["tools"]
        for tool, engine in part["engines"].items():
            ratio = engine.get("median_ms", math.nan) / plain
            merged["engines"][tool] = engine | {"ratio": ratio, "tried": part["held_out"]}
    return merged


def _tuned(record: Record) -> str:
    """AutoCast's fastest setting that passes, or else the one that is least wrong."""
    engines = {k: v for k, v in record["engines"].items() if k.startswith("autocast")}
    passing = [name for name, engine in engines.items() if engine.get("passed")]
    if passing:
        return min(passing, key=lambda name: engines[name]["median_ms"])
    return min(engines, key=lambda name: engines[name].get("error") or float("inf"))


def _cell(record: Record, tool: str) -> str:
    engine = record["engines"].get(tool)
    if engine is None or engine["status"] != "ok":
        return "timed out" if record["tools"][tool]["status"] == "timeout" else "no model"
    text = f"{_ratio(record, tool):.2f}, {_error(engine)}"
    if engine["passed"]:
        return text
    some = 0 < (engine.get("failed") or 0) < engine["tried"]
    return f"{text} ✗" + (f" on {engine['failed']}" if some else "")


def _accuracy(records: dict[str, Record]) -> str:
    header = ["Model", "Plain FP16", "FP32", "AutoCast", "AutoCast, tuned"]
    header += ["onnxconverter-common", "precfix"]
    rows = []
    for name, record in records.items():
        tools = ["fp16", "fp32", "autocast", _tuned(record), "onnxconverter"]
        cells = [_cell(record, tool) for tool in tools]
        rows.append([MODELS[name].label, *cells, f"**{_cell(record, 'precfix')}**"])
    return _table(header, rows)


def _effort(records: dict[str, Record]) -> str:
    header = ["Model", "Plain FP16, ms", "FP32 nodes: AutoCast, tuned, precfix"]
    header += ["Engine MB: AutoCast, precfix", "Builds", "Seconds", "Peak MB"]
    rows = []
    for name, record in records.items():
        engines, run = record["engines"], record["tools"]["precfix"]
        nodes = (engines[tool]["fp32_nodes"] for tool in ("autocast", _tuned(record), "precfix"))
        sizes = (engines[tool]["engine_bytes"] >> 20 for tool in ("autocast", "precfix"))
        rows.append(
            [MODELS[name].label, f"{engines['fp16']['median_ms']:.3f}"]
            + [", ".join(map(str, values)) for values in (nodes, sizes)]
            + [run["builds"], round(run["seconds"]), run["peak_memory_mb"]]
        )
    return _table(header, rows)


def _pins(records: dict[str, Record]) -> str:
    rows = [
        [
            MODELS[name].label,
            engine["fp32_nodes"],
            engine["fp32_matmuls"],
            *(_cell(record, tool) for tool in ("precfix-pins", "precfix-pins-bf16")),
        ]
        for name, record in records.items()
        if (engine := record["engines"].get("precfix-pins"))
    ]
    header = "Model", "FP32 nodes", "FP32 MatMuls, of 72", "Latency, error", "With BF16 for FP32"
    return _table(header, rows)


def _rewrites(records: dict[str, Record]) -> str:
    def cell(record: Record, rewrite: str) -> str:
        if f"rewrite:{rewrite}" not in record["engines"]:
            return ""
        text = f"{_ratio(record, f'rewrite:{rewrite}'):.2f}"
        return f"**{text}**" if rewrite in record["tools"]["precfix"]["rewrites"] else text

    met = [name for name in REWRITES if any(cell(record, name) for record in records.values())]
    rows = ([MODELS[name].label, *(cell(r, each) for each in met)] for name, r in records.items())
    return _table(["Model", *(f"`{name}`" for name in met)], (r for r in rows if any(r[1:])))


def _coverage() -> str:
    runs = json.loads((RESULTS / "cpu" / "coverage.json").read_text())
    rows = []
    for count in sorted({run["samples"] for run in runs}):
        group = [run for run in runs if run["samples"] == count]
        passed = [run for run in group if run["verdict"] == "passed"]
        failed = [run["failed"] / run["tried"] for run in passed]
        shares = (
            fmean(failed),
            max(failed),
            fmean(run["fp32_work"] for run in group),
            fmean(run["fp32_nodes"] for run in group),
            fmean(not run["fp32_nodes"] for run in group),
            fmean(run["failed_with_scales"] / run["tried"] for run in group),
        )
        cost = f"{fmean(run['cost'] for run in group):.2f}"
        rows.append([count, f"{len(passed)} of {len(group)}", *(f"{s:.1%}" for s in shares), cost])
    header = ["Samples", "Models that pass", "New inputs that fail", "For the worst model"]
    header += ["Multiply-adds in FP32", "Nodes in FP32", "Models with none"]
    return _table([*header, "Fail with scales alone", "Cost"], rows)


def _error(engine: Record) -> str:
    error = "NaN" if engine["error"] is None else f"{engine['error']:.1e}".replace("e-0", "e-")
    return error.replace("e+00", "")


def _beside_plain(run: Record, tool: str) -> str:
    """The latency relative to plain FP16, the error, and how many inputs fail."""
    engine = run["engines"][tool]
    text = f"{engine['median_ms'] / run['engines']['fp16']['median_ms']:.2f}, {_error(engine)}"
    return text if engine["passed"] else f"{text} ✗ on {engine['failed']}"


def _edge() -> str:
    rows = []
    for name, model in EDGE.items():
        run, check = _read(f"edge/{name}"), f"`{model.check}`" if model.check else "default"
        cells = [_beside_plain(run, tool) for tool in ("fp16", "fp32", "rewritten")]
        plain = f"{run['engines']['fp16']['median_ms']:.2f}"
        rows.append([model.label, model.shape[0], check, *cells, plain])
    header = ["Model", "Batch", "Check", "Plain FP16", "FP32", "Rewrites alone", "Plain FP16, ms"]
    return _table(header, rows)


def _transfer(*, full: bool) -> str:
    """The README has only the rows of which both engines were measured."""
    rows = []
    for row in ROWS.values():
        run, check = row.read(), f"`{row.model.check}`" if row.model.check else "default"
        ours, plain = (run.get("engines", {}).get(name) for name in ("plan", "plain"))
        failed = [f"{each['failed']}" if each else "not run" for each in (plain, ours)]
        time = f"{ours['median_ms'] / plain['median_ms']:.2f}" if ours and plain else "not run"
        cells = [row.model.label, row.release.upper(), check, *failed, time]
        if full:
            cells.append(next(rung["label"] for rung in run["ladder"] if rung["chosen"]))
            cells.append(round(run["repair"]["seconds"]))
        rows += [cells] * bool(full or (ours and plain))
    header = ["Model", "TensorRT", "Check", "Plain FP16 fails", "precfix fails", "Time"]
    return _table(header + ["Plan", "Search, s"] * full, rows)


def _emulated_errors() -> str:
    rows = []
    for row in ROWS.values():
        run = row.read()
        for name, engine in run.get("engines", {}).items():
            emulated, measured = run["emulated"][name], engine["compared"]
            errors = (_error({"error": each}) for each in (emulated, measured))
            plan = {"plan": "precfix", "plain": "Plain FP16"}.get(name, "The fastest rung")
            rows.append(
                [row.model.label, row.release.upper(), plan, *errors, f"{emulated / measured:.2f}"]
            )
    return _table(["Model", "TensorRT", "Plan", "Emulated", "Engine", "Ratio"], rows)


def _kernels() -> str:
    def cell(found: Record | None) -> str:
        return f"{found['error'] / found['rounded_once']:.1f}" if found else "not run"

    releases = [_read(f"kernels/{name}") for name in ("8.5", "rtx")]
    rows = ([name, *(cell(each.get(name)) for each in releases)] for name in releases[1])
    return _table(["Operator", "TensorRT 8.5", "TensorRT-RTX 1.4"], rows)


def _int8(*, full: bool) -> str:
    """The README has only the engines that were measured."""
    labels = {"entropy": "TensorRT's entropy calibrator", "minmax": "TensorRT's min-max calibrator"}
    labels |= {"modelopt": "ModelOpt", "onnxruntime": "ONNX Runtime", "nncf": "NNCF"}
    rows = []
    for case, (tool, label) in product(CASES.values(), (labels | {"precfix": "precfix"}).items()):
        name = f"int8/{case.name}/{tool}"
        run = _read(name) if (RESULTS / f"{name}.json").exists() else {}
        cells = [case.label, label, "not run", "not run"]
        if "time" in run:
            drop = f"{run['reference'] - run['score']:.1f} of {run['reference']:.1f}"
            interval = f" ({run['low']:.1f} to {run['high']:.1f})"
            cells[2:] = drop + interval * full, f"{run['time']:.2f}"
        if full and run:
            form = f"{run['form']}, {run['int8_share']:.0%} in INT8" if "form" in run else ""
            rows.append([*cells, run.get("cpu_seconds", ""), run.get("setting", form)])
        elif "time" in run:
            rows.append(cells)
    return _table(["Model", "Tool", "Points lost", "Time"] + ["Search, s", "Setting"] * full, rows)


def _dla() -> str:
    rows = []
    for name, model in FOR_DLA.items():
        run = _read(f"dla/{name}")
        parts = (run[key] for key in ("as_given", "unrewritten", "precfix"))
        cells = [f"{work_text(part['share'])} in {part['segments']}" for part in parts]
        checks = (run.get(key) for key in ("emulated", "on_gpu"))
        cells += [f"{_error(each)}, {each['failed']}" if each else "not run" for each in checks]
        rows.append([model.label, f"`{model.check}`", *cells])
    header = ["Model", "Check", "As given", "Unrewritten", "precfix"]
    return _table([*header, "Emulated", "On TensorRT 8.5's GPU"], rows)


def _cpu() -> str:
    rows = []
    for name, run in _read("cpu/models").items():
        peer = run["autocast"]
        allowed = 4 * run["model_mb"] + 1024
        seconds = round(run["seconds"]), round(peer["seconds"])
        rows.append(
            [MODELS[name].label, *seconds, run["peak_memory_mb"], allowed, peer["peak_memory_mb"]]
        )
    header = "Model", "precfix, s", "AutoCast, s", "precfix, MB", "4 x file + 1 GB", "AutoCast, MB"
    return _table(header, rows)


def _growth(part: str, title: str) -> str:
    runs = _read(f"cpu/{part}")
    rows = (("Seconds", "seconds"), ("Peak MB", "peak_memory_mb"))
    return _table(
        [title, *runs], ([label, *(run[key] for run in runs.values())] for label, key in rows)
    )


def _plot(records: dict[str, Record]) -> None:
    figure = Figure(figsize=(8, 5.2), layout="constrained")
    axes = figure.subplots()
    series = {
        "FP32": "#999999",
        "AutoCast": "#e69f00",
        "AutoCast, tuned": "#cc79a7",
        "precfix": "#0072b2",
    }
    for row, record in enumerate(records.values()):
        tools = "fp32", "autocast", _tuned(record), "precfix"
        for step, (tool, (label, colour)) in enumerate(zip(tools, series.items(), strict=True)):
            passed = record["engines"][tool]["passed"]
            style = {"marker": "o" if passed else "x", "label": None if row else label}
            axes.scatter(_ratio(record, tool), row + 0.16 * (step - 1.5), color=colour, **style)
    axes.scatter([], [], color="black", marker="x", label="beyond the tolerance")
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.7, 0.8, 0.9, 1, 1.2, 1.5, 2, 3, 4], map(str, ticks))
    axes.set_xticks([], minor=True)
    axes.set_yticks(range(len(records)), [MODELS[name].label for name in records])
    axes.invert_yaxis()
    axes.set_xlabel("Latency, relative to plain FP16")
    axes.grid(axis="y", alpha=0.25)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, columnspacing=1)
    figure.savefig(ROOT / "docs" / "latency.png", dpi=100)


def _read(name: str) -> Record:
    return dict(json.loads((RESULTS / f"{name}.json").read_text()))


def _fill(path: Path, parts: dict[str, str]) -> None:
    text = path.read_text(encoding="utf-8")
    for key, content in parts.items():
        marked = rf"(<!-- {key} -->\n).*?(<!-- /{key} -->)"
        text = re.sub(marked, rf"\g<1>{content}\n\g<2>", text, flags=re.DOTALL)
    path.write_text(text, encoding="utf-8")


def main() -> None:
    records = {name: _record(name) for name in MODELS if (RESULTS / f"{name}.json").exists()}
    _fill(ROOT / "README.md", {"headline": _transfer(full=False), "int8": _int8(full=False)})
    parts = {
        "transfer": _transfer(full=True),
        "emulated": _emulated_errors(),
        "kernels": _kernels(),
        "edge": _edge(),
        "int8": _int8(full=True),
        "accuracy": _accuracy(records),
        "effort": _effort(records),
        "pins": _pins(records),
        "rewrites": _rewrites(records),
        "coverage": _coverage(),
        "dla": _dla(),
        "cpu": _cpu(),
        "samples": _growth("samples", "Samples"),
        "nodes": _growth("nodes", "Nodes"),
    }
    _fill(ROOT / "docs" / "benchmarks.md", parts)
    _plot(records)


if __name__ == "__main__":
    main()
