"""`--target dla`, on the emulator and against a back end with injected hardware faults."""

import random
from dataclasses import replace

import numpy as np
import onnx
import pytest

import precfix
from precfix.backends.emulator import Emulator
from precfix.model.legalize.dla.limits import dla_refusals
from precfix.output.report.summary import summary
from precfix.output.report.words import work_text
from precfix.targets.platforms import Platform
from tests import zoo
from tests.doubles import FAKE_GPU, FakeEngines
from tests.graphs import structure_of
from tests.models import Example, matrix

ORIN = replace(FAKE_GPU, machine="aarch64", board="orin", dla_cores=2)


def shufflenet_v2(stages=(4, 8, 4), width=4):
    """ShuffleNet v2's graph with folded BatchNorms, at a width that keeps the tests quick."""
    lines, weights = [], {}

    def conv(name, source, inputs, outputs, size=1, stride=1, relu=True):
        group, pad = (inputs if size == 3 and name != "stem" else 1), size // 2
        kernel = matrix(outputs, inputs // group, size, size, gain=0.2, seed=len(lines))
        weights[f"{name}_w"] = kernel + 1 / kernel[0].size  # no channel dies
        settings = f"group={group}, strides=[{stride},{stride}], pads=[{pad},{pad},{pad},{pad}]"
        lines.append(f"[{name}] {name}_c = Conv<{settings}>({source}, {name}_w)")
        lines.extend([f"[{name}_relu] {name}_r = Relu({name}_c)"] if relu else [])
        return f"{name}_r" if relu else f"{name}_c"

    last = conv("stem", "x", 3, width, 3, 2)
    lines.append(f"[pool] p = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>({last})")
    last, side = "p", 8
    for stage, units in enumerate(stages):
        for index in range(units):
            unit, first = f"s{stage}u{index}", index == 0
            if first:
                left = conv(f"{unit}_dw", last, width, width, 3, 2, relu=False)
                left, right, side = conv(f"{unit}_pw", left, width, width), last, side // 2
            else:
                left, right = f"{unit}_l", f"{unit}_x"
                lines.append(f"[{unit}_split] {left}, {right} = Split<axis=1>({last})")
            right = conv(f"{unit}_a", right, width, width)
            right = conv(f"{unit}_b", right, width, width, 3, 2 if first else 1, relu=False)
            right = conv(f"{unit}_c", right, width, width)
            weights[f"{unit}_apart"] = [1, 2, width, side, side]
            weights[f"{unit}_joined"] = [1, 2 * width, side, side]
            lines.append(
                f"[{unit}_cat] {unit}_k = Concat<axis=1>({left}, {right})"
                f"[{unit}_open] {unit}_o = Reshape({unit}_k, {unit}_apart)"
                f"[{unit}_mix] {unit}_m = Transpose<perm=[0,2,1,3,4]>({unit}_o)"
                f"[{unit}_close] {unit}_y = Reshape({unit}_m, {unit}_joined)"
            )
            last = f"{unit}_y"
        width *= 2
    last = conv("last", last, width, 32)
    lines.append(f"[mean] m = ReduceMean<axes=[2,3], keepdims=0>({last}) [fc] y = Gemm(m, fc_w)")
    text = f"(float[1,3,32,32] x) => (float[1,10] y) {{ {' '.join(lines)} }}"
    return Example(
        text,
        lambda rng: {"x": rng.random((1, 3, 32, 32)) * rng.uniform(0.1, 1)},
        weights | {"fc_w": matrix(32, 10)},
    )


SHUFFLENET = shufflenet_v2()
CONVS = [node.name for node in SHUFFLENET.model().graph.node if node.op_type == "Conv"]


def moved(plan):
    return {node.name for node in plan.gpu_nodes} | plan.pinned


def blamed(result):
    return {node.name for node in result.plan.gpu_nodes if node.reason.endswith("on DLA")}


def on_dla(*names, together=False):
    """Whether a plan leaves any of these nodes on DLA, or all of them."""
    test = all if together else any
    return lambda plan: plan.target == "dla" and test(name not in moved(plan) for name in names)


class QuickEngines(FakeEngines):
    """The placement changes no value here, so one emulation serves all builds."""

    def compute(self, candidate, samples, indices):
        if not hasattr(self, "_runs"):
            self._runs = list(Emulator().outputs(candidate, samples, range(len(samples))))
        return [self._runs[index] for index in indices]


@pytest.fixture
def on_board(tmp_path, monkeypatch):
    def call(faults, **options):
        QuickEngines(tmp_path, **faults).install(monkeypatch, ORIN)
        given = {"target": "dla", "output": tmp_path / "out"} | options
        return precfix.repair(SHUFFLENET.model(), SHUFFLENET.samples(2), **given)

    return call


@pytest.mark.parametrize(("count", "noisy"), [(1, 0), (2, 1), (3, 2)])
def test_exactly_the_faulty_layers_are_blamed_within_the_limit_on_segments(count, noisy, on_board):
    faulty = random.Random(f"{count} {noisy}").sample(CONVS, count)
    result = on_board({"noisy": on_dla(*faulty[:noisy]), "broken": on_dla(*faulty[noisy:])})
    assert result.verification.proven
    assert blamed(result) == set(faulty)
    assert result.builds <= 8 + 12 * count
    assert result.dla.confirmed and result.dla.loadables <= 2
    assert 1.8 / (count + 1) < result.dla.share < 1
    assert all(result.dla.reasons[name].endswith("on DLA") for name in faulty)


def test_of_a_pair_that_fails_only_together_one_moves(on_board):
    result = on_board({"broken": on_dla("s0u1_b", "s2u0_cat", together=True)})
    assert len(blamed(result)) == 1 and blamed(result) < {"s0u1_b", "s2u0_cat"}


def test_instability_is_named_although_every_run_is_within_tolerance(on_board):
    result = on_board({"noisy": on_dla("s1u2_b")})
    assert result.dla.reasons["s1u2_b"] == "unstable on DLA"
    assert any("between runs" in (trial.accuracy.failure or "") for trial in result.candidates)


def test_dla_is_measured_beside_gpu_fp16(on_board):
    result = on_board({})
    assert blamed(result) == set()
    assert "1.00x GPU FP16 (1.000 ms)" in dict(summary(result))["Cost"]


def test_a_builder_that_cuts_more_than_predicted_is_kept_to_the_limit(on_board):
    result = on_board({"refused": ["s0u1_b", "s1u3_b", "s2u1_b"]})
    assert result.verification.proven and result.dla.confirmed and result.dla.loadables == 2


def test_apply_fails_an_engine_with_more_segments_than_its_plan(repair, tmp_path, monkeypatch):
    repair(OVERFLOWING_CNN, target="dla", max_dla_segments=1)
    FakeEngines(tmp_path, refused=["hot"]).install(monkeypatch, ORIN)
    given = OVERFLOWING_CNN.model(), tmp_path / "out/plan.yaml"
    result = precfix.apply(*given, output=tmp_path / "again")
    assert not result.passed and "2 segments on DLA" in result.verification.accuracy.failure


def test_without_the_fallback_strategy_a_dla_fault_fails(on_board):
    assert not on_board({"broken": on_dla("stem")}, strategies="scale,pin").passed


def test_a_builder_that_puts_everything_on_the_gpu_is_exposed(on_board):
    result = on_board(
        {"refused": [n.name for n in SHUFFLENET.model().graph.node]}, strategies="scale"
    )
    assert result.dla.share == 0
    assert any("every layer on the GPU" in warning for warning in result.warnings)
    assert result.dla.reasons["stem"] == "the builder moved it"


OVERFLOWING_CNN = Example(
    """(float[1,3,12,12] x) => (float[1,4,5,5] y) {
    a = Conv(x, w1)  b = Relu(a)  [hot] c = Conv<pads=[1,1,1,1]>(b, w2)  d = Add(b, c)
    p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(d)  y = Conv(p, w3) }""",
    zoo.pixels(1, 3, 12, 12),
    {
        "w1": matrix(8, 3, 3, 3, gain=4),
        "w2": matrix(8, 8, 3, 3, gain=400),
        "w3": matrix(4, 8, 1, 1, gain=1e-4),
    },
)


@pytest.mark.parametrize("example", [OVERFLOWING_CNN, zoo.CONV_SILU], ids=["relu", "silu"])
def test_an_overflowing_cnn_stays_wholly_on_dla(example, repair):
    result = repair(example, target="dla")
    assert result.passed and result.plan.scales
    assert result.plan.gpu_nodes == result.plan.fp32_nodes == ()
    assert (result.dla.share, result.dla.confirmed) == (pytest.approx(1), False)
    assert any("cannot see hardware faults" in warning for warning in result.warnings)


def test_dla_saturates_where_the_gpu_gives_inf(repair):
    assert repair(OVERFLOWING_CNN).diagnosis.plain.error == np.inf
    assert 0.1 < repair(OVERFLOWING_CNN, target="dla").diagnosis.plain.error < 1


@pytest.mark.parametrize("chip", ["orin", "xavier"])
def test_a_shufflenet_is_one_segment_and_its_plan_applies(chip, repair, tmp_path):
    result = repair(SHUFFLENET, target="dla", dla=chip)
    use = result.dla
    assert result.passed and use.share > 0.99 and use.loadables == 1 < use.loadables_before
    assert [each.op for each in use.off_dla] == ["Reshape"]
    assert f"was given, {work_text(use.share_before)} in" in dict(summary(result))["DLA"]
    precfix.apply(SHUFFLENET.model(), tmp_path / "out/plan.yaml", output=tmp_path / "again")
    first, second = (tmp_path / folder / "model.onnx" for folder in ("out", "again"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("limit", [1, 5])
def test_the_limit_on_segments_is_kept_and_the_summary_advises(limit, repair):
    result = repair(SHUFFLENET, target="dla", strategies="scale", max_dla_segments=limit)
    assert 1 <= sum(part.device == "dla" for part in result.dla.segments) <= limit
    assert result.plan.max_dla_segments == limit
    advice = [text for label, text in summary(result) if label == "On GPU"]
    assert any("16 Transpose" in text and "Keep tensors 4-D" in text for text in advice)
    assert any("use the GPU" in w for w in result.warnings) == (result.dla.share < 0.5)


def test_a_model_of_any_size_is_fixed_at_that_of_the_samples(repair, tmp_path):
    example = Example(
        """(float[N,4,H,W] x) => (float[N,4,H,W] y) {
        a = Conv(x, w)  m = GlobalAveragePool(a)  g = HardSigmoid(m)  y = Mul(a, g) }""",
        zoo.normal(1, 4, 19, 22),
        {"w": matrix(4, 4, 1, 1)},
    )
    assert repair(example, target="dla").dla.share == pytest.approx(1)
    again = precfix.apply(example.model(), tmp_path / "out/plan.yaml", output=tmp_path / "again")
    assert again.inputs[0].shape == (1, 4, 19, 22)
    assert "--minShapes" not in (tmp_path / "again/trtexec.sh").read_text()


GATED = Example(
    """(float[1,3,12,12] x) => (float[1,4,12,12] y) {
    a = Conv(x, w1)  [swish] b = HardSwish(a)  c = Conv(b, w2)  d = Clip(c, zero, six)
    s = Sigmoid(c)  e = Mul(c, s)  f = Add(d, e)  y = Conv(f, w3) }""",
    zoo.pixels(1, 3, 12, 12),
    {
        "w1": matrix(8, 3, 1, 1, gain=3000),
        "w2": matrix(8, 8, 1, 1, gain=4),
        "w3": matrix(4, 8, 1, 1, gain=1e-4),
        "zero": 0.0,
        "six": 6.0,
    },
)


def test_dla_takes_every_node_that_a_scale_adds(repair, tmp_path):
    result = repair(GATED, target="dla")
    assert result.passed and result.plan.scales and not result.plan.layers
    for name in ("model.onnx", "model.fp32.onnx"):
        assert not dla_refusals(structure_of(onnx.load(tmp_path / "out" / name)).model, Platform())


def test_keep_fp32_applies_to_every_node_that_a_rewrite_makes(repair):
    layers = repair(GATED, target="dla", keep_fp32="HardSwish").plan.fp32_nodes
    pinned = {layer.name for layer in layers if layer.reason == "user"}
    assert "swish" in pinned and all(name.startswith("swish") for name in pinned)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"jetpack": "7"}, "cannot use DLA"),
        ({"tensorrt": "10.8"}, "cannot use DLA"),
        ({"jetpack": "6.1", "dla": "xavier"}, "does not run on Xavier"),
        ({"dla": "Orin Nano"}, "has no DLA"),
    ],
)
def test_a_board_with_no_dla_is_refused(options, reason, repair):
    with pytest.raises(precfix.InputError, match=reason):
        repair(OVERFLOWING_CNN, target="dla", **options)


def test_dla_refuses_varying_shapes(repair):
    with pytest.raises(precfix.InputError, match="DLA takes one fixed shape"):
        repair(zoo.HEALTHY, target="dla")
