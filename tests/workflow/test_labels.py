"""A budget in points on labelled images, in `repair`, `verify` and `apply`."""

import json
import re
import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import pytest
import yaml
from PIL import Image

import precfix
from precfix.errors import InputError
from precfix.output.report.summary import check_summary, summary
from precfix.progress import Step
from tests.doubles import FAKE_GPU, FakeEngines
from tests.fake_tensorrt import FakeTensorRT
from tests.models import Example, matrix
from tests.oracle import runner, with_rounding

CLASSES = 12
PATTERNS = np.random.default_rng(0).uniform(-1, 1, (CLASSES, 3, 8, 8))
EMULATED = {"backend": "emulator", "no_engine": True}


def drawn(count, seed):
    """Return noisy images of the patterns, and their classes."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % CLASSES
    pixels = 128 + 30 * PATTERNS[labels] + rng.normal(size=(count, 3, 8, 8)) * 25
    return pixels.clip(0, 255).astype(np.uint8), labels


def classifier(batch=1, offset=120.0):
    """`fragile` reads a large offset with weights that cancel it, and so cannot be INT8."""
    kernel = matrix(32, 32, 3, 3, seed=1)
    weights = {"u": matrix(32, 3, 3, 3, gain=0.5), "offset": offset, "w": matrix(32, 32, 1, 1)}
    weights |= {"v": kernel - kernel.mean((2, 3), keepdims=True), "middle": 0.5}
    body = """z = Sub(x, middle)  [first] a = Conv<pads=[1,1,1,1]>(z, u)  t = Tanh(a)
        o = Add(t, offset)  b = Relu(o)  [fragile] c = Conv(b, v)  d = Tanh(c)
        [third] e = Conv(d, w)  f = Flatten(e)"""
    features = runner(
        Example(f"(float[N,3,8,8] x) => (float[N,1152] f) {{ {body} }}", None, weights).model()
    )
    pixels, labels = drawn(1200, seed=5)
    (found,) = features({"x": np.float32(pixels / 255)})
    means = np.stack([found[labels == label].mean(axis=0) for label in range(CLASSES)])
    means -= means.mean(axis=0)
    weights |= {"head": means.T, "bias": -(means * (means / 2 + found.mean(axis=0))).sum(axis=1)}
    text = f"""(float[{batch},3,8,8] x) => (float[{batch},{CLASSES}] y) {{
        {body}  [head] m = MatMul(f, head)  y = Add(m, bias) }}"""
    return Example(text, None, weights).model()


MODEL = classifier()


def saved(folder, count, seed=0):
    """Write images and their table, and return the options that read them."""
    (folder / "pictures").mkdir(parents=True)
    pixels, labels = drawn(count, seed)
    for index, picture in enumerate(pixels):
        Image.fromarray(picture.transpose(1, 2, 0)).save(folder / f"pictures/{index}.png")
    rows = "".join(f"{index}.png,{label}\n" for index, label in enumerate(labels))
    (folder / "labels.csv").write_text(f"file,label\n{rows}")
    return {"inputs": folder / "pictures", "labels": folder / "labels.csv", "image_std": 255}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("data"), 240)


@pytest.fixture
def labelled(data, tmp_path):
    def call(model=MODEL, **options):
        usual = {"target": "int8", "output": tmp_path / "out", **EMULATED}
        return precfix.repair(model, **data | usual | options)

    return call


def top1(model, count=600):
    run, (pixels, labels) = runner(with_rounding(model)), drawn(count, seed=9)
    found = [run({"x": np.float32(each[None] / 255)})[0].argmax() for each in pixels]
    return 100 * np.mean(found == labels)


def test_the_budget_allows_int8_that_the_tolerance_refuses(labelled, data, tmp_path):
    result = labelled(max_drop=2)
    score, lines = result.verification.accuracy.score, dict(summary(result))
    assert result.verification.verdict == "passed" and result.verification.evidence is None
    assert {"first", "third"} <= result.plan.int8 and "fragile" not in result.plan.int8
    assert top1(MODEL) - top1(onnx.load(result.files[0])) <= 3
    assert (score.name, score.pictures, score.budget) == ("top-1", 240 - 32, 2)
    assert score.low <= score.drop <= min(2, score.high) and abs(score.reference - top1(MODEL)) < 5
    assert f"from {score.reference:.1f} in FP32 to {score.score:.1f}" in lines["Verdict"]
    assert lines["Verdict"].startswith("PASSED (emulated): top-1 ")
    assert not re.search(r"\de-0|tolerance", str(summary(result, brief=True)))
    assert "95% interval" in lines["Score"] and "99 in 100" not in str(lines)
    strict = labelled(labels=None, max_samples=32, tolerance=0.005)
    assert len(strict.plan.int8) < len(result.plan.int8)


def test_each_listed_rung_has_its_own_score_and_few_are_scored(labelled, tmp_path):
    result = labelled()
    assert len(result.ladder) >= 3 and all(rung.score for rung in result.ladder)
    assert result.ladder[0].score.drop > 10 and result.ladder[0].score.classes
    assert result.ladder[0].score.pictures < 240 - 32  # it was given up early
    assert sum(bool(trial.accuracy.score) for trial in result.candidates) <= 5
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["verification"]["accuracy"]["score"]["drop"] <= 1
    assert "95% interval" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("given", [{"tolerance": 0.01}, {"check": "l2:0.01"}])
def test_an_explicit_check_must_pass_too(given, labelled):
    result = labelled(classifier(offset=1.0), max_drop=5, **given)
    checked = result.verification
    assert checked.verdict == "passed" and checked.accuracy.error <= 0.01
    assert checked.accuracy.score and checked.evidence and len(result.plan.int8) < 3


@pytest.mark.parametrize("target", ["fp16", "dla", "dla-int8"])
def test_every_target_takes_labels(target, labelled):
    result = labelled(classifier(offset=1.0), target=target, jetpack="5.1", max_drop=3)
    assert result.verification.verdict == "passed" and not result.plan.pinned
    assert result.verification.accuracy.score.drop <= 3


def test_the_last_batch_counts_each_image_once(labelled):
    assert labelled(classifier(batch=7)).verification.accuracy.score.pictures == 240 - 32


def test_verify_and_apply_score_as_repair_did(labelled, data, tmp_path):
    score, out = labelled(max_drop=2).verification.accuracy.score, tmp_path / "out"
    given = {"inputs": data["inputs"], "labels": data["labels"], "backend": "emulator"}
    check = precfix.verify(MODEL, out / "model.onnx", **given)
    assert check.verification.verdict == "passed" and check.verification.accuracy.score == score
    again = precfix.apply(MODEL, out / "plan.yaml", output=tmp_path / "b", no_engine=True, **given)
    assert again.verification.accuracy.score == score
    worst = precfix.apply(
        MODEL, out / "rung-1.yaml", output=tmp_path / "c", no_engine=True, **given
    )
    assert "top-1 falls by" in worst.verification.accuracy.failure
    with pytest.raises(InputError, match="Give --labels again"):
        precfix.apply(MODEL, out / "plan.yaml", data["inputs"], output=tmp_path / "d", **EMULATED)


def test_images_that_set_the_ranges_do_not_score_in_a_later_run(labelled, data, tmp_path):
    labelled(max_drop=2)
    given = {"output": tmp_path / "again", "seed": 1, **data, **EMULATED}
    result = precfix.apply(MODEL, tmp_path / "out/plan.yaml", **given)
    assert 240 - 64 <= result.verification.accuracy.score.pictures < 240 - 48


def test_labels_replace_the_tolerance_of_a_plan_that_had_none(labelled, data, tmp_path):
    labelled(labels=None, max_samples=16, tolerance=0.004)
    other = classifier()
    (bias,) = (each for each in other.graph.initializer if each.name == "bias")
    bias.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(bias) + 50, "bias"))
    onnx.save(other, tmp_path / "out/other.onnx")
    assert precfix.verify(MODEL, tmp_path / "out/other.onnx", backend="emulator", **data).passed


def test_nan_on_one_scored_image_fails(data, tmp_path):
    pixels, _ = drawn(240, seed=0)
    darkest = np.sort(pixels.reshape(240, -1).mean(axis=1))[:2].mean() / 255
    other = classifier()
    other.graph.node[-1].output[0] = "right"
    other.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(darkest), "least"))
    steps = ("ReduceMean", "x", "mean"), ("Sub", "mean least", "gap"), ("Sqrt", "gap", "root")
    for op, inputs, output in (*steps, ("Squeeze", "root", "one"), ("Add", "right one", "y")):
        other.graph.node.append(onnx.helper.make_node(op, inputs.split(), [output]))
    check = precfix.verify(MODEL, other, backend="emulator", max_drop=50, **data)
    assert "NaN" in dict(check_summary(check))["Verdict"] and not check.passed


def test_an_output_that_no_label_scores_keeps_the_default_check(data):
    def with_depth(gain):
        model = classifier()
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(gain), "gain"))
        model.graph.node.append(onnx.helper.make_node("Mul", ["x", "gain"], ["depth"]))
        model.graph.output.append(onnx.helper.make_tensor_value_info("depth", 1, [1, 3, 8, 8]))
        return model

    check = precfix.verify(with_depth(1), with_depth(0), backend="emulator", **data)
    assert "'depth'" in check.verification.accuracy.failure


def test_wrong_preprocessing_stops_the_run_and_names_the_flags(labelled, tmp_path):
    with pytest.raises(InputError, match=r"near chance.*With --image-.* it scores"):
        labelled(image_std=100000)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"labels": None, "max_drop": 1}, "Give --labels too"),
        ({"max_drop": 99}, "would pass any plan"),
        ({"max_drop": 0}, "--max-drop cannot be"),
        ({"metric": lambda expected, actual: 0}, "a score of 0"),
        (
            {
                "metric": lambda want, got: (
                    1 + sum(abs(want[k]["y"] - got[k]["y"]).sum() for k in got)
                )
            },
            "is a loss",
        ),
        ({"max_samples": 1}, "only one"),
        ({"inputs": [{"x": np.zeros((1, 3, 8, 8), "f4")}]}, "scores image files"),
        ({"state": "y:x"}, "cannot be used with --state"),
    ],
)
def test_options_that_cannot_work_get_a_message(given, message, labelled):
    with pytest.raises(InputError, match=message):
        labelled(**given)


def test_few_images_prove_nothing(labelled):
    result = labelled(max_samples=40, max_drop=10)
    assert "UNPROVEN" in (line := dict(summary(result))["Verdict"]) and "30 labelled images" in line


def test_a_metric_gets_the_labels_and_a_miss_gets_a_finite_ratio(labelled):
    def accuracy(expected, actual, labels):
        return np.mean([actual[name]["y"].argmax() == labels[name] for name in actual])

    result = labelled(metric=accuracy, metric_drop=0.02, max_drop=60)
    found = result.verification.accuracy
    assert 100 * found.metric.score == pytest.approx(found.score.score)
    assert "fragile" not in result.plan.int8 and result.plan.int8
    assert not result.int8.all_int8.passed and not result.int8.all_int8.broken
    with pytest.raises(InputError, match="Give them with --labels"):
        labelled(metric=accuracy, labels=None, max_samples=8)


def test_engines_score_all_images_and_the_emulator_some(tmp_path, monkeypatch):
    def milliseconds(plan):
        return 9.0 - len(plan.int8) + len(plan.pinned)

    # Under classic TensorRT, this model's separate INT8 layers would not pay for their conversions.
    rtx = replace(FAKE_GPU, module="tensorrt_rtx", version="1.7.0")
    FakeEngines(tmp_path, milliseconds=milliseconds).install(monkeypatch, rtx)
    given = saved(tmp_path, 400) | {"output": tmp_path / "out", "max_drop": 2}
    result = precfix.repair(MODEL, target="int8", **given)
    assert result.verification.proven and result.plan.int8
    scored = {(t.backend, t.accuracy.score.pictures) for t in result.candidates if t.accuracy.score}
    assert ("tensorrt", 368) in scored and ("emulator", 368) not in scored


def test_a_host_keeps_none_of_the_scored_images(data, tmp_path, monkeypatch):
    FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    monkeypatch.setattr("tempfile.tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    sent = []

    def progress(message):
        sent.append(len(list(scratch.rglob("inputs/*.npy"))) if "Writing" in message else 0)

    result = precfix.repair(MODEL, output=tmp_path / "out", progress=progress, max_builds=1, **data)
    assert result.verification.proven and result.verification.accuracy.score.pictures == 208
    assert 0 < max(sent) <= 32
    check = precfix.verify(MODEL, tmp_path / "out/model.engine", **data)
    assert check.verification.accuracy.score == result.verification.accuracy.score


def test_scoring_shows_progress_and_keeps_no_image_in_memory(tmp_path):
    model, steps = classifier(), []
    for size in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        size.dim_value = 128
    model.graph.node[0].input[0] = "small"
    pool = {"kernel_shape": [16, 16], "strides": [16, 16]}
    model.graph.node.insert(0, onnx.helper.make_node("AveragePool", ["x"], ["small"], **pool))
    given = saved(tmp_path, 600) | {"backend": "emulator", "image_resize": "nearest"}

    def peak(count):
        tracemalloc.start()
        precfix.verify(model, model, max_samples=count, progress=steps.append, **given)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    few, many = peak(150), peak(600)
    assert many - few < 450 * 3 * 128 * 128 / 4  # far less than the additional images' pixels
    assert any(isinstance(step, Step) and step.done == step.total == 568 for step in steps)


def test_a_job_file_takes_labels(cli, data, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    job = {name: str(value) for name, value in data.items()} | {"model": "model.onnx"} | EMULATED
    (tmp_path / "jobs.yaml").write_text(yaml.safe_dump({"jobs": [job | {"max-drop": 2}]}))
    assert cli("batch", "jobs.yaml").returncode == 0
    (report,) = tmp_path.rglob("report.json")
    assert json.loads(report.read_text())["verification"]["accuracy"]["score"]["budget"] == 2


def test_a_job_whose_labels_name_its_images_is_not_taken_for_finished(cli, tmp_path):
    given = saved(tmp_path, 100)
    table = given["labels"].rename(tmp_path / "pictures/labels.csv")
    onnx.save(classifier(offset=1.0), tmp_path / "model.onnx")
    job = {"model": "model.onnx", "labels": str(table), "image-std": 255, **EMULATED}
    (tmp_path / "jobs.yaml").write_text(yaml.safe_dump({"jobs": [job]}))
    assert cli("batch", "jobs.yaml").returncode == 0
    for picture in given["inputs"].glob("*.png"):
        Image.new("RGB", (8, 8)).save(picture)
    assert cli("batch", "jobs.yaml").returncode != 0
