"""Load classic TensorRT or TensorRT-RTX and collect its log, and read and write its files."""

import ctypes
import hashlib
import importlib
import os
import uuid
from typing import Any, List, Optional, Sequence, Tuple

MODULES = ("tensorrt", "tensorrt_rtx")
CHECK_THE_GPU = "Check that the GPU and its driver work, and run the command again"


class WorkerError(Exception):
    """A job failed. The message gives the reason."""


class SetupError(WorkerError):
    """An error in the installation or the GPU, which would make every other job fail too."""


def version_of(text: str) -> Tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:2])


def typings_of(module: str, version: Tuple[int, ...]) -> Tuple[str, ...]:
    """Return the typing modes that a release supports, with the preferred one first."""
    if module == "tensorrt_rtx" or version >= (11, 0):
        return ("strong",)
    return ("strong", "weak") if version >= (10, 0) else ("weak",)


class TensorRT:
    """The TensorRT module, with its logger and plugins.

    `api` is the module. `errors` and `warnings` collect the messages that TensorRT logs.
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
        """Whether this is a classic TensorRT older than `version`.

        TensorRT-RTX has its own version numbers, which start at 1, and never counts as older.
        """
        return not self.is_rtx and self.version < version

    def _load_plugin(self, path: str) -> ctypes.CDLL:
        """Load a plugin library.

        A library either registers its plugins when it loads, or exports a list for the registry.
        """
        try:
            library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise SetupError(
                f"a plugin library does not load ({error}). Build it for the processor and the "
                "TensorRT release that run the engine, and list its dependencies before it"
            ) from error
        lists = hasattr(library, "getCreators") or hasattr(library, "getPluginCreators")
        if lists and not self.before(8, 6):
            self.api.get_plugin_registry().load_library(path)
            del self.errors[:]  # a library that does both causes harmless duplicate errors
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

    def start(self, constructor: Any) -> Any:
        """Create a Builder or a Runtime. If that fails, the cause is the GPU and not the model."""
        try:
            return constructor(self.logger)
        except TypeError as error:  # the bindings raise it if a constructor fails
            reason = " ".join(self.errors[:2] or self.warnings[-1:]) or "it gave no reason"
            raise SetupError(f"{self.name} cannot start ({reason}). {CHECK_THE_GPU}") from error

    def failure(self, what: str) -> WorkerError:
        """Return an error that says what failed, followed by TensorRT's first logged errors."""
        return WorkerError(f"{what}: {' '.join(self.errors[:2]) or 'TensorRT gave no reason'}")


def deserialize(trt: TensorRT, data: Any, dla_core: Optional[int]) -> Tuple[Any, Any]:
    """Return the runtime, which must outlive the engine, and the engine."""
    runtime = trt.start(trt.api.Runtime)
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


def read_with_checksum(path: Optional[str]) -> bytes:
    """Return what `write_with_checksum` wrote, or no bytes if the file is missing or damaged."""
    stored = read_optional(path)
    return stored[32:] if stored[:32] == hashlib.sha256(stored[32:]).digest() else b""


def write_with_checksum(path: str, data: Any) -> None:
    write_atomically(path, hashlib.sha256(data).digest() + bytes(data))


def write_atomically(path: str, data: Any) -> None:
    """Write a file so that a reader never sees it partly written."""
    partial = f"{path}.{uuid.uuid4().hex}.part"
    try:
        with open(partial, "wb") as stream:
            stream.write(data)
        os.replace(partial, path)
    finally:
        if os.path.exists(partial):
            os.remove(partial)
