"""Models that are quantized, or that an earlier conversion has left in FP16 or mixed."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import precfix
from precfix.model.normalize.load import read_model
from tests import zoo
from tests.graphs import operators, written
from tests.models import Example, emulated_error, matrix, parse
from tests.oracle import error_of, run, tensorrt_refusal, with_rounding

HALF = TensorProto.FLOAT16
W, V = matrix(8, 8, gain=2e4).clip(-6e4, 6e4), matrix(8, 8, gain=1e-3, seed=1)


def half(**weights):
    return {name: np.asarray(value, np.float16) for name, value in weights.items()}


def draw(rng):
    return {"x": (rng.normal(size=(4, 8)) * 8).astype(np.float16)}


def exact_error(original, result, samples):
    """Measure the error against the original in FP32. ONNX Runtime would round parts of it."""
    exact, rounded = with_rounding(original, rounded=()), with_rounding(written(result))
    return max(error_of(run(exact, sample), run(rounded, sample)) for sample in samples)


def test_an_fp16_model_is_scaled_and_keeps_its_interface(repair):
    text = "(float16[4,8] x) => (float16[4,8] y) { h = MatMul(x, w)  y = MatMul(h, v) }"
    example = Example(text, draw, half(w=W, v=V))
    result = repair(example)
    assert not result.diagnosis.plain.passed
    assert operators(written(result)) == ["MatMul", "MatMul"]
    assert exact_error(example.model(), result, example.samples(2, seed=9)) < 1e-2
    (warning,) = read_model(example.model()).warnings
    assert "already contains float16" in warning


def test_a_mixed_model_loses_the_casts_that_it_does_not_need(repair):
    example = Example(
        """(float[4,8] x) => (float[4,8] y) { a = Cast<to=10>(x)  h = MatMul(a, w)
        b = Cast<to=1>(h)  r = Relu(b)  c = Cast<to=10>(r)  m = MatMul(c, v)
        y = Cast<to=1>(m) }""",
        zoo.normal(4, 8, scale=8),
        half(w=W, v=V),
    )
    result = repair(example)
    assert operators(written(result)) == ["Cast", "MatMul", "Relu", "MatMul", "Cast"]
    assert exact_error(example.model(), result, example.samples(2, seed=9)) < 1e-2


@pytest.mark.parametrize("name", ["CONV_SILU", "TWO_MASKS", "EPSILON", "ANGLES", "BRANCH"])
def test_a_repaired_model_can_be_repaired_again(name, repair, tmp_path):
    example = getattr(zoo, name)
    first = repair(example)
    options = {"backend": "emulator", "no_engine": True, "output": tmp_path / "again"}
    second = precfix.repair(first.files[0], example.samples(), **options)
    assert second.plan.pinned == first.plan.pinned
    assert len(operators(written(second))) <= len(operators(written(first)))
    assert emulated_error(example.model(), written(second), example.samples(2, seed=9)) < 1e-2


def test_a_mask_factor_that_has_overflowed_is_made_finite(repair):
    example = Example(
        """(float16[4,8] x, int64[4,8] keep) => (float16[4,8] y) { k = Cast<to=10>(keep)
        hide = Sub(one, k)  m = Mul(hide, lowest)  s = Add(x, m)  y = Softmax(s) }""",
        lambda rng: draw(rng) | {"keep": np.tri(4, 8, 2, np.int64)},
        half(one=1, lowest=-np.inf),
    )
    (sample,) = example.samples(1)
    scores = np.exp(sample["x"].astype(np.float64)) * sample["keep"]
    actual = run(with_rounding(written(repair(example))), sample)
    assert error_of([scores / scores.sum(axis=1, keepdims=True)], actual) < 1e-2


@pytest.mark.parametrize(
    ("nodes", "value", "finding"),
    [
        ("y = Mul(x, c)", np.inf, "contain Inf or NaN"),
        ("y = Mul(x, c)", 65504, "clamped"),
        ("y = Mul(x, c)", 0, "are zero"),
        ("y = Mul(x, c)", 1e-7, "below FP16's normal range"),
        ("a = Abs(x)  e = Add(a, c)  y = Div(x, e)", 0, "are zero"),
        ("y = Add(x, c)", 0, None),
        ("y = Min(x, c)", np.inf, None),
        ("s = Add(x, c)  y = Softmax(s)", -65504, None),
    ],
)
def test_constants_that_are_already_lost_are_named(nodes, value, finding):
    proto = parse(f"(float16[8] x) => (float16[8] y) {{ {nodes} }}", **half(c=value))
    _, *lost = read_model(proto).warnings
    assert [finding in warning and "'c'" in warning for warning in lost] == [True] * bool(finding)


SEQUENCE = """(seq(float16[4,8]) items) => (seq(float16[4,8]) more) { x = SequenceAt(items, index)
    h = MatMul(x, w)  y = MatMul(h, v)  more = SequenceInsert(items, y) }"""
OPTIONAL = """(optional(seq(float16[4,8])) items) => (optional(seq(float16[4,8])) more) {
    s = OptionalGetElement(items)  x = SequenceAt(s, index)  h = MatMul(x, w)  y = MatMul(h, v)
    t = SequenceInsert(s, y)  more = Optional(t) }"""


@pytest.mark.parametrize(
    ("text", "opset"), [(SEQUENCE, 11), (OPTIONAL, 18)], ids=["plain", "optional"]
)
def test_fp16_sequences_keep_their_type_at_the_interface(text, opset, repair):
    example = Example(
        text,
        draw,
        half(w=W, v=V) | {"index": np.int64(1)},
        opset,
    )
    samples = [{"items": [sample["x"] for sample in example.samples(2, seed)]} for seed in range(3)]
    result = repair(example, inputs=samples)
    original, proto = example.model().graph, written(result).graph
    assert (list(proto.input), list(proto.output)) == (list(original.input), list(original.output))
    assert exact_error(example.model(), result, samples) < 1e-2


def quantized(real, kind, opset=21):
    """A Q/DQ MatMul, then two plain ones that overflow."""
    stored = np.round(matrix(64, 8) * 20).clip(-7, 7).astype(kind)
    activation = np.int8 if kind is ml_dtypes.int4 else kind
    numbers = {"step": 0.05, "unit": 0.05, "w": W, "v": V / 100}
    weights = {"stored": np.tile(stored, (3, 1)), "zero": np.zeros((), activation)}
    weights |= half(**numbers) if real == "float16" else numbers
    return Example(
        f"""({real}[4,192] x) => ({real}[4,8] y) {{ [q] q = QuantizeLinear(x, step, zero)
        [dq] d = DequantizeLinear(q, step, zero)  [dw] k = DequantizeLinear(stored, unit)
        [move] t = Identity(k)  [inner] m = MatMul(d, t)  h = MatMul(m, w)  y = MatMul(h, v) }}""",
        lambda rng: {
            "x": rng.normal(size=(4, 192)).astype(np.float16 if real == "float16" else "f")
        },
        weights,
        opset,
    )


KINDS = [np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]


@pytest.mark.parametrize("real", ["float", "float16"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_quantized_region_passes_through_intact(real, kind, repair):
    example = quantized(real, kind)
    result = repair(example)
    original, proto = example.model().graph, written(result).graph
    assert result.plan.scales
    assert result.plan.fp32_nodes == ()
    before, after = (onnx.GraphProto(node=graph.node[:5]) for graph in (original, proto))
    assert onnx.printer.to_text(after) == onnx.printer.to_text(before)
    weights = {weight.name: weight for weight in proto.initializer}
    for weight in (w for w in original.initializer if w.name not in ("w", "v")):
        assert weights[weight.name] == numpy_helper.from_array(
            numpy_helper.to_array(weight), weight.name
        )


@pytest.mark.builds
@pytest.mark.parametrize("real", ["float", "float16"])
def test_tensorrt_parses_a_repaired_quantized_model(real, repair):
    pytest.importorskip("tensorrt_rtx")
    assert tensorrt_refusal(written(repair(quantized(real, np.int8)))) is None


def test_an_overflow_inside_an_fp16_quantized_region_is_kept_in_fp32(repair):
    example = Example(
        """(float16[4,8] x) => (float16[4,8] y) { k = DequantizeLinear(stored, unit)
        [inner] h = MatMul(x, k)  y = MatMul(h, v) }""",
        draw,
        half(unit=64, v=V) | {"stored": (matrix(8, 8) * 100).astype(np.int8)},
        21,
    )
    result = repair(example)
    assert result.plan.pinned == {"inner"}
    assert exact_error(example.model(), result, example.samples(2, seed=9)) < 1e-2


def test_a_bf16_model_becomes_fp16(repair):
    example = Example(
        """(float[4,8] x) => (float[4,8] y) { a = Cast<to=16>(x)  h = MatMul(a, w)
        m = MatMul(h, v)  y = Cast<to=1>(m) }""",
        zoo.normal(4, 8),
        {"w": (W * 100).astype(ml_dtypes.bfloat16), "v": (V / 100).astype(ml_dtypes.bfloat16)},
    )
    result = repair(example)
    assert result.plan.fp32_nodes == ()
    assert {weight.data_type for weight in written(result).graph.initializer} == {HALF}
