"""A plan on retrained weights, in a batch job too, and the comparison of two results."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml

import precfix
from precfix.batch.job_file import read_jobs
from tests import zoo
from tests.exports import EMULATED, export, write_pictures
from tests.models import matrix, parse


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A folder with images, labels, and a repair for INT8 in `old`."""
    write_pictures(folder := tmp_path_factory.mktemp("retraining"), 80)
    given = {"labels": folder / "labels", "target": "int8", "output": folder / "old"}
    assert precfix.repair(export(), folder / "images", **given, **EMULATED).plan.int8
    return folder


def uneven(order):
    """A chain of Convs whose channels differ in size, in this order, by up to 100 times."""
    gains = np.geomspace(0.1, 10, 32)[order].reshape(-1, 1, 1, 1)
    text = """(float[1,32,16,16] x) => (float[1,32,16,16] y) {
        a = Conv(x, u)  b = Relu(a)  c = Conv(b, v)  d = Relu(c)  y = Conv(d, w) }"""
    u, v, w = (matrix(32, 32, 1, 1, seed=seed) for seed in range(3))
    return parse(text, u=u * gains, v=v / gains.swapaxes(0, 1), w=w)


def test_new_weights_are_fitted_as_a_repair_fits_them(tmp_path):
    rng, order = np.random.default_rng(0), np.arange(32)
    inputs = [{"x": rng.normal(size=(1, 32, 16, 16)).astype("f4")} for _ in range(16)]
    old, new = (
        precfix.repair(model, inputs, target="int8", output=tmp_path / name, **EMULATED)
        for name, model in (("old", uneven(order)), ("new", uneven(order[::-1])))
    )
    assert old.plan.channel_exponents != new.plan.channel_exponents and new.plan.int8
    given = {"new_weights": True, "output": tmp_path / "applied", **EMULATED}
    applied = precfix.apply(uneven(order[::-1]), tmp_path / "old/plan.yaml", inputs, **given)
    assert applied.verification.accuracy.error == new.verification.accuracy.error
    made, wanted = ((tmp_path / n / "model.onnx").read_bytes() for n in ("applied", "new"))
    assert made == wanted


def test_a_range_that_is_shared_with_an_fp16_layer_is_fitted_as_before(tmp_path):
    text = """(float[1,16,8,8] x) => (float[1,16,8,8] y) { [u] a = Conv(x, u)  [v] b = Conv(x, v)
        [p] r = Relu(a)  [q] s = Relu(b)  [c] c = Concat<axis=1>(r, s)  [w] y = Conv(c, w) }"""
    weights = {"u": matrix(16, 16, 1, 1), "v": 3 * matrix(16, 16, 1, 1), "w": matrix(16, 32, 1, 1)}
    model, rng, path = parse(text, **weights), np.random.default_rng(0), tmp_path / "plan.yaml"
    inputs = [{"x": rng.normal(size=(1, 16, 8, 8)).astype("f4")} for _ in range(16)]
    given = {"target": "dla-int8", "strategies": "scale", "output": tmp_path, **EMULATED}
    ranges = precfix.repair(model, inputs, **given).plan.int8_ranges
    plan = yaml.safe_load(path.read_text())
    plan["layers"] = [{"nodes": ["u", "p", "w"], "dtype": "int8", "device": "dla"}]
    (tmp_path / "edited.yaml").write_text(yaml.safe_dump(plan))
    model.doc_string = "The same weights in another file."
    again = {"new_weights": True, "output": tmp_path / "again", **EMULATED}
    found = precfix.apply(model, tmp_path / "edited.yaml", inputs, **again).plan.int8_ranges
    assert "r" in found and found == {name: ranges[name] for name in found}


def test_a_job_applies_a_plan_to_new_weights_and_again_when_the_plan_changes(first, cli, tmp_path):
    onnx.save(export(seed=1), tmp_path / "new.onnx")
    shutil.copytree(first / "old", tmp_path / "old")
    (tmp_path / "jobs.yaml").write_text(f"""
        output: out
        defaults: {{backend: emulator, no-engine: true, target: fp16}}
        jobs:
          - {{model: new.onnx, plan: old/plan.yaml, new-weights: true,
              inputs: {first}/images, labels: {first}/labels}}
    """)

    def run():
        (job,) = json.loads(cli("batch", "jobs.yaml", "--json").stdout)["jobs"]
        return job["target"], job["outcome"]["exit_status"], job["outcome"]["reused"]

    assert (run(), run()) == (("int8", 0, False), ("int8", 0, True))
    with (tmp_path / "old/plan.yaml").open("a") as plan:
        plan.write("# edited\n")
    assert run() == ("int8", 0, False)
    done = cli("compare", "old", "out/new", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["moved"] == []


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("new-weights: true", "`new_weights` does not apply to a job without a `plan`"),
        ("plan: old/plan.yaml, target: dla", "`target` does not apply to a job with a `plan`"),
        ("plan: old/report.json", "report.json"),
    ],
)
def test_a_job_with_keys_that_do_not_go_together_is_refused(keys, message, first):
    (first / "jobs.yaml").write_text(f"jobs: [{{model: old/model.onnx, {keys}}}]")
    with pytest.raises(precfix.InputError, match=message):
        read_jobs(first / "jobs.yaml")


def changed(first, folder, **verification):
    """A copy of the first result, with other figures in its report."""
    shutil.copytree(first / "old", folder)
    report = json.loads((folder / "report.json").read_text())
    report["verification"]["accuracy"]["score"]["score"] -= verification.pop("drop", 0)
    report["verification"] |= verification
    (folder / "report.json").write_text(json.dumps(report))
    return folder


def timed(median):
    return {"latency": {"median_ms": median, "spread_ms": 0.01, "cuda_graph": True}}


@pytest.mark.parametrize(
    ("change", "regression"),
    [
        ({"drop": 0.9} | timed(2.1), None),
        ({"drop": -5} | timed(1), None),
        ({"drop": 1.5}, "mAP50-95 falls by 1.5 points"),
        (timed(2.5), "the latency grows by 25%"),
        ({"verdict": "unproven"}, "the verdict is unproven, and was passed"),
        ({"accuracy": None}, "has no mAP50-95"),
    ],
)
def test_a_worse_verdict_score_or_time_is_a_regression(change, regression, first, tmp_path):
    old = changed(first, tmp_path / "old", verdict="passed", **timed(2))
    new = changed(first, tmp_path / "new", **{"verdict": "passed"} | change)
    found = precfix.compare(old, new).regressions
    assert [regression in each for each in found] == [True] * bool(regression)


def test_moved_layers_are_named_and_a_failure_below_a_pass_is_not_missed(repair, cli, tmp_path):
    repair(zoo.CONV_OVERFLOW, output=tmp_path / "old")
    pinned = repair(zoo.CONV_OVERFLOW, strategies="pin", output=tmp_path / "new").plan.fp32_nodes
    moved = precfix.compare(tmp_path / "old", tmp_path / "new").moved
    assert pinned and {each.name for each in moved} == {layer.name for layer in pinned}
    assert cli("compare", "old", "new", "--max-slowdown", "1000").returncode == 0
    assert not repair(zoo.CONV_OVERFLOW, strategies="constants", output=tmp_path / "new").passed
    done = cli("compare", "old", "new", "--max-slowdown", "1000")
    assert done.returncode == 1 and "REGRESSION: the verdict is failed" in done.stdout


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"verification": 1}', b"\xff\xfe"])
def test_a_folder_without_a_whole_report_is_refused(content, first, tmp_path):
    if content is not None:
        (tmp_path / "report.json").write_bytes(content)
    with pytest.raises(precfix.InputError, match="Give the output folder"):
        precfix.compare(first / "old", tmp_path)


def test_the_report_of_the_first_release_can_be_compared(tmp_path):
    stored = Path(__file__).parents[1] / "data/release-0.1.0"
    shutil.copy(stored / "report.json", tmp_path)
    shutil.copy(stored / "plan-fp16.yaml", tmp_path / "plan.yaml")
    comparison = precfix.compare(tmp_path, tmp_path)
    assert comparison.passed and comparison.old.error > 0
