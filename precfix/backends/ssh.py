"""Run worker jobs on a board through the user's own ssh. The board does not need precfix."""

import hashlib
import posixpath
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from precfix.backends.connection import Connection, ConnectionLost
from precfix.backends.host import WORKER, Finished, finished
from precfix.errors import BackendError
from precfix.progress import Pause, Progress, Resume, silent
from precfix.storage.cache import digest
from precfix.storage.files import content_hash

# The seconds to wait before each attempt to restore a lost connection.
_PAUSES = (0.0, 2.0, 10.0)


class SshHost:
    """Runs jobs on a board, over a pool of open connections with one for each running job.

    Every request is idempotent, so a request that a lost connection interrupted is sent again.
    """

    def __init__(
        self, name: str, python: str, cache: str, scratch: Path, progress: Progress = silent
    ) -> None:
        self.name: str | None = name
        self._connect = partial(Connection, name, python, cache)
        self._scratch, self._progress = scratch, progress
        self._idle: list[Connection] = []
        self._busy: set[Connection] = set()
        self._present: set[str] = set()
        self._pool, self._sending = threading.Lock(), threading.Lock()
        self._logging_in = threading.Lock()
        self._root, self._closed = "", False
        scratch.mkdir(parents=True, exist_ok=True)

    def send(self, name: str, content: Callable[[], bytes]) -> str:
        return self._put(f"inputs/{name}", content)

    def share(self, path: Path) -> str:
        return self.send(f"{content_hash(path)[:16]}-{_ascii_name(path.name)}", path.read_bytes)

    def artifact(self, name: str) -> str:
        if not self._root:
            self.checksum("none")  # any request connects, which sets the root folder
        return posixpath.join(self._root, "artifacts", name)

    def checksum(self, name: str) -> str | None:
        return self._checksum(f"artifacts/{name}")

    def _checksum(self, path: str) -> str | None:
        found: str | None = self._ask({"verb": "has", "path": path})["sha256"]
        return found

    def fetch(self, name: str) -> Path:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            self._ask({"verb": "get", "path": f"artifacts/{name}"}, into=Path(folder))
            return (Path(folder) / name).replace(self._scratch / name)

    @contextmanager
    def run(self, job: Mapping[str, Any], timeout: float) -> Iterator[Finished]:
        request = {"verb": "run", "id": uuid.uuid4().hex, "code": self._code, "timeout": timeout}
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            folder = Path(name)
            reply = self._ask(request | {"job": {**job, "watch_client": True}}, into=folder)
            with suppress(BackendError):  # the result has arrived, so a failed cleanup is harmless
                self._ask_once({"verb": "forget", "id": request["id"]})
            yield finished(folder, reply["status"], timeout)

    def close(self) -> None:
        with self._pool:
            self._closed = True
            for connection in self._busy:
                connection.interrupt()
            while self._idle:
                self._idle.pop().close()

    @cached_property
    def _code(self) -> str:
        """The board's folder with this version of the worker, which is uploaded on first use."""
        self._ask({"verb": "trim"})
        files = sorted(WORKER.glob("*.py"))
        folder = f"code/{digest([(path.name, content_hash(path)) for path in files])}"
        for path in files:
            self._put(f"{folder}/worker/{path.name}", path.read_bytes)
        return folder

    def _put(self, path: str, content: Callable[[], bytes]) -> str:
        with self._sending:
            if path not in self._present:
                data = content()
                if self._checksum(path) != hashlib.sha256(data).hexdigest():
                    self._ask({"verb": "put", "path": path, "size": len(data)}, data)
            self._present.add(path)
        return posixpath.join(self._root, path)

    def _ask(
        self, request: Mapping[str, Any], payload: bytes = b"", into: Path | None = None
    ) -> Mapping[str, Any]:
        pauses = iter(_PAUSES)
        while True:
            try:
                return self._ask_once(request, payload, into)
            except ConnectionLost as error:
                if not self._root:
                    raise BackendError(
                        f"Cannot connect to {self.name}: {error}. Check that `ssh {self.name}` "
                        "works, preferably with a key instead of a password."
                    ) from error
                if (pause := next(pauses, None)) is None:
                    raise BackendError(
                        f"The connection to {self.name} was lost: {error}. Run the same command "
                        "again to continue. Finished measurements are cached."
                    ) from error
                time.sleep(pause)

    def _ask_once(
        self, request: Mapping[str, Any], payload: bytes = b"", into: Path | None = None
    ) -> Mapping[str, Any]:
        with ExitStack() as held:
            with self._logging_in:  # ssh may ask for a password, and two prompts would mix
                connection = held.enter_context(self._borrowed())
                if not connection.root:
                    connection.start()
                    self._root = connection.root
                    self._progress(Resume(f"Connected to {self.name}"))
            return connection.ask(request, payload, into)

    @contextmanager
    def _borrowed(self) -> Iterator[Connection]:
        """Yield an idle connection, or a new one that has not been started yet."""
        with self._pool:
            if self._closed:
                raise BackendError(f"The connection to {self.name} has been closed.")
            if not self._idle:
                self._progress(Pause(f"Connecting to {self.name}"))
            connection = self._idle.pop() if self._idle else self._connect()
            self._busy.add(connection)
        answered = False
        try:
            yield connection
            answered = True
        finally:
            with self._pool:
                self._busy.discard(connection)
                if answered and not self._closed:
                    self._idle.append(connection)
                else:
                    # Whatever broke this connection has probably broken the idle ones too.
                    for stale in (connection, *self._idle):
                        stale.close()
                    self._idle.clear()


def _ascii_name(name: str) -> str:
    """Convert a file name to ASCII.

    Python 3.6 can only open files with ASCII names if the board's locale is C.
    """
    return name.encode("ascii", "replace").decode()[-100:]
