"""DLA's limits, and the rules that keep a model within them."""

import numpy as np
import onnx
import pytest

from precfix.model.legalize.dla import legalize_for_dla
from precfix.model.legalize.dla.limits import dla_refusals
from precfix.model.onnx_io.export import to_proto
from precfix.targets.platforms import Platform
from tests.graphs import structure_of
from tests.models import matrix, parse
from tests.oracle import run

ORIN, XAVIER = Platform("8.5", dla="orin"), Platform("8.5", dla="xavier")


def case(body, shape=(2, 6, 20, 12), /, opset=17, **weights):
    return body, shape, opset, weights


def model_of(body, shape, opset, weights):
    text = f"(float{list(shape)} x) => (float[] y) {{ {body} }}"
    return onnx.shape_inference.infer_shapes(parse(text, opset=opset, **weights))


def clip(low, high):
    return case("y = Clip(x, low, high)", low=float(low), high=float(high))


def focus(name, row, column):
    rows = f"{name}r = Slice(x, {row}, end, two, two)"
    return f"{rows}  {name} = Slice({name}r, {column}, end, three, two) "


SHUFFLE = "o = Reshape(x, apart)  t = Transpose<perm=[0,2,1,3,4]>(o)  s = Reshape(t, joined) "
CORNERS = 'coordinate_transformation_mode="align_corners"'
GROUPS = {"apart": [2, 2, 3, 20, 12], "joined": [2, 6, 20, 12]}
FIXED = {
    "hard swish": case("y = HardSwish(x)"),
    "hard sigmoid": case("y = HardSigmoid(x)"),
    "a steep hard sigmoid": case("y = HardSigmoid<alpha=2.5, beta=0.1>(x)"),
    "spelled hard sigmoid": case(
        "a = Add(x, three)  c = Clip(a, zero, six)  y = Div(c, six)", three=3.0, zero=0.0, six=6.0
    ),
    "div by channel": case("y = Div(x, c)", c=matrix(6, 1, 1) + 3),
    "neg and square": case("n = Neg(x)  y = Pow(n, two)", two=2.0),
    "clip around zero": clip(-1.5, 200),
    "clip above zero": clip(1, 1.25),
    "clip below zero": clip(-4, -2),
    "clip up to zero": clip(-4, 0),
    "clip from below": case("y = Clip(x, low)", low=-1.0),
    "clip from above": case('y = Clip(x, "", high)', high=2.0),
    "clip of opset 9": case("y = Clip<min=-1.0, max=1.0>(x)", opset=9),
    "global average": case("y = GlobalAveragePool(x)", (1, 2, 112, 56)),
    "global average of primes": case("y = GlobalAveragePool(x)", (1, 2, 19, 131)),
    "global max": case("n = Sub(x, c)  y = GlobalMaxPool(n)", (1, 2, 13, 30), c=100.0),
    "mean of width": case("y = ReduceMean<axes=[-1]>(x)"),
    "mean of opset 18": case("y = ReduceMean(x, axes)", opset=18, axes=[2, 3]),
    "mean of channels": case("y = ReduceMean<axes=[1]>(x)"),
    "max of height": case("y = ReduceMax<axes=[2]>(x)"),
    "whole average": case("y = AveragePool<kernel_shape=[20,12]>(x)"),
    "tiled average": case("y = AveragePool<kernel_shape=[10,4], strides=[10,4]>(x)"),
    "sliding average": case(
        "y = AveragePool<kernel_shape=[9,9], pads=[4,4,4,4], count_include_pad=1>(x)"
    ),
    "pyramid max": case("y = MaxPool<kernel_shape=[13,13], pads=[6,6,6,6]>(x)"),
    "uneven max": case("y = MaxPool<kernel_shape=[11,3], strides=[3,2], pads=[7,0,2,1]>(x)"),
    "pad": case("y = Pad(x, p)", p=[0, 0, 1, 0, 0, 0, 2, 3]),
    "pad of some axes": case('y = Pad(x, p, "", axes)', opset=18, p=[1, 2], axes=[-1]),
    "pad and conv": case(
        "q = Pad(x, p)  y = Conv<strides=[2,2]>(q, w)", p=[0] * 6 + [1, 1], w=matrix(4, 6, 3, 3)
    ),
    "wide pad and conv": case(
        "q = Pad(x, p)  y = Conv(q, w)", p=[0, 0, 3, 3, 0, 0, 3, 3], w=matrix(4, 6, 3, 3)
    ),
    "shuffle": case(SHUFFLE + "y = Relu(s)", **GROUPS),
    "shuffle and conv": case(SHUFFLE + "y = Conv(s, w)", w=matrix(4, 6, 3, 3), **GROUPS),
    "shuffle and split": case(
        SHUFFLE + "l, r = Split<axis=1>(s)  c = Conv(r, w)  y = Concat<axis=1>(l, c)",
        w=matrix(3, 3, 1, 1),
        **GROUPS,
    ),
    "gather of channels": case("y = Gather<axis=1>(x, i)", i=[4, 4, 0]),
    "space to depth": case("y = SpaceToDepth<blocksize=4>(x)"),
    "depth to space": case("y = DepthToSpace<blocksize=2>(x)", (2, 8, 3, 5)),
    "pixel shuffle": case('y = DepthToSpace<blocksize=2, mode="CRD">(x)', (2, 8, 3, 5)),
    "focus": case(
        focus("a", "zero", "zero") + focus("b", "one", "zero") + "y = Concat<axis=1>(a, b)",
        zero=[0], one=[1], two=[2], three=[3], end=[99],
    ),
    "a stride over an odd size": case(
        "y = Slice(x, zero, end, two, two)", (1, 2, 7, 4), zero=[0], two=[2], end=[99]
    ),
    "squeeze and excite": case(
        "m = ReduceMean<axes=[2,3], keepdims=0>(x)  a = MatMul(m, v)  b = Add(a, c)  r = Relu(b) "
        "e = Gemm<transB=1>(r, w)  h = HardSigmoid(e)  g = Reshape(h, shape)  y = Mul(x, g)",
        v=matrix(6, 3), c=matrix(3), w=matrix(6, 3), shape=[2, 6, 1, 1],
    ),
}  # fmt: skip
# All but a last Reshape runs on DLA.
HEADS = {
    "gemm": case(
        "f = Flatten(x)  y = Gemm<alpha=0.5, beta=2.0>(f, w, c)",
        (2, 3, 4, 5), w=matrix(60, 7), c=matrix(7),
    ),
    "channels last": case(
        "t = Transpose<perm=[0,2,3,1]>(x)  f = Reshape(t, shape)  y = MatMul(f, w)",
        (2, 3, 4, 5), shape=[2, 60], w=matrix(60, 7),
    ),
    "two layers": case(
        "m = GlobalAveragePool(x)  f = Flatten(m)  a = Gemm(f, v)  h = HardSwish(a)  "
        "s = Sigmoid(h)  g = Mul(h, s)  n = BatchNormalization(g, c, c, c, c)  y = Gemm(n, w)",
        v=matrix(6, 5), w=matrix(5, 4), c=np.arange(1.0, 6),
    ),
}  # fmt: skip
KEPT = {
    "a reflecting pad": case('y = Pad<mode="reflect">(x, p)', p=[0, 0, 1, 1, 0, 0, 1, 1]),
    "a pad of ones": case("y = Pad(x, p, one)", p=[0, 0, 1, 1, 0, 0, 1, 1], one=1.0),
    "a quotient that is floored": case("q = Div(x, c)  y = Floor(q)", c=3.0),
    "a mean of the batch": case("y = ReduceMean<axes=[0]>(x)"),
    "a gather of pictures": case("y = Gather(x, i)", i=[1, 0]),
    "a mirror": case("y = Slice(x, m, end, three, m)", m=[-1], end=[-99], three=[3]),
    "a kernel too large": case("f = Flatten(x)  y = MatMul(f, w)", (1, 1, 40, 2), w=matrix(80, 3)),
    "an exclusive average": case("y = AveragePool<kernel_shape=[9,9], pads=[4,4,4,4]>(x)"),
}


def legalized(example, platform):
    proto = model_of(*example)
    model = legalize_for_dla(structure_of(proto).model, platform).model
    x = {"x": np.random.default_rng(0).normal(size=example[1]).astype("f4") * 4}
    onnx.checker.check_model(made := to_proto(model), full_check=True)
    np.testing.assert_allclose(run(made, x)[0], run(proto, x)[0], rtol=2e-5, atol=2e-5, strict=True)
    return [refusal.node.op for refusal in dla_refusals(model, platform).values()]


@pytest.mark.parametrize("name", [*FIXED, *HEADS])
def test_a_rule_keeps_the_function_and_leaves_nothing_that_dla_refuses(name):
    example = (FIXED | HEADS)[name]
    assert dla_refusals(structure_of(model_of(*example)).model, ORIN)
    for platform in (ORIN, XAVIER):
        assert legalized(example, platform) == ["Reshape"] * (name in HEADS)


def test_a_padded_conv_transpose_is_cropped_where_dla_has_slice():
    body = "y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(x, w)"
    example = case(body, w=matrix(6, 4, 3, 3))
    assert legalized(example, ORIN) == []
    assert legalized(example, Platform("8.4", dla="orin")) == []


@pytest.mark.parametrize("name", KEPT)
def test_what_no_rule_covers_stays_as_it_is(name):
    model = structure_of(model_of(*KEPT[name])).model
    assert legalize_for_dla(model, ORIN).model is model


@pytest.mark.parametrize("name", ["hard swish", "hard sigmoid", "global average of primes"])
def test_no_tensor_saturates_where_the_input_fits(name):
    shape = FIXED[name][1]
    made = to_proto(legalize_for_dla(structure_of(model_of(*FIXED[name])).model, ORIN).model)
    made.graph.output.extend(onnx.ValueInfoProto(name=n.output[0]) for n in made.graph.node[:-1])
    assert max(np.abs(t).max() for t in run(made, {"x": np.full(shape, 65_000, "f4")})) < 65_504


@pytest.mark.parametrize(
    ("example", "platform", "reason"),
    [
        (case("y = Conv<strides=[9,9]>(x, w)"), ORIN, "stride is outside 1..8"),
        (case("y = Conv<pads=[3,3,3,3]>(x, w)"), ORIN, "not smaller than its kernel"),
        (case("y = Conv<pads=[1,1,1,1]>(x, w)"), XAVIER, None),
        (case("y = Conv(x, v)", (1, 512, 64, 240), v=matrix(1, 512, 3, 3)), ORIN, "needs 24 of"),
        (case("y = MaxPool<kernel_shape=[9,9]>(x)"), ORIN, "window is outside 1..8"),
        (case("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)"), ORIN, None),
        (case("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)"), XAVIER, "the padding"),
        (case("y = Concat<axis=2>(x, x)"), ORIN, "does not join channels"),
        (case("y = MatMul(x, x)", (1, 2, 4, 4)), ORIN, "second input is not constant"),
        (case("y = Softmax<axis=1>(x)"), XAVIER, "only Orin's DLA has Softmax"),
        (case("y = Softmax<axis=1>(x)", (1, 2048, 1, 1)), ORIN, None),
        (case("y = Softmax<axis=1>(x)", (1, 2048, 8, 8)), ORIN, "longer than 1024"),
        (case("y = Softmax<axis=0>(x)"), ORIN, "batch axis"),
        (case("y = Exp(x)"), ORIN, "DLA has no Exp"),
        (case("y = GlobalMaxPool(x)"), Platform("8.6"), "before TensorRT 10.0"),
        (case("y = GlobalMaxPool(x)"), Platform("10.3"), None),
        (case("y = Sin(x)"), Platform("10.3"), "DLA has no Sin"),
        (case("y = Cos(x)"), Platform("11.4"), "DLA has no Cos"),
        (clip(0, 6), ORIN, None),
        (clip(1, 6), ORIN, "lower bound is not 0"),
        (case("m = Conv(x, one)  y = Mul(x, m)", one=matrix(1, 6, 1, 1)), ORIN, "broadcasts"),
        (case("y = Reshape(x, s)", s=[2, 6, 12, 20]), ORIN, None),
        (case("c = Concat<axis=1>(x, x)  y = Reshape(c, s)", s=[2, 6, 40, 12]), ORIN, "next to"),
        (case('y = Resize<mode="linear">(x, "", twice)'), ORIN, None),
        (case('y = Resize(x, "", twice)'), ORIN, None),
        (case('y = Resize<nearest_mode="floor">(x, "", twice)'), ORIN, "half_pixel"),
        (
            case(f'y = Resize<mode="linear", {CORNERS}>(x, "", twice)'),
            ORIN,
            "align_corners",
        ),
    ],
)
def test_documented_layer_limits(example, platform, reason):
    usual = {"w": matrix(2, 6, 3, 3), "twice": np.array([1.0, 1, 2, 2])}
    found = dla_refusals(structure_of(model_of(*example[:3], usual | example[3])).model, platform)
    assert [reason in refusal.what for refusal in found.values()] == [True] * bool(reason)
