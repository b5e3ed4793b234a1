"""Whether an emulated pass holds on the engine: python -m benchmarks.transfer STEP [NAME...]

`plan` needs no GPU. It repairs each model on the emulator, from 8 samples. `build` applies those
plans on real TensorRT, and checks the engines on 200 new inputs. `time` follows once nothing else
runs. Each step adds to the row's file in results/transfer.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import yaml

import precfix
from benchmarks.export import export
from benchmarks.measure import timed_repair
from benchmarks.registry import FOR_TRANSFER, RESULTS, Model
from precfix.backends.comparator import compare
from precfix.options.config import gather_options
from precfix.progress import silent
from precfix.results import Accuracy
from precfix.workflow.session import Session, open_session

Record = dict[str, Any]
# The emulator and the engine are compared on so many of the new inputs.
COMPARED = 8
_EMULATED = {"backend": "emulator", "no_engine": True}


@dataclass(frozen=True)
class Row:
    """`plans` are the files to build. With `in_turn`, later builds reuse the first's timings."""

    model: Model
    release: str
    plans: tuple[str, ...] = ("plan", "plain")
    in_turn: bool = False

    @property
    def name(self) -> str:
        return f"{self.model.name.removesuffix('-200')}-{self.release}"

    @property
    def folder(self) -> Path:
        return self.model.folder / self.release

    @property
    def path(self) -> Path:
        return RESULTS / "transfer" / f"{self.name}.json"

    def read(self) -> Record:
        return dict(json.loads(self.path.read_text()))

    def write(self, record: Record) -> None:
        self.path.parent.mkdir(exist_ok=True)
        self.path.write_text(json.dumps(record, indent=1) + "\n")

    def engine(self, plan: str) -> Path:
        return self.folder / plan / "model.engine"

    def session(self, inputs: Path, host: Record) -> AbstractContextManager[Session]:
        given = {"inputs": inputs, "check": self.model.check, **host}
        return open_session(self.model.onnx, gather_options("repair", None, given), silent)


_DINO, _WHISPER, _T5, *_CNNS = FOR_TRANSFER.values()
_ROWS = (
    Row(_DINO, "8.5"),
    Row(_DINO, "rtx"),
    Row(_WHISPER, "rtx"),
    Row(_T5, "8.5", ("plan", "plain", "rung-1")),
    *(Row(model, "8.5", in_turn=True) for model in _CNNS),
)
ROWS = {row.name: row for row in _ROWS}


def _median_error(accuracy: Accuracy) -> float | None:
    """That of the output that errs most."""
    errors = [each.median for each in accuracy.outputs.values() if each.median is not None]
    return float(f"{max(errors):.3g}") if errors else None


def plan(row: Row, _host: Record) -> None:
    export(row.model)
    check = ["--check", row.model.check] if row.model.check else []
    with tempfile.TemporaryDirectory() as scratch:
        flags = (
            "--backend",
            "emulator",
            "--no-engine",
            "--tensorrt",
            row.release,
            "--cache",
            scratch,
        )
        repair = timed_repair(row.model.folder, row.folder, *flags, *check)
        stored = yaml.safe_load((row.folder / "plan.yaml").read_text())
        plain = {
            key: stored.get(key) for key in ("format", "model", "platform", "target", "shapes")
        }
        (row.folder / "plain.yaml").write_text(yaml.safe_dump(plain))
        (some := Path(scratch, "inputs")).mkdir()
        for path in sorted(row.model.held_out.iterdir(), key=lambda p: int(p.stem))[:COMPARED]:
            (some / path.name).symlink_to(path)
        emulated = {}
        for name in row.plans:
            given = {"output": Path(scratch, name), "tensorrt": row.release, "cache": scratch}
            path = row.folder / f"{name}.yaml"
            result = precfix.apply(row.model.onnx, path, some, **given, **_EMULATED)
            emulated[name] = _median_error(result.verification.accuracy)
    ladder = json.loads((row.folder / "report.json").read_text())["ladder"]
    rungs = [{key: rung[key] for key in ("label", "time", "chosen")} for rung in ladder]
    row.write({"repair": repair, "ladder": rungs, "emulated": emulated})


def build(row: Row, host: Record) -> None:
    def apply(name: str) -> str:
        path, output = row.folder / f"{name}.yaml", row.folder / name
        precfix.apply(row.model.onnx, path, output=output, **host)
        return name

    record = row.read() | {"engines": {}}
    with ThreadPoolExecutor(1 if row.in_turn else len(row.plans)) as pool:
        built = pool.map(apply, row.plans)
        export(row.model)
        with row.session(row.model.held_out, host) as session:
            session.split = replace(session.split, distinct=session.split.distinct[:1])
            assert session.reference  # which takes a while
            record["environment"] = asdict(session.environment)
            for name in built:
                record["engines"][name] = _checked(session, row.engine(name))
                row.write(record)


def _checked(session: Session, path: Path) -> Record:
    backend, reference = session.tensorrt(session.profile()), session.reference
    engine, comparison = backend.adopt(path), reference.comparison()

    def run(indices: Sequence[int]) -> Iterator[Any]:
        return backend.run(engine, session.samples, indices)

    first = compare(reference, comparison, range(COMPARED), run, 1)
    every = compare(reference, comparison, range(COMPARED, len(session.samples)), run, 1)
    failed = sum(each.ratio > 1 for each in every.errors)
    return {"inputs": every.samples, "failed": failed, "compared": _median_error(first)}


def time(row: Row, host: Record) -> None:
    record = row.read()
    with row.session(min(row.model.held_out.iterdir()), host) as session:
        backend, names = session.tensorrt(session.profile()), list(record["engines"])
        engines = [backend.adopt(row.engine(name)) for name in names]
        latencies = backend.time_engines(engines, session.samples.get(0))
    for name, latency in zip(names, latencies, strict=True):
        record["engines"][name] |= asdict(latency) if latency else {}
    row.write(record)


def main() -> None:
    steps = {step.__name__: step for step in (plan, build, time)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=steps)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(ROWS)}")
    parser.add_argument("--host", help="a machine with TensorRT 8.5 that shares these files")
    parser.add_argument("--host-python", default="python3")
    given = parser.parse_args()
    for row in map(ROWS.__getitem__, given.names or ROWS):
        classic = given.host and row.release != "rtx"
        steps[given.step](
            row, {"host": given.host, "host_python": given.host_python} if classic else {}
        )


if __name__ == "__main__":
    main()
