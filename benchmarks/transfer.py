"""Check that an emulated pass carries over to engines: python -m benchmarks.transfer STEP [NAME...]

`plan` needs no GPU. It repairs each model on the emulator, from 8 samples. `build` applies those
plans on real TensorRT, and checks the engines on 200 new inputs. Run `time` once nothing else is
running. Each step adds to the row's file in results/transfer.
"""

import argparse
import json
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import onnx
import yaml

import precfix
from benchmarks.export import export
from benchmarks.measure import timed_repair
from benchmarks.registry import FOR_TRANSFER, RESULTS, Model
from precfix.backends.base import FixedModel
from precfix.backends.comparator import compare
from precfix.model.normalize.load import read_model
from precfix.options.config import gather_options
from precfix.progress import silent
from precfix.results import Accuracy
from precfix.workflow.session import Session, open_session

Record = dict[str, Any]
# The emulator and the engine are compared on this many of the new inputs.
COMPARED = 8
_EMULATED = {"backend": "emulator", "no_engine": True}


@dataclass(frozen=True)
class Row:
    """A model on one TensorRT release.

    `engines` names what is built. With `in_turn`, later builds reuse the first's timing cache, so
    equal layers get equal kernels.
    """

    model: Model
    release: str
    engines: tuple[str, ...] = ("plan", "plain")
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

    def session(self, inputs: Path | None, host: Record) -> AbstractContextManager[Session]:
        given = {"inputs": inputs, "check": self.model.check, **host}
        return open_session(self.model.onnx, gather_options("repair", None, given), silent)


_DINO, _WHISPER, _T5, *_CNNS = FOR_TRANSFER.values()
_ROWS = (
    Row(_DINO, "8.5", ("plan", "plain", "fp32")),
    Row(_DINO, "rtx", ("plan", "plain", "fp32", "autocast")),
    Row(_WHISPER, "rtx", ("plan", "plain", "fp32", "autocast")),
    Row(_T5, "8.5", ("plan", "plain", "rung-1")),
    *(Row(model, "8.5", in_turn=True) for model in _CNNS),
)
ROWS = {row.name: row for row in _ROWS}


def _median_error(accuracy: Accuracy) -> float | None:
    """Return the median error of the least accurate output."""
    errors = [each.median for each in accuracy.outputs.values() if each.median is not None]
    return float(f"{max(errors):.3g}") if errors else None


def plan(row: Row, _host: Record) -> None:
    export(row.model)
    flags = ["--backend", "emulator", "--no-engine", "--tensorrt", row.release]
    flags += ["--check", row.model.check] if row.model.check else []
    with tempfile.TemporaryDirectory() as scratch:
        repair = timed_repair(row.model.folder, row.folder, *flags, "--cache", scratch)
        _write_alternatives(row, [rung["label"] for rung in repair["ladder"]])
        (some := Path(scratch, "inputs")).mkdir()
        for path in sorted(row.model.held_out.iterdir(), key=lambda p: int(p.stem))[:COMPARED]:
            (some / path.name).symlink_to(path)
        emulated = {}
        for name in (name for name in row.engines if name not in ("fp32", "autocast")):
            given = {"output": Path(scratch, name), "tensorrt": row.release, "cache": scratch}
            path = row.folder / f"{name}.yaml"
            result = precfix.apply(row.model.onnx, path, some, **given, **_EMULATED)
            emulated[name] = _median_error(result.verification.accuracy)
    row.write({"repair": repair, "emulated": emulated})


def _write_alternatives(row: Row, rungs: list[str]) -> None:
    """Write what a user would run without precfix: plain FP16, FP32, and ModelOpt's AutoCast."""
    stored = yaml.safe_load((row.folder / "plan.yaml").read_text())
    plain = {key: stored.get(key) for key in ("format", "model", "platform", "target", "shapes")}
    (row.folder / "plain.yaml").write_text(yaml.safe_dump(plain))
    shutil.copy(row.folder / f"rung-{rungs.index('FP32') + 1}.yaml", row.folder / "fp32.yaml")
    if "autocast" in row.engines:
        from modelopt.onnx.autocast import convert_to_mixed_precision

        converted = convert_to_mixed_precision(
            str(row.model.onnx), keep_io_types=True, calibration_data=str(row.model.inputs)
        )
        onnx.save(converted, row.folder / "autocast.onnx")


def build(row: Row, host: Record) -> None:
    def build_one(name: str) -> str:
        if name != "autocast":
            path = row.folder / f"{name}.yaml"
            precfix.apply(row.model.onnx, path, output=row.folder / name, **host)
            return name
        with row.session(None, host) as session:
            converted = FixedModel(read_model(row.folder / "autocast.onnx").model)
            row.engine(name).parent.mkdir(exist_ok=True)
            built = session.tensorrt(session.profile(sampled=False)).engine_file(converted)
            shutil.copy(built, row.engine(name))
        return name

    record = row.read() | {"engines": {}}
    with ThreadPoolExecutor(1 if row.in_turn else len(row.engines)) as pool:
        built = pool.map(build_one, row.engines)
        export(row.model)
        with row.session(row.model.held_out, host) as session:
            session.split = replace(session.split, distinct=session.split.distinct[:1])
            assert session.reference  # computed while the engines build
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
