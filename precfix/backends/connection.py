"""One SSH connection to the agent that runs on a board."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from precfix.backends.host import WORKER
from precfix.errors import BackendError
from precfix.storage.files import content_hash

_MARK = b"precfix-agent "
_GARBLED = "another program on the board writes to the SSH session's output"
# This is the only remote command. Everything else is sent as data on standard input, so no shell
# interprets it.
_BOOTSTRAP = "import sys; s = sys.stdin.buffer; exec(s.read(int(s.readline())))"
_SETTINGS = (
    "ConnectTimeout=30",
    "ServerAliveInterval=15",
    "ServerAliveCountMax=4",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)
_SSH_FAILED, _CANNOT_EXECUTE = 255, (126, 127)
_CHUNK, _EXIT_SECONDS = 1 << 20, 5


class ConnectionLost(BackendError):
    """ssh could not connect, or lost the connection. A retry may succeed."""


class Connection:
    """Sends requests to the agent, and reads its replies.

    `root` is the agent's cache folder on the board. It is empty until `start` has been called.
    """

    def __init__(self, destination: str, python: str, cache: str) -> None:
        self._destination, self._python, self._cache = destination, python, cache
        # Quoting would keep "~" from expanding. An SSH session starts in the home folder, so a
        # relative path means the same.
        program = f"./{python[2:]}" if python.startswith("~/") else python
        remote = f"exec {shlex.quote(program)} -c {shlex.quote(_BOOTSTRAP)}"
        settings = [word for setting in _SETTINGS for word in ("-o", setting)]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._process = subprocess.Popen(
                ["ssh", "-T", *settings, "--", destination, remote],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
            )
        except OSError as error:
            self._log.close()
            raise BackendError(
                f"--host needs ssh, which cannot be started: {error.strerror}. Install OpenSSH."
            ) from error
        self._to = cast(IO[bytes], self._process.stdin)
        self._from = cast(IO[bytes], self._process.stdout)
        self.root = ""

    def start(self) -> None:
        """Send the agent's source code to the board, and wait for its first reply."""
        source = (WORKER / "agent.py").read_bytes()
        self._write(b"%d\n" % len(source), source, json.dumps(self._cache).encode(), b"\n")
        self.root = self._reply()["root"]

    def ask(
        self, request: Mapping[str, Any], payload: bytes = b"", into: Path | None = None
    ) -> Mapping[str, Any]:
        """Send a request and return the reply. Files in the reply are written to `into`."""
        self._write(json.dumps(request).encode(), b"\n", payload)
        reply = self._reply()
        for name, size, sha256 in reply["files"] if into else ():
            with (path := cast(Path, into) / Path(name).name).open("wb") as stream:
                while size:
                    if not (chunk := self._from.read(min(size, _CHUNK))):
                        raise self._failure()
                    size -= stream.write(chunk)
            if content_hash(path) != sha256:
                raise ConnectionLost(_GARBLED)
        return reply

    def _reply(self) -> Mapping[str, Any]:
        while not (line := self._line()).startswith(_MARK):
            pass  # skip any output of the login scripts
        try:
            return dict(json.loads(line.removeprefix(_MARK)))
        except ValueError:
            raise ConnectionLost(_GARBLED) from None

    def _write(self, *parts: bytes) -> None:
        try:
            self._to.writelines(parts)
            self._to.flush()
        except OSError:
            raise self._failure() from None

    def _line(self) -> bytes:
        if not (line := self._from.readline()).endswith(b"\n"):
            raise self._failure()
        return line

    def _failure(self) -> BackendError:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_EXIT_SECONDS)
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        status, where = self._process.returncode, self._destination
        detail = lines[-1].strip().rstrip(".")[:300] if lines else "the connection closed"
        if status is None or status < 0 or status == _SSH_FAILED:
            return ConnectionLost(detail)
        if detail.startswith(_MARK.decode()):
            return BackendError(
                f"A file could not be read or written on {where}: {detail[len(_MARK) :]}. Check "
                "the disk space and permissions there, or choose another folder with --host-cache."
            )
        problem = "cannot be run" if status in _CANNOT_EXECUTE else "failed"
        return BackendError(
            f"{self._python} {problem} on {where}: {detail}. Use --host-python to name a Python "
            "3.6 or later that has TensorRT installed."
        )

    def interrupt(self) -> None:
        """Kill ssh. The agent then sees its input close, and stops its job."""
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._to, self._from, self._log):
            with suppress(OSError):
                stream.close()
