"""The form that INT8 takes on each TensorRT release, and what its conversions cost there."""

import pytest

from precfix.output.report.summary import summary
from tests import zoo
from tests.fake_tensorrt import FakeTensorRT
from tests.models import Example, matrix
from tests.output.deployment.test_files import script
from tests.workflow.test_int8 import RESIDUAL

# With `middle` in FP16, the result of `first` has to leave INT8, and is converted back for `last`.
INTERRUPTED = Example(
    """(float[1,32,8,8] x) => (float[1,32,8,8] y) {
    [first] a = Conv(x, u)  b = Relu(a)  [middle] c = Conv(b, v)  d = Relu(c)
    [last] y = Conv(d, w) }""",
    zoo.normal(1, 32, 8, 8),
    {name: matrix(32, 32, 1, 1, seed=seed) for seed, name in enumerate("uvw")},
)
ATTENTION = Example(
    """(float[64,64] x) => (float[64,64] y) {
    t = Transpose(x)  s = MatMul(x, t)  p = Softmax(s)  a = MatMul(p, x)
    [up] h = MatMul(a, u)  r = Relu(h)  [down] y = MatMul(r, v) }""",
    zoo.normal(64, 64, scale=0.2),
    {"u": matrix(64, 256), "v": matrix(256, 64)},
)
INT8 = {"target": "int8", "tolerance": 0.3}


@pytest.mark.parametrize(
    ("board", "version", "has_cache"),
    [
        ({"jetpack": "5.1"}, "8.5.2.2", True),
        ({"jetpack": "6.2"}, "10.3.0", True),
        ({"jetpack": "6.2", "typing": "strong"}, "10.3.0", False),
        ({"jetpack": "7.2.2"}, "11.4.1", False),
    ],
)
def test_convs_get_a_calibration_cache_wherever_the_release_takes_one(
    board, version, has_cache, repair, tmp_path, monkeypatch
):
    plan = repair(RESIDUAL, **INT8, **board).plan
    assert {"first", "second", "third"} <= plan.int8
    assert (tmp_path / "out/calibration.cache").exists() == has_cache
    machine = FakeTensorRT(tmp_path, version).install(monkeypatch)
    assert script(tmp_path / "out").returncode == 0
    build = machine.events("build")[-1]
    assert build["strong"] != has_cache
    assert build["ranges"] == pytest.approx(dict(plan.int8_ranges) if has_cache else {})


@pytest.mark.parametrize("jetpack", ["5.1", "6.2"])
def test_a_transformer_gets_q_and_dq(jetpack, repair, tmp_path):
    assert {"up", "down"} <= repair(ATTENTION, **INT8, jetpack=jetpack).plan.int8
    assert not (tmp_path / "out/calibration.cache").exists()


def test_classic_tensorrt_gets_no_int8_whose_conversions_outweigh_its_gain(repair):
    result = repair(INTERRUPTED, **INT8, keep_fp16="middle", jetpack="7.2.2")
    assert not result.plan.int8 and "conversions" in dict(summary(result))["INT8"]
    fp16, wider, *_ = (rung.label for rung in result.ladder)
    assert fp16 == "repaired FP16" and "1 layer in FP32" in wider


@pytest.mark.parametrize(("kept", "warns"), [("middle", True), ((), False)])
def test_a_plan_for_no_board_warns_if_a_jetson_would_run_it_slower_than_fp16(kept, warns, repair):
    result = repair(INTERRUPTED, **INT8, keep_fp16=kept)
    assert {"first", "last"} <= result.plan.int8
    assert any("--jetpack" in each and "FP16" in each for each in result.warnings) == warns
