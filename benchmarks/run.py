"""The whole benchmark: python -m benchmarks.run [NAME...]

Each model has two results, each timed beside its own plain FP16: precfix's, and that of the others,
which are the peers and the single rewrites. Every step skips what is finished, so it can be run in
slices, and the export and the peers' conversions can be done beforehand on a machine with no GPU.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from benchmarks.measure import shape_flags, side_by_side, timed_repair
from benchmarks.registry import MODELS, OTHERS, RESULTS, select

# Also repaired without scaling, to show what scaling is worth.
_PINS_TOO = ("t5-small-1x32",)


def _precfix(name: str) -> dict[str, Any]:
    folder = MODELS[name].folder
    flags = ["--backend", "tensorrt", "--parallel-builds", "3", "--time-budget", "6m"]
    for key, shapes in shape_flags(folder).items():
        listed = ",".join(f"{k}:{'x'.join(map(str, sizes))}" for k, sizes in shapes.items())
        flags += [f"--{key.replace('_', '-')}", listed]
    runs = {"precfix": flags}
    if name in _PINS_TOO:
        runs["precfix-pins"] = [*flags, "--strategies", "constants,pin"]
    tools = {tool: timed_repair(folder, folder / tool, *given) for tool, given in runs.items()}
    files = {tool: folder / tool / "model.onnx" for tool in tools if tools[tool]["status"] == "ok"}
    return {"tools": tools, **side_by_side(folder, files)}


def _others(name: str) -> dict[str, Any]:
    tools, files = {}, {}
    for path in sorted(MODELS[name].peers.glob("*.json")):
        tools[path.stem] = record = json.loads(path.read_text())
        if record["status"] == "ok":
            files[path.stem] = path.with_name(f"{record.get('same_as', path.stem)}.onnx")
    return {"tools": tools, **side_by_side(MODELS[name].folder, files, rewrites=True)}


_PARTS = {RESULTS: _precfix, OTHERS: _others}


def _missing(name: str) -> list[Path]:
    return [folder for folder in _PARTS if not (folder / f"{name}.json").exists()]


def _run(name: str, jobs: int) -> None:
    for folder in _missing(name):
        record = {"model": name, "models_at_once": jobs, **_PARTS[folder](name)}
        (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    print(name, "done", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--prepared", action="store_true", help="models and peers exist already")
    parser.add_argument("--jobs", type=int, default=1, help="models at once; timings still queue")
    arguments = parser.parse_args()
    chosen = (model.name for model in select(parser, arguments.names))
    names = [name for name in chosen if _missing(name)]
    os.environ.setdefault("PRECFIX_THREADS", str(max(2, (os.cpu_count() or 1) // arguments.jobs)))
    steps = {"export": names, "peers": [name for name in names if OTHERS in _missing(name)]}
    for step, waiting in steps.items():
        if waiting and not arguments.prepared:
            subprocess.run([sys.executable, "-m", f"benchmarks.{step}", *waiting], check=True)
    OTHERS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for finished in [pool.submit(_run, name, arguments.jobs) for name in names]:
            finished.result()
    print("python -m benchmarks.tables writes the results into the docs")


if __name__ == "__main__":
    main()
