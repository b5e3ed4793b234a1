"""`precfix doctor`, and what it reads of a board."""

import json
import os
import signal
from dataclasses import replace

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from precfix.backends.host import LocalHost
from precfix.backends.tensorrt import TensorRTBackend
from precfix.backends.worker.board import describe_board
from precfix.cli.doctor import doctor as doctor_command
from precfix.model.legalize.dla import legalize_for_dla
from precfix.model.legalize.dla.limits import dla_refusals
from precfix.model.onnx_io.export import to_proto
from precfix.options import Options
from precfix.storage.cache import Cache
from precfix.targets.platforms import Platform
from precfix.workflow import doctor
from precfix.workflow.probes import dla_probes, gpu_probes
from tests.conftest import this_machine
from tests.fake_tensorrt import FakeTensorRT
from tests.fake_tensorrt.sshd import write_script
from tests.graphs import structure_of
from tests.oracle import run

PROBES = [*gpu_probes(has_layer_norm=True), *dla_probes()]


def command(*arguments):
    app, handler = typer.Typer(), signal.getsignal(signal.SIGTERM)
    app.command()(doctor_command)
    try:
        return CliRunner().invoke(app, arguments, catch_exceptions=False)
    finally:
        signal.signal(signal.SIGTERM, handler)


def test_each_probe_has_the_answer_that_onnx_runtime_gives():
    for probe in PROBES:
        found = run(probe.model(), {"x": probe.x.astype(np.float32)})
        assert probe.outcome_of(found)[0] == "right", probe.question


def test_outcomes_are_told_apart():
    probe = next(probe for probe in PROBES if "90,000" in probe.question)
    kinds = {np.inf: "Inf or NaN", 65504: "saturates", 0: "zeros", 89000: "less exact", 7: "wrong"}
    for value, outcome in kinds.items():
        assert probe.outcome_of([np.full_like(probe.answer, value)])[0] == outcome
    assert probe.outcome_of([probe.answer, probe.answer + 1])[0] == "differs between runs"


def test_a_board_with_dla_is_reported_and_probed(tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, "8.6.2", dla_cores=2).install(monkeypatch)
    known = [p for p in dla_probes() if not p.legalized or "Mul" in p.question]
    monkeypatch.setattr(doctor, "dla_probes", lambda: known)  # the stand-in has few operators
    done = command()
    assert done.exit_code == 0, done.stdout + done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert "Release TensorRT 8.6.2, weak typing" in lines and "DLA 2 cores" in lines
    assert "GPU A result of 90,000 Inf or NaN inf as assumed" in lines
    assert "DLA A result of 90,000 saturates 2.7e-01 as assumed" in lines
    answered = sum(line.endswith(("as assumed", "noted")) for line in lines)
    assert answered == len([*gpu_probes(has_layer_norm=True), *known])


@pytest.mark.parametrize("chip", ["orin", "xavier"])
def test_each_rewrite_is_probed_in_the_form_that_plans_have(chip):
    platform = Platform("8.5", dla=chip)
    for probe in (probe for probe in PROBES if probe.legalized):
        model = legalize_for_dla(structure_of(probe.model()).model, platform).model
        assert not dla_refusals(model, platform), probe.question
        assert probe.outcome_of(run(to_proto(model), {"x": probe.x.astype("f4")}))[0] == "right"


def test_a_scale_that_leaves_dla_is_reported(tmp_path, monkeypatch):
    probe = next(probe for probe in PROBES if "scale's Mul" in probe.question)
    probe = replace(probe, text=probe.text.replace("b = Mul", "[scale] b = Mul"))
    FakeTensorRT(tmp_path, dla_cores=1, falls_back=["scale"]).install(monkeypatch)
    monkeypatch.setattr(doctor, "_probes", lambda found: [("dla", probe)])
    (finding,) = doctor.examine(Options()).findings
    assert finding.status == "NOT as assumed" and "'scale' on the GPU" in finding.outcome


@pytest.mark.parametrize(
    ("settings", "status", "passed"),
    [
        ({"wrong_on_dla": ["conv"]}, "NOT as assumed", False),
        ({"falls_back": ["conv"]}, "not shown", True),
    ],
)
def test_a_faulty_or_idle_dla_is_not_taken_for_a_sound_one(
    settings, status, passed, tmp_path, monkeypatch
):
    FakeTensorRT(tmp_path, dla_cores=1, **settings).install(monkeypatch)
    monkeypatch.setattr(doctor, "_probes", lambda found: [("dla", next(dla_probes()))])
    checkup = doctor.examine(Options())
    assert [finding.status for finding in checkup.findings] == [status]
    assert checkup.passed == passed


def test_a_gpu_that_tensorrt_refuses_is_named_with_the_remedy(tmp_path, monkeypatch):
    settings = {"module": "tensorrt_rtx", "refuses": True, "capability": [9, 0]}
    FakeTensorRT(tmp_path, "11.4.1", **settings).install(monkeypatch)
    done = command("--json")
    assert done.exit_code == 3 and not json.loads(done.stdout)["passed"]
    assert "a GPU is present (Stand-in, compute capability 9.0)" in done.stderr
    assert "GPU SM is not supported" in done.stderr and "tensorrt-rtx==1.4.0.76" in done.stderr


@pytest.mark.builds
@pytest.mark.parametrize("probe", list(gpu_probes(has_layer_norm=True))[-5:], ids=lambda p: p.text)
def test_real_tensorrt_builds_the_probes(probe, tmp_path):
    host = LocalHost(tmp_path, tmp_path)
    backend = TensorRTBackend(host, this_machine(), Cache(tmp_path), {}, Options())
    assert backend.build(doctor._subject("gpu", probe, Platform())).bytes > 0


def test_a_jetson_is_recognised_with_its_power_mode_and_clocks(tmp_path, monkeypatch):
    files = {
        "proc/device-tree/compatible": "nvidia,p3737-0000+p3701-0005\0nvidia,tegra234\0",
        "proc/device-tree/model": "NVIDIA Jetson AGX Orin Developer Kit\0",
        "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic",
        "sys/class/devfreq/17000000.gpu/min_freq": "306000000\n",
        "sys/class/devfreq/17000000.gpu/max_freq": "1300500000\n",
        "sys/class/devfreq/15340000.vic/max_freq": "729600000\n",
        "sys/devices/system/cpu/cpu0/cpufreq/scaling_min_freq": "2201600\n",
        "sys/devices/system/cpu/cpu0/cpufreq/scaling_max_freq": "2201600\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    write_script(tmp_path / "bin/nvpmodel", "echo 'NV Power Mode: MODE_30W'; echo 2")
    write_script(tmp_path / "bin/dpkg-query", "printf 6.2+b77")
    assert describe_board(str(tmp_path)) == {
        "board": "orin",
        "board_model": "NVIDIA Jetson AGX Orin Developer Kit",
        "jetpack": "6.2",
        "l4t": "36.4.3",
        "power_mode": "MODE_30W",
        "clocks": "cpu fixed at 2201 MHz, gpu 306 to 1300 MHz",
    }
    write_script(tmp_path / "bin/dpkg-query", "exit 1")
    assert describe_board(str(tmp_path))["jetpack"] == "6"


def test_a_card_gives_the_limits_that_it_knows(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    write_script(tmp_path / "nvidia-smi", "echo '700.00 W, 1980 MHz, [N/A]'")
    assert describe_board(str(tmp_path)) == {
        "power_mode": "700.00 W",
        "clocks": "gpu up to 1980 MHz",
    }
    write_script(tmp_path / "nvidia-smi", "exit 9")
    assert describe_board(str(tmp_path)) == {}
