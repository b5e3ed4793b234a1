"""Each kind of fault is repaired, as judged on inputs that the search never saw."""

import numpy as np
import onnx
import pytest

from tests import zoo
from tests.models import Example, emulated_error, matrix

SCALED = [
    "CONV_OVERFLOW",
    "CONV_SILU",
    "LAYER_NORM",
    "RMS_NORM",
    "FUSED_NORM",
    "SUM_OF_SQUARES",
    "ATTENTION",
    "BATCH_NORM",
    "AREAS",
    "LARGE_INPUT_AND_OUTPUT",
    "TINY_VALUES",
    "BRANCH",
]


def unseen_error(example, result, samples=None):
    repaired = onnx.load(result.files[0])
    onnx.checker.check_model(repaired, full_check=True)
    return emulated_error(example.model(), repaired, samples or example.samples(4, seed=99))


@pytest.mark.parametrize("name", SCALED)
def test_scaling_needs_no_fp32_node(name, repair):
    example = getattr(zoo, name)
    result = repair(example)
    assert not result.diagnosis.plain.passed
    assert result.plan.scales
    assert result.plan.fp32_nodes == ()
    assert unseen_error(example, result) < 1e-2


@pytest.mark.parametrize("name", SCALED)
def test_precision_constraints_alone_repair_the_same_faults(name, repair):
    example = getattr(zoo, name)
    result = repair(example, strategies="pin")
    assert result.plan.scales == result.plan.constants == ()
    assert result.plan.fp32_nodes
    assert unseen_error(example, result) < 1e-2


def test_a_scale_that_weights_can_absorb_adds_no_node(repair):
    result = repair(zoo.CONV_OVERFLOW)
    ops = [node.op_type for node in onnx.load(result.files[0]).graph.node]
    assert ops == ["Cast", *(node.op_type for node in zoo.CONV_OVERFLOW.model().graph.node), "Cast"]


def test_a_healthy_model_is_only_converted(repair):
    result = repair(zoo.HEALTHY)
    plan = result.plan
    assert plan.fp32_nodes == plan.scales == plan.constants == plan.rewrites == ()
    assert result.diagnosis.faults == ()
    assert unseen_error(zoo.HEALTHY, result) < 1e-2


def test_masks_that_add_up_stay_finite(repair):
    result = repair(zoo.TWO_MASKS)
    assert {(e.node, e.reason, e.value) for e in result.plan.constants} == {
        ("padding", "mask", 16384),
        ("future", "mask", 16384),
    }
    assert result.plan.fp32_nodes == result.plan.scales == ()
    assert unseen_error(zoo.TWO_MASKS, result) < 1e-2


def test_an_epsilon_keeps_its_reciprocal_finite(repair):
    result = repair(zoo.EPSILON)
    assert [(e.node, e.value) for e in result.plan.constants] == [("guard", 2.0**-13)]
    assert result.plan.fp32_nodes == ()
    assert unseen_error(zoo.EPSILON, result) < 1e-2


@pytest.mark.parametrize("name", ["LAYER_NORM", "RMS_NORM"])
def test_a_scaled_norm_survives_its_first_all_zero_row(name, repair):
    example = getattr(zoo, name)
    (sample,) = example.samples(1, seed=5)
    sample["x"][0, 3] = 0
    assert unseen_error(example, repair(example), [sample]) < 1e-2


def test_infinite_and_huge_bounds_are_clamped(repair):
    example = Example(
        "(float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)  [clip] y = Clip(h, low, high) }",
        zoo.normal(4, 8),
        {"w": matrix(8, 8), "low": -np.inf, "high": 1e20},
    )
    result = repair(example)
    assert [(e.input, e.reason, e.value) for e in result.plan.constants] == [
        (1, "bound", 65504),
        (2, "bound", 65504),
    ]
    assert result.plan.scales == result.plan.fp32_nodes == ()


@pytest.mark.parametrize(
    ("name", "pinned", "reason"),
    [
        ("LOG_SUM_EXP", {"exp", "sum", "log"}, "overflow"),
        ("INDICES", {"to_float", "modulo"}, "exactness"),
        ("ANGLES", {"to_float", "angle", "sin"}, "exactness"),
    ],
)
def test_exactly_the_nodes_that_cause_the_error_are_kept_in_fp32(name, pinned, reason, repair):
    example = getattr(zoo, name)
    result = repair(example, strategies="scale,constants,pin")
    assert result.plan.pinned == pinned
    assert reason in (None, *(pin.reason for pin in result.plan.fp32_nodes))
    assert unseen_error(example, result) < 1e-2


def test_scales_constants_and_precision_constraints_combine(repair):
    example = Example(
        """(float[16,8] x, int64[16,1] at) => (float[16,8] y) {
        [to_float] p = Cast<to=1>(at)  [angle] a = Mul(p, rate)  [sin] s = Sin(a)
        h = MatMul(x, w)  n = ReduceL2<axes=[1]>(h)  m = Max(n, eps)  u = Div(h, m)
        y = Mul(u, s) }""",
        zoo.ANGLES.draw,
        {"rate": 0.7 ** np.arange(8), "w": matrix(8, 8, gain=1e5), "eps": 1e-12},
    )
    result = repair(example)
    assert result.plan.pinned == {"to_float", "angle", "sin"}
    assert result.plan.scales
    assert [edit.reason for edit in result.plan.constants] == ["epsilon"]
    assert unseen_error(example, result) < 1e-2


def test_headroom_covers_inputs_three_times_larger(repair):
    near = Example(
        "(float[4,16] x) => (float[4,16] y) { h = MatMul(x, w)  y = MatMul(h, v) }",
        zoo.normal(4, 16),
        {"w": matrix(16, 16, gain=1e4), "v": matrix(16, 16, gain=1e-3)},
    )
    larger = [{"x": sample["x"] * 3} for sample in near.samples()]
    result = repair(near)
    assert result.diagnosis.plain.passed
    assert unseen_error(near, result, larger) < 1e-2
    assert unseen_error(near, repair(near, headroom=1), larger) == np.inf


def test_headroom_that_the_options_rule_out_is_a_warning(repair):
    near = Example(
        "(float[4,16] x) => (float[4,16] y) { [big] y = MatMul(x, w) }",
        zoo.normal(4, 16),
        {"w": matrix(16, 16, gain=1e4)},
    )
    result = repair(near, strategies="constants")
    assert result.passed
    assert any("headroom" in warning and "'big'" in warning for warning in result.warnings)


@pytest.mark.parametrize("name", ["CANCELLING_MATMUL", "REDUCE_L2"])
def test_accumulators_are_scaled_into_range(name, repair):
    result = repair(getattr(zoo, name))
    # No tensor shows the fault, but the emulated FP16 accumulator of a MatMul does.
    assert result.diagnosis.plain.passed == (name == "REDUCE_L2")
    assert [fault.cause for fault in result.diagnosis.faults] == ["accumulator"]
    assert result.plan.exponents["y"] > 0
    assert result.plan.fp32_nodes == ()


def test_an_accumulator_with_cancellation_needs_fp32_on_the_gpu_but_not_on_dla(repair):
    result = repair(zoo.CANCELLING_CONV)
    assert [fault.cause for fault in result.diagnosis.faults] == ["accumulator"]
    assert result.plan.pinned == {"sum"} and result.error_sources[0].cause == "running sum"
    on_dla = repair(zoo.CANCELLING_CONV, target="dla")
    assert on_dla.plan.exponents["y"] > 0 and not on_dla.plan.pinned


def test_a_softmax_whose_sum_overflows_is_kept_in_fp32(repair):
    result = repair(zoo.WIDE_SOFTMAX)
    assert [(pin.name, pin.reason) for pin in result.plan.fp32_nodes] == [
        ("softmax", "accumulator")
    ]


def test_a_branch_that_no_sample_takes_is_reported(repair):
    cold = [sample | {"hot": np.array(False)} for sample in zoo.BRANCH.samples()]
    result = repair(zoo.BRANCH, inputs=cold)
    assert "inner" in result.diagnosis.unreached
    assert any("No sample reached" in warning for warning in result.warnings)


def test_the_users_choices_are_kept(repair):
    result = repair(zoo.CONV_OVERFLOW, keep_fp32="relu*,MatMul")
    assert {(pin.name, pin.reason) for pin in result.plan.fp32_nodes} == {
        ("relu1", "user"),
        ("relu2", "user"),
        ("head", "user"),
    }
    refused = repair(zoo.ANGLES, keep_fp16="Sin")
    assert "sin" not in refused.plan.pinned
    assert refused.verification.verdict == "failed"


def test_bf16_needs_no_scale_but_is_searched_for_rounding(repair):
    wide = repair(zoo.CONV_OVERFLOW, target="bf16", tolerance=3e-2)
    assert wide.plan.scales == wide.plan.fp32_nodes == ()
    assert unseen_error(zoo.CONV_OVERFLOW, wide) < 3e-2
    weights = onnx.load(wide.files[0]).graph.initializer
    assert {weight.data_type for weight in weights} == {onnx.TensorProto.BFLOAT16}
    assert repair(zoo.ANGLES, target="bf16").plan.pinned == {"to_float", "angle", "sin"}
