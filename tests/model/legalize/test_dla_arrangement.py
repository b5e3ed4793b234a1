"""NHWC, grouped and padded channels are rearranged so that DLA supports the model."""

import numpy as np
import onnx
import pytest

import precfix
from precfix.model.legalize.dla import legalize_for_dla
from precfix.model.legalize.dla.arrangement import arrange_for_dla
from precfix.model.legalize.dla.limits import dla_refusals
from precfix.model.onnx_io.export import to_proto
from precfix.targets.platforms import Platform
from tests.graphs import structure_of
from tests.model.legalize.test_dla_rules import ORIN, XAVIER, case, model_of
from tests.models import matrix
from tests.oracle import run

LAST, FIRST = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"
NEAREST = 'Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">'
OPTIONS = {"target": "dla", "dla": "xavier", "jetpack": "5.1", "no_engine": True}


def shuffle_unit(source, name):
    """One unit of ShuffleNet v2 in NHWC, where only the Conv is transposed to NCHW."""
    return f"""
        {name}l, {name}r = Split<axis=3>({source})  {name}f = {FIRST}({name}r)
        {name}c = Conv({name}f, w)  {name}t = {LAST}({name}c)  {name}b = Add({name}t, bias)
        {name}a = Relu({name}b)  {name}k = Concat<axis=-1>({name}l, {name}a)
        {name}o = Reshape({name}k, apart)  {name}m = Transpose<perm=[0,1,2,4,3]>({name}o)
        {name} = Reshape({name}m, joined)
    """


def in_nhwc(body, **weights):
    return case(f"t = {LAST}(x)  {body}  y = {FIRST}(u)", **weights)


SHUFFLES = in_nhwc(
    shuffle_unit("t", "p") + shuffle_unit("p", "q") + shuffle_unit("q", "u"),
    w=matrix(3, 3, 1, 1), bias=matrix(3), apart=[2, 20, 12, 2, 3], joined=[2, 20, 12, 6],
)  # fmt: skip
FIXED = {
    "a concat of one": case("r = Relu(x)  c = Concat<axis=1>(r)  y = Sigmoid(c)"),
    "a concat of one along the width": case("y = Concat<axis=3>(x)"),
    "channels padded at the end": case("y = Pad(x, p)", p=[0, 0, 0, 0, 0, 4, 0, 0]),
    "channels padded and cropped": case("y = Pad(x, p)", p=[0, 2, 0, 0, 0, -1, 0, 0]),
    "channels and picture padded": case("y = Pad(x, p)", p=[0, 1, 1, 0, 0, 2, 0, 2]),
    "channels padded in opset 9": case("y = Pad<pads=[0,1,1,1,0,2,1,1]>(x)", opset=9),
    "channels padded by axes": case('y = Pad(x, p, "", axes)', opset=18, p=[1, 2], axes=[-3]),
    "a depthwise upsampling": case(
        "y = ConvTranspose<group=6, strides=[2,2], pads=[1,1,1,1]>(x, w)", w=matrix(6, 1, 4, 4)
    ),
    "an upsampling in groups": case(
        "y = ConvTranspose<group=2, strides=[2,1]>(x, w, b)", w=matrix(6, 4, 2, 3), b=matrix(8)
    ),
    "a concat in nhwc": in_nhwc(f"r = Relu(x)  s = {LAST}(r)  u = Concat<axis=3>(t, s)"),
    "arithmetic in nhwc": in_nhwc(
        "a = Mul(t, c)  b = Clip(a, low, high)  h = HardSwish(b)  p = PRelu(h, c)  u = Sub(p, t)",
        c=matrix(6), low=0.0, high=6.0,
    ),
    "a pad in nhwc": in_nhwc("u = Pad(t, p)", p=[0, 0, 1, 0, 0, 1, 1, 4]),
    "shuffles in nhwc": SHUFFLES,
    "a gate in nhwc": in_nhwc("m = ReduceMean<axes=[1,2]>(t)  g = Sigmoid(m)  u = Mul(t, g)"),
    "a flat maximum in nhwc": case(
        f"t = {LAST}(x)  m = ReduceMax<keepdims=0>(t, axes)  y = Reshape(m, shape)",
        opset=18, axes=[-2, -3], shape=[2, 6, 1, 1],
    ),
    "nearest by scales": case(f'y = {NEAREST}(x, "", s)', s=np.array([1.0, 1, 2, 3])),
    "nearest by sizes": case(f'y = {NEAREST}(x, "", "", s)', s=[2, 6, 60, 24]),
}  # fmt: skip
KEPT = {
    "channels padded with ones": case("y = Pad(x, p, one)", p=[0, 1, 0, 0, 0, 1, 0, 0], one=1.0),
    "a padded batch": case("y = Pad(x, p)", p=[1, 1, 0, 0, 0, 0, 0, 0]),
    "a dilated upsampling": case(
        "y = ConvTranspose<group=6, dilations=[2,2]>(x, w)", w=matrix(6, 1, 2, 2)
    ),
    "an upsampling that would grow too much": case(
        "y = ConvTranspose<group=1024>(x, w)", (1, 1024, 2, 2), w=matrix(1024, 1, 4, 4)
    ),
    "rows joined in nhwc": case(
        f"t = {LAST}(x)  r = Relu(x)  s = {LAST}(r) y = Concat<axis=1>(t, s)"
    ),
    "nearest by a fraction": case(f'y = {NEAREST}(x, "", s)', s=np.array([1.0, 1, 1.5, 2])),
    "two transposes that differ": case(f"t = {LAST}(x)  y = {LAST}(t)"),
}


def assert_same_function(made, proto, shape):
    x = {"x": np.random.default_rng(0).normal(size=shape).astype("f4") * 4}
    onnx.checker.check_model(made, full_check=True)
    np.testing.assert_allclose(run(made, x)[0], run(proto, x)[0], rtol=2e-5, atol=2e-5, strict=True)


@pytest.mark.parametrize("platform", [ORIN, XAVIER], ids=["orin", "xavier"])
@pytest.mark.parametrize("name", FIXED)
def test_the_function_is_kept_and_dla_refuses_nothing(name, platform):
    proto = model_of(*FIXED[name])
    given = structure_of(proto).model
    assert dla_refusals(given, platform)
    model = legalize_for_dla(arrange_for_dla(given).model, platform).model
    assert_same_function(to_proto(model), proto, FIXED[name][1])
    assert [refusal.what for refusal in dla_refusals(model, platform).values()] == []


@pytest.mark.parametrize(
    "example",
    [
        in_nhwc(
            "a = Add(t, rows)  u = Mul(columns, a)", rows=matrix(20, 1, 1), columns=matrix(12, 6)
        ),
        in_nhwc('u = Pad<mode="reflect">(t, p)', p=[0, 1, 2, 0, 0, 3, 1, 0]),
        in_nhwc("u = Pad(t, p, v)", p=[0, 1, 2, 1, 0, 3, 1, 0], v=-2.0),
        in_nhwc("u = Concat<axis=3>(t, more)", more=matrix(2, 20, 12, 1)),
        case(f"t = {LAST}(x)  y = Add(t, x)", (2, 5, 5, 5)),
    ],
)
def test_any_operand_in_nhwc_keeps_its_meaning(example):
    proto = model_of(*example)
    model = arrange_for_dla(structure_of(proto).model).model
    assert_same_function(to_proto(model), proto, example[1])


@pytest.mark.parametrize("name", KEPT)
def test_what_would_not_gain_stays_as_it_is(name):
    model = structure_of(model_of(*KEPT[name])).model
    assert arrange_for_dla(model).model is model


@pytest.mark.parametrize("name", ["a concat of one", "a depthwise upsampling"])
def test_a_plan_without_this_rewrite_keeps_its_nodes(name):
    model = structure_of(model_of(*FIXED[name])).model
    assert legalize_for_dla(model, ORIN).model is model


@pytest.mark.parametrize("name", ["shuffles in nhwc", "a depthwise upsampling"])
def test_a_repair_puts_all_on_dla_and_its_plan_gives_the_same_model(name, tmp_path):
    onnx.save(model_of(*FIXED[name]), path := tmp_path / "model.onnx")
    rng, first, second = np.random.default_rng(0), tmp_path / "first", tmp_path / "second"
    inputs = [{"x": rng.normal(size=FIXED[name][1]).astype("f4")} for _ in range(8)]
    result = precfix.repair(path, inputs=inputs, output=first, **OPTIONS)
    assert (result.verification.verdict, result.dla.share, result.dla.loadables) == ("passed", 1, 1)
    precfix.apply(path, first / "plan.yaml", inputs=inputs, output=second, no_engine=True)
    assert (first / "model.onnx").read_bytes() == (second / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("body", "platform", "helps"),
    [
        ("y = Softmax<axis=1>(x)", XAVIER, False),
        ("y = Div(x, x)", XAVIER, False),
        ("y = Div(x, x)", ORIN, True),
        ("y = Abs(x)", Platform("8.2", dla="xavier"), True),
    ],
)
def test_a_later_jetpack_is_advised_only_where_the_chip_has_one_that_helps(body, platform, helps):
    (refusal,) = dla_refusals(structure_of(model_of(*case(body))).model, platform).values()
    assert ("later JetPack" in refusal.remedy) == helps
