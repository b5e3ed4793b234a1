"""Build, check and time one model's contenders on classic TensorRT.

The host is this machine, or one that shares its files, and its Python has TensorRT and Polygraphy.
All engines are timed once nothing else runs. A step that is finished is not repeated.
"""

import argparse
import json
import os
import subprocess
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.export import export
from benchmarks.measure import accuracy_record, timed_repair, without_ranges
from benchmarks.registry import Model, select
from precfix.backends.comparator import compare
from precfix.model.legalize import legalize
from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import save
from precfix.options.config import gather_options
from precfix.progress import silent
from precfix.workflow.session import Session, open_session

Record = dict[str, Any]
Step = Callable[[Path], Record]
_MOST_BUILDS = 6
POLYGRAPHY = "import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())"


@dataclass(frozen=True)
class Bench:
    model: Model
    host: str
    python: str
    target: str

    @property
    def flags(self) -> list[str]:
        check = ["--check", self.model.check] if self.model.check else []
        return ["--host", self.host, "--host-python", self.python, *check]

    def engine(self, name: str) -> Path:
        return self.model.folder / name / "model.engine"

    def session(self) -> AbstractContextManager[Session]:
        given = {"inputs": self.model.held_out, "check": self.model.check, "target": self.target}
        given |= {"host": self.host, "host_python": self.python}
        return open_session(self.model.onnx, gather_options("repair", None, given), silent)

    def once(self, name: str, step: Step) -> Record:
        """Run `step` in a folder of its own, unless its record is there."""
        record = self.model.folder / f"{name}.json"
        if not record.exists():
            self.engine(name).parent.mkdir(exist_ok=True)
            record.write_text(json.dumps(step(self.engine(name).parent)))
            print(self.model.name, name, record.read_text()[:300], flush=True)
        return dict(json.loads(record.read_text()))

    def repair(self, folder: Path) -> Record:
        flags = *self.flags, "--target", self.target, "--max-builds", str(_MOST_BUILDS)
        return timed_repair(self.model.folder, folder, *flags)

    def legal(self, session: Session, source: Path) -> Path:
        """The model as this release's parser reads it rightly."""
        given = normalized(read_model(source).model)
        legal = legalize(given, session.platform.release).model
        return source if legal is given else save(legal, source.with_suffix(".legal.onnx"))[-1]

    def polygraphy(self, folder: Path, *arguments: object, last: Sequence[str] = ()) -> Record:
        """The layers that precfix's builds have timed get the same kernels."""
        timings = self.model.folder / "precfix/timing.cache"
        cache = ["--load-timing-cache", timings] if timings.exists() else []
        command = [self.python, "-c", POLYGRAPHY, *arguments, "--tf32", *cache, *last]
        started = time.monotonic()
        with (folder / "log.txt").open("w") as log:
            subprocess.run([*map(str, command)], cwd=folder, stdout=log, stderr=log, check=False)
        return {"seconds": round(time.monotonic() - started, 1)}

    def builder(self, session: Session, source: Path, *flags: object) -> Step:
        """With the builder flags that trtexec would set."""
        shapes = [f"{name}:{list(values.shape)}" for name, values in session.samples.get(0).items()]
        arguments = source, "--input-shapes", *shapes, *flags, "-o", "model.engine"
        return lambda folder: self.polygraphy(folder, "convert", *arguments)


# Each gives the steps that build the other engines, by name, and anything more for the record.
Contenders = Callable[[Bench, Session], tuple[Mapping[str, Step], Record]]


def _checked(bench: Bench, session: Session, name: str, _folder: Path) -> Record:
    reference, backend = session.reference, session.tensorrt(session.profile())
    engine, same = backend.adopt(bench.engine(name)), list[bool]()

    def run(indices: Sequence[int]) -> Any:
        found = backend.run(engine, session.samples, indices)
        for index, outputs in zip(indices, found, strict=True):
            if "logits" in outputs:
                expected = reference[session.samples.labels[index]]["logits"].argmax(-1)
                same.extend((outputs["logits"].argmax(-1) == expected).flat)
            yield outputs

    accuracy = compare(reference, reference.comparison(), range(len(session.samples)), run, 1)
    return accuracy_record(accuracy) | {"same_class": int(sum(same)), "pictures": len(same)}


def _built(bench: Bench, contenders: Contenders) -> Record:
    export(bench.model)
    with bench.session() as session, ThreadPoolExecutor() as pool:
        repair = pool.submit(bench.once, "precfix", bench.repair)
        without_ranges(session)
        assert session.reference  # which takes a while
        tools, (steps, more) = {"precfix": repair.result()}, contenders(bench, session)
        waiting = {name: pool.submit(bench.once, name, step) for name, step in steps.items()}
        engines = {}
        for name in ("precfix", *steps):
            tools |= {name: waiting[name].result()} if name in waiting else {}
            if bench.engine(name).exists():
                check = partial(_checked, bench, session, name)
                engines[name] = bench.once(f"{name}-checked", check)
        found = {"held_out": len(session.samples), "environment": asdict(session.environment)}
    return {"tools": tools, "engines": engines, **more, **found}


def _timed(bench: Bench, record: Record) -> Record:
    with bench.session() as session:
        backend, rows = session.tensorrt(session.profile()), record["engines"]
        engines = [backend.adopt(bench.engine(name)) for name in rows]
        latencies = backend.time_engines(engines, session.samples.get(0))
    for name, latency in zip(rows, latencies, strict=True):
        rows[name] |= asdict(latency) if latency else {}
    return record


def arguments(description: str, known: Mapping[str, Model]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, epilog=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}")
    parser.add_argument("--host", required=True)
    parser.add_argument("--host-python", default="python3")
    parser.add_argument("--jobs", type=int, default=1, help="models at once")
    return parser


def measure(
    parser: argparse.ArgumentParser,
    known: Mapping[str, Model],
    target: str,
    contenders: Contenders,
    results: Path,
) -> None:
    given = parser.parse_args()
    models = select(parser, given.names, known)
    benches = [Bench(model, given.host, given.host_python, target) for model in models]
    os.environ.setdefault("PRECFIX_THREADS", str(max(2, (os.cpu_count() or 1) // given.jobs)))
    with ThreadPoolExecutor(given.jobs) as pool:
        records = [pool.submit(_built, bench, contenders) for bench in benches]
    results.mkdir(exist_ok=True)
    for bench, record in zip(benches, records, strict=True):
        if error := record.exception():
            traceback.print_exception(error)
        else:
            timed = _timed(bench, record.result() | {"models_at_once": given.jobs})
            (results / f"{bench.model.name}.json").write_text(json.dumps(timed, indent=1) + "\n")
