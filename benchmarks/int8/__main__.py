"""INT8 within one point, on TensorRT 8.5: python -m benchmarks.int8 STEP CASE [TOOL...]

`quantize` needs no GPU. `build` makes the engines and scores them on the unseen pictures. `time`
follows once nothing else runs. Each step adds to the tools' files in results/int8.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

import precfix
from benchmarks.int8.cases import CASES, Case, Half
from benchmarks.int8.peers import MAX_DROP, PEERS, quantize_with
from benchmarks.registry import INT8_RESULTS
from precfix.checks.labels.drop import paired_drop
from precfix.model.legalize import legalize
from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import save
from precfix.options.config import gather_options
from precfix.progress import silent
from precfix.storage.output_folder import TIMINGS
from precfix.workflow.session import Session, open_session

Record = dict[str, Any]
CALIBRATORS = {"entropy": "IInt8EntropyCalibrator2", "minmax": "IInt8MinMaxCalibrator"}
TOOLS = ("precfix", "fp16", *CALIBRATORS, *PEERS)
POLYGRAPHY = "import sys, polygraphy.tools; sys.exit(polygraphy.tools.main())"
_LOADER = """
import glob, numpy
def load_data():
    return (dict(numpy.load(path)) for path in sorted(glob.glob("*.npz")))
"""


@dataclass(frozen=True)
class Bench:
    case: Case
    host: str | None
    python: str

    @cached_property
    def given(self) -> Half:
        return Half(self.case, unseen=False)

    @cached_property
    def unseen(self) -> Half:
        return Half(self.case, unseen=True)

    def folder(self, tool: str) -> Path:
        (folder := self.case.folder / tool).mkdir(exist_ok=True)
        return folder

    def note(self, tool: str, found: Record, *, replace: bool = False) -> None:
        path = INT8_RESULTS / self.case.name / f"{tool}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        before = json.loads(path.read_text()) if path.exists() and not replace else {}
        if "score" in found:
            before.pop("build_error", None)
        path.write_text(json.dumps(before | found, indent=1) + "\n")
        print(self.case.name, tool, found, flush=True)

    def session(self) -> AbstractContextManager[Session]:
        given = {"host": self.host, "host_python": self.python}
        return open_session(self.case.onnx, gather_options("repair", None, given), silent)

    def quantize(self, tools: Sequence[str]) -> None:
        """Give each tool its own process, because ModelOpt patches ONNX Runtime's quantizer."""
        self.case.export()
        quantizers = [tool for tool in tools if tool in (*PEERS, "precfix")]
        if len(quantizers) == 1:
            self._quantize(quantizers[0])
            return
        command = [sys.executable, "-m", "benchmarks.int8", "quantize", self.case.name]
        for tool in quantizers:
            subprocess.run([*command, tool], check=True)

    def _quantize(self, tool: str) -> None:
        started, cpu = time.monotonic(), time.process_time()
        if tool in PEERS:
            path = self.folder(tool) / "model.onnx"
            found: Record = {"setting": quantize_with(tool, self.case, self.given, path)}
        else:
            found = self._repair()
        found["search_seconds"] = round(time.monotonic() - started)
        self.note(tool, found | {"cpu_seconds": round(time.process_time() - cpu)}, replace=True)

    def _repair(self) -> Record:
        with tempfile.TemporaryDirectory() as cache:
            result = precfix.repair(
                self.case.onnx,
                **self.case.options(unseen=False),
                target="int8",
                max_drop=MAX_DROP,
                jetpack="5.1",
                backend="emulator",
                no_engine=True,
                cache=cache,
                output=self.folder("plans"),
            )
        assert result.int8 and result.verification.accuracy and result.verification.accuracy.score
        return {
            "int8_share": result.int8.share,
            "form": "calibration cache" if result.plan.int8_outputs else "Q/DQ",
            "estimated_time": next(t.estimated_cost for t in result.candidates if t.chosen),
            "emulated_drop": result.verification.accuracy.score.drop,
        }

    def build(self, tools: Sequence[str]) -> None:
        """Build and score the tools' engines in turn.

        They share a timing cache, so equal layers are timed once and get equal kernels.
        """
        with self.session() as session:
            backend, half = session.tensorrt(session.profile(sampled=False)), self.unseen
            for tool in tools:
                error = self._apply() if tool == "precfix" else self._convert(tool, session)
                if error:
                    self.note(tool, {"build_error": error})
                    continue
                engine = backend.adopt(self.folder(tool) / "model.engine")
                records = half.records(partial(backend.run, engine))
                drop = paired_drop(half.scorer, half.reference, records)
                scores = {key: value for key, value in vars(drop).items() if key != "classes"}
                scores |= {"metric": half.scorer.name, "pictures": len(records)}
                self.note(tool, scores | {"gpu": session.environment.gpu})

    def _apply(self) -> str | None:
        """Build precfix's plan, and return the error if only a fallback could be built."""
        folder, plan = self.folder("precfix"), self.folder("plans") / "plan.yaml"
        applied = precfix.apply(
            self.case.onnx, plan, output=folder, host=self.host, host_python=self.python
        )
        if not (timings := self.case.folder / TIMINGS).exists():
            shutil.copyfile(folder / TIMINGS, timings)
        if applied.builds <= 1:
            return None
        (folder / "model.engine").unlink()
        return applied.warnings[0]

    def _convert(self, tool: str, session: Session) -> str | None:
        """Build another tool's model with trtexec's flags, and return the error if that fails."""
        folder, source, flags = self.folder(tool), self.case.onnx, ["--fp16", "--tf32"]
        timings = self.case.folder / TIMINGS
        if tool in CALIBRATORS:
            for index, sample in enumerate(self.given.calibration):
                np.savez(folder / f"{index}.npz", **sample)
            (folder / "loader.py").write_text(_LOADER)
            flags += ["--int8", "--data-loader-script", "loader.py"]
            flags += ["--calibration-base-class", CALIBRATORS[tool]]
        elif tool in PEERS:
            source, flags = folder / "model.onnx", [*flags, "--int8"]
        legal = legalize(normalized(read_model(source).model), session.platform.release).model
        flags += ["--save-timing-cache", str(timings)]
        if timings.exists():
            flags += ["--load-timing-cache", str(timings)]
        source = save(legal, folder / "legal.onnx")[-1]
        command = [self.python, "-c", POLYGRAPHY, "convert", source, *flags, "-o", "model.engine"]
        with (folder / "log.txt").open("w") as log:
            if not subprocess.run(command, cwd=folder, stdout=log, stderr=log).returncode:
                return None
        lines = (folder / "log.txt").read_text().splitlines()
        return next((line for line in lines if line.startswith("[E]")), lines[-1])

    def time(self, tools: Sequence[str]) -> None:
        paths = {tool: self.folder(tool) / "model.engine" for tool in tools}
        paths = {tool: path for tool, path in paths.items() if path.exists()}
        with self.session() as session:
            backend = session.tensorrt(session.profile(sampled=False))
            engines = [backend.adopt(path) for path in paths.values()]
            latencies = backend.time_engines(engines, self.unseen.pictures.get(0))
        found = {tool: each for tool, each in zip(paths, latencies, strict=True) if each}
        for tool, latency in found.items():
            self.note(tool, asdict(latency) | {"time": latency.median_ms / found["fp16"].median_ms})


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.int8", description=__doc__)
    parser.add_argument("step", choices=("quantize", "build", "time"))
    parser.add_argument("case", choices=CASES)
    parser.add_argument("tools", nargs="*", metavar="TOOL", help=f"any of {', '.join(TOOLS)}")
    parser.add_argument("--host", help="a machine with TensorRT 8.5 that shares these files")
    parser.add_argument("--host-python", default="python3")
    given = parser.parse_args()
    bench = Bench(CASES[given.case], given.host, given.host_python)
    getattr(bench, given.step)(given.tools or TOOLS)


if __name__ == "__main__":
    main()
