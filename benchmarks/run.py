"""The whole benchmark: python -m benchmarks.run [NAME...]

Every step skips what is finished, so it can be run in slices, and the export and the peers'
conversions can be done beforehand on a machine with no GPU.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.measure import shape_flags, side_by_side, timed_repair
from benchmarks.registry import MODELS, RESULTS, select

# Also repaired without scaling, to show what scaling is worth.
_PINS_TOO = ("t5-small-1x32", "t5-small-16x128")


def _contend(name: str) -> dict[str, Any]:
    folder = MODELS[name].folder
    flags = ["--backend", "tensorrt", "--parallel-builds", "3", "--time-budget", "10m"]
    for key, shapes in shape_flags(folder).items():
        listed = ",".join(f"{k}:{'x'.join(map(str, sizes))}" for k, sizes in shapes.items())
        flags += [f"--{key.replace('_', '-')}", listed]
    runs = {"precfix": flags}
    if name in _PINS_TOO:
        runs["precfix-pins"] = [*flags, "--strategies", "constants,pin"]
    tools = {tool: timed_repair(folder, folder / tool, *given) for tool, given in runs.items()}
    files = {tool: folder / tool / "model.onnx" for tool in tools if tools[tool]["status"] == "ok"}
    for path in sorted(MODELS[name].peers.glob("*.json")):
        tools[path.stem] = record = json.loads(path.read_text())
        if record["status"] == "ok":
            files[path.stem] = path.with_name(f"{record.get('same_as', path.stem)}.onnx")
    return {"tools": tools, **side_by_side(folder, files)}


def _run(name: str, jobs: int) -> None:
    record = {"model": name, "models_at_once": jobs, **_contend(name)}
    (RESULTS / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    print(name, "done", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(MODELS)}")
    parser.add_argument("--prepared", action="store_true", help="models and peers exist already")
    parser.add_argument("--jobs", type=int, default=1, help="models at once; timings still queue")
    arguments = parser.parse_args()
    chosen = (model.name for model in select(parser, arguments.names))
    names = [name for name in chosen if not (RESULTS / f"{name}.json").exists()]
    os.environ.setdefault("PRECFIX_THREADS", str(max(2, (os.cpu_count() or 1) // arguments.jobs)))
    for step in ("export", "peers") if names and not arguments.prepared else ():
        subprocess.run([sys.executable, "-m", f"benchmarks.{step}", *names], check=True)
    RESULTS.mkdir(exist_ok=True)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for finished in [pool.submit(_run, name, arguments.jobs) for name in names]:
            finished.result()
    print("python -m benchmarks.tables writes the results into the docs")


if __name__ == "__main__":
    main()
