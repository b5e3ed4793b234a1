"""`--target dla`, on the emulator and against a back end with injected hardware faults."""

import random
from dataclasses import replace

import numpy as np
import pytest

import precfix
from precfix.backends.emulator import Emulator
from precfix.graph.load import normalized, read_model
from precfix.repairs.dla_limits import chip_for
from tests import zoo
from tests.doubles import FAKE_GPU, FakeEngines
from tests.models import Example, matrix, parse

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
REFUSED = chip_for(normalized(read_model(SHUFFLENET.model()).model), "orin").unsupported


def moved(plan):
    return {node.name for node in plan.gpu_nodes} | plan.pinned


def blamed(result):
    return {node.name for node in result.plan.gpu_nodes if node.reason.endswith("on DLA")}


def on_dla(*names, together=False):
    """Whether a plan leaves any of these nodes on DLA, or all of them."""
    test = all if together else any
    return lambda plan: plan.target == "dla" and test(name not in moved(plan) for name in names)


class QuickEngines(FakeEngines):
    """Layer changes no value here, so one emulation serves all builds."""

    def compute(self, candidate, samples, indices):
        if not hasattr(self, "_runs"):
            self._runs = list(Emulator().run(candidate.model, samples, range(len(samples))))
        return [self._runs[index] for index in indices]


@pytest.fixture
def on_board(tmp_path, monkeypatch):
    def call(faults, **options):
        QuickEngines(tmp_path, **{"refused": REFUSED} | faults).install(monkeypatch, ORIN)
        given = {"target": "dla", "output": tmp_path / "out"} | options
        return precfix.repair(SHUFFLENET.model(), SHUFFLENET.samples(2), **given)

    return call


@pytest.mark.parametrize(("count", "noisy"), [(1, 0), (1, 1), (2, 1), (3, 0), (3, 2)])
def test_exactly_the_faulty_layers_move_within_12_builds_each(count, noisy, on_board):
    convs = [node.name for node in SHUFFLENET.model().graph.node if node.op_type == "Conv"]
    faulty = random.Random(f"{count} {noisy}").sample(convs, count)
    result = on_board({"noisy": on_dla(*faulty[:noisy]), "broken": on_dla(*faulty[noisy:])})
    assert result.verification.proven
    assert blamed(result) == set(faulty)
    assert result.builds <= 12 * count
    assert sum(part.device == "dla" for part in result.dla.segments) <= 16
    assert result.dla.confirmed and 0.5 < result.dla.share < 1
    assert all(result.dla.reasons[name].endswith("on DLA") for name in faulty)


def test_of_a_pair_that_fails_only_together_the_one_at_a_crossing_moves(on_board):
    result = on_board({"broken": on_dla("s0u1_b", "s2u0_cat", together=True)})
    assert blamed(result) == {"s2u0_cat"}
    assert result.builds <= 12


def test_instability_is_named_although_every_run_is_within_tolerance(on_board):
    result = on_board({"noisy": on_dla("s1u2_b")})
    assert result.dla.reasons["s1u2_b"] == "unstable on DLA"
    assert any("between runs" in (trial.accuracy.failure or "") for trial in result.candidates)


def test_dla_is_measured_beside_gpu_fp16(on_board):
    result = on_board({})
    assert blamed(result) == set()
    assert {"GPU FP16"} < {trial.label for trial in result.candidates if trial.latency}
    assert result.dla.reasons["s0u0_mix"] == "unsupported: a tensor has more than 4 axes"


def test_without_the_fallback_strategy_a_dla_fault_fails(on_board):
    assert not on_board({"broken": on_dla("stem")}, strategies="scale,pin").passed


def test_a_builder_that_puts_everything_on_the_gpu_is_exposed(on_board):
    result = on_board({"refused": [node.name for node in SHUFFLENET.model().graph.node]})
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


@pytest.mark.parametrize(("chip", "limit"), [("orin", 16), ("xavier", 8)])
def test_the_emulator_keeps_within_the_loadables(chip, limit, repair):
    result = repair(SHUFFLENET, inputs=SHUFFLENET.samples(2), target="dla", dla=chip)
    assert sum(part.device == "dla" for part in result.dla.segments) == limit
    assert {node.reason.split(":")[0] for node in result.plan.gpu_nodes} == {
        "unsupported",
        "loadables",
    }


@pytest.mark.parametrize(
    ("body", "chip", "reason"),
    [
        ("Conv<strides=[9,9]>(x, w)", "orin", "its stride is outside 1..8"),
        ("Conv<pads=[3,3,3,3]>(x, w)", "orin", "its padding is not smaller than its kernel"),
        ("Conv<pads=[1,1,1,1]>(x, w)", "xavier", None),
        ("MaxPool<kernel_shape=[9,9]>(x)", "orin", "its window is outside 1..8"),
        ("Concat<axis=2>(x, x)", "orin", "it does not join channels"),
        ("MatMul(x, x)", "orin", "its second input is not constant"),
        ("Softmax<axis=1>(x)", "xavier", "only Orin's DLA has Softmax"),
        ("Softmax<axis=1>(x)", "orin", None),
        ("Exp(x)", "orin", "DLA has no Exp"),
        ("Clip(x, zero, six)", "orin", None),
        ("Clip(x, six)", "orin", "its lower bound is not 0"),
    ],
)
def test_documented_layer_limits(body, chip, reason):
    text = f"(float[1,2,20,20] x) => (float[A,B,C,D] y) {{ [it] y = {body} }}"
    model = parse(text, w=matrix(2, 2, 3, 3), zero=0.0, six=6.0)
    found = chip_for(normalized(read_model(model).model), chip).unsupported
    assert found.get("it") == (reason and f"unsupported: {reason}")


def test_dla_refuses_varying_shapes(repair):
    with pytest.raises(precfix.InputError, match="DLA takes one fixed shape"):
        repair(zoo.HEALTHY, target="dla")
