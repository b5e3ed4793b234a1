"""One ssh session with the agent on a board."""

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
_GARBLED = "something on the board prints into the connection"
# All else that the board is told travels as data on standard input, where no shell reads it.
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
    """ssh could not connect, or lost the connection. Another try may work."""


class Connection:
    """Requests to the agent, and its replies.

    `root` is the folder that the agent keeps on the board.
    """

    def __init__(self, destination: str, python: str, cache: str) -> None:
        self._destination, self._python, self._cache = destination, python, cache
        # A session starts in the home folder, and quotes would keep a tilde from expanding.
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
                f"--host needs ssh, which does not start: {error.strerror}. Install OpenSSH."
            ) from error
        self._to = cast(IO[bytes], self._process.stdin)
        self._from = cast(IO[bytes], self._process.stdout)
        self.root = ""

    def start(self) -> None:
        source = (WORKER / "agent.py").read_bytes()
        self._write(b"%d\n" % len(source), source, json.dumps(self._cache).encode(), b"\n")
        self.root = self._reply()["root"]

    def ask(
        self, request: Mapping[str, Any], payload: bytes = b"", into: Path | None = None
    ) -> Mapping[str, Any]:
        """Files that come with the reply are written to the folder `into`."""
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
            pass  # whatever the login scripts print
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
        said = lines[-1].strip().rstrip(".")[:300] if lines else "the connection closed"
        if status is None or status < 0 or status == _SSH_FAILED:
            return ConnectionLost(said)
        if said.startswith(_MARK.decode()):
            return BackendError(
                f"A file could not be read or written on {where}: {said[len(_MARK) :]}. Check "
                "the space and the rights there, or choose another folder with --host-cache."
            )
        problem = "cannot be run" if status in _CANNOT_EXECUTE else "failed"
        return BackendError(
            f"{self._python} {problem} on {where}: {said}. Name a Python 3.6 or later that has "
            "TensorRT with --host-python."
        )

    def interrupt(self) -> None:
        """The agent sees its input end, and ends its job."""
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        for stream in (self._to, self._from, self._log):
            with suppress(OSError):
                stream.close()
