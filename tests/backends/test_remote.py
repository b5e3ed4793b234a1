"""Workers that crash, hang or lose their client, on this machine and behind a real sshd."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import precfix
from precfix.errors import BackendError, CandidateError, InputError, KilledError
from precfix.options import parse_option
from tests import zoo
from tests.backends.test_typing import CUSTOM, HOT, HOT_BIAS, is_right
from tests.fake_tensorrt import FakeTensorRT, Rig, candidate_for, twice_plugin
from tests.fake_tensorrt.sshd import is_running, wait_for, write_script
from tests.models import Example, matrix
from tests.output.deployment.test_files import script, write_files

LARGE = Example(
    "(float[2,64] x) => (float[2,64] y) { [first] h = MatMul(x, w)  [second] y = MatMul(h, v) }",
    zoo.normal(2, 64),
    {"w": matrix(64, 64), "v": matrix(64, 64, seed=1)},
)


def with_fault(fault):
    """Return a model that makes the fake builder crash, hang or wait, by naming a node so."""
    return replace(LARGE, text=LARGE.text.replace("first", fault))


@pytest.fixture(params=["local", "ssh"])
def anywhere(request, machine, monkeypatch):
    if request.param == "ssh":
        return request.getfixturevalue("board")
    machine.install(monkeypatch)
    return {}


@pytest.fixture
def rig(tmp_path):
    made = []

    def make(example, **options):
        made.append(Rig(tmp_path, example, **options))
        return made[-1]

    yield make
    for each in made:
        each.host.close()


def worker_of(machine, builds):
    """Return the process id of the build after the first `builds`, which include the probe's."""
    return wait_for(lambda: machine.events("build")[builds:])[0]["pid"]


def test_a_crash_or_a_hang_costs_one_job(anywhere, rig, machine):
    made = rig(LARGE, **anywhere)
    with pytest.raises(CandidateError, match="ended with SIGSEGV"):
        made.backend.build(candidate_for(with_fault("crash")))
    impatient = rig(LARGE, build_timeout=2, **anywhere)
    with pytest.raises(CandidateError, match=r"did not finish in 2 s \(see --build-timeout\)"):
        impatient.backend.build(candidate_for(with_fault("hang")))
    assert not any(is_running(event["pid"]) for event in machine.events("build"))
    assert is_right(made, made.candidate())


def test_a_killed_build_is_tried_once_more(anywhere, rig, machine):
    made = rig(LARGE, build_timeout=60, **anywhere)
    with ThreadPoolExecutor() as pool:
        doomed = pool.submit(made.backend.build, candidate_for(with_fault("hang")))
        worker = worker_of(machine, 1)
        assert is_right(made, made.candidate())  # another job runs beside it
        os.kill(worker, signal.SIGKILL)
        os.kill(worker_of(machine, 3), signal.SIGKILL)
        with pytest.raises(KilledError, match="SIGKILL, which usually means too little memory"):
            doomed.result()
    assert is_right(made, made.candidate())


def test_no_child_outlives_a_killed_client(anywhere, machine, tmp_path, request):
    code = (
        "from pathlib import Path; from tests.backends.test_remote import Rig, with_fault\n"
        f"rig = Rig(Path({str(tmp_path)!r}), with_fault('hang'), **{anywhere!r})\n"
        "rig.backend.build(rig.candidate())"
    )
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[2]) as client:
        try:
            children = [worker_of(machine, 1)]
        finally:
            client.kill()
    if anywhere:
        children += map(int, (tmp_path / "agents").read_text().split())
        children.append(request.getfixturevalue("server").clients[-1])
    assert wait_for(lambda: not any(map(is_running, children)), seconds=10)


def test_a_repair_on_a_board_sends_each_file_once(board, machine, tmp_path):
    def repair(cache):
        options = {"output": tmp_path / "out", "cache": tmp_path / cache, "backend": "tensorrt"}
        result = precfix.repair(LARGE.model(), LARGE.samples(2), **options, **board)
        files = (tmp_path / "board/v2/board/inputs").iterdir()
        return result, {path.name: path.stat().st_ino for path in files}

    first, sent = repair("one")
    assert first.verification.proven and first.environment.host == "board"
    assert first.verification.latency.median_ms > 0
    assert (tmp_path / "out/model.engine").read_bytes().startswith(b"8.6.2")
    assert sum("." not in name for name in sent) == 2  # the weights, shared by all candidates
    assert repair("two")[1] == sent
    assert not list((tmp_path / "board/v2/board/jobs").iterdir())


@pytest.mark.builds
def test_real_engines_are_built_through_ssh(server, rig, tmp_path):
    made = rig(LARGE, **server.options(tmp_path, sys.executable, {}))
    size = made.backend.build(made.candidate()).bytes
    assert made.backend.engine_file(made.candidate()).stat().st_size == size > 1000
    assert len(list((tmp_path / "board").rglob("*.engine"))) == 1


def test_a_job_that_a_dropped_connection_cut_short_is_run_again(board, rig, server, machine):
    made = rig(with_fault("wait"), **board)
    with ThreadPoolExecutor() as pool:
        build = pool.submit(made.backend.build, made.candidate())
        first = worker_of(machine, 1)
        os.kill(server.clients[-1], signal.SIGKILL)
        assert worker_of(machine, 2) != first and not is_running(first)
        Path(f"{machine.log}.go").touch()
        assert build.result().bytes > 0


def test_a_job_that_finished_as_the_connection_dropped_is_not_run_again(
    board, rig, server, machine, tmp_path
):
    made = rig(with_fault("wait"), **board)
    with ThreadPoolExecutor() as pool:
        build = pool.submit(made.backend.build, made.candidate())
        worker, client = worker_of(machine, 1), server.clients[-1]
        os.kill(client, signal.SIGSTOP)
        try:
            Path(f"{machine.log}.go").touch()
            wait_for(lambda: not is_running(worker))
        finally:
            os.kill(client, signal.SIGKILL)
        assert build.result().bytes > 0
    assert len(machine.events("build")) == 2


def test_a_lost_board_ends_the_run_and_keeps_what_was_finished(board, rig, server, machine):
    made = rig(LARGE, **board)
    made.backend.build(made.candidate())
    server.down.touch()
    os.kill(server.clients[-1], signal.SIGKILL)
    with pytest.raises(BackendError, match=r"was lost: .*No route to host") as caught:
        made.backend.build(made.candidate(fp32=["first"]))
    assert not isinstance(caught.value, CandidateError)  # the candidate did not cause the error
    server.down.unlink()
    assert rig(LARGE, **board).backend.built(made.candidate())


def test_paths_are_not_interpreted_and_login_output_is_ignored(board, rig, server, tmp_path):
    odd = "a b'c\"; touch hit; $(touch hit) `touch hit`"
    write_script(server.home / odd, f'printf "Welcome"; exec {board["host_python"]} "$@"')
    library = twice_plugin(tmp_path).rename(tmp_path / f"{odd}.so")
    options = {"host_python": str(server.home / odd), "host_cache": f"~/{odd}.d"}
    made = rig(CUSTOM, **board | options, plugin=(library,))
    wanted = 2 * np.maximum(made.samples.get(0)["x"], 0)
    np.testing.assert_allclose(made.outputs(made.candidate(fp32=["custom"]))[0], wanted, rtol=1e-3)
    (sent,) = (server.home / f"{odd}.d").rglob("*.so")
    assert sent.read_bytes() == library.read_bytes()
    assert not [*server.home.rglob("hit"), *tmp_path.rglob("hit"), *Path.home().glob("hit")]


def test_each_way_of_failing_to_start_has_its_remedy(board, rig, server, tmp_path, monkeypatch):
    with pytest.raises(BackendError, match=r"python9 cannot be run on board: .*--host-python"):
        rig(LARGE, **board | {"host_python": "python9"})
    with pytest.raises(BackendError, match=r"Not a directory.*--host-cache"):
        rig(LARGE, **board | {"host_cache": str(tmp_path / "python")})
    with pytest.raises(BackendError, match=r"Cannot connect to nobody@board: .*Permission denied"):
        rig(LARGE, **board | {"host": "nobody@board"})
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendError, match="Install OpenSSH"):
        rig(LARGE, **board)


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "a b", "a;b", "$(x)", "", 7])
def test_a_host_cannot_be_a_flag_or_a_command(host):
    with pytest.raises(InputError, match="USER@BOARD"):
        parse_option("host", host)


def test_the_board_deletes_the_least_recently_used_files(board, rig, tmp_path):
    root = tmp_path / "board/v2/board"
    (root / "jobs/lost").mkdir(parents=True)
    (root / "inputs").mkdir()
    for name, size in {"oldest": 3 << 30, "older": 3 << 30, "cut.part": 1}.items():
        with (root / "inputs" / name).open("wb") as sparse:
            sparse.truncate(size)
    for time, name in enumerate(["inputs/oldest", "inputs/older", "inputs/cut.part", "jobs/lost"]):
        os.utime(root / name, (time, time))
    rig(LARGE, **board)
    assert [path.name for path in root.glob("[ij]*/*")] == ["older"]


@pytest.fixture
def python36():
    if not (python := os.environ.get("PRECFIX_TEST_PYTHON36")):
        pytest.skip("PRECFIX_TEST_PYTHON36 does not name a Python 3.6 that has NumPy")
    assert subprocess.check_output([python, "-V"], text=True).startswith("Python 3.6.")
    return python


def test_a_board_with_python_3_6_builds_runs_and_times(python36, server, rig, tmp_path):
    variables = FakeTensorRT(tmp_path, "8.2.1.9", dla_cores=2).variables | {"LC_ALL": "C"}
    made = rig(HOT_BIAS, **server.options(tmp_path, python36, variables))
    assert made.environment.runs, made.environment.obstacle
    assert is_right(made, made.candidate(fp32=HOT))
    assert made.backend.time([made.candidate(fp32=HOT)], made.samples, 0)[0].median_ms > 0
    assert made.backend.build(made.candidate(target="dla")).on_gpu


def test_the_build_script_runs_on_python_3_6(python36, rig, tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, "8.2.1.9").install(monkeypatch)
    write_files(rig(HOT_BIAS), tmp_path / "out", built=False, fp32=HOT)
    assert script(tmp_path / "out", python=python36).stdout.startswith("Wrote")
