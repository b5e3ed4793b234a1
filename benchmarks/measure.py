"""Measure one model's contenders side by side, as engines, on the held-out inputs."""

import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.ablations import single_rewrites, with_bf16_islands
from precfix.backends.base import FixedModel, Subject
from precfix.errors import CandidateError
from precfix.model.graph.model import SHAPE_READERS, Model
from precfix.model.graph.weights import FLOAT
from precfix.model.normalize.load import read_model
from precfix.options import Options
from precfix.progress import silent
from precfix.results import Accuracy
from precfix.samples.shapes import timing_sample
from precfix.search.problem import Problem
from precfix.workflow.session import Session, open_session

_NO_ARITHMETIC = SHAPE_READERS | {"Cast", "Identity"}
_PARALLEL_BUILDS = 4
# A child's peak memory starts at its parent's, so a small process starts it and reports.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def timed_repair(folder: Path, output: Path, *flags: str) -> dict[str, Any]:
    """Run the real command. Peak memory is that of its largest process, the builder included."""
    command = [sys.executable, "-m", "precfix", "repair", str(folder / "model.onnx")]
    command += ["--inputs", str(folder / "inputs"), "--output", str(output), "--quiet", *flags]
    started = time.monotonic()
    launcher = [sys.executable, "-c", _LAUNCHER, *command]
    printed = subprocess.check_output(launcher, text=True)
    status, cpu_seconds, peak_kib = map(float, printed.split())
    if status not in (0, 1):
        return {"status": "failed", "detail": f"exit status {status:g}"}
    report = json.loads((output / "report.json").read_text())
    plan = report["plan"]
    return {
        "status": "ok",
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "peak_memory_mb": int(peak_kib) // 1024,
        "builds": report["builds"],
        "verdict": report["verification"]["verdict"],
        "rewrites": plan["rewrites"],
        "pinned": len(plan["fp32_nodes"]),
        "split_products": len(plan["split_products"]),
        "rounded_weights": bool(plan["rounded_weights"]),
        "int8_share": (report["int8"] or {}).get("share"),
        "bound": (report["verification"]["evidence"] or {}).get("bound"),
        "candidates": [
            {
                "label": trial["label"],
                "error": trial["accuracy"]["error"],
                "median_ms": trial["latency"]["median_ms"],
            }
            for trial in report["candidates"]
            if trial["latency"]
        ],
    }


def shape_flags(folder: Path) -> dict[str, dict[str, tuple[int, ...]]]:
    """For a dynamic model, one profile that covers the held-out inputs too, for all contenders."""
    files = sorted(folder.glob("inputs/*.npz")) + sorted(folder.glob("held_out/*.npz"))
    shapes = [{name: array.shape for name, array in np.load(file).items()} for file in files]
    if all(shape == shapes[0] for shape in shapes):
        return {}
    return {
        key: {
            name: tuple(map(pick, zip(*(s[name] for s in shapes), strict=True)))
            for name in shapes[0]
        }
        for key, pick in (("min_shapes", min), ("opt_shapes", max), ("max_shapes", max))
    }


def _fp32_nodes(model: Model) -> dict[str, int]:
    """Count by the tensors' types, alike for every tool. Work on constants alone is left out."""
    data = model.downstream(model.graph.inputs)
    fp32 = [
        node
        for node in model.nodes.values()
        if node.kind not in _NO_ARITHMETIC
        and data.intersection(node.inputs)
        and FLOAT in (model.dtype(node.inputs[0]), model.dtype(node.outputs[0]))
    ]
    return {"fp32_nodes": len(fp32), "fp32_matmuls": sum(node.op == "MatMul" for node in fp32)}


def without_ranges(session: Session) -> None:
    """Judging needs the outputs alone, so only a few of the samples are traced."""
    session.split = replace(session.split, distinct=session.split.distinct[:8])


def accuracy_record(accuracy: Accuracy) -> dict[str, Any]:
    return {
        "status": "ok" if accuracy.samples else "failed",
        "error": None if accuracy.error == np.inf else accuracy.error,
        "passed": accuracy.passed,
        "failure": accuracy.failure,
        "failed": max((each.failed for each in accuracy.outputs.values()), default=None),
    }


def side_by_side(folder: Path, files: dict[str, Path], rewrites: bool = False) -> dict[str, Any]:
    """`files` are the contenders' ONNX files. The baselines are added, and each rewrite alone."""
    options = Options(inputs=folder / "held_out", backend="tensorrt", **shape_flags(folder))
    with open_session(folder / "model.onnx", options, silent) as session:
        assert session.runs_engines
        without_ranges(session)
        backend, samples = session.tensorrt(session.profile()), session.samples
        comparator, problem = session.comparator(backend), Problem(session.stats, options)
        subjects: dict[str, Subject] = {
            "fp32": problem.fp32.candidate,
            "fp16": problem.plain.candidate,
        }
        subjects |= {name: FixedModel(read_model(path).model) for name, path in files.items()}
        if rewrites:
            subjects |= single_rewrites(session.structure, session.platform)
        if "precfix-pins" in subjects:
            subjects["precfix-pins-bf16"] = with_bf16_islands(subjects["precfix-pins"].model)

        def measure(subject: Subject) -> dict[str, Any]:
            try:
                build = backend.build(subject)
            except CandidateError as error:
                return {"status": "failed", "detail": str(error)}
            accuracy = comparator.check(subject)
            sizes = {"engine_bytes": build.bytes, **_fp32_nodes(subject.model)}
            return accuracy_record(accuracy) | sizes

        distinct = {subject.fingerprint: subject for subject in subjects.values()}
        with ThreadPoolExecutor(_PARALLEL_BUILDS) as pool:
            rows = dict(zip(distinct, pool.map(measure, distinct.values()), strict=True))
        ran = [key for key, row in rows.items() if row["status"] == "ok"]
        latencies = backend.time(
            [distinct[key] for key in ran], samples, timing_sample(samples, options)
        )
        for key, latency in zip(ran, latencies, strict=True):
            rows[key] |= asdict(latency)
        return {
            "held_out": len(samples),
            "environment": asdict(session.environment) | {"onnx": onnx.__version__},
            "engines": {name: rows[subject.fingerprint] for name, subject in subjects.items()},
        }
