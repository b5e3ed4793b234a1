"""Write the results into the docs: python -m benchmarks.tables"""

import json
import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.int8.cases import CASES
from benchmarks.registry import FOR_DLA, FOR_SEARCH_TIME, RESULTS
from benchmarks.transfer import ROWS, Row
from precfix.output.report.words import work_text

ROOT = Path(__file__).resolve().parent.parent
Record = dict[str, Any]
_NOT_RUN = "not run"
_INT8_TOOLS = {
    "entropy": "TensorRT's entropy calibrator",
    "minmax": "TensorRT's min-max calibrator",
    "modelopt": "ModelOpt",
    "onnxruntime": "ONNX Runtime",
    "nncf": "NNCF",
    "precfix": "precfix",
}


def _read(name: str) -> Any:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def _table(header: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [list(header), *([str(cell) for cell in row] for row in rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _error(value: float | None) -> str:
    return "NaN" if value is None else f"{value:.1e}".replace("e-0", "e-").replace("e+00", "")


def _chosen(repair: Record) -> Record:
    return next(rung for rung in repair["ladder"] if rung["chosen"])


def _engine_cell(row: Row, name: str) -> str:
    """Return how many inputs fail, and the latency relative to plain FP16."""
    run = row.read()
    engines = run.get("engines", {})
    if name == "fp32" and _chosen(run["repair"])["label"] == "FP32":
        name = "plan"
    if name not in row.engines:
        return ""
    if not all("median_ms" in engines.get(each, {}) for each in (name, "plain")):
        return _NOT_RUN
    time = engines[name]["median_ms"] / engines["plain"]["median_ms"]
    return f"{engines[name]['failed']} at {time:.2f}x"


def _transfer(*, full: bool) -> str:
    """The README has only the rows in which plain FP16 fails."""
    rows = []
    for row in ROWS.values():
        run = row.read()
        if full or run.get("engines", {}).get("plain", {}).get("failed"):
            label = row.model.label + f", `{row.model.check}`" * bool(row.model.check)
            cells = [_engine_cell(row, name) for name in ("plain", "fp32", "autocast", "plan")]
            search = [run["repair"]["fp32_layers"], round(run["repair"]["seconds"])]
            rows.append([label, row.release.upper(), *cells, *search * full])
    header = ["Model", "TensorRT", "Plain FP16", "FP32", "AutoCast", "precfix"]
    return _table(header + ["FP32 layers", "Search, s"] * full, rows)


def _emulated_errors() -> str:
    def cell(run: Record, name: str) -> str:
        if not (engine := run.get("engines", {}).get(name, {}).get("compared")):
            return _NOT_RUN
        emulated = run["emulated"][name]
        return f"{_error(emulated)}, {_error(engine)}, {emulated / engine:#.3g}".rstrip(".")

    rows = (
        [row.model.label, row.release.upper(), *(cell(row.read(), n) for n in ("plain", "plan"))]
        for row in ROWS.values()
    )
    return _table(["Model", "TensorRT", "Plain FP16", "precfix"], rows)


def _kernels() -> str:
    def cell(found: Record | None) -> str:
        return f"{found['error'] / found['rounded_once']:.1f}" if found else _NOT_RUN

    releases = [_read(f"kernels/{name}") for name in ("8.5", "rtx")]
    rows = ([name, *(cell(each.get(name)) for each in releases)] for name in releases[1])
    return _table(["Operator", "TensorRT 8.5", "TensorRT-RTX 1.4"], rows)


def _int8(*, full: bool) -> str:
    """The README has only TensorRT's default calibrator and precfix, where they were measured."""
    rows = []
    for case, (tool, label) in product(CASES.values(), _INT8_TOOLS.items()):
        run = _read(f"int8/{case.name}/{tool}")
        cells = [case.label, label, "build fails" if "build_error" in run else _NOT_RUN, ""]
        if "score" in run:
            drop = f"{run['reference'] - run['score']:.1f} of {run['reference']:.1f}"
            interval = f" ({run['low']:.1f} to {run['high']:.1f})"
            time = f"{run['time']:.2f}x" if "time" in run else "not timed"
            cells[2:] = drop + interval * full, time
        if full and run:
            share = f"{run['int8_share']:.0%} in INT8" if "int8_share" in run else ""
            rows.append([*cells, run.get("cpu_seconds", ""), run.get("setting", share)])
        elif "time" in run and tool in ("entropy", "precfix"):
            rows.append(cells)
    header = ["Model", "Tool", "Points lost", "Latency"]
    return _table(header + ["Search, s", "Setting"] * full, rows)


def _dla() -> str:
    rows = []
    for name, model in FOR_DLA.items():
        run = _read(f"dla/{name}")
        parts = (run[key] for key in ("as_given", "unrewritten", "precfix"))
        cells = [f"{work_text(part['share'])} in {part['segments']}" for part in parts]
        rows.append([model.label, *cells, run["emulated"]["failed"]])
    return _table(["Model", "As given", "Without rewrites", "precfix", "Inputs that fail"], rows)


def _coverage() -> str:
    runs, rows = _read("cpu/coverage"), []
    for count in sorted({run["samples"] for run in runs}):
        group = [run for run in runs if run["samples"] == count]
        passed = [run for run in group if run["verdict"] == "passed"]
        failed = [run["failed"] / run["tried"] for run in passed]
        rates = f"{fmean(failed):.1%}", f"{max(failed):.1%}"
        cost = f"{fmean(run['cost'] for run in group):.2f}"
        rows.append([count, f"{len(passed)} of {len(group)}", *rates, cost])
    header = "Samples", "Models that pass", "New inputs that fail", "For the worst model", "Cost"
    return _table(header, rows)


def _search_times() -> str:
    keys = "model_mb", "verdict", "fp32_layers", "seconds", "peak_memory_mb"
    rows = (
        [FOR_SEARCH_TIME[name].label, *(run[key] for key in keys)]
        for name, run in _read("cpu/models").items()
    )
    return _table(["Model", "File, MB", "Verdict", "FP32 layers", "Seconds", "Peak MB"], rows)


def _growth() -> str:
    runs = _read("cpu/nodes")
    rows = (("Seconds", "seconds"), ("Peak MB", "peak_memory_mb"))
    return _table(
        ["Layers", *runs], ([label, *(run[key] for run in runs.values())] for label, key in rows)
    )


def _fill(path: Path, parts: dict[str, str]) -> None:
    text = path.read_text(encoding="utf-8")
    for key, content in parts.items():
        marked = rf"(<!-- {key} -->\n).*?(<!-- /{key} -->)"
        text = re.sub(marked, rf"\g<1>{content}\n\g<2>", text, flags=re.DOTALL)
    path.write_text(text, encoding="utf-8")


def main() -> None:
    _fill(ROOT / "README.md", {"headline": _transfer(full=False), "int8": _int8(full=False)})
    parts = {
        "transfer": _transfer(full=True),
        "emulated": _emulated_errors(),
        "int8": _int8(full=True),
        "dla": _dla(),
        "coverage": _coverage(),
        "search-time": _search_times(),
    }
    _fill(ROOT / "docs/benchmarks.md", parts)
    _fill(RESULTS / "README.md", {"kernels": _kernels(), "growth": _growth()})


if __name__ == "__main__":
    main()
