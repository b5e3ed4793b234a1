"""The cuts that order a ladder, and the rungs that a result lists."""

import json
from itertools import pairwise, product

import numpy as np
import onnx
import pytest

import precfix
from precfix.backends.base import Candidate
from precfix.backends.build_config import BuildConfigs
from precfix.options import Options
from precfix.output.report.summary import summary
from precfix.plan import Layer, Plan
from precfix.search.cuts import ALWAYS, NEVER, Terms, nested_choices
from precfix.targets.environment import Environment
from precfix.targets.platforms import Platform
from precfix.targets.precision import Precision
from tests import zoo
from tests.fake_tensorrt import FakeTensorRT
from tests.graphs import structure_of
from tests.models import Example, matrix, parse
from tests.search.test_search import DRIFT
from tests.workflow.test_int8 import FRAGILE

EMULATED = {"backend": "emulator", "no_engine": True}


def paid(terms, chosen):
    ends = zip(terms.first, terms.second, terms.amounts, strict=True)
    return sum(amount for first, second, amount in ends if chosen[first] and not chosen[second])


@pytest.mark.parametrize("seed", range(10))
def test_the_choices_are_nested_and_hold_the_best_for_every_price(seed):
    rng, count = np.random.default_rng(seed), 10
    time, error, implied = Terms(), Terms(), Terms()
    for vertex in range(2, count):
        time.add(vertex, NEVER, rng.uniform(0.1, 1))
        error.add(ALWAYS, vertex, rng.lognormal(0, 2))
        time.add(vertex, int(rng.integers(2, count)), rng.uniform(0, 0.5))
    implied.add(5, 3, 1.0)
    choices = list(nested_choices(count, time, error, implied))
    assert all((low <= high).all() and high[3] >= high[5] for low, high in pairwise(choices))
    every = [(True, False, *rest) for rest in product((False, True), repeat=count - 2)]
    for price in np.geomspace(1e-3, 1e3, 13):
        best, found = (
            min(
                paid(time, each) + price * paid(error, each) for each in among if each[3] >= each[5]
            )
            for among in (every, choices)
        )
        assert found <= 1.21 * best


def test_the_summary_and_the_report_list_a_ladder_around_the_chosen_plan(repair, tmp_path):
    result = repair(DRIFT)
    rungs, lines = result.ladder, dict(summary(result))
    (place,) = (index for index, rung in enumerate(rungs) if rung.chosen)
    assert 3 <= len(rungs) <= 6 and rungs[place].plan == result.plan
    assert [rung.time for rung in rungs] == sorted(rung.time for rung in rungs)
    assert rungs[place - 1].failure_rate > 0.01 >= rungs[place].failure_rate
    assert (rungs[-1].label, rungs[-1].time) == ("FP32", 1)
    assert (row := lines[f"Rung {place + 1}"]).startswith("est. ") and row.endswith("CHOSEN")
    listed = json.loads((tmp_path / "out/report.json").read_text())["ladder"]
    page = (tmp_path / "out/report.html").read_text()
    assert all(rung["file"] in page for rung in listed) and len(listed) == len(rungs)


@pytest.mark.parametrize(("example", "target"), [(DRIFT, "fp16"), (FRAGILE, "int8")])
def test_each_rung_applies_in_its_own_folder_and_errs_as_listed(example, target, repair, tmp_path):
    out = tmp_path / "out"
    for rung in repair(example, target=target).ladder:
        unchecked = precfix.apply(example.model(), out / rung.file, output=out, **EMULATED)
        assert unchecked.plan.layers == rung.plan.layers
        again = precfix.apply(
            example.model(), out / rung.file, example.samples(), output=tmp_path / "b", **EMULATED
        )
        if rung.backend:
            assert again.verification.accuracy.error == pytest.approx(rung.error, rel=0.2)


def test_the_report_names_the_rounding_that_makes_most_of_the_error(repair):
    """The stem's edge filters cancel a picture's brightness only at the end of their sum."""
    halves = np.sign(np.arange(8) - 3.5)[:, None] / 8
    example = Example(
        """(float[1,3,16,16] x) => (float[1,16,2,2] y) {
        [stem] a = Conv<strides=[8,8]>(x, w)  b = Tanh(a)  [head] y = Conv(b, v) }""",
        lambda rng: {"x": 8 + rng.normal(size=(1, 3, 16, 16)).round(1) / 2},
        {"w": np.ones((16, 3, 8, 8)) * halves * 2.0 ** -(np.arange(16) % 3)[:, None, None, None]}
        | {"v": matrix(16, 16, 1, 1)},
    )
    result = repair(example)
    first = result.error_sources[0]
    assert (first.node, first.cause, first.left) == ("stem", "running sum", 0) and first.share > 0.6
    assert "is from the FP16 accumulator of stem (Conv)" in dict(summary(result))["Error"]


ONE_PRODUCT = Example(
    "(float[64,16] x) => (float[64,64] y) { [product] y = MatMul(x, w) }",
    zoo.normal(64, 16),
    {"w": matrix(16, 64)},
)


def test_fp32_as_trtexec_builds_it_needs_only_to_pass_the_samples(repair, tmp_path):
    result = repair(ONE_PRODUCT, tolerance=3.4e-4, strategies="pin")
    assert result.plan.precision("product") == "tf32" and result.passed
    assert result.verification.verdict == "unproven" and result.verification.evidence.bound > 1
    assert "--noTF32" not in (tmp_path / "out/trtexec.sh").read_text()


def test_something_slower_is_delivered_only_where_that_fails_them(repair, tmp_path):
    result = repair(ONE_PRODUCT, tolerance=1e-4, strategies="pin")
    assert result.plan.precision("product") == "fp32" and result.verification.verdict == "passed"
    assert "--noTF32" in (tmp_path / "out/trtexec.sh").read_text()


def test_apply_calls_a_plan_without_the_margin_unproven(repair, tmp_path):
    repair(ONE_PRODUCT)
    plan, samples = tmp_path / "out/plan.yaml", ONE_PRODUCT.samples()
    narrow, ample = (
        precfix.apply(
            ONE_PRODUCT.model(), plan, samples, output=tmp_path / "b", tolerance=t, **EMULATED
        )
        for t in (4e-4, 1e-3)
    )
    assert (narrow.verification.verdict, ample.verification.verdict) == ("unproven", "passed")


def test_under_weak_typing_a_transformers_fp32_layers_pin_no_constant(tmp_path, monkeypatch):
    """TensorRT 8 would then run the whole transformer in FP32."""
    example = Example(
        """(float[8,16] x) => (float[8,16] y) { t = Transpose(x)  s = MatMul(x, t)  p = Softmax(s)
        a = MatMul(p, x)  [up] u = Add(a, big)  [down] d = Sub(u, big)  y = MatMul(d, w) }""",
        zoo.normal(8, 16, scale=0.5),
        {"big": np.full(16, 300.1), "w": matrix(16, 16)},
    )
    machine = FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    result = precfix.repair(example.model(), example.samples(), output=tmp_path / "out")
    assert result.verification.proven and result.plan.pinned == {"up", "down"}
    script = (tmp_path / "out/trtexec.sh").read_text()
    assert "--layerPrecisions=up:fp32,down:fp32 " in script and machine.events("build")
    weights = onnx.load(tmp_path / "out/model.fp32.onnx").graph.initializer
    assert 300 in np.concatenate([onnx.numpy_helper.to_array(each).ravel() for each in weights])


@pytest.mark.parametrize(("epsilon", "pinned"), [(1e-6, False), (1e-12, True)])
def test_a_tf32_layers_epsilon_is_pinned_only_if_fp16_would_lose_it(epsilon, pinned):
    model = parse(
        "(float[8] x) => (float[8] y) { [sum] a = Add(x, eps)  y = Sqrt(a) }", eps=epsilon
    )
    platform = Platform("8.5")
    plan = Plan(layers=(Layer("sum", "rounding", Precision.TF32),), platform=platform)
    configs = BuildConfigs(platform, Environment(), {}, Options())
    settings = configs.of(Candidate(structure_of(model), plan)).settings
    assert settings["precisions"]["float32"] == ["sum"]
    assert ("sum" not in settings.get("loose_constants", ())) == pinned


def test_the_ladder_first_promotes_the_layer_that_loses_a_signal_on_an_offset(tmp_path):
    """The Add has the larger L2 error, but only the Gemm's output fails its check."""
    example = Example(
        """(float[4,8] x) => (float[4,8] y, float[4,8] faint) {
        [gemm] faint = Gemm(x, w, b)  [add] y = Add(faint, x) }""",
        zoo.normal(4, 8),
        {"w": matrix(8, 8, gain=1e-4), "b": np.linspace(0.5, 1.5, 8)},
    )
    given = {"strategies": "pin", "output": tmp_path, **EMULATED}
    result = precfix.repair(example.model(), example.samples(), **given)
    assert result.verification.verdict == "passed" and result.plan.pinned == {"gemm"}


@pytest.mark.parametrize("head", [16, 64])
@pytest.mark.parametrize(("batch", "order"), [((1,), [0, 2, 1]), ((1, 1), [0, 1, 3, 2])])
def test_attention_never_accumulates_in_fp32_in_its_second_matmul_alone(
    head, batch, order, tmp_path
):
    """The second MatMul sums far more terms than the first, so it has most of the error."""
    shape = [*batch, 1024, head]
    example = Example(
        f"""(float{shape} x) => (float{shape} y) {{
        q = MatMul(x, w)  k = Transpose<perm={order}>(x)  [scores] s = MatMul(q, k)
        p = Softmax(s)  [mix] y = MatMul(p, x) }}""",
        zoo.normal(*shape),
        {"w": matrix(head, head, gain=0.01)},
    )
    given = {"tensorrt": "rtx", "tolerance": 3e-3, "output": tmp_path, **EMULATED}
    result = precfix.repair(example.model(), example.samples(), **given)
    promoted = [{layer.name for layer in rung.plan.layers} for rung in result.ladder]
    assert any("mix" in names for names in promoted[:-1])
    assert all("scores" in names for names in promoted if "mix" in names)
