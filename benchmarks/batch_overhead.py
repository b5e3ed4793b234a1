"""Measure what `precfix batch` adds to each of many small repairs.

    python -m benchmarks.batch_overhead [--count 100] [--dask]

The same repairs run first as a plain loop over `precfix.repair` in a warm process. A batch's
overhead is its whole wall time, with start-up and summaries, less that loop's. Jobs run one at a
time, and every run starts with an empty cache.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

import precfix

_MODEL = """<ir_version: 10, opset_import: ["": 17]>
overflow (float[4,32] x) => (float[4,32] y) { h = MatMul(x, up)  r = Relu(h)  y = MatMul(r, down) }
"""


def write_jobs(folder: Path, count: int) -> list[Path]:
    """Write models that differ in their weights and all overflow, with samples and a job file."""
    rng, models = np.random.default_rng(0), [folder / f"m{i}.onnx" for i in range(count)]
    (folder / "inputs").mkdir()
    for index in range(8):
        np.savez(folder / "inputs" / f"{index}.npz", x=rng.uniform(0, 255, (4, 32)).astype("f4"))
    for path in models:
        model = onnx.parser.parse_model(_MODEL)
        for name, gain in (("up", 200), ("down", 1e-3)):
            weight = (rng.normal(size=(32, 32)) * gain).astype("f4")
            model.graph.initializer.append(numpy_helper.from_array(weight, name))
        onnx.save(model, path)
    defaults = {"inputs": "inputs", "backend": "emulator", "no_engine": True}
    jobs = [{"model": path.name} for path in models]
    (folder / "jobs.yaml").write_text(json.dumps({"defaults": defaults, "jobs": jobs}))
    return models


def time_loop(folder: Path, models: list[Path]) -> float:
    def repair(model: Path, run: str) -> None:
        places = {"output": folder / run / model.stem, "cache": folder / run / "cache"}
        precfix.repair(model, folder / "inputs", backend="emulator", no_engine=True, **places)

    repair(models[0], "warm-up")
    started = time.perf_counter()
    for model in models:
        repair(model, "loop")
    return time.perf_counter() - started


def time_batch(folder: Path, run: str, *flags: str) -> tuple[float, float]:
    """The command's wall time, and the part of it that was spent inside repairs."""
    command = [sys.executable, "-m", "precfix", "batch", folder / "jobs.yaml", "--json", "--quiet"]
    environment = {**os.environ, "PRECFIX_CACHE": str(folder / run / "cache")}
    started = time.perf_counter()
    printed = subprocess.check_output([*command, "--output", folder / run, *flags], env=environment)
    seconds = time.perf_counter() - started
    outcomes = (job["outcome"] for job in json.loads(printed)["jobs"])
    return seconds, sum(outcome["seconds"] for outcome in outcomes if not outcome["reused"])


def time_on_dask(folder: Path) -> tuple[float, float]:
    from distributed import LocalCluster

    with LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        env={"PRECFIX_CACHE": str(folder / "dask" / "cache")},
    ) as cluster:
        return time_batch(folder, "dask", "--scheduler", cluster.scheduler_address)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=100, help="how many jobs")
    parser.add_argument("--dask", action="store_true", help="also use a cluster of one worker")
    arguments = parser.parse_args()
    count, load = arguments.count, os.getloadavg()[0]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        loop = time_loop(folder, write_jobs(folder, count))
        runs = {"batch": time_batch(folder, "local")}
        if arguments.dask:
            runs["batch on Dask"] = time_on_dask(folder)
        runs["batch again, all unchanged"] = time_batch(folder, "local")
    print(f"{count} jobs, {os.cpu_count()} cores, load {load:.1f} to {os.getloadavg()[0]:.1f}\n")
    print("| Run | Wall time | Over the loop, per job | Outside the repairs, per job |")
    print(f"|---|---|---|---|\n| loop over `precfix.repair` | {loop:.1f} s | | |")
    for label, (seconds, inside) in runs.items():
        over = f"{1000 * (seconds - loop) / count:.0f} ms" if inside else ""
        print(
            f"| {label} | {seconds:.1f} s | {over} | {1000 * (seconds - inside) / count:.0f} ms |"
        )


if __name__ == "__main__":
    main()
