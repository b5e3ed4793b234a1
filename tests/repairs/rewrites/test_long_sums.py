"""The rewrites that make long reductions faster: `divide-sums` and `transpose-deep-convs`."""

import numpy as np
import onnx
import pytest

import precfix
from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import to_proto
from precfix.repairs.rewrites import rewritten
from tests import zoo
from tests.doubles import FakeEngines
from tests.models import Example, emulated_error, matrix, parse
from tests.oracle import run

WEIGHTS = {
    "w": matrix(1024, 6),
    "turned": matrix(6, 1024),
    "short": matrix(512, 6),
    "odd": matrix(1026, 6),
    "square": matrix(1024, 1024),
    "vector": np.linspace(-1, 1, 1024),
    "b": np.linspace(-1, 1, 6),
    "deep": matrix(6, 256, 3, 3),
    "shallow": matrix(6, 64, 3, 3),
    "point": matrix(6, 2048, 1, 1),
    "grouped": matrix(6, 256, 3, 3),
}
# Its hidden values and its result are far beyond FP16's range.
FEED_FORWARD = Example(
    """(float[1,8,64] x) => (float[1,8,64] y) {
    h = MatMul(x, up)  r = Relu(h)  d = MatMul(r, down)  s = Add(d, x)
    y = LayerNormalization(s, gain) }""",
    zoo.normal(1, 8, 64),
    {"up": matrix(64, 1024, gain=1e5), "down": matrix(1024, 64), "gain": np.ones(64)},
)
DEEP_CONV = Example(
    "(float[1,256,8,8] x) => (float[1,6,8,8] y) { c = Conv<pads=[1,1,1,1]>(x, w, b) y = Relu(c) }",
    zoo.normal(1, 256, 8, 8),
    {"w": matrix(6, 256, 3, 3, gain=1e5), "b": WEIGHTS["b"]},
)


def applied(name, body, shape, opset=17):
    used = {key: value for key, value in WEIGHTS.items() if key in body}
    text = f"(float[{','.join(map(str, shape))}] x) => (y) {{ {body} }}"
    proto = onnx.shape_inference.infer_shapes(parse(text, opset, **used))
    model = normalized(read_model(proto).model)
    return proto, model, rewritten(model, name)


@pytest.mark.parametrize(
    ("name", "body", "shape", "opset", "brings"),
    [
        ("divide-sums", "y = MatMul(x, w)", (2, 5, 1024), 17, "ReduceSum"),
        ("divide-sums", "y = MatMul(x, w)", (5, 1024), 11, "ReduceSum"),
        ("divide-sums", "y = MatMul(x, w)", (1024,), 17, "ReduceSum"),
        ("divide-sums", "y = Gemm(x, w, b)", (5, 1024), 17, "ReduceSum"),
        ("divide-sums", "y = Gemm<alpha=2.0, beta=3.0>(x, w, b)", (5, 1024), 17, "ReduceSum"),
        ("divide-sums", "y = Gemm<transB=1>(x, turned)", (5, 1024), 18, "ReduceSum"),
        ("transpose-deep-convs", "y = Conv(x, deep, b)", (2, 256, 5, 6), 17, "ConvTranspose"),
        (
            "transpose-deep-convs",
            "y = Conv<pads=[0,1,2,3], dilations=[1,2]>(x, deep)",
            (1, 256, 5, 6),
            11,
            "ConvTranspose",
        ),
    ],
)
def test_the_function_is_kept(name, body, shape, opset, brings):
    proto, _, model = applied(name, body, shape, opset)
    assert brings in {node.op for node in model.nodes.values()}
    onnx.checker.check_model(written := to_proto(model), full_check=True)
    sample = {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
    (found,), (expected,) = run(written, sample), run(proto, sample)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "body", "shape"),
    [
        ("divide-sums", "y = MatMul(x, w)", ("N", 1024)),
        ("divide-sums", "y = MatMul(x, w)", (30_000, 1024)),
        ("divide-sums", "y = MatMul(x, w)", (0, 1024)),
        ("divide-sums", "y = MatMul(x, short)", (5, 512)),
        ("divide-sums", "y = MatMul(x, odd)", (5, 1026)),
        ("divide-sums", "y = MatMul(x, square)", (5, 1024)),
        ("divide-sums", "y = MatMul(x, vector)", (5, 1024)),
        ("divide-sums", "y = MatMul(turned, x)", (1024, 5)),
        ("divide-sums", "y = Gemm<transA=1>(x, w)", (1024, 5)),
        ("transpose-deep-convs", "y = Conv(x, shallow)", (1, 64, 5, 5)),
        ("transpose-deep-convs", "y = Conv(x, point)", (1, 2048, 5, 5)),
        ("transpose-deep-convs", "y = Conv<strides=[2,2]>(x, deep)", (1, 256, 5, 5)),
        ("transpose-deep-convs", "y = Conv<group=2>(x, grouped)", (1, 512, 5, 5)),
        ("transpose-deep-convs", "y = Conv<pads=[3,3,3,3]>(x, deep)", (1, 256, 5, 5)),
        ("transpose-deep-convs", "c = Conv(x, deep)  y = Add(c, c)", (1, 256, 5, 5)),
    ],
)
def test_a_look_alike_is_left_alone(name, body, shape):
    _, model, result = applied(name, body, shape)
    assert result is model


@pytest.mark.parametrize(
    ("name", "example"), [("divide-sums", FEED_FORWARD), ("transpose-deep-convs", DEEP_CONV)]
)
def test_it_takes_scales_wins_by_its_latency_and_is_applied_again(
    name, example, tmp_path, monkeypatch
):
    FakeEngines(tmp_path, milliseconds=lambda plan: 2 - len(plan.rewrites)).install(monkeypatch)
    result = precfix.repair(
        example.model(), example.samples(), output=tmp_path / "out", explore=True
    )
    assert (result.plan.rewrites, result.plan.fp32_nodes) == ((name,), ())
    assert result.plan.scales
    assert emulated_error(example.model(), onnx.load(result.files[0]), example.samples(4, 9)) < 2e-3
    again = precfix.apply(example.model(), tmp_path / "out/plan.yaml", output=tmp_path / "again")
    assert again.files[0].read_bytes() == result.files[0].read_bytes()
