"""What no parser supports is rewritten where that is exact, and otherwise refused with a remedy."""

import itertools

import numpy as np
import onnx
import pytest

from precfix.model.legalize import explained, worst_refusal
from precfix.model.onnx_io.export import to_proto
from tests.model.legalize.test_parsers import legalized
from tests.models import as_stored, parse
from tests.oracle import run, tensorrt_refusal

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 3, 9, 8)) * 3
BYTES = RNG.integers(0, 256, X.shape).astype(np.uint8)
LARGE = RNG.integers(2**31 - 50, 2**31, (3, 9)) * RNG.choice([-1, 1], (3, 9))
KERNEL = RNG.integers(-127, 128, (4, 3, 1, 1))
STEPS = np.array([0.5, 0.25, 0.1, 0.3])
RELEASES = [(8, 5), (8, 6), (10, 3), (11, 4)]


def case(body, results="float y", x=X, opset=17, sizes=None, **weights):
    x = as_stored(x)
    kind = "float" if x.dtype == np.float32 else x.dtype.name
    text = f"({kind}[{sizes or ','.join(map(str, x.shape))}] x) => ({results}) {{ {body} }}"
    proto = parse(text, opset, **weights)
    for output in proto.graph.output:
        output.type.tensor_type.ClearField("shape")
    return proto, {"x": x}


def pair(zero, scale=0.05, rest="y = Relu(d)", **weights):
    body = f"[culprit] q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  {rest}"
    return case(body, s=scale, z=zero, **weights)


def conv_of(dequantized, **weights):
    return pair(np.int8(0), rest=f"{dequantized}  y = Conv(d, k)", **weights)


POOL = "kernel_shape=[2, 3], dilations=[3, 2]"
REWRITTEN = {
    "uint8 image": case(
        "t = Transpose<perm=[0,3,1,2]>(x)  s = Slice(t, a, b)  y = Cast<to=1>(s)",
        x=BYTES,
        a=[1],
        b=[2],
    ),
    "uint8 result": case(
        "c = Clip(x, low)  u = Cast<to=2>(c)  y = Transpose(u)", "uint8 y", X * 20, low=0.0
    ),
    "uint8 result that is read too": case(
        "a = Abs(x)  y = Cast<to=2>(a)  z = Cast<to=1>(y)", "uint8 y, float z"
    ),
    "last state alone": case(
        '"", y = GRU<hidden_size=2>(x, w, r)',
        x=RNG.normal(size=(3, 1, 4)),
        w=RNG.normal(size=(1, 6, 4)),
        r=RNG.normal(size=(1, 6, 2)),
    ),
    "vector times a stack": case(
        "y = MatMul(x, m)", x=X[0, 0, 0, :3], m=RNG.normal(size=(2, 3, 4))
    ),
    "uint8 mask": case("g = Greater(x, t)  y = Cast<to=2>(g)", "uint8 y", t=0.0),
    "uint8 classes": case("a = ArgMax<axis=1>(x)  y = Cast<to=2>(a)", "uint8 y"),
    "uint8 of large integers": case("y = Cast<to=2>(x)", "uint8 y", LARGE),
    "uint8 indices": case("i = Cast<to=7>(x)  y = Gather(t, i)", x=BYTES, t=RNG.normal(size=256)),
    "uint8 table": case("i = ArgMax(x)  y = Gather(t, i)", "uint8 y", t=np.uint8([7, 250])),
    "uint8 sizes": case(
        "s = Shape(x)  f = Cast<to=1>(x)  y = Reshape(f, s)", x=BYTES, sizes="N,3,H,W"
    ),
    "uint8 arithmetic wraps": case(
        "a = Sub(x, c)  b = Mul(a, x)  d = Div(b, c)  y = Add(d, x)",
        "uint8 y",
        BYTES,
        c=np.uint8(7),
    ),
    "uint8 pool and comparison": case(
        "p = MaxPool<kernel_shape=[2,2]>(x)  y = Less(p, c)", "bool y", BYTES, c=np.uint8(200)
    ),
    "uint8 in a branch": case(
        """f = Cast<to=1>(x)  s = ReduceMax<keepdims=0>(f)  c = Greater(s, t)  u = Transpose(x)
        y = If(c) <then_branch = a () => (float[8,9,3,2] p) { p = Cast<to=1>(u) },
                   else_branch = b () => (float[8,9,3,2] q) { q = Transpose(f) }>""",
        x=BYTES,
        t=0.0,
    ),
    "quantized input": case("y = DequantizeLinear(x, s, z)", x=BYTES, s=0.02, z=np.uint8(114)),
    "quantized output": case("y = QuantizeLinear(x, s, z)", "uint8 y", s=0.02, z=np.uint8(114)),
    "uint8 around 128": pair(np.uint8(128)),
    "no zero point": conv_of("k = DequantizeLinear(w, t)", w=KERNEL.astype(np.int8), t=0.1),
    "no axis": conv_of(
        "k = DequantizeLinear(w, t, n)", w=KERNEL.astype("i1"), t=STEPS[:3], n=np.zeros(3, "i1")
    ),
    "asymmetric weights": conv_of(
        "k = DequantizeLinear(w, t, n)", w=(KERNEL + 128).astype("u1"), t=0.1, n=np.uint8(3)
    ),
    "dead channel": conv_of(
        "k = DequantizeLinear<axis=0>(w, t, n)",
        w=KERNEL.astype("i1"),
        t=STEPS * [1, 0, -1, 1],
        n=np.zeros(4, "i1"),
    ),
    "dead channel of float weights": conv_of(
        "p = QuantizeLinear<axis=0>(w, t, n)  k = DequantizeLinear<axis=0>(p, t, n)",
        w=KERNEL / 9,
        t=STEPS * [1, 0, 1, 1],
        n=np.zeros(4, "i1"),
    ),
    "int32 bias": pair(
        np.int8(0),
        rest="b = DequantizeLinear(i, s)  y = Conv(d, k, b)",
        k=KERNEL / 100,
        i=np.int32([1, -70000, 3, 0]),
    ),
    "dilated maximum": case(f"y = MaxPool<{POOL}, pads=[1,1,1,1]>(x)", sizes="N,3,H,W"),
    "dilated average": case(f"y = AveragePool<{POOL}>(x)", opset=19, sizes="N,3,H,W"),
    "dilated norm": case(f"y = LpPool<{POOL}, p=3>(x)", opset=18),
    "unused indices": case("y, i = MaxPool<kernel_shape=[2,2]>(x)"),
    "unused statistics": case("y, m, d = LayerNormalization(x, s)", s=X[0, 0, 0]),
    "unnamed statistics": case('y, "", d = LayerNormalization(x, s, "")', s=X[0, 0, 0]),
    "statistics": case(
        "y, m, d = LayerNormalization(x, s, s)", "float y, float m, float d", s=X[0, 0, 0]
    ),
    "omitted bias and mean": case(
        'y, "", d = LayerNormalization(x, s, "")', "float y, float d", s=X[0, 0, 0]
    ),
    "deviation alone": case('n, "", y = LayerNormalization<axis=2>(x, s)', s=X[0, 0]),
    "any": case("y = ReduceMax(x, axes)", "bool y", X > 3, 20, axes=[1]),
    "all": case("y = ReduceMin<keepdims=0>(x, axes)", "bool y", X > -3, 20, axes=[1, -1]),
    "integer exponent": case("y = Pow(x, n)", n=np.array(3)),
    "integer relu and sign": case("r = Relu(x)  y = Sign(r)", "int32 y", X.astype("i4")),
    "largest integer": case("y = ArgMax<axis=1>(x)", "int64 y", LARGE),
    "last least integer": case("y = ArgMin<select_last_index=1>(x)", "int64 y", X.astype("i4")),
    "empty bias": case('y = Conv(x, k, "")', k=KERNEL / 100),
    "steps with no axes": case('y = Slice(x, a, b, "", c)', a=[0, 2], b=[2, 0], c=[1, -1]),
    "capitals": case(
        'y = Einsum<equation="bAij,bajk->bAaik">(x, w)', w=RNG.normal(size=(2, 5, 8, 2))
    ),
    "ellipsis": case('y = Einsum<equation="...ij,...jk->...ik">(x, w)', w=X.swapaxes(2, 3)),
}


def assert_same(proto, sample, release):
    model = legalized(proto, release)
    assert worst_refusal(model, release) is None
    made = to_proto(model)
    for got, wanted in zip(run(made, sample), run(proto, sample), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if got.dtype.kind == "f":
            np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)
        else:
            np.testing.assert_array_equal(got, wanted)
    return made


@pytest.mark.parametrize("name", REWRITTEN)
def test_a_rewritten_form_keeps_its_function(name):
    proto, _ = REWRITTEN[name]
    before = to_proto(legalized(proto, (8, 5))).graph.node
    assert [(n.op_type, n.input, n.output, n.attribute) for n in before] != [
        (n.op_type, n.input, n.output, n.attribute) for n in proto.graph.node
    ]
    for release in RELEASES:
        assert_same(*REWRITTEN[name], release)


@pytest.mark.builds
@pytest.mark.parametrize("name", REWRITTEN)
def test_a_real_parser_takes_the_rewritten_form(name):
    for release in RELEASES[0], RELEASES[-1]:
        assert tensorrt_refusal(to_proto(legalized(REWRITTEN[name][0], release))) is None


@pytest.mark.parametrize("name", ["uint8 around 128", "dead channel", "no axis"])
def test_a_rewritten_layer_stays_in_int8(name):
    graph = assert_same(*REWRITTEN[name], (8, 5)).graph
    weights = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    found = [node for node in graph.node if node.op_type == "DequantizeLinear"]
    assert {node.output[0] for node in found} == set(graph.node[-1].input)
    for _, scale, zero in (node.input for node in found):
        assert (weights[scale] > 0).all()
        assert weights[zero].dtype == np.int8 and not weights[zero].any()


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "AveragePool<count_include_pad=1"])
def test_a_dilated_pool_keeps_its_edges(op):
    start = f"{op}, " if "<" in op else f"{op}<"
    for stride, pads, ceil in itertools.product((1, 2, 3), ([0] * 4, [1, 0, 1, 2]), (0, 1)):
        body = f"y = {start}{POOL}, strides=[{stride},2], pads={pads}, ceil_mode={ceil}>(x)"
        assert_same(*case(body, opset=19), (8, 5))


@pytest.mark.parametrize(
    "example",
    [
        case("y = Mod(x, d)", "int32 y", LARGE.astype("i4"), d=np.int32([[2**31 - 2], [-7], [2]])),
        case("y = Mod(x, d)", "int32 y", LARGE.astype("i4") // 2, d=np.int32(1 - 2**31)),
        case("g = Greater(x, t)  y = Gather(g, i)", "bool y", t=0.0, i=[1, 0]),
        case("e = Equal(x, t)  y = Where(x, e, t)", "bool y", X > 0, t=X[0] > 1),
        case("a = Abs(x)  u = Cast<to=2>(a)  y = Cast<to=1>(u)"),
        case("y = AveragePool<kernel_shape=[3,3], pads=[2,0,0,2]>(x)"),
    ],
)
def test_the_oldest_parser_gets_exact_integers_and_booleans(example):
    proto, sample = example
    model = legalized(proto, (8, 2))
    assert worst_refusal(model, (8, 2)) is None
    (wanted,) = onnx.reference.ReferenceEvaluator(proto).run(None, sample)
    (got,) = run(to_proto(model), sample)
    np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=0, atol=1e-5)


def refused(body, *others, **keywords):
    return case(body if "[culprit]" in body else f"[culprit] {body}", *others, **keywords)


WIDE = RNG.normal(size=(1, 5000))
REFUSED = {
    "a K of 3840 or less": (refused("y, i = TopK(x, k)", x=WIDE, k=[3841]), (11, 4)),
    "MaxPool's indices": (refused("v, y = MaxPool<kernel_shape=[2,2]>(x)", "int64 y"), (11, 4)),
    "without dilations": (refused(f'y = MaxPool<{POOL}, auto_pad="SAME_UPPER">(x)'), (10, 3)),
    "zero point of 0. Let precfix quantize it again": (pair(np.int8(5)), (11, 4)),
    "uint8. Let precfix quantize it again": (pair(np.uint8(0)), (10, 3)),
    "positive scales": (pair(np.int8(0), 0.0), (8, 5)),
    "no uint16": (refused("y = Cast<to=1>(x)", x=BYTES.astype("u2")), (11, 4)),
    "no uint8": (refused("y = Cast<to=1>(x)", x=BYTES), (8, 4)),
    "to uint8 last": (
        refused('y = Resize<mode="linear">(x, "", s)', "uint8 y", BYTES, s=[1, 1, 2.0, 2]),
        (10, 3),
    ),
    "values of a float input": (
        refused(
            's = ReduceMax<axes=[1,2,3], keepdims=0>(x) [culprit] y = Resize(x, "", s)',
            x=np.ones((4, 1, 2, 2)),
        ),
        (10, 3),
    ),
    "last 3 axes": (refused('y = Resize<mode="linear">(x, "", s)', s=[2.0, 1, 1, 1]), (10, 3)),
    "constant K": (
        refused("k = Shape<end=1>(x)  [culprit] y, i = TopK(x, k)", sizes="N,3,9,8"),
        (8, 5),
    ),
    "no int64 here": (refused("y, i = TopK(x, k)", "int64 y", LARGE, k=[2]), (8, 5)),
    "does not fit in int32": (refused("y = Mod(x, m)", "int64 y", LARGE, m=2**32), (8, 6)),
    "its axes": (refused("y = Squeeze(x)", sizes="N,3,9,8"), (10, 3)),
    "more than 8 axes": (refused("y = Relu(x)", x=np.ones([1] * 9)), (11, 4)),
    "training mode": (refused("y = Dropout(x, r, t)", r=0.5, t=np.True_), (10, 3)),
    "no diagonal": (refused('y = Einsum<equation="ii->i">(x)', x=np.eye(3)), (10, 3)),
    "lacks the operator": (refused("y = Det(x)", x=np.eye(3)), (11, 4)),
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_has_no_exact_form_is_refused_with_a_remedy(words):
    (proto, _), release = REFUSED[words]
    message = explained(worst_refusal(legalized(proto, release), release))
    assert "'culprit'" in message and words in message


def test_the_parser_gets_kernel_shapes_and_no_empty_output_names():
    def nodes(name):
        return legalized(REWRITTEN[name][0], (8, 5)).nodes.values()

    assert all(all(node.outputs) for node in nodes("last state alone"))
    (conv,) = (node for node in nodes("dead channel") if node.op == "Conv")
    assert conv.attribute("kernel_shape")


def test_the_largest_k_is_not_refused():
    assert_same(*case("y, i = TopK(x, k)", x=WIDE, k=[3840]), (8, 2))
