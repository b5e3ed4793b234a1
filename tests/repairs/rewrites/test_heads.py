"""`pack-heads` on the ways in which exporters write attention."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import precfix
from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import to_proto
from precfix.model.precision.structure import Structure
from precfix.plan import Plan
from precfix.repairs.convert import convert
from precfix.repairs.rewrites import rewritten
from precfix.targets.formats import FP32
from tests.doubles import FakeEngines
from tests.models import Example, emulated_error, matrix
from tests.oracle import run

WEIGHTS = {
    **{f"w{name}": matrix(8, 12, seed=seed) for seed, name in enumerate("qkv")},
    "narrow": matrix(8, 4),
    "wide": matrix(8, 36),
    "bias": np.linspace(-1, 1, 12),
    "half": 0.5,
    "fixed": [2, 5, 3, 4],
    "open": [2, 5, -1, 4],
    "copied": [0, 0, 3, -1],
    "swapped": [5, 2, 3, 4],
    "thirds": [12, 12, 12],
    "tail": [3, 4],
    "zero": [0],
    "one": [1],
    "two": [2],
}
THREE = "fq = MatMul(x, wq)  fk = MatMul(x, wk)  fv = MatMul(x, wv)"
GATHERED = """s = Shape(fq)  b = Gather(s, zero)  t = Gather(s, one)
    sizes = Concat<axis=0>(b, t, tail)"""


def attention(flat, shape, *, opset=17, dynamic=False):
    """`flat` computes fq, fk and fv from x."""
    text = f"""(float[{"B,T" if dynamic else "2,5"},8] x) => (float[a,b,c,d] y) {{ {flat}
        rq = Reshape(fq, {shape})  q = Transpose<perm=[0,2,1,3]>(rq)
        rk = Reshape(fk, {shape})  k = Transpose<perm=[0,2,3,1]>(rk)
        rv = Reshape(fv, {shape})  v = Transpose<perm=[0,2,1,3]>(rv)
        scores = MatMul(q, k)  p = Softmax<axis=3>(scores)  y = MatMul(p, v) }}"""
    return Example(text, lambda rng: {"x": rng.normal(size=(2, 5, 8))}, WEIGHTS, opset)


PACKED = {
    "fixed sizes": attention(THREE, "fixed"),
    "heads left open": attention(THREE, "open"),
    "sizes copied": attention(THREE, "copied", dynamic=True),
    "sizes gathered": attention(f"{THREE} {GATHERED}", "sizes", dynamic=True, opset=11),
    "sizes sliced": attention(
        f"{THREE}  s = Shape(x)  l = Slice(s, zero, two)  sizes = Concat<axis=0>(l, tail)",
        "sizes",
        dynamic=True,
    ),
    "biases and a factor": attention(
        "a = MatMul(x, wq)  b = Add(bias, a)  fq = Mul(b, half)  fk = MatMul(x, wk)"
        "  c = MatMul(x, wv)  fv = Add(c, bias)",
        "fixed",
    ),
    "fewer key heads": attention(THREE.replace("wk", "narrow"), "open"),
    "one product, split": attention(
        "all = MatMul(x, wide)  fq, fk, fv = Split<axis=2>(all, thirds)", "open"
    ),
}
LEFT = {
    "batch and tokens swapped": attention(THREE, "swapped"),
    "other sources": attention(
        "r = Relu(x)  n = Neg(x)  fq = MatMul(x, wq)  fk = MatMul(r, wk)  fv = MatMul(n, wv)",
        "fixed",
    ),
    "sizes of another axis": attention(
        f"{THREE} {GATHERED.replace('(b, t,', '(t, b,')}", "sizes", dynamic=True
    ),
    "split along the tokens": attention(
        "a = MatMul(x, wq)  all = Concat<axis=1>(a, a, a)  fq, fk, fv = Split<axis=1>(all)", "fixed"
    ),
}


def packed(example, name="pack-heads"):
    model = normalized(read_model(example.model()).model)
    return model, rewritten(model, name)


@pytest.mark.parametrize("form", PACKED)
def test_heads_are_divided_once_and_the_function_is_kept(form):
    example = PACKED[form]
    written = to_proto(convert(Structure(packed(example)[1], FP32), Plan("fp32")))
    onnx.checker.check_model(written, full_check=True)
    ops = [node.op_type for node in written.graph.node]
    assert (ops.count("Reshape"), ops.count("Split"), ops.count("MatMul")) == (1, 1, 3)
    (sample,) = example.samples(1)
    np.testing.assert_allclose(run(written, sample), run(example.model(), sample), atol=1e-5)


@pytest.mark.parametrize("form", LEFT)
def test_a_look_alike_is_left_alone(form):
    model, rewritten = packed(LEFT[form])
    assert rewritten is model


def test_a_packed_plan_wins_by_its_latency_and_is_applied_again(tmp_path, monkeypatch):
    example, output = PACKED["sizes gathered"], tmp_path / "out"
    FakeEngines(tmp_path, milliseconds=lambda plan: 2 - len(plan.rewrites)).install(monkeypatch)
    result = precfix.repair(example.model(), example.samples(), output=output, explore=True)
    assert (result.plan.rewrites, result.plan.fp32_nodes) == (("pack-heads",), ())
    assert emulated_error(example.model(), onnx.load(result.files[0]), example.samples(4, 9)) < 1e-2
    again = precfix.apply(example.model(), output / "plan.yaml", output=tmp_path / "again")
    assert again.files[0].read_bytes() == result.files[0].read_bytes()


def test_the_emulator_has_no_reason_to_pack(repair):
    assert repair(PACKED["fixed sizes"]).plan.rewrites == ()


def positioned(shape, values="x"):
    flat = f"""at = Add(x, positions)  a = MatMul(at, wq)  b = Add(bias, a)  fq = Mul(b, half)
        fk = MatMul(at, wk)  fv = MatMul({values}, wv)"""
    example = attention(flat, "fixed")
    positions = np.random.default_rng(1).normal(size=shape)
    return replace(example, weights={**example.weights, "positions": positions})


@pytest.mark.parametrize("shape", [(5, 8), (1, 5, 8), (2, 5, 8)])
def test_positions_move_into_the_bias_so_that_values_are_packed_too(shape):
    example = positioned(shape)
    written = to_proto(packed(example, "pack-positions")[1])
    onnx.checker.check_model(written, full_check=True)
    ops = [node.op_type for node in written.graph.node]
    assert (ops.count("Add"), ops.count("Split"), ops.count("MatMul")) == (1, 1, 3)
    (sample,) = example.samples(1)
    np.testing.assert_allclose(run(written, sample), run(example.model(), sample), atol=1e-5)


@pytest.mark.parametrize(
    "example", [positioned((5, 8), values="at"), positioned((5, 1)), PACKED["fixed sizes"]]
)
def test_positions_stay_where_moving_them_joins_nothing_more(example):
    model, rewritten = packed(example, "pack-positions")
    assert rewritten is model
