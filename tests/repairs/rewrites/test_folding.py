"""The rewrites that remove roundings: `fold-affine` and `fuse-hard-swish`."""

import numpy as np
import pytest

from precfix.model.onnx_io.export import to_proto
from precfix.repairs.rewrites import rewritten
from tests.graphs import operators, structure_of
from tests.models import Example, matrix, parse
from tests.oracle import error_of, run

WEIGHTS = {
    "w": matrix(4, 4, 3, 3),
    "deep": matrix(4, 1, 3, 3),
    "m": matrix(144, 4),
    "v": np.linspace(0.5, 2, 4),
    "c": np.linspace(-2, 1.5, 4).reshape(4, 1, 1),
    "hole": np.arange(4.0).reshape(4, 1, 1),
    "row": np.linspace(1, 2, 6),
    "zero": 0.0,
    "three": 3.0,
    "six": 6.0,
    "sixth": 1 / 6,
}
GATE = "a = Add(x, three)  g = Clip(a, zero, six)"


@pytest.mark.parametrize(
    ("rewrite", "body", "left"),
    [
        ("fold-affine", "a = Conv(x, w)  y = Add(a, c)", "Conv"),
        (
            "fold-affine",
            "a = ConvTranspose(x, w)  b = Add(a, c)  y = BatchNormalization(b, v, v, v, v)",
            "ConvTranspose",
        ),
        (
            "fold-affine",
            "f = Flatten(x)  a = Gemm(f, m, v)  y = BatchNormalization(a, v, v, v, v)",
            "Flatten Gemm",
        ),
        (
            "fold-affine",
            "r = Relu(x)  a = Div(r, six)  b = Add(a, c)  y = Conv(b, w, v)",
            "Relu Conv",
        ),
        (
            "fold-affine",
            "r = Relu(x)  a = Mul(c, r)  b = Add(a, three)"
            "y = Conv<group=4, pads=[1,1,1,1]>(b, deep)",
            "Relu Add Conv",
        ),
        ("fold-affine", "r = Relu(x)  a = Mul(r, hole)  y = Conv(a, w)", "Relu Mul Conv"),
        ("fold-affine", "r = Relu(x)  a = Mul(r, row)  y = Conv(a, w)", "Relu Mul Conv"),
        ("fold-affine", "r = Exp(x)  a = Div(six, r)  y = Conv(a, w)", "Exp Div Conv"),
        ("fold-affine", "a = Add(x, three)  y = Conv(a, w)", "Add Conv"),
        ("fuse-hard-swish", f"{GATE}  p = Mul(x, g)  y = Div(p, six)", "HardSigmoid Mul"),
        ("fuse-hard-swish", f"{GATE}  p = Mul(g, sixth)  y = Mul(p, x)", "HardSigmoid Mul"),
        ("fuse-hard-swish", f"{GATE}  p = Mul(x, g)  y = Div(p, three)", "Add Clip Mul Div"),
        ("fuse-hard-swish", f"{GATE}  p = Mul(a, g)  y = Div(p, six)", "Add Clip Mul Div"),
    ],
)
def test_the_function_is_kept_with_fewer_nodes_or_the_model_is_left_alone(rewrite, body, left):
    proto = parse(f"(float[1,4,6,6] x) => (y) {{ {body} }}", **WEIGHTS)
    found = to_proto(rewritten(structure_of(proto).model, rewrite))
    sample = {"x": np.float32(np.random.default_rng(0).normal(size=(1, 4, 6, 6)) * 3)}
    assert operators(found) == left.split()
    assert error_of(run(proto, sample), run(found, sample)) < 1e-6


def test_batch_norm_is_folded_where_that_saves_fp32(repair):
    example = Example(
        """(float[1,4,8,8] x) => (float[1,4,6,6] y) {
        c = Conv(x, w, offset)  y = BatchNormalization(c, one, nil, offset, one) }""",
        lambda rng: {"x": rng.normal(size=(1, 4, 8, 8))},
        {"w": WEIGHTS["w"], "offset": np.full(4, 500.0), "one": np.ones(4), "nil": np.zeros(4)},
    )
    plan = repair(example).plan
    assert plan.rewrites == ("fold-batch-norms",) and not plan.pinned
