"""Load TensorRT, in whichever flavour is installed, and collect what it logs."""

import ctypes
import hashlib
import importlib
import os
import uuid
from typing import Any, List, Optional, Sequence, Tuple

MODULES = ("tensorrt", "tensorrt_rtx")


class WorkerError(Exception):
    """A job failed for a reason that its message gives."""


class SetupError(WorkerError):
    """An error that every other job would meet too."""


def version_of(text: str) -> Tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:2])


def typings_of(module: str, version: Tuple[int, ...]) -> Tuple[str, ...]:
    """The kinds of network that a release has, the better one first."""
    if module == "tensorrt_rtx" or version >= (11, 0):
        return ("strong",)
    return ("strong", "weak") if version >= (10, 0) else ("weak",)


class TensorRT:
    """The TensorRT module, with its logger and plugins.

    `api` is the module. `errors` and `warnings` fill as TensorRT logs.
    """

    def __init__(self, module: str, plugins: Sequence[str] = ()) -> None:
        try:
            self.api: Any = importlib.import_module(module)
        except (ImportError, OSError) as error:
            raise WorkerError(f"{module} cannot be imported: {error}") from error
        self.module, self.is_rtx = module, module == "tensorrt_rtx"
        self.version = version_of(self.api.__version__)
        self.name = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {self.api.__version__}"
        if self.before(8, 2):
            raise SetupError(f"{self.name} is too old. Install 8.2 (JetPack 4.6.1) or later")
        self.typings = typings_of(module, self.version)
        self.errors: List[str] = []
        self.warnings: List[str] = []
        self.logger = self._make_logger()
        if not self.is_rtx:
            self.api.init_libnvinfer_plugins(self.logger, "")
        self.plugins = [self._load_plugin(path) for path in plugins]

    def before(self, *version: int) -> bool:
        """Whether this is a classic TensorRT older than that. TensorRT-RTX counts from 1."""
        return not self.is_rtx and self.version < version

    def _load_plugin(self, path: str) -> ctypes.CDLL:
        """A library registers its plugins as it loads, or else lists them for the registry."""
        try:
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise SetupError(
                f"a plugin library does not load ({error}). Build it for the processor and the "
                "TensorRT that run the engine, and give the libraries that it needs before it"
            ) from error
        lists = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
        if lists and not self.before(8, 6):
            self.api.get_plugin_registry().load_library(path)
            del self.errors[:]  # a library that does both is told that its plugins exist
        return library

    def _make_logger(self) -> Any:
        base: Any = self.api.ILogger
        owner = self

        class Collector(base):  # type: ignore[misc]
            def __init__(self) -> None:
                base.__init__(self)

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.Severity.ERROR):
                    owner.errors.append(message.strip())
                elif int(severity) == int(base.Severity.WARNING):
                    owner.warnings.append(message.strip())

        return Collector()

    def failure(self, what: str) -> WorkerError:
        return WorkerError(f"{what}: {' '.join(self.errors[:2]) or 'TensorRT gave no reason'}")


def deserialize(trt: TensorRT, data: Any, dla_core: Optional[int]) -> Tuple[Any, Any]:
    """Return the runtime, which must outlive the engine, and the engine."""
    runtime = trt.api.Runtime(trt.logger)
    if dla_core is not None:
        runtime.DLA_core = dla_core
    engine = runtime.deserialize_cuda_engine(data)
    if engine is None:
        raise trt.failure("TensorRT cannot load the engine")
    return runtime, engine


def read_optional(path: Optional[str]) -> bytes:
    if not path or not os.path.exists(path):
        return b""
    with open(path, "rb") as stream:
        return stream.read()


def recall(path: Optional[str]) -> bytes:
    """What `remember` wrote, or nothing if the file is absent or damaged."""
    stored = read_optional(path)
    return stored[32:] if stored[:32] == hashlib.sha256(stored[32:]).digest() else b""


def remember(path: str, data: Any) -> None:
    publish(path, hashlib.sha256(data).digest() + bytes(data))


def publish(path: str, data: Any) -> None:
    """Write a file so that no reader ever sees a part of it."""
    partial = f"{path}.{uuid.uuid4().hex}.part"
    try:
        with open(partial, "wb") as stream:
            stream.write(data)
        os.replace(partial, path)
    finally:
        if os.path.exists(partial):
            os.remove(partial)
