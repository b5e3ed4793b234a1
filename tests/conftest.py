import functools
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import precfix
from precfix.backends import ssh
from precfix.backends.host import LocalHost
from precfix.backends.probe import probe
from tests.fake_tensorrt import FakeTensorRT
from tests.fake_tensorrt.sshd import running_sshd


@pytest.fixture(autouse=True)
def _private_state(tmp_path, monkeypatch):
    monkeypatch.setenv("PRECFIX_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PRECFIX_GPU_LOCK", str(tmp_path / "gpu"))


@functools.cache
def this_machine():
    with tempfile.TemporaryDirectory() as folder:
        return probe(LocalHost(Path(folder), Path(folder)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not this_machine().runs:
        pytest.skip(f"cannot run engines: {this_machine().obstacle}")
    if item.get_closest_marker("builds") and not this_machine().builds:
        pytest.skip(f"cannot build engines: {this_machine().obstacle}")


@pytest.fixture
def repair(tmp_path):
    """Repair an Example on the emulator, into tmp_path / "out", without TensorRT."""

    def call(example, **options):
        defaults = {"backend": "emulator", "no_engine": True, "output": tmp_path / "out"}
        return precfix.repair(example.model(), **{"inputs": example.samples()} | defaults | options)

    return call


@pytest.fixture
def cli(tmp_path):
    """Run the real command in tmp_path. No run may end in a traceback."""

    def call(*arguments, **keywords):
        command = [sys.executable, "-m", "precfix", *map(str, arguments)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, **keywords)
        assert "Traceback" not in done.stderr
        assert "hit an internal error" not in done.stderr
        return done

    return call


@pytest.fixture(scope="session")
def _sshd(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server


@pytest.fixture
def server(_sshd, monkeypatch):
    monkeypatch.setattr(ssh, "_PAUSES", (0, 0))
    return _sshd.install(monkeypatch)


@pytest.fixture
def machine(tmp_path):
    return FakeTensorRT(tmp_path, "8.6.2")


@pytest.fixture
def board(server, machine, tmp_path):
    return server.options(tmp_path, sys.executable, machine.variables)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """Work in a copy of the examples and configs, with every GPU hidden."""
    folder = tmp_path / "checkout"
    for name in ("examples", "configs"):
        shutil.copytree(Path(__file__).parents[1] / name, folder / name)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("COLUMNS", "200")
    handler = signal.getsignal(signal.SIGTERM)
    yield folder
    signal.signal(signal.SIGTERM, handler)
