"""Compare each gradient rule with central differences of the operator in ONNX Runtime."""

import numpy as np
import pytest

from precfix.model.normalize.load import normalized, read_model
from precfix.sensitivity import backward, tape
from precfix.sensitivity.backward import RULES, Backward
from precfix.sensitivity.tape import Tape
from tests.models import matrix, parse
from tests.oracle import run

MAPS = (2, 4, 7, 6)
CONSTANTS = {
    "w": matrix(6, 4, 3, 2),
    "grouped": matrix(4, 2, 3, 3),
    "up": matrix(4, 3, 3, 2),
    "m": matrix(6, 5),
    "row": np.linspace(0.5, 1.5, 6),
    "c": np.linspace(0.5, 1.5, 4),
    "low": -0.4,
    "high": 0.7045,
    "two": 2.0,
    "half": 0.5,
    "axes": np.int64([1, 3]),
    "one": np.int64([1]),
    "ids": np.int64([[2, 0], [2, -1]]),
    "pads": np.int64([0, 0, 1, 2, 0, 1, 2, 0]),
    "flat": np.int64([56, 6]),
    "wide": np.int64([3, 2, 4, 7, 6]),
    "reps": np.int64([1, 2, 1, 2]),
    "scales": np.float32([1, 1, 2, 1.5]),
    "stop": np.int64([5, 0]),
    "steps": np.int64([2, -1]),
    "mask": np.arange(6) % 2 == 0,
}
UNARY = "Abs Atan Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Relu Selu Sigmoid"
UNARY += " Sin Softplus Softsign Tanh Softmax LogSoftmax Identity Flatten Transpose Trilu"
UNARY += " GlobalAveragePool GlobalMaxPool"
REDUCTIONS = "L1 L2 LogSumExp Max Mean Min Sum SumSquare"
BODIES = [
    *(f"y = {op}(x)" for op in UNARY.split()),
    *(f"p = Exp(x)  y = {op}(p)" for op in ("Log", "Sqrt", "Reciprocal")),
    *(f"y = Reduce{op}<keepdims={i % 2}>(x, axes)" for i, op in enumerate(REDUCTIONS.split())),
    *(
        f"s = ReduceMean(x, axes)  p = Exp(s)  y = {op}(x, p)"
        for op in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "PRelu")
    ),
    "y = Mul(x, x)",
    "y = Pow(x, two)",
    "p = Exp(x)  y = Pow(p, x)",
    "y = Clip(x, low, high)",
    "t = Tanh(x)  y = Where(mask, x, t)",
    "d = Cast<to=11>(x)  y = Cast<to=1>(d)",
    "y = Softmax<axis=1>(x)",
    "y = LayerNormalization(x, row, row)",
    "y = RMSNormalization(x, row)",
    "y = InstanceNormalization(x, c, c)",
    "y = GroupNormalization<num_groups=2>(x, c, c)",
    "y = BatchNormalization(x, c, c, c, c)",
    "y = MatMul(x, m)",
    "y = MatMul(x, row)",
    "t = Transpose<perm=[0,1,3,2]>(x)  y = MatMul(x, t)",
    "f = Reshape(x, flat)  y = Gemm<transA=1, alpha=0.5>(f, f, row)",
    "f = Reshape(x, flat)  y = Gemm<transB=1>(f, f)",
    "y = Conv<pads=[1,0,2,1]>(x, w)",
    "y = Conv<strides=[2,3], pads=[1,0,0,1]>(x, w)",
    'y = Conv<strides=[2,2], auto_pad="SAME_LOWER">(x, w)',
    "y = Conv<group=2, dilations=[2,1]>(x, grouped)",
    "y = Conv<group=2, strides=[2,2]>(x, grouped)",
    "y = ConvTranspose<strides=[2,2], pads=[1,0,0,1], output_padding=[1,1]>(x, up)",
    "y = MaxPool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,0]>(x)",
    "y = AveragePool<kernel_shape=[3,2], strides=[2,1], pads=[1,0,1,1], ceil_mode=1>(x)",
    'y = Resize<mode="linear">(x, "", scales)',
    'y = Resize<mode="nearest">(x, "", scales)',
    "t = Tanh(x)  y = Concat<axis=-2>(x, t, x)",
    "a, b = Split<axis=1, num_outputs=2>(x)  y = Mul(a, b)",
    "y = Gather<axis=2>(x, ids)",
    "y = Slice(x, axes, stop, axes, steps)",
    "y = Pad(x, pads, two)",
    'y = Pad<mode="reflect">(x, pads)',
    "y = Expand(x, wide)",
    "y = Tile(x, reps)",
    "u = Unsqueeze(x, one)  y = Squeeze(u, one)",
    "y = DepthToSpace<blocksize=2>(x)",
    """s = ReduceMax<keepdims=0>(row)  t = Greater(s, low)  h = Mul(x, x)  y = If(t) <
       then_branch = a () => (u) { v = Tanh(x)  u = Mul(v, h) },
       else_branch = b () => (n) { n = Neg(x) }>""",
]


def gradient_and_signs(proto, x):
    """The input's gradient, and the weights that the pass gave the outputs."""
    model = normalized(read_model(proto).model)
    visits = list(Backward(Tape(model), 1, 0).visits(model.graph, {"x": x}))
    total = sum(
        draws[0]
        for visit in visits
        for slot, draws in visit.operands.items()
        if visit.call.node.operands[slot] == "x"
    )
    return total, next(visit.results["y"][0] for visit in visits if "y" in visit.results)


def check(body):
    proto = parse(f"(float{list(MAPS)} x) => (y) {{ {body} }}", 23, **CONSTANTS)
    rng = np.random.default_rng(0)
    x = np.float32(rng.permutation(np.linspace(-1.503, 1.509, np.prod(MAPS))).reshape(MAPS))
    gradient, signs = gradient_and_signs(proto, x)
    for _ in range(3):
        step = np.float32(rng.choice([-1e-3, 1e-3], MAPS))
        (above,), (below,) = (run(proto, {"x": x + sign * step}) for sign in (1, -1))
        expected = np.sum(signs * (above - below), dtype=float) / 2
        assert np.sum(gradient * step) == pytest.approx(
            expected, abs=2e-5 * float(np.linalg.norm(gradient))
        )


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body[:60])
def test_a_gradient_agrees_with_finite_differences(body):
    check(body)


def test_every_rule_has_a_case():
    assert {
        op for op in RULES if not any(f"= {op}(" in b or f"= {op}<" in b for b in BODIES)
    } == set()


def test_tensors_that_were_dropped_on_the_way_forward_are_computed_again(monkeypatch):
    monkeypatch.setattr(tape, "_BYTES_A_SEGMENT", 1)
    chain = " ".join(f"s{i} = Sin(t{i})  t{i + 1} = Add(s{i}, x)" for i in range(20))
    check(f"t0 = Tanh(x)  {chain}  y = Mul(t20, t3)")


def test_a_node_with_no_rule_passes_on_the_gain_that_is_measured():
    proto = parse("(float[40,50] x) => (y) { y = Sinh(x) }")
    x = np.float32(np.random.default_rng(0).uniform(3, 5, (40, 50)))
    gradient, _ = gradient_and_signs(proto, x)
    expected = np.linalg.norm(x * np.cosh(x)) / np.linalg.norm(np.sinh(x))
    assert "Sinh" not in RULES
    assert backward.squares(gradient * x) ** 0.5 == pytest.approx(expected, rel=0.02)
