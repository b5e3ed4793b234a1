"""Any exponents keep the function, through each operator that equalization passes."""

import numpy as np
import onnx
import pytest

from precfix.errors import InputError
from precfix.model.legalize.dla.limits import dla_refusals
from precfix.model.onnx_io.export import to_proto
from precfix.repairs.int8.equalize import equalized
from precfix.repairs.int8.regions import channel_regions
from precfix.repairs.rewrites.matching import Editor
from precfix.targets.platforms import Platform
from tests.graphs import operators, structure_of
from tests.models import matrix, parse
from tests.oracle import error_of, run

SCALARS = {"zero": 0.0, "one": 1.0, "three": 3.0, "six": 6.0, "half": 0.5, "low": -2.0}
SCALARS |= {"root": 2**0.5, "cubic": 0.044715, "slope": 0.7978846}
WHOLE = {"i0": [0], "i1": [1], "i2": [2], "i3": [3], "i4": [4], "last": [-1], "sizes": [1, 3]}
# Each layout has the shape of x, the operator, the channel axis and the weights' shape.
LAYOUTS = {
    "NCHW": ((2, 4, 4, 4), "Conv", 1, lambda read, made: (made, read, 1, 1)),
    "tokens": ((2, 4, 4), "MatMul", -1, lambda read, made: (read, made)),
}
TANH = "c = Mul(p, cubic)  s = Add(a, c)  t = Mul(s, slope)  u = Tanh(t)  g = Add(u, one)"
# Each makes b from a, and comes with the number of nodes that equalization adds.
ACTIVATIONS = {
    "Relu": ("b = Relu(a)", 0),
    "PRelu": ("b = PRelu(a, half)", 0),
    "SiLU": ("g = Sigmoid(a)  b = Mul(g, a)", 1),
    "smoothed SiLU": ("g = Sigmoid(a)  p = Mul(a, g)  b = Div(p, three)", 0),
    "HardSwish": ("b = HardSwish(a)", 2),
    "gated hard-swish": ("g = HardSigmoid<alpha=0.1667>(a)  b = Mul(a, g)", 1),
    "spelled hard-swish": (
        "s = Add(a, three)  c = Clip(s, zero, six)  g = Div(c, six)  b = Mul(a, g)",
        1,
    ),
    "Gelu": ("b = Gelu(a)", 2),
    "Gelu with tanh": ('b = Gelu<approximate="tanh">(a)', 2),
    "Erf": ("d = Div(a, root)  e = Erf(d)  g = Add(e, one)  p = Mul(a, g)  b = Mul(p, half)", 0),
    "Erf, half in the gate": (
        "d = Div(a, root)  e = Erf(d)  s = Add(e, one)  g = Mul(half, s)  b = Mul(a, g)",
        0,
    ),
    "tanh, half first": (f"p = Pow(a, three)  {TANH}  h = Mul(a, half)  b = Mul(h, g)", 0),
    "tanh, half in the gate": (
        f"q = Mul(a, a)  p = Mul(q, a)  {TANH}  h = Mul(g, half)  b = Mul(a, h)",
        1,
    ),
    "ReLU6": ("b = Clip(a, zero, six)", 1),
    "Clip": ("b = Clip(a, low, one)", 1),
    "Clip from above": ('b = Clip(a, "", one)', 0),
    "SwiGLU": ("g = Sigmoid(a)  s = Mul(a, g)  o = {product}(x, other)  b = Mul(s, o)", 0),
}
# Each makes y from a and o, the outputs of two Conv or GEMM layers.
JOINS = {
    "Concat": "c = Concat<axis={axis}>(a, o)  y = {product}(c, wide)",
    "Concat of one tensor": "r = Relu(a)  c = Concat<axis={axis}>(a, r)  y = {product}(c, wide)",
    "Concat over the batch": "c = Concat<axis=0>(a, o)  y = {product}(c, second)",
    "Concat with the input": "c = Concat<axis={axis}>(x, a)  y = {product}(c, wide)",
    "Concat of activations": """g = Sigmoid(a)  s = Mul(a, g)  r = Clip(o, zero, one)
        c = Concat<axis={axis}>(s, r)  y = {product}(c, wide)""",
    "Split": """p, q = Split<axis={axis}>(a, sizes)  c = Concat<axis={axis}>(q, o, p)
        y = {product}(c, wide)""",
    "Slice": """p = Slice(a, i0, i4, {axes}, i2)  q = Slice(o, i1, i3, {axes})
        c = Concat<axis={axis}>(q, p)  d = Sub(c, a)  y = {product}(d, second)""",
}


def build(layout, body, opset=20, **more):
    shape, product, axis, kernel = LAYOUTS[layout]
    body = f"a = {{product}}(x, first)  {body}"
    body = body.format(product=product, axis=axis, axes="i1" if axis == 1 else "last")
    weights = {
        name: matrix(*kernel(4, 4), gain=3, seed=seed)
        for seed, name in enumerate(("first", "second", "other"))
    }
    weights |= {"wide": matrix(*kernel(8, 4))} | SCALARS | WHOLE | more
    return parse(f"(float{list(shape)} x) => (y) {{ {body} }}", opset, **weights)


def with_any_exponents(proto, seed=0):
    """Check that the function is kept, and return the model and how many channels could move."""
    model, rng = structure_of(proto).model, np.random.default_rng(seed)
    regions = channel_regions(Editor(model))
    exponents = {k: rng.choice([-3, -1, 2, 4], len(r.fixed)) * ~r.fixed for k, r in regions.items()}
    found = equalized(model, exponents)
    onnx.checker.check_model(to_proto(found), full_check=True)
    sample = {"x": np.float32(rng.normal(size=model.value("x").shape))}
    assert error_of(run(proto, sample), run(to_proto(found), sample)) < 1e-5
    return found, sum(int((~region.fixed).sum()) for region in regions.values())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_factors_pass_an_activation_with_few_extra_nodes(name, layout):
    body, added = ACTIVATIONS[name]
    proto = build(layout, f"{body}  y = {{product}}(b, second)")
    found, moved = with_any_exponents(proto)
    assert moved == 4 and "b" not in found.producers
    assert len(found.nodes) == len(proto.graph.node) + added


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("name", "channels"), [*zip(JOINS, (8, 4, 4, 4, 8, 8, 4), strict=True)], ids=list(JOINS)
)
def test_factors_follow_channels_that_are_concatenated_and_split(name, channels, layout):
    proto = build(layout, f"o = {{product}}(x, other)  {JOINS[name]}")
    assert with_any_exponents(proto)[1] == channels


@pytest.mark.parametrize(
    ("body", "channels"),
    [
        ("b = Relu(a)  y = Conv<group=2>(b, grouped)", 4),
        ("b = Relu(a)  y = ConvTranspose(b, second)", 4),
        ("b = BatchNormalization(x, v, v, v, v)  y = Conv(b, second)", 4),
        ("b = Pad(a, around)  y = Conv(b, second)", 4),
        ("b = Pad(a, around, one)  y = Conv(b, second)", 0),
        ("b = Pad(a, shifted)  y = Conv(b, second)", 0),
        ("b = Add(a, x)  y = Conv(b, second)", 0),
        ("b = Conv(a, second)  s = Softmax(a)  y = Concat<axis=1>(b, s)", 0),
        ("m = ReduceMean(a, i1)  b = Sub(a, m)  y = Conv(b, second)", 0),
        ("b = Relu(a)  y = MatMul(b, square)", 0),
        ("m = ReduceMax<keepdims=0>(x)  b = Clip(a, zero, m)  y = Conv(b, second)", 0),
    ],
)
def test_factors_stop_at_a_node_that_would_notice_them(body, channels):
    more = {"grouped": matrix(6, 2, 1, 1), "v": np.linspace(1, 2, 4), "square": matrix(4, 4)}
    more |= {"around": [0, 0, 1, 1] * 2, "shifted": [0, 1, 0, 0, 0, -1, 0, 0]}
    assert with_any_exponents(build("NCHW", body, **more))[1] == channels


@pytest.mark.parametrize("name", ["SiLU", "HardSwish"])
def test_behind_a_squeeze_and_excitation_only_its_gate_grows(name):
    gate = "m = GlobalAveragePool(b)  n = Conv(m, other)  e = Sigmoid(n)  z = Mul(e, b)"
    proto = build("NCHW", f"{ACTIVATIONS[name][0]}  {gate}  [last] y = Conv(z, second)")
    assert with_any_exponents(proto)[1] == 8
    found = equalized(model := structure_of(proto).model, {"last": [1, -2, 0, 3]})
    (added,) = (node for name, node in found.nodes.items() if name not in model.nodes)
    assert found.value(added.outputs[0]).shape == (2, 4, 1, 1)


def test_a_clip_of_an_old_opset_has_its_bounds_as_attributes():
    body = "b = Clip<min=0.0, max=6.0>(a)  y = Conv(b, second)"
    found, _ = with_any_exponents(build("NCHW", body, opset=10))
    assert operators(to_proto(found)) == ["Conv", "Relu", "Min", "Conv"]


@pytest.mark.parametrize("name", ["SiLU", "ReLU6"])
def test_what_dla_takes_stays_on_it(name):
    found, _ = with_any_exponents(build("NCHW", f"{ACTIVATIONS[name][0]}  y = Conv(b, second)", 13))
    assert not dla_refusals(found, Platform(dla="xavier"))


def test_an_exponent_for_a_channel_that_cannot_move_is_refused():
    proto = build("NCHW", "c = Concat<axis=1>(x, a)  [last] y = Conv(c, wide)")
    with pytest.raises(InputError, match="do not fit the layer 'last'"):
        equalized(structure_of(proto).model, {"last": [1] * 8})
