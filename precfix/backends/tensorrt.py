"""The TensorRT back end, which turns candidates into jobs for the worker."""

import io
import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from time import monotonic
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from precfix.backends.base import Build, Candidate, Subject
from precfix.backends.build_config import (
    BuildConfig,
    BuildConfigs,
    check_options,
    int32_bindings,
    plugin_hashes,
)
from precfix.backends.host import Finished, Host
from precfix.errors import BackendError, CandidateError, InputError, KilledError
from precfix.model.graph.model import Model, Sample
from precfix.model.graph.weights import Array, Weight, array_digest
from precfix.model.legalize import explained
from precfix.model.onnx_io.export import external, raw_bytes, to_proto
from precfix.options import Options
from precfix.results import EngineTypes, Environment, Latency
from precfix.samples.shapes import Profile
from precfix.samples.store import SampleSet
from precfix.samples.streams import Feedback
from precfix.storage.cache import Cache, digest
from precfix.storage.files import content_hash
from precfix.targets.platforms import named_platform

# Outputs stay on disk until they are compared, and a check may stop early. So the first job runs
# only this many samples, and later jobs grow to about this many bytes.
_FIRST_JOB, _JOB_BYTES = 32, 2**27
# The lowest limit on loadables per DLA core that any release documents.
_LOADABLES_AT_ONCE = 4
# A Jetson may have 4 GB for its CPU and GPU together, and loading an engine takes twice its size.
_BOARD_BYTES_AT_ONCE = 2**28
_TYPE_NAMES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}


class TensorRTBackend:
    """Builds, runs and times engines on a host, and caches them."""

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
        named = named_platform(options.jetpack, options.tensorrt)
        self._platform = environment.platform if environment.builds else named
        check_options(self._platform, environment, options)
        self.parallel_builds = parallel_builds
        self._host, self._cache, self._timeout = host, cache, options.build_timeout
        self._environment, self._options = environment, options
        self._configs = BuildConfigs(self._platform, environment, profile, options)
        self._records: dict[str, Mapping[str, Any]] = {}  # only for engines with a valid checksum

    @cached_property
    def _common(self) -> dict[str, Any]:
        return {
            "module": self._environment.module,
            "cuda": self._environment.cuda_library,
            "plugins": [self._host.share(path) for path in self._options.plugin],
            "dla_core": self._options.dla_core if self._environment.dla_cores else None,
            # A CUDA graph cannot capture DLA work, and on a board with DLA any engine may use it.
            "cuda_graph": not self._environment.dla_cores,
        }

    @cached_property
    def _plugins(self) -> list[str]:
        return plugin_hashes(self._options)

    def key(self, candidate: Subject) -> str:
        """Return a key based on the engine's bytes, since each build picks its own kernels."""
        return digest(self._environment.identity, self._engine(candidate), self._plugins)

    def engine_file(self, candidate: Subject) -> Path:
        """Return a local file with the candidate's engine, which is built if necessary."""
        path = self._host.fetch(name := self._engine(candidate))
        if f"{content_hash(path)}.engine" != name:
            raise BackendError(
                "The engine has changed in the cache since it was checked. Run the command again."
            )
        return path

    def timings_file(self, candidate: Subject) -> Path | None:
        """Return the timing cache as this build left it, or None if there is none."""
        sha256 = self._record(candidate).get("timings")
        intact = sha256 and self._host.checksum(f"{sha256}.timings") == sha256
        return self._host.fetch(f"{sha256}.timings") if intact else None

    def _engine(self, candidate: Subject) -> str:
        return f"{self._record(candidate)['sha256']}.engine"

    def _record(self, candidate: Subject) -> Mapping[str, Any]:
        self.build(candidate)
        return self._records[self._configs.of(candidate).key]

    def built(self, candidate: Subject) -> Build | None:
        config = self._configs.of(candidate)
        if config.key not in self._records:
            record = build_record(self._cache, config)
            if not record or self._host.checksum(f"{record['sha256']}.engine") != record["sha256"]:
                return None
            self._records[config.key] = record
        return self._summary(candidate, self._records[config.key])

    @contextmanager
    def _job(self, job: Mapping[str, Any]) -> Iterator[Finished]:
        """Run a job. If it is killed for a reason other than the timeout, try once more."""
        with ExitStack() as stack:
            started = monotonic()
            try:
                done = stack.enter_context(self._host.run({**self._common, **job}, self._timeout))
            except KilledError:
                if monotonic() - started >= self._timeout:
                    raise
                done = stack.enter_context(self._host.run({**self._common, **job}, self._timeout))
            yield done

    def build(self, candidate: Subject) -> Build:
        if found := self.built(candidate):
            return found
        config, environment = self._configs.of(candidate), self._environment
        if config.uses_dla and not environment.dla_cores:
            raise CandidateError(
                f"{environment.release} finds no DLA here. Use --host with a Jetson that has one"
            )
        if config.refusal:
            raise CandidateError(f"{environment.release} {explained(config.refusal)}")
        job = {
            "kind": "build",
            "settings": config.settings,
            "model": self._send_model(config.model, config.fingerprint),
            "artifacts": self._host.artifact(""),
            "timing_cache": self._host.artifact(f"{digest(environment.identity)}.timing"),
        }
        with self._job(job) as done:
            self._cache.put(digest("build", config.key), done.result)
            self._records[config.key] = done.result
            return self._summary(candidate, done.result)

    def layers(self, candidate: Subject) -> list[dict[str, Any]]:
        """List the engine's fused layers, each with `name`, `device`, tensor `types` and `nodes`.

        The list is empty unless the builder had a choice, which is under weak typing and for DLA.
        """
        return list(self._record(candidate).get("layers", ()))

    def _summary(self, candidate: Subject, record: Mapping[str, Any]) -> Build:
        config = self._configs.of(candidate)
        warnings = tuple(_warnings(config, record, self._environment))
        build = Build(record["seconds"], record["bytes"], warnings=warnings)
        if config.is_weak and "fp32" in record and isinstance(candidate, Candidate):
            typed = candidate.structure.precisions.free
            found = (tuple(n for n in record[key] if n in typed) for key in ("fp32", "untold"))
            build = replace(build, types=EngineTypes(*found))
        if not config.uses_dla or not isinstance(candidate, Candidate):
            return build
        own = candidate.structure.model.nodes
        on_gpu = tuple(name for name in record["on_gpu"] if name in own)
        on_dla = [row["nodes"] for row in record.get("layers", ()) if row["device"] == "dla"]
        return replace(build, on_gpu=on_gpu, loadables=record["loadables"], on_dla=on_dla)

    def outputs(
        self, candidate: Subject, samples: SampleSet, indices: Sequence[int]
    ) -> Iterator[Mapping[str, Any]]:
        return self.run(self._host.artifact(self._engine(candidate)), samples, indices)

    def run(
        self, engine: str, samples: SampleSet, indices: Sequence[int]
    ) -> Iterator[Mapping[str, Any]]:
        """Yield an engine's outputs for each sample. `engine` is a path on the host."""
        feedback, size = Feedback(samples), _FIRST_JOB
        send = partial(self._send_sample, is_kept=samples.is_kept)
        while batch := indices[:size]:
            first = {**samples.get(batch[0]), **feedback.state_for(batch[0])}
            steps = [("start", send(first))]
            for earlier, index in pairwise(batch):
                if index == earlier:
                    steps.append(("again", steps[-1][1]))
                else:
                    step = "next" if samples.follows(index, earlier) else "start"
                    steps.append((step, send(samples.get(index))))
            job = {"kind": "run", "engine": engine, "samples": steps, "state": samples.state}
            with self._job(job | {"deletes_samples": not samples.is_kept}) as done:
                types = {binding["name"]: binding["type"] for binding in done.result["bindings"]}
                for place, index in enumerate(batch):
                    feedback.state_for(index)
                    outputs = {
                        name: _load_output(done.folder / f"{place}-{position}.npy", types[name])
                        for position, name in enumerate(done.result["outputs"])
                    }
                    yield feedback.note(outputs)
            each = sum(values.nbytes for values in (*first.values(), *outputs.values()))
            indices, size = indices[size:], max(_FIRST_JOB, min(8 * size, _JOB_BYTES // (each + 1)))

    def adopt(self, path: Path) -> str:
        """Copy a user's engine to the host, and return the path that `run` takes."""
        try:
            name = f"{content_hash(path)}.engine"
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
        return self._host.send(name, path.read_bytes)

    def bindings(self, engine: str) -> list[dict[str, Any]]:
        """Describe an engine's inputs and outputs.

        Each has `name`, `is_input`, a NumPy `type` name, and a `shape` with -1 where dynamic.
        """
        with self._job({"kind": "run", "engine": engine, "samples": []}) as done:
            found = done.result["bindings"]
        return [
            item | {"type": _TYPE_NAMES.get(item["type"], item["type"].lower())} for item in found
        ]

    def time(
        self, candidates: Sequence[Subject], samples: SampleSet, index: int
    ) -> list[Latency | None]:
        """Time the engines, in groups that fit on a DLA core and in a board's memory together."""
        groups: list[list[Subject]] = []
        for candidate in candidates:
            if not groups or not self._fit_together([*groups[-1], candidate]):
                groups.append([])
            groups[-1].append(candidate)
        graph = not any(self._configs.of(candidate).uses_dla for candidate in candidates)
        paths = ([self._host.artifact(self._engine(each)) for each in group] for group in groups)
        return [t for group in paths for t in self._time(group, samples.get(index), graph)]

    def layer_times(
        self, candidate: Subject, samples: SampleSet, index: int
    ) -> Mapping[str, float]:
        """Profile an engine, and return the time in milliseconds of each node.

        A fused layer's time is divided equally among its nodes. DLA loadables and compiled regions
        are left out, because the profiler does not look inside them.
        """
        rows = [row for row in self.layers(candidate) if row["nodes"] and row["device"] == "gpu"]
        if not rows:
            return {}
        job = {"kind": "layer_times", "engine": self._host.artifact(self._engine(candidate))}
        try:
            with self._job(job | {"sample": self._send_sample(samples.get(index))}) as done:
                times = done.result["milliseconds"]
        except CandidateError:  # a failed profile is no reason to reject the plan
            return {}
        found: defaultdict[str, float] = defaultdict(float)
        for row in (row for row in rows if "ForeignNode[" not in row["name"]):
            # Include the layer's reformatting copies, whose names end with the layer's name.
            own = (t for name, t in times.items() if f" to {name}".endswith(f" to {row['name']}"))
            share = sum(own) / len(row["nodes"])
            for node in row["nodes"]:
                found[node] += share
        return dict(found)

    def _fit_together(self, candidates: Sequence[Subject]) -> bool:
        builds = [self.build(candidate) for candidate in candidates]
        loadables = [build.loadables for build in builds if build.loadables]
        crowded = len(loadables) > 1 and sum(loadables) > _LOADABLES_AT_ONCE
        large = sum(build.bytes for build in builds) > _BOARD_BYTES_AT_ONCE
        return not crowded and not (large and self._environment.is_jetson)

    def time_engines(self, engines: Sequence[str], sample: Sample) -> list[Latency | None]:
        """Time engine files, given as paths on the host. A failed engine gives None."""
        return self._time(engines, sample, self._common["cuda_graph"])

    def _time(self, engines: Sequence[str], sample: Sample, graph: bool) -> list[Latency | None]:
        """Time the engines in one job. If that job fails, time each engine separately."""
        job = {"kind": "time", "engines": engines, "cuda_graph": graph}
        try:
            with self._job(job | {"sample": self._send_sample(sample)}) as done:
                rounds, graph = done.result["milliseconds"], done.result["cuda_graph"]
        except CandidateError:
            alone = (self._time([engine], sample, graph)[0] for engine in engines)
            return list(alone) if engines[1:] else [None]
        quartiles = (np.percentile(each, [25, 50, 75]) for each in rounds)
        return [Latency(float(mid), float(high - low), graph) for low, mid, high in quartiles]

    def _send_model(self, model: Model, name: str) -> str:
        """Copy a model to the host, and return its path there.

        Each weight is a separate file, so weights that candidates share are only copied once.
        """

        def place(weight_name: str, weight: Weight) -> onnx.TensorProto | None:
            self._host.send(weight.digest, lambda: raw_bytes(weight))
            return external(weight_name, weight, weight.digest, 0, weight.nbytes)

        return self._host.send(f"{name}.onnx", to_proto(model, place).SerializeToString)

    def _send_sample(self, sample: Sample, *, is_kept: bool = True) -> dict[str, str]:
        """Copy a sample to the host. If the job will delete it, give its files unique names."""
        if not all(isinstance(v, np.ndarray) and v.dtype.kind != "O" for v in sample.values()):
            raise CandidateError("TensorRT takes only numeric tensors as inputs")
        once = "" if is_kept else uuid.uuid4().hex
        return {name: self._send_array(values, once) for name, values in sample.items()}

    def _send_array(self, values: Array, suffix: str = "") -> str:
        def content() -> bytes:
            stream = io.BytesIO()
            np.save(
                stream, values.view(np.uint16) if values.dtype == ml_dtypes.bfloat16 else values
            )
            return stream.getvalue()

        return self._host.send(f"{array_digest(values)}{suffix}.npy", content)


def build_record(cache: Cache, config: BuildConfig) -> Any:
    """Return the worker's cached result for this build, or None."""
    return cache.get(digest("build", config.key))


def _warnings(
    config: BuildConfig, record: Mapping[str, Any], environment: Environment
) -> Iterator[str]:
    if demoted := record.get("demoted"):
        yield (
            f"The engine does not keep {len(demoted)} of the FP32 layers in FP32, such as "
            f"'{demoted[0]}', despite their precision constraints."
        )
    if record.get("unread"):
        yield (
            "The engine inspector's output cannot be read, so the precisions and devices of the "
            "layers are unconfirmed."
        )
    if config.uses_dla and record["loadables"] == 0:
        yield "The builder put every layer on the GPU, so this engine does not use DLA."
    if names := int32_bindings(config.model, environment.platform):
        yield (
            f"{environment.release} does not support INT64, so the engine's binding '{names[0]}' "
            "is INT32" + (f", as are {len(names) - 1} more." if names[1:] else ".")
        )


def _load_output(path: Path, kind: str) -> Array:
    values: Array = np.load(path)
    return values.view(ml_dtypes.bfloat16) if kind == "BF16" else values
