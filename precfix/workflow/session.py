"""What every command needs: the model, the samples, the reference and the back ends."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import onnx

from precfix.analysis.checks import Checks
from precfix.analysis.reference import Observations, Reference, record_reference
from precfix.analysis.sentinels import Sentinels, find_sentinels
from precfix.backends.base import Backend
from precfix.backends.emulator import Emulator
from precfix.backends.environment import open_host, probe
from precfix.backends.host import Host
from precfix.backends.tensorrt import TensorRTBackend
from precfix.cache import Cache, default_folder
from precfix.errors import BackendError
from precfix.formats import BF16, TARGET_FORMATS
from precfix.graph.load import normalized, read_model
from precfix.graph.opset import upgrade
from precfix.graph.runtime import cpu_count
from precfix.graph.structure import Structure
from precfix.options import Options
from precfix.progress import Progress
from precfix.results import Environment
from precfix.samples.read import gather
from precfix.samples.shapes import Profile, find_profile
from precfix.samples.store import SampleSet
from precfix.search.judge import Judge

# ONNX allows BF16 in Conv, pooling and the rest only from here on.
_BF16_OPSET = 22
_CORES_A_BUILD, _BYTES_A_BUILD, _MODELS_A_BUILD, _MOST_PARALLEL = 4, 2**31, 8, 6


class Session:
    """Each part is made when it is first asked for."""

    def __init__(
        self,
        source: Path | onnx.ModelProto,
        options: Options,
        progress: Progress,
        scratch: Path,
        cleanup: ExitStack,
    ) -> None:
        self.options, self.progress = options, progress
        self.warnings: list[str] = []
        self.emulator = Emulator()
        self._started, self._scratch, self._cleanup = time.monotonic(), scratch, cleanup
        progress("Reading the model")
        stored = read_model(source)
        self.name, self.sha256, self.files = stored.name, stored.sha256, stored.files
        target, model = TARGET_FORMATS[options.target], normalized(stored.model)
        if target == BF16:
            model = normalized(upgrade(model, _BF16_OPSET, "BF16"))
        self.structure = Structure(model, target)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    @cached_property
    def cache(self) -> Cache:
        cache = Cache(self.options.cache or default_folder())
        cache.trim()
        return cache

    @cached_property
    def samples(self) -> SampleSet:
        self.progress("Reading the samples")
        samples = gather(self.structure.model, self.options, self._scratch / "samples")
        if samples.random:
            self.warnings.append(
                "No --inputs were given, so seeded random inputs were used. They prove little: "
                "a model can pass on them and overflow on real data."
            )
        return samples

    @cached_property
    def sentinels(self) -> Sentinels:
        return find_sentinels(self.structure.model)

    @cached_property
    def _recorded(self) -> tuple[Reference, Observations]:
        rewritable = self.sentinels if "constants" in self.options.strategies else Sentinels()
        folder, checks = self._scratch / "reference", Checks(self.structure.model, self.options)
        return record_reference(
            self.structure, rewritable, self.samples, checks, folder, self.progress
        )

    @property
    def reference(self) -> Reference:
        return self._recorded[0]

    @property
    def seen(self) -> Observations:
        return self._recorded[1]

    def judge(self, backend: Backend) -> Judge:
        return Judge(backend, self.reference, self.cache, self.sha256)

    @cached_property
    def host(self) -> Host:
        host = open_host(self.options, self._scratch / "worker", self.cache.engines)
        self._cleanup.callback(host.close)
        return host

    @cached_property
    def environment(self) -> Environment:
        if self.options.no_engine and self.options.backend == "emulator":
            return Environment(obstacle="--no-engine was given")
        self.progress("Looking for TensorRT and a GPU")
        return probe(self.host)

    @cached_property
    def runs_engines(self) -> bool:
        """Whether real engines, rather than the emulator, give the verdict."""
        found, wanted = self.environment, self.options.backend
        if wanted == "tensorrt" and not found.runs:
            raise BackendError(
                f"--backend tensorrt cannot run engines here: {found.obstacle}. "
                "Use --backend emulator for a prediction on the CPU."
            )
        if wanted == "auto" and found.gpu_present and not found.runs:
            self.warnings.append(f"The emulator was used: {found.obstacle}.")
        return found.runs and wanted != "emulator"

    def profile(self, *, sampled: bool = True) -> Profile:
        return find_profile(self.structure.model, self.options, self.samples if sampled else None)

    def tensorrt(self, profile: Profile) -> TensorRTBackend:
        return TensorRTBackend(
            self.host,
            self.environment,
            self.cache,
            profile,
            self.options,
            self.options.parallel_builds or self._affordable_builds(),
        )

    def _affordable_builds(self) -> int:
        """Classic TensorRT picks kernels by timing them, so its builds must not share the GPU."""
        if self.environment.module != "tensorrt_rtx" or not hasattr(os, "sysconf"):
            return 1
        model = sum(weight.nbytes for weight in self.structure.model.weights.values())
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        by_memory = memory // (_BYTES_A_BUILD + _MODELS_A_BUILD * model)
        return max(1, min(_MOST_PARALLEL, cpu_count() // _CORES_A_BUILD, by_memory))


@contextmanager
def open_session(
    source: Path | onnx.ModelProto, options: Options, progress: Progress
) -> Iterator[Session]:
    try:
        with ExitStack() as cleanup:
            scratch = tempfile.TemporaryDirectory(prefix="precfix-", ignore_cleanup_errors=True)
            yield Session(source, options, progress, Path(cleanup.enter_context(scratch)), cleanup)
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise BackendError(
            f"A file could not be read or written{where}: {error.strerror or error}. Check the "
            "space and rights in the output folder, the cache and TMPDIR. "
            "Earlier results are whole."
        ) from error
    except MemoryError as error:
        raise BackendError(
            "Memory ran out. Use a smaller batch in the samples, or a machine with more memory."
        ) from error
