"""Edge models on classic TensorRT: python -m benchmarks.edge --host HOST [NAME...]

HOST is this machine, or one that shares its files; `--host-python` has TensorRT and Polygraphy.
precfix repairs each model under its task check. Polygraphy builds the others with trtexec's flags.
All engines are timed once nothing else runs. A step that is finished is not repeated.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.export import export
from benchmarks.measure import accuracy_record, timed_repair, without_ranges
from benchmarks.registry import EDGE, EDGE_RESULTS, Model, select
from precfix.backends.judge import compare
from precfix.graph.export import save
from precfix.options import Options
from precfix.progress import silent
from precfix.repairs.rewrites import FASTER, applicable
from precfix.workflow.session import Session, open_session

Record = dict[str, Any]
_POLYGRAPHY = "import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())"


@dataclass(frozen=True)
class Bench:
    model: Model
    host: str
    python: str

    @property
    def flags(self) -> list[str]:
        check = ["--check", self.model.check] if self.model.check else []
        return ["--host", self.host, "--host-python", self.python, *check]

    def engine(self, name: str) -> Path:
        return self.model.folder / name / "model.engine"

    def session(self) -> AbstractContextManager[Session]:
        given = {"inputs": self.model.held_out, "check": self.model.check}
        options = Options(host=self.host, host_python=self.python, **given)
        return open_session(self.model.onnx, options, silent)

    def once(self, name: str, step: Any) -> Record:
        """Run `step` in a folder of its own, unless its record is there."""
        record = self.model.folder / f"{name}.json"
        if not record.exists():
            self.engine(name).parent.mkdir(exist_ok=True)
            record.write_text(json.dumps(step(self.engine(name).parent)))
            print(self.model.name, name, record.read_text()[:300], flush=True)
        return dict(json.loads(record.read_text()))

    def repair(self, folder: Path) -> Record:
        # Its own timings decide nothing here, so it need not wait for the other models' builds.
        lock = {"PRECFIX_GPU_LOCK": str(self.model.folder / "gpu")}
        return timed_repair(self.model.folder, folder, *self.flags, env=lock)

    def polygraphy(self, folder: Path, *arguments: object, last: list[str] | None = None) -> Record:
        """The layers that precfix's builds have timed get the same kernels."""
        timings = self.model.folder / "precfix/timing.cache"
        cache = ["--load-timing-cache", timings] if timings.exists() else []
        command = [self.python, "-c", _POLYGRAPHY, *arguments, "--tf32", *cache, *(last or ())]
        started = time.monotonic()
        with (folder / "log.txt").open("w") as log:
            subprocess.run([*map(str, command)], cwd=folder, stdout=log, stderr=log, check=False)
        return {"seconds": round(time.monotonic() - started, 1)}

    def build(self, source: Path, shapes: list[str], flags: list[str], folder: Path) -> Record:
        return self.polygraphy(folder, "convert", source, *shapes, *flags, "-o", "model.engine")

    def bisect(self, source: Path, folder: Path) -> Record:
        """`debug precision`, with `precfix verify` on the repair's samples as its test."""
        lock = {"PRECFIX_GPU_LOCK": str(folder / "gpu")}
        check = ["env", "-i", *(f"{key}={value}" for key, value in (os.environ | lock).items())]
        check += [sys.executable, "-m", "precfix", "verify", str(self.model.onnx)]
        check += ["polygraphy_debug.engine", "--inputs", str(self.model.inputs), *self.flags]
        flags = ["--fp16", "--precision-constraints", "obey", "--mode", "bisect"]
        flags += ["--artifacts", "polygraphy_debug.engine", "--artifacts-dir", "tried"]
        found = self.polygraphy(
            folder, "debug", "precision", source, *flags, last=["--check", *check]
        )
        good = sorted(folder.glob("tried/good/*"), key=os.path.getmtime)
        if good:
            shutil.copyfile(good[-1], folder / "model.engine")
        return found | {"builds": len([*folder.glob("tried/*/*")])}


def _sources(bench: Bench, session: Session) -> tuple[Path, Path | None, tuple[str, ...]]:
    """The model as the parser reads it rightly, and after those rewrites for speed that apply."""
    legal, folder = session.structure.model, bench.model.folder
    plain = save(legal, folder / "legal.onnx")[-1] if session.legalized else bench.model.onnx
    names, faster = applicable(legal, FASTER, session.platform)
    return plain, save(faster, folder / "faster.onnx")[-1] if names else None, names


def _built(bench: Bench, *, bisects: bool) -> Record:
    export(bench.model)
    tools = {"precfix": bench.once("precfix", bench.repair)}
    with bench.session() as session, ThreadPoolExecutor(1) as builder:
        plain, faster, rewrites = _sources(bench, session)
        sizes = session.samples.get(0).items()
        shapes = ["--input-shapes", *(f"{name}:{list(values.shape)}" for name, values in sizes)]
        steps = {"fp16": partial(bench.build, plain, shapes, ["--fp16"])}
        steps["fp32"] = partial(bench.build, plain, shapes, [])
        if faster:
            steps["rewritten"] = partial(bench.build, faster, shapes, ["--fp16"])
        if bisects:
            steps["debug-precision"] = partial(bench.bisect, plain)
        waiting = {name: builder.submit(bench.once, name, step) for name, step in steps.items()}
        without_ranges(session)
        reference, backend = session.reference, session.tensorrt(session.profile())

        def check(name: str, _folder: Path) -> Record:
            run = partial(backend.run, backend.adopt(bench.engine(name)), session.samples)
            everything = range(len(session.samples))
            return accuracy_record(compare(reference, reference.comparison(), everything, run, 1))

        engines = {}
        for name in ("precfix", *steps):
            tools |= {name: waiting[name].result()} if name in waiting else {}
            if bench.engine(name).exists():
                engines[name] = bench.once(f"{name}-checked", partial(check, name))
        found = {"held_out": len(session.samples), "environment": asdict(session.environment)}
    return {"tools": tools, "engines": engines, "rewrites": rewrites, **found}


def _timed(bench: Bench, record: Record) -> None:
    with bench.session() as session:
        backend, rows = session.tensorrt(session.profile()), record["engines"]
        engines = [backend.adopt(bench.engine(name)) for name in rows]
        latencies = backend.time_engines(engines, session.samples.get(0))
    for name, latency in zip(rows, latencies, strict=True):
        rows[name] |= asdict(latency)
    EDGE_RESULTS.mkdir(exist_ok=True)
    (EDGE_RESULTS / f"{bench.model.name}.json").write_text(json.dumps(record, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(EDGE)}")
    parser.add_argument("--host", required=True)
    parser.add_argument("--host-python", default="python3")
    parser.add_argument("--jobs", type=int, default=1, help="models at once")
    parser.add_argument("--bisect", action="append", default=[], metavar="NAME")
    given = parser.parse_args()
    benches = [Bench(m, given.host, given.host_python) for m in select(parser, given.names, EDGE)]
    os.environ.setdefault("PRECFIX_THREADS", str(max(2, (os.cpu_count() or 1) // given.jobs)))
    with ThreadPoolExecutor(given.jobs) as pool:
        records = [pool.submit(_built, b, bisects=b.model.name in given.bisect) for b in benches]
    for bench, record in zip(benches, records, strict=True):
        if error := record.exception():
            print(bench.model.name, "failed:", repr(error))
        else:
            _timed(bench, record.result() | {"models_at_once": given.jobs})


if __name__ == "__main__":
    main()
