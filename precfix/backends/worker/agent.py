"""The agent on a board, which stores a client's files and runs its jobs.

The client sends this file's text to a plain Python interpreter, so it uses only the standard
library. They talk over standard input and output. Each message is a line of JSON, followed by as
many bytes as that line announces. A login script may print at any time, so each of the agent's
lines starts with a marker, and each file comes with its hash.
"""

import fcntl
import hashlib
import json
import os
import select
import shutil
import subprocess
import sys
import time
import uuid
from typing import IO, Any, Dict, List, Optional, Tuple

MARK = "precfix-agent "
_CHUNK = 1 << 20
_POLL_SECONDS = 0.02
_MOST_BYTES = 4 << 30
# Another client may be about to use a file that was touched this recently.
_IN_USE_SECONDS = 6 * 3600


def copy_bytes(source: IO[bytes], sink: IO[bytes], size: int) -> None:
    while size:
        chunk = source.read(min(size, _CHUNK))
        if not chunk:
            raise EOFError
        sink.write(chunk)
        size -= len(chunk)


class Agent:
    def __init__(self, root: str) -> None:
        self._root = os.path.join(os.path.abspath(os.path.expanduser(root)), "v2", "board")
        self._in, self._out = sys.stdin.buffer, sys.stdout.buffer

    def serve(self) -> None:
        for part in ("inputs", "artifacts", "jobs"):
            os.makedirs(self._path(part), exist_ok=True)
        self._reply({"root": self._root}, [])
        verbs = {"has": self._has, "put": self._put, "get": self._get, "run": self._run}
        verbs.update(forget=self._forget, trim=self._trim)
        for line in self._in:
            request = json.loads(line.decode())
            reply, paths = verbs[request["verb"]](request)
            self._reply(reply, paths)

    def _path(self, *parts: str) -> str:
        return os.path.join(self._root, *parts)

    def _reply(self, reply: Dict[str, Any], paths: List[str]) -> None:
        files = [(os.path.basename(path), os.path.getsize(path), _sha256(path)) for path in paths]
        self._out.write(f"\n{MARK}{json.dumps(dict(reply, files=files))}\n".encode())
        for path, (_, size, _) in zip(paths, files):
            with open(path, "rb") as stream:
                copy_bytes(stream, self._out, size)
        self._out.flush()

    def _has(self, request: Dict[str, Any]) -> Tuple[Dict[str, Any], List[str]]:
        try:
            # `_trim` deletes the least recently used files
            os.utime(self._path(request["path"]))
        except FileNotFoundError:
            return {"sha256": None}, []
        return {"sha256": _sha256(self._path(request["path"]))}, []

    def _put(self, request: Dict[str, Any]) -> Tuple[Dict[str, Any], List[str]]:
        path = self._path(request["path"])
        os.makedirs(os.path.dirname(path), exist_ok=True)
        partial = f"{path}.{uuid.uuid4().hex}.part"
        try:
            with open(partial, "wb") as stream:
                copy_bytes(self._in, stream, request["size"])
            os.replace(partial, path)
        finally:
            if os.path.exists(partial):
                os.remove(partial)
        return {}, []

    def _get(self, request: Dict[str, Any]) -> Tuple[Dict[str, Any], List[str]]:
        return {}, [self._path(request["path"])]

    def _run(self, request: Dict[str, Any]) -> Tuple[Dict[str, Any], List[str]]:
        """Run a job, unless an earlier connection has finished it or is still running it."""
        folder = self._path("jobs", request["id"])
        os.makedirs(folder, exist_ok=True)
        status: Optional[int] = 0
        with open(os.path.join(folder, "log"), "ab") as log:
            while not _try_lock(log):
                self._pause()
            if not os.path.exists(os.path.join(folder, "result.json")):
                with open(os.path.join(folder, "job.json"), "w") as stream:
                    json.dump(request["job"], stream)
                status = self._wait(request, folder, log)
        names = [name for name in sorted(os.listdir(folder)) if name != "job.json"]
        return {"status": status}, [os.path.join(folder, name) for name in names]

    def _wait(self, request: Dict[str, Any], folder: str, log: IO[bytes]) -> Optional[int]:
        # NumPy 1.19.5 crashes on a Jetson without this variable. Users usually set it in ~/.bashrc,
        # which ssh does not read for a remote command.
        if os.uname().machine == "aarch64":
            os.environ.setdefault("OPENBLAS_CORETYPE", "ARMV8")
        worker = subprocess.Popen(
            [sys.executable, "-m", "worker", folder],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            cwd=self._path(request["code"]),
        )
        deadline = time.monotonic() + request["timeout"]
        try:
            while worker.poll() is None and time.monotonic() < deadline:
                self._pause()
            return worker.returncode
        finally:
            worker.kill()
            worker.wait()

    def _pause(self) -> None:
        """Wait a moment, and raise EOFError if the client has disconnected.

        The client sends nothing while it waits, so readable input means that its stream has ended.
        """
        if select.select([self._in], [], [], _POLL_SECONDS)[0]:
            raise EOFError

    def _forget(self, request: Dict[str, Any]) -> Tuple[Dict[str, Any], List[str]]:
        shutil.rmtree(self._path("jobs", request["id"]), ignore_errors=True)
        return {}, []

    def _trim(self, request: Dict[str, Any]) -> Tuple[Dict[str, Any], List[str]]:
        """Delete the least recently used files, and leftovers of disconnected clients."""
        entries = []
        for part in ("inputs", "artifacts", "jobs"):
            for name in os.listdir(self._path(part)):
                try:
                    found = os.stat(self._path(part, name))
                except FileNotFoundError:
                    continue
                entries.append((found.st_mtime, found.st_size, self._path(part, name)))
        total = sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            if time.time() - used < _IN_USE_SECONDS:
                break
            if os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)
            elif (total > _MOST_BYTES or path.endswith(".part")) and os.path.exists(path):
                os.remove(path)
                total -= size
        return {}, []


def _sha256(path: str) -> str:
    found = hashlib.sha256()
    with open(path, "rb") as stream:
        for chunk in iter(lambda: stream.read(_CHUNK), b""):
            found.update(chunk)
    return found.hexdigest()


def _try_lock(stream: IO[bytes]) -> bool:
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


if __name__ == "__main__":
    try:
        Agent(json.loads(sys.stdin.buffer.readline().decode())).serve()
    except (EOFError, BrokenPipeError):
        os._exit(0)
    except OSError as error:
        sys.exit(f"{MARK}{error}")
