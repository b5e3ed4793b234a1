"""A scaled skip connection is subtracted from a GEMM, since TensorRT 8.5 misreads the sum."""

import numpy as np
import onnx
import pytest

from precfix.model.legalize.skips import with_skips_subtracted
from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import to_proto
from tests import zoo
from tests.models import matrix, parse
from tests.oracle import run

X = {"x": np.random.default_rng(0).normal(size=(3, 4, 4)).astype("f4")}
WEIGHTS = {"w": matrix(4, 4), "c": 0.3, "bias": np.arange(4.0), "flat": [12, 4], "full": [3, 4, 4]}


def rewritten(body, outputs="float[3,4,4] y"):
    """Return the operators after the rule, and check that the outputs are bit-identical."""
    given = parse(f"(float[3,4,4] x) => ({outputs}) {{ {body} }}", **WEIGHTS)
    changed = to_proto(with_skips_subtracted(normalized(read_model(given).model)))
    onnx.checker.check_model(changed, full_check=True)
    np.testing.assert_equal(run(changed, X), run(given, X))
    return [node.op_type for node in changed.graph.node]


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(x, c)  p = MatMul(x, w)  y = Add(s, p)",
        "s = Mul(bias, x)  p = MatMul(x, w)  y = Add(p, s)",
        "s = Div(x, c)  p = MatMul(x, w)  b = Add(bias, p)  y = Add(s, b)",
        "s = Mul(x, c)  p = MatMul(x, w)  h = Mul(p, c)  y = Add(s, h)",
        "s = Mul(x, c)  f = Reshape(x, flat)  g = Gemm(f, w)  p = Reshape(g, full)  y = Add(s, p)",
    ],
)
def test_the_sum_becomes_a_difference(body):
    assert rewritten(body)[-1] == "Sub"


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul(x, c)  p = MatMul(s, w)  y = Add(s, p)",
        "s = Mul(x, c)  p = Relu(x)  y = Add(s, p)",
        "p = MatMul(x, w)  q = Mul(p, p)  s = Mul(q, c)  y = Add(p, s)",
        "m = ReduceMax<axes=[1]>(x)  s = Mul(m, c)  p = MatMul(x, w)  y = Add(p, s)",
    ],
    ids=["read twice", "no GEMM", "as in a Gelu", "a mask"],
)
def test_other_sums_stay(body):
    assert "Sub" not in rewritten(body)


def test_an_output_keeps_its_sign():
    body = "s = Mul(x, c)  p = MatMul(x, w)  y = Add(s, p)"
    assert "Sub" not in rewritten(body, "float[3,4,4] y, float[3,4,4] s")


@pytest.mark.parametrize("board", [{"jetpack": "5.1"}, {}])
def test_the_model_for_weak_typing_has_the_difference(board, repair, tmp_path):
    example = zoo.SCALED_SKIP
    repair(example, **board)
    written, (sample,) = onnx.load(tmp_path / "out/model.fp32.onnx"), example.samples(1)
    assert [node.op_type for node in written.graph.node if node.name == "sum"] == ["Sub"]
    np.testing.assert_allclose(run(written, sample), run(example.model(), sample), atol=1e-5)
