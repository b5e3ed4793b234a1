"""However a run ends, earlier results stay intact and the next run continues."""

import json
import os
import resource
import signal
import subprocess
import sys
import time

import pytest

from precfix.storage.files import scratch_folder
from tests import zoo

ARGUMENTS = ("repair", "model.onnx", "--inputs", "inputs", "--output", "out")
CPU = ("--backend", "emulator", "--no-engine")
# Runs the command, which signals itself once its model is written and its report is not.
SIGNALLED = """
import os, signal, sys, precfix.cli, precfix.workflow.deliver as deliver
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits SIG_IGN
number = int(sys.argv.pop(1))
deliver.render = lambda *_: os.kill(os.getpid(), number)
precfix.cli.main()
"""


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def earlier(repair, tmp_path):
    zoo.CONV_OVERFLOW.save(tmp_path)
    repair(zoo.CONV_OVERFLOW, strategies="pin")
    return contents(tmp_path / "out")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_while_writing(number, status, earlier, repair, tmp_path):
    command = [sys.executable, "-c", SIGNALLED, str(int(number)), *ARGUMENTS, *CPU]
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == status and "Traceback" not in done.stderr
    assert contents(tmp_path / "out") == earlier
    assert repair(zoo.CONV_OVERFLOW).plan.scales


def test_a_disk_that_fills(earlier, cli, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, 12_000))

    done = cli(*ARGUMENTS, *CPU, preexec_fn=limit_file_size)
    assert done.returncode == 3 and "Earlier results are intact" in done.stderr
    assert contents(tmp_path / "out") == earlier
    assert all(path.is_file() for path in (tmp_path / "out").iterdir())


def test_two_runs_share_a_cache_and_an_output_folder(earlier, tmp_path):
    command = [sys.executable, "-m", "precfix", *ARGUMENTS, *CPU, "--quiet"]
    runs = [subprocess.Popen(command, cwd=tmp_path) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    rungs = {
        rung["file"] for rung in json.loads((tmp_path / "out/report.json").read_text())["ladder"]
    }
    assert contents(tmp_path / "out").keys() == earlier.keys() | rungs


def test_a_damaged_cache_is_measured_again(repair, tmp_path):
    first = repair(zoo.ANGLES)
    for record in (tmp_path / "cache").rglob("records/*"):
        record.write_text('{"error": ')
    assert repair(zoo.ANGLES).plan == first.plan


def test_only_the_scratch_folders_of_dead_runs_are_removed(tmp_path):
    dead = tmp_path / ".precfix-scratch-dead"
    dead.mkdir()
    with scratch_folder(tmp_path) as live:
        for folder in (dead, live):
            os.utime(folder, (time.time() - 600,) * 2)
        with scratch_folder(tmp_path):
            assert (dead.exists(), live.exists()) == (False, True)
