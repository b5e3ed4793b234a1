"""Load TensorRT, in whichever flavour is installed, and collect what it logs."""

import importlib
import os
import uuid
from typing import Any, List, Optional

MODULES = ("tensorrt", "tensorrt_rtx")


class WorkerError(Exception):
    """A job failed for a reason that its message gives."""


class TensorRT:
    """`api` is the module. `errors` and `warnings` fill as TensorRT logs."""

    def __init__(self, module: str) -> None:
        try:
            self.api: Any = importlib.import_module(module)
        except (ImportError, OSError) as error:
            raise WorkerError(f"{module} cannot be imported: {error}") from error
        self.is_rtx = module == "tensorrt_rtx"
        self.version = tuple(int(part) for part in self.api.__version__.split(".")[:2])
        self.errors: List[str] = []
        self.warnings: List[str] = []
        self.logger = self._make_logger()
        if not self.is_rtx:
            self.api.init_libnvinfer_plugins(self.logger, "")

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


def read_optional(path: Optional[str]) -> bytes:
    if not path or not os.path.exists(path):
        return b""
    with open(path, "rb") as stream:
        return stream.read()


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
