"""`precfix batch` with real processes, here and on a Dask cluster on loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from precfix import BackendError, InputError
from precfix.batch import record, reports
from precfix.batch.job import BatchResult, Job, JobResult, Outcome
from precfix.batch.job_file import read_jobs
from precfix.batch.process import Children
from precfix.batch.run import run_batch
from precfix.storage.output_folder import write_summaries
from tests import zoo
from tests.model.onnx_io.test_model_files import PLACES, VALUES, pointing_to, saved
from tests.models import Example, emulated_error, matrix

DEFAULTS = """
output: out
defaults: {model: net/model.onnx, inputs: net/inputs, backend: emulator, no_engine: true}
"""


@pytest.fixture
def jobs(tmp_path):
    """Write jobs.yaml for a small model that overflows."""
    zoo.CONV_OVERFLOW.save(tmp_path / "net")

    def write(text):
        (tmp_path / "jobs.yaml").write_text(DEFAULTS + text)
        return read_jobs(tmp_path / "jobs.yaml")

    return write


def process_of(job):
    """Wait until the job is under way, and return the id of its process."""
    log, deadline = job.folder / "job.log", time.monotonic() + 120
    while not (log.exists() and "Reading the model" in log.read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return int(re.search(r"Process (\d+)", log.read_text())[1])


def statuses(result):
    return {job.name: job.outcome.status for job in result.jobs}


def test_each_job_gets_its_own_verdict_and_a_second_run_skips_the_finished(jobs, cli, tmp_path):
    (tmp_path / "broken.onnx").write_text("not a model")
    jobs("""jobs:
      - {name: broken, model: broken.onnx}
      - {name: good}
      - {name: random, inputs: null}
      - {name: strict, strict: true}
      - {name: wrong, strategies: constants}
    """)
    first, out = cli("batch", "jobs.yaml"), tmp_path / "out"
    assert first.returncode == 2
    assert "5 jobs: 1 passed, 1 unproven, 2 failed, 1 error" in first.stdout
    assert re.search(r"good +passed +emulator +\d\.\de-0\d +1\.0\dx \(estimate\) +0", first.stdout)
    assert re.search(r"error: broken: .*not an ONNX model", first.stderr)
    assert re.search(r"error: strict: .*--strict needs", first.stderr)
    repaired, example = onnx.load(out / "good/model.onnx"), zoo.CONV_OVERFLOW
    assert emulated_error(example.model(), repaired, example.samples(2, seed=9)) < 1e-2

    links = re.findall(r'href="([^"]+)"', (out / "index.html").read_text())
    assert {"good/report.html", "good/plan.yaml", "broken/job.log"} <= set(links)
    assert all((out / link).is_file() for link in links)

    written = (out / "good/model.onnx").stat().st_mtime_ns
    second = cli("batch", "jobs.yaml", "--json", "--quiet", "--jobs", "2")
    assert second.returncode == 2
    assert second.stdout == (out / "batch.json").read_text()
    reused = {job["name"]: job["outcome"]["reused"] for job in json.loads(second.stdout)["jobs"]}
    assert reused == {"broken": False, "good": True, "random": True, "strict": True, "wrong": True}
    assert (out / "good/model.onnx").stat().st_mtime_ns == written
    suite = ElementTree.parse(out / "junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["5", "2", "1"]
    assert [case.get("name") for case in suite.findall("*[failure]")] == ["strict", "wrong"]
    assert cli("batch", "jobs.yaml", "--only", "wrong").returncode == 1
    assert cli("batch", "jobs.yaml", "--only", "good").returncode == 0


def test_a_mistake_in_the_last_job_stops_the_batch_before_any_work(jobs, cli, tmp_path):
    jobs("jobs: [name: a, name: b]")
    assert cli("batch", "jobs.yaml", "--dry-run").stdout == "a\nb\n"
    (tmp_path / "jobs.yaml").write_text(DEFAULTS + "jobs:\n- name: a\n- seeds: 1\n  strict: 4")
    done = cli("batch", "jobs.yaml")
    assert done.returncode == 2
    assert re.fullmatch(r"error: .*line 6: .*'seed'\?\nerror: .*line 7: .*\n", done.stderr)
    assert not (tmp_path / "out").exists()


def test_a_job_runs_again_when_its_results_are_touched_or_when_forced(jobs):
    (job,) = jobs("").jobs
    with closing(Children()) as children:
        assert [children.run(job, force).reused for force in (False, False, True)] == [0, 1, 0]
        for damage in (
            (job.folder / "model.onnx").unlink,
            lambda: (job.folder / "plan.yaml").write_text("edited"),
            lambda: (job.folder / "job.json").write_text('{"outcome": []}'),
        ):
            damage()
            outcome = children.run(job, False)
            assert (outcome.status, outcome.reused) == ("passed", False)
        assert not children.run(replace(job, options={**job.options, "headroom": 8}), False).reused


def test_the_fingerprint_depends_on_content_and_not_on_paths(jobs, tmp_path):
    net = tmp_path / "net"
    onnx.save(
        zoo.CONV_OVERFLOW.model(), net / "model.onnx", save_as_external_data=True, location="w"
    )
    (job,) = jobs("").jobs
    seen = [record.fingerprint(job)]
    copy = shutil.copytree(net, tmp_path / "copy", copy_function=shutil.copy)
    same = {"inputs": copy / "inputs", "cache": copy, "headroom": 4.0}
    assert record.fingerprint(Job("x", copy / "model.onnx", copy, job.options | same)) == seen[0]
    for change in (
        lambda: (net / "w").write_bytes((net / "w").read_bytes()[::-1]),
        lambda: np.savez(net / "inputs/0.npz", x=np.zeros(3)),
        (net / "inputs/1.npz").unlink,
        lambda: onnx.save(zoo.HEALTHY.model(), net / "model.onnx"),
    ):
        change()
        seen.append(record.fingerprint(job))
    assert len(set(seen)) == 5


@pytest.mark.parametrize("place", PLACES)
def test_the_fingerprint_follows_external_data_wherever_it_appears(place, tmp_path):
    job, seen = Job("x", saved(pointing_to("data.bin", place), tmp_path), tmp_path, {}), set()
    for values in (VALUES, VALUES + 1):
        values.tofile(tmp_path / "data.bin")
        seen.add(record.fingerprint(job))
    assert len(seen) == 2


def test_the_scripts_of_two_jobs_share_no_process_and_a_loader_is_never_skipped(jobs, tmp_path):
    (tmp_path / "load.py").write_text(
        "import builtins, glob, numpy\n"
        "assert not hasattr(builtins, 'loaded')\n"
        "builtins.loaded = True\n"
        "print('noise')\n"
        "def load_data():\n"
        f"    for path in sorted(glob.glob({str(tmp_path / 'net/inputs/*.npz')!r})):\n"
        "        yield dict(numpy.load(path))\n"
    )
    (job,) = jobs("jobs: [{inputs: null, data-loader-script: load.py}]").jobs
    with closing(Children()) as children:
        outcomes = [children.run(job, False) for _ in range(2)]
    assert [(outcome.status, outcome.reused) for outcome in outcomes] == [("passed", False)] * 2
    assert "noise" in (job.folder / "job.log").read_text()


def test_a_job_keeps_every_line_of_the_summary_but_the_list_of_files(jobs, tmp_path):
    text = """(float[1,4,8,8] x) => (float[1,4,8,8] y) {
    a = Conv(x, w)  b = Erf(a)  c = Conv(b, w)  d = Atan(c)  e = Softsign(d)  y = Conv(e, w) }"""
    Example(text, zoo.normal(1, 4, 8, 8), {"w": matrix(4, 4, 1, 1)}).save(tmp_path / "dla")
    given = "model: dla/model.onnx, inputs: dla/inputs, target: dla, strategies: scale"
    (job,) = jobs(f"jobs: [{{{given}}}]").jobs
    with closing(Children()) as children:
        outcome = children.run(job, False)
    groups = json.loads((job.folder / "report.json").read_text())["dla"]["off_dla"]
    on_gpu = [line for line in outcome.summary if line.startswith("On GPU   ")]
    assert len(on_gpu) == len(groups) > 1
    assert all(line in (job.folder / "job.log").read_text() for line in on_gpu)
    assert outcome.summary[0] == f"Verdict  {outcome.message}" and "PASSED" in outcome.message
    assert "model.onnx" not in str(outcome.summary)


def test_a_crash_or_a_timeout_stops_no_other_job(jobs):
    file = jobs("jobs: [name: crashes, {name: slow, timeout: 0.05}, name: next]")
    with ThreadPoolExecutor() as background:
        running = background.submit(run_batch, file)
        os.kill(process_of(file.jobs[0]), signal.SIGKILL)
    result = running.result()
    assert statuses(result) == {"crashes": "error", "slow": "error", "next": "passed"}
    assert "SIGKILL" in result.jobs[0].outcome.message
    assert "Raise its `timeout`" in result.jobs[1].outcome.message
    assert result.exit_status == 3


def test_an_interrupted_batch_leaves_no_process_and_no_stale_summary(jobs, tmp_path):
    file = jobs("jobs: [name: a, name: b]")
    file.folder.mkdir()
    write_summaries(file.folder, {"junit.xml": b"from the last run"})
    command = [sys.executable, "-m", "precfix", "batch", file.path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as batch:
        child = process_of(file.jobs[0])
        batch.terminate()
        assert batch.stderr.read().startswith("error: Interrupted")
    assert batch.returncode == 130
    assert [path.name for path in file.folder.glob("[!.]*")] == ["a"]
    with pytest.raises(ProcessLookupError):
        os.kill(child, 0)


def test_an_output_that_is_a_file_is_refused(jobs, tmp_path):
    (tmp_path / "out").touch()
    with pytest.raises(InputError, match="Choose another --output"):
        run_batch(jobs(""))


def test_names_in_messages_stay_text(tmp_path):
    message = "node '</failure><script>&amp;\x00\x1b[2J\ud800\ufffe' failed"
    outcome = Outcome("failed", 1, message, summary=(message,), files=("report.html",))
    job = JobResult("a", tmp_path, "fp16", None, tmp_path / "javascript:a #1", outcome)
    result = BatchResult(tmp_path / "<b>.yaml", tmp_path, (job,), 1, 0.0)
    failure = ElementTree.fromstring(reports.junit(result).encode()).find(".//failure")
    assert failure.text == r"node '</failure><script>&amp;\x00\x1b[2J\ud800\ufffe' failed"
    page = reports.index(result).encode()
    assert page.count(b"<script>") == 1
    assert b"<b>" not in page
    assert b'href="javascript%3Aa%20%231/report.html"' in page


@pytest.fixture
def distributed():
    return pytest.importorskip("distributed", reason="the extra `dask` is not installed")


@pytest.fixture
def cluster(distributed, tmp_path):
    import dask

    # Otherwise workers that have lost their scheduler take half a minute to close.
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "5s"}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            local_directory=tmp_path / "dask",
        ) as started,
    ):
        yield started


def test_every_job_has_one_complete_result_after_a_dask_worker_is_killed(jobs, cluster):
    import psutil

    file, lines = jobs("matrix: {seed: [1, 2, 3, 4]}"), []
    victim = file.jobs[0]
    with ThreadPoolExecutor() as background:
        running = background.submit(
            run_batch, file, scheduler=cluster.scheduler_address, progress=lines.append
        )
        child = psutil.Process(process_of(victim))
        child.suspend()
        assert not (victim.folder / "job.json").exists()
        child.parent().kill()
        child.resume()
    result = running.result()
    assert statuses(result) == {job.name: "passed" for job in file.jobs}
    assert len(lines) == 4
    assert process_of(victim) != child.pid
    assert not child.is_running() or child.status() == psutil.STATUS_ZOMBIE
    for job, done in zip(file.jobs, result.jobs, strict=True):
        onnx.checker.check_model(job.folder / "model.onnx", full_check=True)
        assert set(os.listdir(job.folder)) == {
            *done.outcome.files,
            "job.json",
            "job.log",
            ".job.lock",
            ".precfix.json",
        }
    assert all(job.outcome.reused for job in run_batch(file).jobs)


def test_losing_the_scheduler_ends_the_batch_with_errors(jobs, cluster):
    file = jobs("matrix: {seed: [1, 2, 3]}")
    with ThreadPoolExecutor() as background:
        running = background.submit(run_batch, file, jobs=1, scheduler=cluster.scheduler_address)
        process_of(file.jobs[0])
        cluster.sync(cluster.scheduler.close)
    result = running.result()
    assert (result.exit_status, result.jobs[-1].outcome.status) == (3, "error")
    assert (file.folder / "junit.xml").exists()


def test_a_scheduler_that_is_not_there_is_reported(jobs, distributed):
    import dask

    file = jobs("")
    with socket.socket() as silent, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(BackendError, match="No Dask scheduler answers"):
            run_batch(file, scheduler=f"tcp://127.0.0.1:{silent.getsockname()[1]}")
    with pytest.raises(InputError, match="Give the address"):
        run_batch(file, scheduler="nonsense://")


def test_without_dask_the_extra_is_named(jobs, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(BackendError, match=r"precfix\[dask\]"):
        run_batch(jobs(""), scheduler="nonsense://")
