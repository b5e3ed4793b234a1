"""The command line, as a user meets it: summaries, exit statuses and messages."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
import yaml

import precfix
from precfix.output.report.summary import summary
from tests import zoo
from tests.models import Example
from tests.test_docs import unwrapped

CPU = ("--backend", "emulator", "--no-engine")


@pytest.fixture
def saved(tmp_path):
    return zoo.CONV_OVERFLOW.save(tmp_path)


def test_repair_writes_its_files_and_a_short_summary(saved, cli, tmp_path):
    done = cli("repair", "model.onnx", "--target", "fp16", "--inputs", "inputs", "-o", "out", *CPU)
    assert done.returncode == 0
    lines = dict(line.split(maxsplit=1) for line in unwrapped(done.stdout).splitlines())
    assert list(lines) == ["Verdict", "Cause", "Fix", "Cost", "Next"]
    assert lines["Verdict"].startswith("PASSED (emulated)")
    assert "overflow at hot (Conv" in lines["Cause"]
    assert "no layer falls back to FP32" in lines["Fix"]
    assert lines["Cost"].startswith("estimated time")
    assert "\x1b" not in done.stdout + done.stderr
    done = cli(*done.args[3:], "--verbose")
    lines = dict(line.split(maxsplit=1) for line in unwrapped(done.stdout).splitlines())
    assert "precfix apply" in lines["Engine"]
    assert "x float32[1, 3, 12, 12] 1,728 B" in lines["Bindings"]
    assert "\x1b" not in done.stdout + done.stderr
    plan = yaml.safe_load((tmp_path / "out/plan.yaml").read_text())
    assert (plan["format"], plan["fp32_nodes"], plan["verified"]["emulated"]) == (2, [], True)
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert all(trial["latency"] is None for trial in report["candidates"])
    assert (tmp_path / "out/report.html").stat().st_size


def test_diagnose_names_the_root_and_not_what_inherits(saved, cli, tmp_path):
    before = set(tmp_path.iterdir())
    done = cli("diagnose", "model.onnx", "--inputs", "inputs")
    assert done.returncode == 1
    assert re.search(r"hot +Conv +overflow +8\.49e\+04 +0\.95%", done.stdout)
    assert "relu2" not in done.stdout and "inherit the error: 4" in done.stdout
    assert set(tmp_path.iterdir()) - before == {tmp_path / "cache"}


@pytest.mark.parametrize(
    ("name", "faults"),
    [
        ("HEALTHY", {}),
        ("LAYER_NORM", {"square": "overflow"}),
        ("SUM_OF_SQUARES", {"total": "overflow"}),
        ("BATCH_NORM", {"norm": "constant"}),
        ("TWO_MASKS", {"padding": "constant", "future": "constant"}),
        ("EPSILON", {"guard": "constant"}),
        ("TINY_VALUES", {"shrink": "underflow"}),
        ("BRANCH", {"inner": "overflow"}),
        ("ANGLES", {"to_float": "exactness"}),
    ],
)
def test_each_cause_is_told_apart(name, faults):
    example = getattr(zoo, name)
    diagnosis = precfix.diagnose(example.model(), example.samples())
    assert {f.node: f.cause for f in diagnosis.faults if f.cause != "headroom"} == faults
    assert diagnosis.passed == (not faults)


def test_if_nothing_passes_the_best_candidate_and_its_failure_are_given(saved, cli):
    done = cli("repair", "model.onnx", "--inputs", "inputs", "--strategies", "constants", *CPU)
    assert done.returncode == 1
    assert re.search(r"FAILED \(emulated\): output 'y' is NaN or Inf .* on sample", done.stdout)


def test_synthetic_inputs_are_unproven_and_say_what_they_cover(saved, cli):
    done = cli("repair", "model.onnx", *CPU)
    assert done.returncode == 0
    assert "UNPROVEN" in done.stdout and "warning: No --inputs" in done.stderr
    assert "no overflow on inputs in these ranges: 0..1, normalised, 0..255" in done.stdout
    assert "its output overflows on 0..255 inputs" in unwrapped(done.stdout)


def test_input_range_brings_out_the_overflow_but_proves_nothing(repair):
    result = repair(zoo.CONV_OVERFLOW, inputs=None, input_range="0:255")
    assert result.plan.scales and result.verification.verdict == "unproven"
    assert 4 < result.verification.overflow_factor <= 32


def test_strict_fails_an_emulated_pass(saved, cli):
    done = cli("repair", "model.onnx", "--inputs", "inputs", "--strict", "--json", "--quiet", *CPU)
    assert (done.returncode, done.stderr) == (1, "")
    assert json.loads(done.stdout)["verification"]["verdict"] == "passed"


def test_flags_win_over_the_config_file(saved, cli, tmp_path):
    (tmp_path / "c.yaml").write_text("inputs: inputs\nstrategies: [pin]\ntolerance: 5e-2\n")
    done = cli("repair", "model.onnx", "--config", "c.yaml", "--tolerance", "0.02", "--json", *CPU)
    report = json.loads(done.stdout)
    assert report["verification"]["tolerance"] == 0.02
    assert report["plan"]["fp32_nodes"] and not report["plan"]["scales"]


def spoil_model(folder, content):
    (folder / "model.onnx").write_bytes(content((folder / "model.onnx").read_bytes()))


def spoil_sample(folder, **arrays):
    np.savez(folder / "inputs/3.npz", **arrays)


IMAGE = np.zeros((1, 3, 12, 12), np.float32)
SPOILERS = {
    "missing": (lambda f: (f / "model.onnx").unlink(), "does not exist"),
    "empty": (lambda f: spoil_model(f, lambda data: b""), "not an ONNX model"),
    "truncated": (lambda f: spoil_model(f, lambda data: data[:900]), "truncated"),
    "not onnx": (lambda f: spoil_model(f, lambda data: b"PK\x03\x04 zip"), "not an ONNX model"),
    "name": (lambda f: spoil_sample(f, image=IMAGE, other=IMAGE), "3.npz.*'x'"),
    "shape": (lambda f: spoil_sample(f, x=IMAGE[..., :5]), r"3.npz.*\[1, 3, 12, 5\]"),
    "type": (lambda f: spoil_sample(f, x=IMAGE.astype(np.complex64)), "3.npz.*complex64"),
}


@pytest.mark.parametrize("kind", SPOILERS)
def test_bad_input_gets_exit_2_and_one_message(kind, saved, cli, tmp_path):
    spoil, expected = SPOILERS[kind]
    spoil(tmp_path)
    done = cli("repair", "model.onnx", "--inputs", "inputs", "--quiet", *CPU)
    assert (done.returncode, done.stdout) == (2, "")
    (message,) = done.stderr.splitlines()
    assert re.search(f"^error: .*{expected}", message)
    assert not (tmp_path / "precfix-out").exists()


@pytest.mark.parametrize("link", [False, True])
def test_the_input_model_is_never_overwritten(link, saved, tmp_path):
    before, output = saved[0].read_bytes(), tmp_path
    if link:
        (output := tmp_path / "elsewhere").symlink_to(tmp_path)
    with pytest.raises(precfix.InputError, match="would overwrite the input"):
        precfix.repair(saved[0], saved[1], output=output)
    assert saved[0].read_bytes() == before


@pytest.mark.parametrize(
    ("option", "expected"),
    [
        ({"tolerence": 1}, "Did you mean 'tolerance'"),
        ({"target": "int4"}, "--target cannot be 'int4': give 'fp16', 'bf16', 'int8'"),
        ({"keep_fp32": "hto"}, "matches no layer. Did you mean 'hot'"),
        ({"observed": "x.npy"}, "--observed does not apply to repair"),
    ],
)
def test_a_wrong_option_is_named(option, expected, repair):
    with pytest.raises(precfix.InputError, match=expected):
        repair(zoo.CONV_OVERFLOW, **option)


def test_node_names_stay_text_in_the_terminal(saved, cli):
    model = onnx.load(saved[0])
    model.graph.node[2].name = "[bold red]höt[/]\x1b[2J:smile:"
    onnx.save(model, saved[0])
    done = cli("diagnose", "model.onnx", "--inputs", "inputs")
    assert r"[bold red]höt[/]\x1b[2J:smile:" in done.stdout


def test_help_imports_nothing_heavy(cli):
    assert cli("--version").stdout == f"precfix {precfix.__version__}\n"
    command = [sys.executable, "-X", "importtime", "-m", "precfix", "repair", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "--keep-fp32" in done.stdout
    assert not re.search(r"\| +(numpy|onnx|scipy|matplotlib)$", done.stderr, re.MULTILINE)


def test_the_api_prints_nothing_and_takes_a_graphsurgeon_graph(capfd, tmp_path):
    surgeon = pytest.importorskip("onnx_graphsurgeon")
    graph, samples = surgeon.import_onnx(zoo.ATTENTION.model()), iter(zoo.ATTENTION.samples())
    result = precfix.repair(
        graph, samples, backend="emulator", no_engine=True, output=tmp_path / "o"
    )
    assert isinstance(result, precfix.Result) and result.passed
    assert capfd.readouterr() == ("", "")


def test_a_model_whose_every_output_is_random_is_unproven(repair):
    noisy = Example(
        "(float[64,64] x) => (float[64,64] y) { n = RandomNormalLike(x)  y = Add(x, n) }",
        zoo.normal(64, 64),
    )
    result = repair(noisy)
    assert result.passed and result.verification.verdict == "unproven"
    assert "only its spread was compared" in dict(summary(result))["Verdict"]
    assert "worst row" not in str(summary(result))
