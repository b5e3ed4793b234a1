"""Scales work for inputs larger and smaller than the samples, and pass through activations."""

import numpy as np
import pytest

from precfix.output.report.summary import summary
from tests import zoo
from tests.graphs import written
from tests.models import Example, emulated_error, matrix


def error_at(gain, example, result):
    samples = [{"x": sample["x"] * np.float32(gain)} for sample in example.samples(4, seed=9)]
    return emulated_error(example.model(), written(result), samples)


def through(op, gain=2e5):
    return Example(
        f"(float[8,32] x) => (float[8,8] y) {{ h = MatMul(x, w)  a = {op}(h)  y = MatMul(a, v) }}",
        zoo.normal(8, 32),
        {
            "w": matrix(32, 32) * np.geomspace(1, gain, 32),
            "v": matrix(32, 8) / np.geomspace(1, gain, 32)[:, None] ** (op != "HardSigmoid"),
        },
        opset=20,
    )


@pytest.mark.parametrize("op", ["HardSwish", "HardSigmoid", "Gelu", "Mish", "Elu", "Softplus"])
def test_a_scale_passes_through_an_activation_with_no_fp32_node(op, repair):
    result = repair(through(op), strategies="scale")
    assert not result.diagnosis.plain.passed and result.verification.verdict == "passed"
    assert error_at(1, through(op), result) < 1e-2


@pytest.mark.parametrize("gain", [0.26, 3.8])
@pytest.mark.parametrize("size", [5.5, 25, 3000])
def test_squares_have_room_at_both_ends(gain, size, repair):
    weights = zoo.SUM_OF_SQUARES.weights | {"w": matrix(32, 256, gain=size)}
    example = Example(zoo.SUM_OF_SQUARES.text, zoo.SUM_OF_SQUARES.draw, weights)
    result = repair(example)
    assert not result.plan.pinned and error_at(gain, example, result) < 1e-2
    assert "up to 4 times" in dict(summary(result))["Covers"]


def test_where_no_scale_gives_that_room_the_covered_gain_is_reported(repair):
    example = Example(
        "(float[4,64] x) => (float[4,64] y) { h = Mul(x, two)  y = Exp(h) }",
        zoo.normal(4, 64),
        {"two": 2.0},
    )
    result = repair(example)
    gain = result.verification.overflow_factor
    assert 1 < gain < 2 and f"only {gain:.1f} times larger" in result.warnings[0]
    larger = [{"x": sample["x"] * np.float32(0.98 * gain)} for sample in example.samples(3)]
    assert emulated_error(example.model(), written(result), larger) < 1e-2


def test_a_row_of_a_table_that_no_sample_picks_fits(repair):
    table = matrix(100, 32, gain=10) * np.where(np.arange(100) == 99, 40, 1)[:, None]
    example = Example(
        """(int64[12] ids) => (float[12,32] y) { e = Gather(table, ids)  h = Mul(e, gain)
        p = Mul(h, h)  m = ReduceMean<axes=[1]>(p)  s = Sqrt(m)  y = Div(h, s) }""",
        lambda rng: {"ids": rng.integers(0, 99, 12)},
        {"table": table, "gain": 10.0},
    )
    result = repair(example)
    assert not result.plan.pinned and "table rows" in result.diagnosis.faults[0].detail
    assert emulated_error(example.model(), written(result), [{"ids": np.arange(88, 100)}]) < 1e-2


@pytest.mark.parametrize("name", ["CONV_OVERFLOW", "CONV_SILU"])
@pytest.mark.parametrize("gain", [1, 1 / 255])
def test_with_no_samples_an_image_model_takes_either_range_of_pixels(name, gain, repair):
    result = repair(example := getattr(zoo, name), inputs=None)
    assert result.verification.verdict == "unproven" and not result.plan.pinned
    assert result.verification.input_ranges == {"normalised": True, "0..255": True}
    assert error_at(gain, example, result) < 1e-2


def test_with_no_samples_an_audio_model_takes_16_bit_audio(repair):
    example = Example(
        "(float[1,1,512] x) => (float[1,4,481] y) { c = Conv(x, w)  r = Relu(c)  y = Conv(r, v) }",
        lambda rng: {"x": 3e4 * np.sin(np.arange(512) * rng.uniform(0.01, 0.1))[None, None]},
        {"w": np.abs(matrix(8, 1, 32, gain=4)), "v": matrix(4, 8, 1, gain=1e-2)},
    )
    result = repair(example, inputs=None)
    assert result.verification.input_ranges["16-bit audio"]
    assert max(error_at(gain, example, result) for gain in (1, 2**-15)) < 1e-2


def test_a_range_that_would_cost_fp32_is_named_as_not_covered(repair):
    text = "(float[4,8] x) => (float[4,8] y) { h = Mul(x, k)  y = Exp(h) }"
    result = repair(Example(text, zoo.normal(4, 8), {"k": 0.2}), inputs=None)
    assert not result.plan.pinned
    assert dict(summary(result))["Covers"].endswith("0..1, normalised; not covered: 0..255")
