"""The TensorRT back end: turns candidates into jobs for the worker."""

import hashlib
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from precfix.backends.base import Build, Subject
from precfix.backends.host import Host
from precfix.cache import Cache, digest
from precfix.errors import CandidateError
from precfix.graph.export import external, raw_bytes, to_proto
from precfix.graph.model import Model, Sample
from precfix.graph.weights import Array, Weight, array_digest
from precfix.options import Options
from precfix.results import Environment, Latency
from precfix.samples.shapes import Profile
from precfix.samples.store import SampleSet

# Outputs wait on disk until they are compared, so a job takes only so many samples.
_SAMPLES_A_JOB = 32
_TYPE_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


class TensorRTBackend:
    name = "tensorrt"

    def __init__(
        self,
        host: Host,
        environment: Environment,
        cache: Cache,
        profile: Profile,
        options: Options,
        parallel_builds: int = 1,
    ) -> None:
        self.parallel_builds = parallel_builds
        self._host, self._cache, self._timeout = host, cache, options.build_timeout
        self._common = {"module": environment.module, "cuda": environment.cuda_library}
        self._settings = {
            "profile": {name: asdict(bounds) for name, bounds in profile.items()},
            "workspace": options.workspace and options.workspace << 20,
        }
        self._identity = digest(environment.identity)

    def key(self, candidate: Subject) -> str:
        return digest(self._identity, json.dumps(self._settings), candidate.fingerprint)

    def engine_file(self, candidate: Subject) -> Path:
        return self._host.fetch(self._engine(candidate))

    def _engine(self, candidate: Subject) -> str:
        return f"{self.key(candidate)}.engine"

    def built(self, candidate: Subject) -> Build | None:
        record = self._cache.get(digest("build", self.key(candidate)))
        return Build(**record) if record and self._host.has(self._engine(candidate)) else None

    def build(self, candidate: Subject) -> Build:
        if found := self.built(candidate):
            return found
        job = {
            **self._common,
            **self._settings,
            "kind": "build",
            "model": self._send_model(candidate.model, candidate.fingerprint),
            "engine": self._host.product(self._engine(candidate)),
            "timing_cache": self._host.product(f"{self._identity}.timing"),
        }
        with self._host.run(job, self._timeout) as done:
            build = Build(done.result["seconds"], done.result["bytes"])
        self._cache.put(digest("build", self.key(candidate)), asdict(build))
        return build

    def outputs(
        self, candidate: Subject, samples: SampleSet, indices: Sequence[int]
    ) -> Iterator[Mapping[str, Any]]:
        self.build(candidate)
        return self.run(self._host.product(self._engine(candidate)), samples, indices)

    def run(
        self, engine: str, samples: SampleSet, indices: Sequence[int]
    ) -> Iterator[Mapping[str, Any]]:
        """`engine` is a path on the host."""
        for start in range(0, len(indices), _SAMPLES_A_JOB):
            batch = [self._send_sample(samples.get(i)) for i in indices[start:][:_SAMPLES_A_JOB]]
            job = {**self._common, "kind": "run", "engine": engine, "samples": batch}
            with self._host.run(job, self._timeout) as done:
                types = {binding["name"]: binding["type"] for binding in done.result["bindings"]}
                for index in range(len(batch)):
                    yield {
                        name: _load_output(done.folder / f"{index}-{position}.npy", types[name])
                        for position, name in enumerate(done.result["outputs"])
                    }

    def adopt(self, path: Path) -> str:
        """Copy a user's engine to the host, and return the path that `run` takes."""
        data = path.read_bytes()
        return self._host.send(f"{hashlib.sha256(data).hexdigest()}.engine", lambda: data)

    def bindings(self, engine: str) -> list[dict[str, Any]]:
        """Each has `name`, `is_input`, a NumPy `type` name, and a `shape` with -1 where dynamic."""
        job = {**self._common, "kind": "run", "engine": engine, "samples": []}
        with self._host.run(job, self._timeout) as done:
            return [
                {**b, "type": _TYPE_NAMES.get(b["type"], b["type"].lower())}
                for b in done.result["bindings"]
            ]

    def time(self, candidates: Sequence[Subject], samples: SampleSet, index: int) -> list[Latency]:
        engines = [self._host.product(self._engine(candidate)) for candidate in candidates]
        return self.time_engines(engines, samples.get(index))

    def time_engines(self, engines: Sequence[str], sample: Sample) -> list[Latency]:
        job = {**self._common, "kind": "time", "engines": engines}
        with self._host.run(job | {"sample": self._send_sample(sample)}, self._timeout) as done:
            quartiles = [np.percentile(r, [25, 50, 75]) for r in done.result["milliseconds"]]
            graph = done.result["cuda_graph"]
        return [Latency(float(mid), float(high - low), graph) for low, mid, high in quartiles]

    def _send_model(self, model: Model, name: str) -> str:
        """Each weight is a file of its own, so candidates share all that they have in common."""

        def place(weight_name: str, weight: Weight) -> onnx.TensorProto | None:
            self._host.send(weight.digest, lambda: raw_bytes(weight))
            return external(weight_name, weight, weight.digest, 0, weight.nbytes)

        return self._host.send(f"{name}.onnx", to_proto(model, place).SerializeToString)

    def _send_sample(self, sample: Sample) -> dict[str, str]:
        if not all(isinstance(v, np.ndarray) and v.dtype.kind != "O" for v in sample.values()):
            raise CandidateError("TensorRT takes only numeric tensors as inputs")
        return {name: self._send_array(values) for name, values in sample.items()}

    def _send_array(self, values: Array) -> str:
        def content() -> bytes:
            stream = io.BytesIO()
            np.save(
                stream, values.view(np.uint16) if values.dtype == ml_dtypes.bfloat16 else values
            )
            return stream.getvalue()

        return self._host.send(f"{array_digest(values)}.npy", content)


def _load_output(path: Path, kind: str) -> Array:
    values: Array = np.load(path)
    return values.view(ml_dtypes.bfloat16) if kind == "BF16" else values
