"""The summary and the report show only figures that were really computed."""

import json

import numpy as np
import pytest
import yaml

from precfix.output.report.summary import summary
from tests.checks.test_default_check import headed
from tests.models import Example, parse
from tests.oracle import error_of, run, with_rounding


def closeness(expected, actual):
    return 0.75 - max(float(abs(expected[s]["y"] - actual[s]["y"]).mean()) for s in actual)


def stored(folder):
    report = json.loads((folder / "report.json").read_text())
    return report, yaml.safe_load((folder / "plan.yaml").read_text())["verified"]


@pytest.mark.parametrize(
    ("head", "given"),
    [
        ("y = Tanh(h)", {"check": "ignore", "metric": closeness}),
        ("n = RandomNormalLike<scale=0.1>(h)  y = Add(h, n)", {}),
    ],
)
def test_an_error_that_was_not_measured_is_not_given_as_0(head, given, repair, tmp_path):
    result = repair(headed(8, 16, head), **given)
    report, plan = stored(tmp_path / "out")
    assert report["verification"]["accuracy"]["error"] is None and "error" not in plan
    shown = str(summary(result)) + (tmp_path / "out/report.html").read_text()
    assert "0.0e+00" not in shown


def test_a_metrics_name_and_scores_are_shown_everywhere(repair, tmp_path):
    result = repair(headed(8, 16, "y = Tanh(h)"), check="ignore", metric=closeness)
    metric, (report, plan) = result.verification.accuracy.metric, stored(tmp_path / "out")
    assert (metric.name, metric.reference) == ("closeness", 0.75) and 0.74 < metric.score < 0.75
    assert report["verification"]["accuracy"]["metric"] == vars(metric)
    page = (tmp_path / "out/report.html").read_text()
    for text in (dict(summary(result))["Metric"], str(plan), page):
        assert all(part in text for part in ("closeness", "0.75", f"{metric.score:.4f}"[:5]))


def test_verify_counts_the_failures_of_each_output(cli, tmp_path):
    text = "(float[8] x) => (float[8] y, float[8] z) { y = Neg(x)  z = Min(x, top) }"
    example = Example(text, lambda rng: {"x": rng.uniform(1, rng.uniform(1, 3), 8)}, {"top": 9.0})
    model, inputs = example.save(tmp_path)
    (tmp_path / "other.onnx").write_bytes((other := parse(text, top=2.0)).SerializeToString())
    pairs = ((run(example.model(), s), run(with_rounding(other), s)) for s in example.samples())
    errors = np.array([error_of(want[1], got[1]) for want, got in pairs])
    words = "verify", model, "other.onnx", "--inputs", inputs, "--backend", "emulator"
    found = json.loads(cli(*words, "--json").stdout)["verification"]["accuracy"]["outputs"]
    expected = {"failed": (errors > 0.01).sum(), "median": np.median(errors), "worst": max(errors)}
    assert 0 < expected["failed"] < 8
    assert found["z"] == pytest.approx(expected, rel=1e-4) and found["y"]["failed"] == 0
    assert f"fails on {expected['failed']} of 8 samples; median error" in cli(*words).stdout
