"""Each rule keeps the function, and leaves only what that release's parser reads correctly."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from precfix.model.legalize import explained, legalize, worst_refusal
from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import to_proto
from tests.models import as_stored, parse
from tests.oracle import run

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 6, 5, 7)) * 3
RELEASES = [(8, 2), (8, 4), (8, 5), (8, 6), (10, 0), (10, 3), (10, 13), (11, 0)]
NEWER_THAN_8_2 = {
    *("HardSwish", "Swish", "Mish", "Gelu", "Trilu", "Mod", "Xor", "IsInf", "Shrink", "CastLike"),
    *("LayerNormalization", "RMSNormalization", "GroupNormalization", "MeanVarianceNormalization"),
    *("Attention", "RotaryEmbedding", "CenterCropPad"),
}


def case(body, opset, x=X, result="float", **weights):
    """The sizes are dynamic, so that folding cannot do a rule's work."""
    return body, opset, x, result, weights


def normal(*shape):
    return RNG.normal(size=shape)


GRID = RNG.uniform(-1, 1, (2, 3, 4, 2))
WHOLE = RNG.integers(-20, 20, (3, 9))
CASES = {
    "hard swish": case("y = HardSwish(x)", 14),
    "swish": case("y = Swish<alpha=1.7>(x)", 24),
    "mish": case("y = Mish(x)", 18),
    "gelu": case("y = Gelu(x)", 20),
    "gelu by tanh": case('y = Gelu<approximate="tanh">(x)', 20),
    "layer norm": case("y = LayerNormalization(x, s, b)", 17, s=normal(7), b=normal(7)),
    "layer norm of two axes": case(
        "y = LayerNormalization<axis=2, epsilon=0.5>(x, s)", 18, s=normal(5, 7)
    ),
    "rms norm": case("y = RMSNormalization<axis=-2>(x, s)", 23, s=normal(5, 7)),
    "group norm by channel": case(
        "y = GroupNormalization<num_groups=3>(x, s, b)", 21, s=normal(6), b=normal(6)
    ),
    "group norm by group": case(
        "y = GroupNormalization<num_groups=3>(x, s, b)", 18, s=normal(3), b=normal(3)
    ),
    "upper triangle": case("y = Trilu(x)", 14),
    "upper triangle of a matrix": case("y = Trilu(x)", 14, X[0, 0]),
    "lower triangle": case("y = Trilu<upper=0>(x, k)", 18, k=np.array(-1)),
    "triangle of booleans": case("y = Trilu(x, k)", 14, X > 0, "bool", k=np.array(1)),
    "fmod": case("y = Mod<fmod=1>(x, d)", 13, d=np.array([-1.25])),
    "mod of integers": case("y = Mod(x, d)", 13, WHOLE, "int64", d=np.array([[3], [-4], [5]])),
    "fmod of integers": case("y = Mod<fmod=1>(x, d)", 13, WHOLE, "int64", d=np.array([-3])),
    "xor": case("y = Xor(x, o)", 13, X > 0, "bool", o=normal(7) > 0),
    "is inf": case("y = IsInf(x)", 13, np.array([1, np.inf, -np.inf, np.nan]), "bool"),
    "is negative inf": case(
        "y = IsInf<detect_positive=0>(x)", 20, np.array([1, np.inf, -np.inf]), "bool"
    ),
    "shrink": case("y = Shrink<lambd=1.5, bias=0.5>(x)", 13),
    "mean and variance": case("y = MeanVarianceNormalization(x)", 13),
    "attention": case("y = Attention<is_causal=1>(x, x, x)", 23),
    "attention with groups and a mask": case(
        "y = Attention<scale=0.1>(x, k, k, m)", 23, k=normal(2, 3, 4, 7), m=normal(5, 4)
    ),
    "rotary": case(
        "y = RotaryEmbedding(x, c, s)", 23, normal(2, 3, 5, 8), c=normal(2, 5, 4), s=normal(2, 5, 4)
    ),
    "crop": case("y = CenterCropPad<axes=[2, 3]>(x, to)", 18, to=[3, 10]),
    **{
        op: case(f"a = Abs(x)  y = Reduce{op}(a, axes)", 18, axes=[1, -1])
        for op in ("Mean", "Max", "Min", "Prod", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
    },
    "all axes": case("y = ReduceMax<noop_with_empty_axes=0>(x, axes)", 18, axes=np.zeros(0, int)),
    "no axes": case("y = ReduceSum<noop_with_empty_axes=1>(x)", 13),
    "part of a shape": case("y = Shape<start=1, end=-1>(x)", 15, result="int64"),
    "end of a shape": case("y = Shape<start=-1>(x)", 21, result="int64"),
    "uneven split": case("a, b, y = Split<axis=-1, num_outputs=3>(x)", 18),
    "scales of two axes": case('y = Resize<axes=[3, 2], mode="linear">(x, "", s)', 18, s=[2.0, 3]),
    "sizes of two axes": case('y = Resize<axes=[2, 3], antialias=0>(x, "", "", s)', 19, s=[9, 4]),
    "pads of two axes": case('y = Pad(x, p, "", axes)', 18, p=[1, 2, 3, 4], axes=[-1, 1]),
    "reshape": case("y = Reshape(x, to)", 14, to=[0, 3, 2, -1]),
    "pooling": case("y = AveragePool<kernel_shape=[2, 2], dilations=[1, 1]>(x)", 22),
    "cast": case("y = Cast<to=7, saturate=1>(x)", 21, result="int64"),
    "scatter": case('y = ScatterND<reduction="none">(x, i, u)', 18, i=[[1]], u=normal(1, 6, 5, 7)),
    "in a branch": case(
        """s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (float[?,?,?,?] p) { p = Mish(x) },
                   else_branch = b () => (float[?,?,?,?] q) { q = ReduceMean(x, axes) }>""",
        18,
        zero=0.0,
        axes=[1],
    ),
}


def model_of(body, opset, x, result, weights):
    x = as_stored(x)
    kind = "float" if x.dtype == np.float32 else x.dtype.name
    sizes = ",".join("ABCD"[: x.ndim])
    rank = 1 if "Shape<" in body else x.ndim
    text = f"({kind}[{sizes}] x) => ({result}[{','.join('?' * rank)}] y) {{ {body} }}"
    return parse(text, opset, **weights), {"x": x}


def legalized(proto, release):
    return legalize(normalized(read_model(proto).model), release).model


def expected(proto, sample):
    if "GroupNormalization" in str(proto.graph.node):
        return run(proto, sample)[0]
    return ReferenceEvaluator(proto).run(None, sample)[0]


def every_node(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from every_node(attribute.g)


@pytest.mark.parametrize("name", CASES)
def test_each_release_gets_the_same_function_in_a_form_that_it_reads(name):
    proto, sample = model_of(*CASES[name])
    wanted = expected(proto, sample)
    for release in RELEASES[:-1]:
        model = legalized(proto, release)
        assert worst_refusal(model, release) is None
        np.testing.assert_allclose(run(to_proto(model), sample)[0], wanted, rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_oldest_parser_meets_nothing_that_it_misreads(name):
    proto, _ = model_of(*CASES[name])
    made = to_proto(legalized(proto, (8, 2)))
    made.graph.output[0].CopyFrom(proto.graph.output[0])
    onnx.checker.check_model(made, full_check=True)
    assert (opset := made.opset_import[0].version) <= 17
    for node in every_node(made.graph):
        given = {attribute.name for attribute in node.attribute}
        assert node.op_type not in NEWER_THAN_8_2
        assert not (node.op_type == "Shape" and given)
        assert node.op_type != "Reshape" or opset < 14 or "allowzero" in given


@pytest.mark.parametrize(
    ("mode", "release"), [("linear", (11, 0)), ("linear", (8, 5)), ("cubic", (8, 5))]
)
def test_grid_sample_is_not_left_to_run_as_nearest(mode, release):
    proto, sample = model_of(*case(f'y = GridSample<mode="{mode}">(x, grid)', 20, grid=GRID))
    model = legalized(proto, release)
    (node,) = model.nodes.values()
    assert node.attribute("mode") == {"linear": None, "cubic": b"bicubic"}[mode]
    np.testing.assert_allclose(run(to_proto(model), sample)[0], run(proto, sample)[0], atol=1e-5)


def test_a_release_keeps_the_operators_that_it_has():
    proto, _ = model_of(*case("n = LayerNormalization(x, s)  y = Gelu(n)", 20, s=normal(7)))
    kept = {
        release: {node.op for node in legalized(proto, release).nodes.values()} & NEWER_THAN_8_2
        for release in ((8, 5), (8, 6), (10, 0))
    }
    assert list(kept.values()) == [set(), {"LayerNormalization"}, {"LayerNormalization", "Gelu"}]


@pytest.mark.parametrize(
    ("body", "release", "words"),
    [
        ('y = Resize<antialias=1, mode="linear">(x, "", s)', (11, 0), "without antialias=1"),
        ('y = GridSample<mode="cubic">(x, grid)', (10, 3), "an opset from 16 to 19"),
        ("y = GridSample(x, grid)", (8, 2), "--plugin, or use TensorRT 8.5"),
        ("y = Hardmax(x)", (8, 6), "--plugin, or use TensorRT 10.0"),
        ('y = Pad<mode="wrap">(x, p)', (8, 5), "without mode=wrap"),
    ],
)
def test_what_no_rule_fixes_is_refused_with_its_node_and_a_remedy(body, release, words):
    weights = {"s": [1, 1, 0.5, 0.5], "grid": GRID, "p": [0, 0, 1, 1] * 2, "axes": [1]}
    text = f"m = ReduceMean(x, axes)  [culprit] {body.replace('(x', '(m')}"
    model = legalized(model_of(*case(text, 20, **weights))[0], release)
    message = explained(worst_refusal(model, release))
    assert "'culprit'" in message and words in message
