"""Each rewrite keeps the function, and leaves alone what only looks like its pattern."""

import numpy as np
import onnx
import pytest

from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import to_proto
from precfix.repairs.rewrites import applicable, rewritten
from precfix.targets.platforms import Platform
from tests import zoo
from tests.models import Example, emulated_error, matrix, parse
from tests.oracle import run

CHANNELS = np.linspace(0.5, 2, 4)
WEIGHTS = {
    "w": matrix(4, 4, 3, 3),
    "b": -CHANNELS,
    "v": CHANNELS,
    "channel": CHANNELS.reshape(1, 4, 1, 1),
    "row": np.linspace(1, 2, 6),
    "one": 1.0,
    "two": 2.0,
    "eps": 0.1,
    "minus_half": -0.5,
    "last": [-1],
    "second": [1],
    "patch": matrix(4, 4, 6, 3),
    "zero": 0.0,
    "zeros": np.zeros((1, 1, 6, 6)),
    "mask": -1e9,
    "infinite": -np.inf,
}
CONV = "c = Conv<pads=[1,1,1,1]>(x, w"
RMS = "q = Pow(x, two)  m = ReduceMean<axes=[-1]>(q)  e = Add(eps, m)"
CENTRE = "a = ReduceMean<axes=[3]>(x)  d = Sub(x, a)  q = Mul(d, d)  m = ReduceMean<axes=[-1]>(q)"


def masked(choices):
    return f"k = Greater(x, zero)  m = Where(k, {choices})  s = Add(x, m)  y = Softmax(s)"


def rewrite(name, body, opset=17):
    proto = parse(f"(float[2,4,6,6] x) => (float[A,B,C,D] y) {{ {body} }}", opset, **WEIGHTS)
    model = normalized(read_model(proto).model)
    return proto, model, rewritten(model, name)


@pytest.mark.parametrize(
    ("name", "body", "ops"),
    [
        ("fold-batch-norms", f"{CONV}, b)  y = BatchNormalization(c, v, b, b, v)", "Conv"),
        ("fold-batch-norms", f"{CONV})  s = Mul(channel, c)  y = Add(s, channel)", "Conv"),
        ("fuse-rms-norms", f"{RMS}  s = Sqrt(e)  y = Div(x, s)", "RMSNormalization"),
        (
            "fuse-rms-norms",
            f"{RMS}  i = Pow(e, minus_half)  n = Mul(i, x)  y = Mul(n, row)",
            "RMSNormalization",
        ),
        (
            "fuse-rms-norms",
            f"{RMS}  s = Sqrt(e)  i = Div(one, s)  n = Mul(x, i)  y = Mul(n, channel)",
            "RMSNormalization Mul",
        ),
        (
            "fuse-layer-norms",
            f"{CENTRE}  e = Add(m, eps)  s = Sqrt(e)  n = Div(d, s)  g = Mul(n, row)"
            "  y = Add(g, row)",
            "LayerNormalization",
        ),
        ("stable-forms", "e = Exp(x)  p = Add(one, e)  y = Log(p)", "Relu Abs Neg Exp Add Log Add"),
        (
            "stable-forms",
            "e = Exp(x)  s = ReduceSum(e, second)  y = Log(s)",
            "ReduceMax Sub Exp ReduceSum Log Add",
        ),
        ("stable-forms", "e = Exp(x)  s = ReduceSum(e, second)  y = Div(e, s)", "Softmax"),
        ("stable-forms", "e = Exp(x)  p = Add(e, one)  y = Reciprocal(p)", "Neg Sigmoid"),
        ("stable-forms", "p = Softmax<axis=2>(x)  y = Log(p)", "LogSoftmax"),
        (
            "multiply-patches",
            "y = Conv<strides=[6,3]>(x, patch, b)",
            "Reshape Transpose Reshape MatMul Add Reshape Transpose",
        ),
        ("drop-empty-masks", "s = Add(zeros, x)  y = Softmax(s)", "Identity Softmax"),
        ("multiply-masks", masked("zero, mask"), "Greater Cast Sub Mul Add Softmax"),
        ("multiply-masks", masked("mask, zero"), "Greater Cast Mul Add Softmax"),
    ],
)
def test_a_rewrite_keeps_the_function(name, body, ops):
    original, _, model = rewrite(name, body)
    assert sorted(node.op for node in model.graph.nodes) == sorted(ops.split())
    written = to_proto(model)
    onnx.checker.check_model(written, full_check=True)
    sample = {"x": np.random.default_rng(0).normal(size=(2, 4, 6, 6)).astype(np.float32)}
    np.testing.assert_allclose(run(written, sample)[0], run(original, sample)[0], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("fold-batch-norms", f"{CONV})  y = Mul(c, row)"),
        ("fold-batch-norms", f"{CONV})  s = Mul(c, channel)  y = Add(s, c)"),
        ("fuse-rms-norms", f"{RMS}  s = Sqrt(e)  r = Relu(x)  y = Div(r, s)"),
        ("fuse-rms-norms", f"{RMS}  s = Sqrt(e)  y = Mul(x, s)"),
        ("fuse-rms-norms", RMS.replace("[-1]", "[1]") + "  s = Sqrt(e)  y = Div(x, s)"),
        ("fuse-layer-norms", f"{RMS}  s = Sqrt(e)  y = Div(x, s)"),
        ("stable-forms", "e = Exp(x)  p = Add(two, e)  y = Log(p)"),
        ("stable-forms", "e = Exp(x)  p = Add(one, e)  y = Div(two, p)"),
        ("stable-forms", "e = Exp(x)  s = ReduceSum(e, last)  y = Div(x, s)"),
        ("multiply-patches", "y = Conv<strides=[3,3]>(x, patch)"),
        ("multiply-patches", "y = Conv<strides=[6,3], pads=[0,1,0,1]>(x, patch)"),
        ("multiply-patches", "y = Conv<strides=[3,3]>(x, w)"),
        ("drop-empty-masks", "s = Add(x, row)  y = Softmax(s)"),
        ("drop-empty-masks", "m = ReduceMax<axes=[2]>(x)  s = Add(m, zeros)  y = Softmax(s)"),
        ("multiply-masks", masked("zero, infinite")),
        ("multiply-masks", masked("one, mask")),
        ("multiply-masks", masked("zero, minus_half")),
        ("balance-channels", f"{CONV})  r = Relu(c)  y = Conv(r, w)"),
    ],
)
def test_a_look_alike_is_left_alone(name, body):
    _, model, result = rewrite(name, body)
    assert result is model


@pytest.mark.parametrize(
    ("name", "body", "reason"),
    [
        ("multiply-masks", masked("zero, infinite"), "the mask is infinite"),
        ("multiply-patches", "y = Conv<strides=[6,3], pads=[0,1,0,1]>(x, patch)", "it pads"),
        (
            "fold-affine",
            "s = Add(x, channel)  r = Relu(s)  t = Add(r, channel)  y = Conv<pads=[1,1,1,1]>(t, w)",
            "it pads with zeros",
        ),
    ],
)
def test_a_match_that_is_refused_has_its_reason(name, body, reason):
    said = []
    made, _ = applicable(rewrite(name, body)[1], [name], Platform(), progress=said.append)
    assert not made and [reason in line and name in line for line in said] == [True]


SOFTPLUS = Example(
    """(float[4,24] x) => (float[4,24] y) {
    h = MatMul(x, w)  e = Exp(h)  p = Add(e, one)  y = Log(p) }""",
    zoo.normal(4, 24),
    {"w": matrix(24, 24, gain=12), "one": 1.0},
)


@pytest.mark.parametrize("example", [SOFTPLUS, zoo.LOG_SUM_EXP], ids=["softplus", "logsumexp"])
def test_a_stable_form_takes_the_place_of_fp32_nodes(example, repair):
    result = repair(example)
    assert (result.plan.rewrites, result.plan.fp32_nodes) == (("stable-forms",), ())
    assert emulated_error(example.model(), onnx.load(result.files[0]), example.samples(4, 9)) < 1e-2


def test_without_a_latency_no_rewrite_is_made_that_saves_no_fp32_node(repair):
    assert repair(zoo.BATCH_NORM).plan.rewrites == ()


def outlying(first, second, axes):
    """Two weights, between which channel 1 is 2**34 times larger than the others."""
    gains = np.array([1, 2.0**34, 1, 1]) / 2**12
    return {
        "first": (first.swapaxes(axes[0], -1) * gains).swapaxes(axes[0], -1),
        "bias": CHANNELS * gains,
        "second": (second.swapaxes(axes[1], -1) / gains / 256).swapaxes(axes[1], -1),
    }


def outlier(body, shape, weights):
    dimensions = ",".join(map(str, shape))
    unknown = ",".join("ABCD"[: len(shape)])
    text = f"(float[{dimensions}] x) => (float[{unknown}] y) {{ {body} }}"
    return Example(text, zoo.normal(*shape), weights)


OUTLIERS = {
    "Conv": outlier(
        "c = Conv(x, first, bias)  r = Relu(c)  p = MaxPool<kernel_shape=[2,2]>(r)"
        "  y = Conv(p, second)",
        (2, 3, 9, 9),
        outlying(matrix(4, 3, 3, 3), matrix(5, 4, 3, 3), (0, 1)),
    ),
    "MatMul": outlier(
        "c = MatMul(x, first)  a = Add(bias, c)  r = LeakyRelu(a)  y = MatMul(r, second)",
        (2, 8, 6),
        outlying(matrix(6, 4), matrix(4, 9), (1, 0)),
    ),
    "Gemm": outlier(
        "c = Gemm<transB=1>(x, first, bias)  r = Relu(c)  y = Gemm<transB=1>(r, second)",
        (8, 6),
        outlying(matrix(4, 6), matrix(9, 4), (0, 1)),
    ),
}


@pytest.mark.parametrize("kind", OUTLIERS)
def test_balancing_channels_changes_no_bit_of_the_result(kind):
    example = OUTLIERS[kind]
    model = normalized(read_model(example.model()).model)
    balanced = rewritten(model, "balance-channels")
    assert "c" not in balanced.producers  # it has other values now
    (sample,) = example.samples(1)
    np.testing.assert_array_equal(run(to_proto(balanced), sample), run(example.model(), sample))


def test_channels_are_not_balanced_across_a_node_that_would_notice():
    example = OUTLIERS["MatMul"]
    proto = parse(example.text.replace("LeakyRelu", "Tanh"), **example.weights)
    model = normalized(read_model(proto).model)
    assert rewritten(model, "balance-channels") is model


@pytest.mark.parametrize("kind", OUTLIERS)
def test_a_scale_for_each_channel_takes_the_place_of_fp32_nodes(kind, repair):
    example = OUTLIERS[kind]
    assert repair(example, strategies="scale,constants,pin").plan.fp32_nodes
    result = repair(example)
    assert (result.plan.rewrites, result.plan.fp32_nodes) == (("balance-channels",), ())
    assert emulated_error(example.model(), onnx.load(result.files[0]), example.samples(4, 9)) < 1e-2
