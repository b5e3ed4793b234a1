"""The summary is short, its figures agree with each other, and its next command works."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import precfix
from precfix.output.report import terminal
from precfix.output.report.html import render
from precfix.output.report.invocation import Invocation
from precfix.output.report.summary import summary
from precfix.output.report.words import Verbatim, ratio_text
from precfix.results import Environment, Latency
from tests import zoo
from tests.checks.test_default_check import headed
from tests.fake_tensorrt import FakeTensorRT
from tests.search.test_search import DRIFT
from tests.test_docs import run_line

EXAMPLE = "examples/overflow/model.onnx"
INPUTS = "--inputs examples/overflow/inputs"
CPU = "--backend emulator --no-engine"
ANSWERS = ["Verdict", "Cause", "Fix", "Cost", "Next"]
TYPED = Invocation("repair", (Path("model.onnx"),), {"inputs": ["inputs"]})
L2_ERROR = re.compile(r"\d\.\de[-+]\d\d")


def brief(result):
    return dict(summary(result, TYPED, brief=True))


def printed(command):
    return run_line(command).partition("Verdict")[2]


def next_command(output):
    return next(line.strip() for line in output.splitlines() if re.match(r" {10}precfix ", line))


@pytest.fixture(scope="module")
def drift(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drift")
    given = {"backend": "emulator", "no_engine": True, "cache": folder / "cache"}
    return precfix.repair(DRIFT.model(), DRIFT.samples(), output=folder / "out", **given)


@pytest.mark.parametrize("board", ["--jetpack 5.1", ""])
def test_the_example_takes_ten_lines_at_most(board, checkout, tmp_path, monkeypatch):
    """Without --jetpack, the local TensorRT builds an engine, which needs a line of its own."""
    FakeTensorRT(tmp_path, "10.3.0").install(monkeypatch)
    for columns in (100, 80):
        monkeypatch.setattr(terminal, "_COLUMNS", columns)
        output = printed(f"precfix repair {EXAMPLE} {INPUTS} --backend emulator {board}")
        lines = f"Verdict{output}".splitlines()
        labels = [line.split()[0] for line in lines if not line.startswith(" ")]
        assert len(lines) <= 10 and max(map(len, lines)) <= columns
        assert [label for label in labels if label != "Engine"] == ANSWERS
        assert ("NOT RUN" in output) == (not board)
        assert lines[-1].strip() == "python3 build_engine.py" + " model.engine" * (not board)


def test_the_plan_plain_fp16_and_the_ladder_share_one_measure(drift):
    lines, checked = brief(drift), drift.verification
    ours, plain = ratio_text(checked.evidence.bound), ratio_text(drift.diagnosis.plain.bound)
    assert lines["Verdict"] == (
        f"PASSED (emulated): predicted 99th-percentile error is {ours} of the tolerance (8 samples)"
    )
    assert f"plain FP16 fails, at {plain} of the tolerance (emulated)" in lines["Cause"]
    (chosen,) = (row for row in lines.values() if row.endswith("CHOSEN"))
    assert ours in chosen.split() and plain in lines["Rung 1"].split()
    assert not L2_ERROR.search(str(lines))


def test_the_ladder_is_an_aligned_table_with_each_file(drift):
    rows = [text for _, text in summary(drift, brief=True) if isinstance(text, Verbatim)]
    assert 3 <= len(rows[1:]) <= 6 and max(map(len, rows)) <= 70
    for row, rung in zip(rows[1:], drift.ladder, strict=True):
        assert row.startswith(f"est. {rung.time:.2f}x") and row.index(rung.file) == rows[0].index(
            "File"
        )


def test_a_rung_is_an_estimate_unless_fp32_was_timed_too(drift):
    for timed, estimates in ((slice(0, 1), 1), (slice(None), 0)):
        ladder = list(drift.ladder)
        ladder[timed] = [replace(rung, latency=Latency(1.0, 0.0)) for rung in ladder[timed]]
        assert brief(replace(drift, ladder=tuple(ladder)))["Rung 1"].count("est.") == estimates


def test_without_a_choice_the_ladder_is_only_in_the_full_summary(repair):
    result = repair(zoo.CONV_OVERFLOW)
    assert "Ladder" not in brief(result) and "Ladder" in dict(summary(result))


def test_a_task_check_is_not_shown_beside_an_l2_error_that_it_tolerates(repair):
    bias = np.where(np.arange(20) == 3, 6.0, 0)
    example = headed(16, 20, "y = Add(h, bias)", bias=bias)
    result = repair(example, tolerance=2e-5, check="top1")
    assert result.verification.accuracy.error > 10 * 2e-5
    lines = brief(result)
    assert lines["Verdict"].startswith("PASSED (emulated): the top1 check passes")
    assert "plain FP16 passes" in lines["Cause"] and not L2_ERROR.search(str(lines))
    assert not L2_ERROR.search(render(result).partition("<header")[2].partition("</header>")[0])
    assert dict(summary(result))["L2 error"].startswith("for information")
    strict = brief(repair(example, tolerance=2e-5))
    assert "--check top1" in strict["Task"]
    (chosen,) = (row for row in strict.values() if row.endswith("CHOSEN"))
    assert "none seen" in chosen


def test_an_error_beyond_the_limit_never_reads_as_within_it():
    assert [ratio_text(x) for x in (0, 0.004, 1, 1.001)] == ["0%", "under 1%", "100%", "101%"]


def test_few_samples_are_not_presented_as_a_reliable_prediction(repair):
    result = repair(zoo.CONV_OVERFLOW, inputs=zoo.CONV_OVERFLOW.samples(3))
    assert "only 3 samples; a reliable prediction needs 8" in brief(result)["Verdict"]


def test_what_must_not_be_missed_stays_in_the_brief_summary(repair):
    assert "1 segment (predicted)" in brief(repair(zoo.CONV_SILU, target="dla"))["DLA"]
    result = repair(zoo.CONV_OVERFLOW, target="int8")
    lines = brief(replace(result, assumed="a detector"))
    assert lines["INT8"] and lines["Assumed"] == "a detector"
    for engine, machine, caveat in (
        ("measured", "x86_64", "model.engine was measured on G, and will not load on a Jetson"),
        ("built, not run", "aarch64", "model.engine was built but NOT RUN"),
        ("measured", "aarch64", None),
    ):
        checked, found = replace(result.verification, engine=engine), Environment(machine, gpu="G")
        lines = brief(replace(result, verification=checked, environment=found))
        assert lines.get("Engine") == caveat


def test_a_failed_repair_is_followed_by_one_without_its_restrictions(checkout):
    flags = f"{INPUTS} {CPU} --output 'my out; $x' --strategies constants"
    command = next_command(printed(f"precfix repair {EXAMPLE} {flags} # exits 1"))
    assert "--strategies" not in command and "my out; $x" in shlex.split(command)
    assert "PASSED" in printed(command)


def test_a_failure_with_no_restriction_points_to_the_report(repair):
    result = repair(zoo.CONV_OVERFLOW, strategies="constants")
    assert shlex.split(brief(result)[""]) == [
        "xdg-open",
        str(result.files[0].parent / "report.html"),
    ]


def test_an_unproven_or_unchecked_result_asks_for_samples(checkout):
    for command in (
        f"repair {EXAMPLE} --input-range 0:255",
        f"apply {EXAMPLE} precfix-out/plan.yaml",
    ):
        following = next_command(printed(f"precfix {command} {CPU}"))
        assert "PASSED" in printed(following.replace("--inputs SAMPLES", INPUTS))


def test_a_failed_apply_or_verify_is_followed_by_a_repair_with_the_plans_options(checkout):
    flags = f"{INPUTS} --backend emulator"
    made = "--target dla --jetpack 5.1 --tolerance 0.02 --strategies constants"
    printed(f"precfix repair {EXAMPLE} {flags} {made} # exits 1")
    for command, file in (("verify", "model.onnx"), ("apply", "plan.yaml")):
        output = printed(f"precfix {command} {EXAMPLE} precfix-out/{file} {flags} # exits 1")
        following = next_command(output)
        assert following.startswith("precfix repair")
        assert all(part in following for part in ("--target dla", "--jetpack 5.1", "ance 0.02"))
    assert "PASSED" in printed(following)


def test_an_emulated_pass_under_strict_or_verify_asks_for_the_board(checkout):
    for command in (
        f"repair {EXAMPLE} {INPUTS} {CPU} --strict # exits 1",
        f"verify {EXAMPLE} precfix-out/model.onnx {INPUTS} --backend emulator",
    ):
        following = next_command(printed(f"precfix {command}"))
        assert following.endswith("--host USER@BOARD") and "emulator" not in following


def test_a_measured_pass_is_followed_by_a_check_of_its_engine(checkout, tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    output = printed(f"precfix repair {EXAMPLE} {INPUTS} --headroom 8 --output 'a b'")
    assert re.search(r"Cost +measured .* ms: .*x FP32 as trtexec builds it, .*x plain FP16", output)
    following = next_command(output)
    assert following == f"precfix verify {EXAMPLE} 'a b/model.engine' --inputs NEW_SAMPLES"
    output = printed(following.replace("--inputs NEW_SAMPLES", INPUTS))
    assert "PASSED (on the engine)" in output and "nothing is left to check" in output
