"""A real sshd on loopback, and an `ssh` on PATH whose config knows it as "board"."""

import getpass
import os
import shlex
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

_SERVER = """
ListenAddress 127.0.0.1:{port}
HostKey {folder}/host
AuthorizedKeysFile {folder}/user.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
PermitUserRC no
SetEnv HOME={folder}/home
"""
_CLIENT = """
Host *
    HostName 127.0.0.1
    Port {port}
    User {user}
    IdentityFile {folder}/user
    IdentitiesOnly yes
    IdentityAgent none
    UserKnownHostsFile {folder}/known_hosts
    GlobalKnownHostsFile /dev/null
    BatchMode yes
    KexAlgorithms curve25519-sha256
"""


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False


def write_script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class Server:
    """While the file `down` exists, ssh fails as it does when the board is unreachable."""

    def __init__(self, folder):
        self.folder, self.home, self.down = folder, folder / "home", folder / "down"

    def install(self, monkeypatch):
        self.down.unlink(missing_ok=True)
        monkeypatch.setenv("PATH", f"{self.folder / 'bin'}{os.pathsep}{os.environ['PATH']}")
        return self

    @property
    def clients(self):
        """The process ids of each ssh so far."""
        return [int(line) for line in (self.folder / "clients").read_text().split()]

    def options(self, folder, python, variables):
        """Options for a board whose Python runs with these variables, and notes its process id."""
        settings = {**variables, "PRECFIX_GPU_LOCK": str(folder / "gpu")}
        words = ["env", *(f"{name}={value}" for name, value in settings.items()), str(python)]
        note = f"echo $$ >> {shlex.quote(str(folder / 'agents'))}"
        script = write_script(folder / "python", f'{note}\nexec {shlex.join(words)} "$@"')
        return {"host": "board", "host_python": str(script), "host_cache": str(folder / "board")}


@contextmanager
def running_sshd(folder):
    sshd = shutil.which("sshd", path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))
    if not sshd or not shutil.which("ssh"):
        pytest.skip("OpenSSH's server is not installed (Debian: openssh-server)")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        facts = {"folder": folder, "port": free.getsockname()[1], "user": getpass.getuser()}
    for key in ("host", "user"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
        subprocess.run(keygen, check=True)
    (folder / "home").mkdir()
    (folder / "known_hosts").write_text(
        f"[127.0.0.1]:{facts['port']} {(folder / 'host.pub').read_text()}"
    )
    (folder / "sshd_config").write_text(_SERVER.format(**facts))
    (folder / "config").write_text(_CLIENT.format(**facts))
    write_script(
        folder / "bin/ssh",
        f"echo $$ >> {folder}/clients\n"
        f"[ -e {folder}/down ] && echo 'ssh: connect to host: No route to host' >&2 && exit 255\n"
        f'exec {shutil.which("ssh")} -F {folder}/config "$@"',
    )
    command = [sshd, "-f", folder / "sshd_config"]
    checked = subprocess.run([*command, "-t"], capture_output=True, text=True)
    if checked.returncode:  # as root, it wants the folder /run/sshd
        pytest.skip(f"sshd cannot start: {checked.stderr.strip()}")
    log = folder / "sshd.log"
    with subprocess.Popen([*command, "-D", "-E", log]) as process:
        try:
            wait_for(lambda: log.exists() and "listening" in log.read_text())
            yield Server(folder)
        finally:
            process.terminate()
