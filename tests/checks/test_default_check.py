"""Outputs that have a small relative L2 error and are still wrong."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from precfix.output.report.summary import summary
from tests.checks.test_rules import f32, judged, rounded
from tests.models import Example, matrix
from tests.oracle import run, with_rounding
from tests.zoo import normal


def headed(rows, width, head, **weights):
    """A healthy body gives `h` of unit variance, and `head` makes `y` of it."""
    text = f"""(float[{rows},24] x) => (float[{rows},{width}] y) {{
        a = MatMul(x, w)  b = Relu(a)  h = MatMul(b, v)  {head} }}"""
    body = {"w": matrix(24, 40, gain=1.4), "v": matrix(40, width)}
    return Example(text, normal(rows, 24), body | weights)


def on_new_inputs(example, result, count=12):
    """Return the first output of the original and of the written model, stacked."""
    models = example.model(), with_rounding(onnx.load(result.files[0]))
    new = example.samples(count, seed=9)
    return (np.float64([run(model, sample)[0] for sample in new]) for model in models)


@pytest.mark.parametrize(
    ("example", "axis", "where"),
    [
        (headed(1, 2, "z = Mul(h, s)  y = Add(z, m)", s=0.004, m=[52.52, 113.4]), 0, "samples"),
        (headed(8, 50, "y = Add(h, m)", m=np.full(50, 3000.0)), -1, "axis"),
    ],
    ids=["coordinates", "logits"],
)
def test_an_offset_does_not_hide_that_the_variation_is_lost(example, axis, where, repair):
    result = repair(example)
    assert result.diagnosis.plain.error < 1e-3
    failure = result.diagnosis.plain.failure
    assert "after subtracting the mean" in failure and where in failure
    assert 0 < len(result.plan.fp32_nodes) <= 2
    want, got = on_new_inputs(example, result)
    assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want - want.mean(axis, keepdims=True))


def test_an_output_that_does_not_vary_has_no_variation_to_lose():
    want = np.full((4, 16), 100.3, np.float32)
    assert judged([(want, rounded(want))] * 4).passed


def test_a_sparse_mask_keeps_its_positives(repair):
    example = Example(
        "(float[96,96] x) => (bool[96,96] y) { h = Add(x, base)  y = Greater(h, level) }",
        normal(96, 96),
        {"base": 2500.0, "level": 2502.6},
    )
    want, got = on_new_inputs(example, repair(example))
    assert 0 < want.mean() < 0.01
    assert (want * got).sum() >= 0.98 * np.maximum(want, got).sum()


def test_a_rare_class_keeps_its_members():
    want = np.repeat([0, 1, 2], [9000, 980, 20])
    assert "20 of the 20 elements of class 2" in judged([(want, np.minimum(want, 1))]).failure
    assert judged([(want, np.roll(want, 1))]).passed


def test_a_few_wholly_wrong_values_fail():
    want = f32(np.random.default_rng(0).uniform(0.2, 1, (256, 256)))
    got = rounded(want)
    got[17, 40] = 0 if want[17, 40] > 0.6 else 1
    accuracy = judged([(want, got)])
    assert accuracy.error < 0.01 and accuracy.rule == "maximum elementwise error of 'y'"
    assert not accuracy.passed


def test_a_faint_row_of_a_probability_map_is_no_fault():
    want = np.zeros((1, 1, 64, 64), np.float32)
    want[..., 20:40, :], want[..., 19, :] = 1, 0.02
    got = want.copy()
    got[..., 19, :] = 0.035
    assert judged([(want, got)]).passed


def test_one_fp16_step_is_no_near_tie(repair):
    example = headed(48, 10, "z = Mul(h, s)  y = Add(z, m)", s=0.1, m=2500.0)
    want, got = on_new_inputs(example, repair(example, check="top1"))
    assert np.mean(want.argmax(-1) == got.argmax(-1)) > 0.98
    text = example.text.replace("(float[48,10] y)", "(int64[48,1] y)")
    decided = replace(
        example, text=text.replace("y = Add(z, m)", "l = Add(z, m)  y = ArgMax<axis=1>(l)")
    )
    assert np.mean(np.equal(*on_new_inputs(decided, repair(decided)))) > 0.98


def test_the_summary_names_the_rule_that_decided(repair):
    result = repair(headed(8, 50, "y = Add(h, m)", m=np.full(50, 30.0)))
    rule = dict(summary(result))["Rule"]
    assert rule.count("check on relative L2 error after subtracting the mean of 'y', at ") == 1
