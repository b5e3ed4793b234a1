"""Ranges, scales and precision constraints work inside If, Loop, Scan and local functions."""

import numpy as np
import pytest

import precfix
from precfix.model.runtime import loops
from tests.graphs import operators, written
from tests.models import Example, emulated_error, matrix
from tests.oracle import run, tensorrt_refusal, with_rounding
from tests.zoo import normal

# Each turns `a` into `b`: one overflows between its MatMuls, and no scale can help the other.
HOT = "[up] h = MatMul(a, w)  [act] r = Relu(h)  [down] b = MatMul(r, v)"
STEEP = "[far] s = Add(a, offset)  [exp] e = Exp(s)  [log] l = Log(e)  b = Sub(l, offset)"
WEIGHTS = {
    "w": matrix(8, 8, gain=1e5),
    "v": matrix(8, 8, gain=1e-5, seed=1),
    "offset": 14.0,
    "trips": np.int64(3),
    "one": np.int64(1),
    "yes": np.True_,
    "start": np.linspace(-1, 1, 8),
}
FUNCTION = '<domain: "local", opset_import: ["": 17]>'
CALLER = '<domain: "local", opset_import: ["": 17, "local": 1]>'
HOLDERS = {
    "if": """y = If(flag) <then_branch = t () => (float[4,8] b) { a = Neg(x)  BODY },
        else_branch = e () => (float[4,8] b) { b = Abs(x) }> }""",
    "loop": """y = Loop(trips, yes, x) <body = g (int64 i, bool c, float[4,8] a)
        => (bool k, float[4,8] n) { k = Identity(c)  BODY  n = Add(b, x) }> }""",
    "while": """y, last = Loop(, yes, x, one)
        <body = g (int64 i, bool c, float[4,8] a, int64 j) => (bool k, float[4,8] n, int64 next)
        { next = Add(j, one)  k = Less(j, trips)  BODY  n = Add(b, x) }> }""",
    "scan": """last, y = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1],
        body = g (float[8] state, float[8] row) => (float[8] a, float[8] b)
        { a = Add(state, row)  BODY }> }""",
    "nested": """y = Loop(trips, yes, x) <body = g (int64 i, bool c, float[4,8] a)
        => (bool c, float[4,8] n) { o = If(flag) <then_branch = t () => (float[4,8] b) { BODY },
        else_branch = e () => (float[4,8] z) { z = Identity(x) }>  n = Add(o, x) }> }""",
    "function": f"""y = local.Outer(x, w, v, offset) }}
        {CALLER} Outer (p, w, v, offset) => (q) {{ q = local.Inner(p, w, v, offset) }}
        {FUNCTION} Inner (a, w, v, offset) => (b) {{ BODY }}""",
}


class WithFunctions(Example):
    def model(self):
        proto = super().model()
        proto.opset_import.add(domain="local", version=1)
        return proto


def holding(holder, body):
    text = "(float[4,8] x, bool flag) => (float[4,8] y) { " + HOLDERS[holder].replace("BODY", body)
    kind = WithFunctions if holder == "function" else Example
    return kind(
        text, lambda rng: {"x": rng.normal(size=(4, 8)), "flag": rng.random() < 0.7}, WEIGHTS
    )


def stems(names):
    """Inlining adds a suffix to each name."""
    return {name.split("__")[0] for name in names}


@pytest.mark.parametrize("holder", HOLDERS)
def test_an_overflow_inside_is_named_and_scaled(holder, repair):
    example = holding(holder, HOT)
    result = repair(example)
    assert "up" in stems(fault.node for fault in result.diagnosis.faults)
    assert result.diagnosis.unreached == ()
    assert result.plan.fp32_nodes == ()
    assert {"h", "r"} <= stems(result.plan.exponents)
    assert emulated_error(example.model(), written(result), example.samples(3, seed=9)) < 1e-2


@pytest.mark.parametrize("holder", HOLDERS)
def test_only_the_inner_nodes_that_cause_the_error_are_kept_in_fp32(holder, repair):
    example = holding(holder, STEEP)
    result = repair(example, tolerance=3e-2)
    assert stems(result.plan.pinned) == {"exp", "log"}
    assert emulated_error(example.model(), written(result), example.samples(3, seed=9)) < 3e-2


@pytest.mark.builds
@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("body", [HOT, STEEP], ids=["scaled", "pinned"])
def test_tensorrt_parses_the_repaired_bodies(holder, body, repair):
    pytest.importorskip("tensorrt_rtx")
    assert tensorrt_refusal(written(repair(holding(holder, body), tolerance=3e-2))) is None


def test_a_value_that_grows_in_each_iteration_keeps_one_scale(repair):
    example = Example(
        """(float[4,8] x) => (float[4,8] y) { h = MatMul(x, w)
        last = Loop(trips, yes, h) <body = g (int64 i, bool c, float[4,8] a)
        => (bool c, float[4,8] b) { b = Add(a, a) }>  y = MatMul(last, v) }""",
        normal(4, 8),
        WEIGHTS | {"w": matrix(8, 8, gain=1e3), "trips": np.int64(8)},
    )
    result = repair(example)
    assert result.plan.fp32_nodes == ()
    assert result.plan.exponents["a"] == result.plan.exponents["b"] > 0
    assert emulated_error(example.model(), written(result), example.samples(2, seed=9)) < 1e-2


def test_a_carried_shape_is_not_taken_from_the_bodys_declaration(repair):
    example = Example(
        """(float[1,8] x) => (float[4,8] y) {
        y = Loop(trips, yes, x) <body = g (int64 i, bool c, float[1,8] a)
        => (bool c, float[M,8] b) { n = Size(a)  f = Cast<to=1>(n)  r = Mul(x, f)
        b = Concat<axis=0>(a, r) }> }""",
        normal(1, 8),
        WEIGHTS,
    )
    x = example.samples(1)[0]["x"]
    (y,) = run(with_rounding(written(repair(example))), {"x": x})
    np.testing.assert_allclose(y, x * np.array([[1], [8], [16], [24]]), rtol=2e-3)


def test_a_branch_may_return_a_constant(repair):
    example = Example(
        """(float[8] x, bool flag) => (float[8] y) {
        o = If(flag) <then_branch = t () => (float k) { k = Constant<value_float=2.0>() },
        else_branch = e () => (float k) { k = ReduceSum<keepdims=0>(x) }>  y = Mul(x, o) }""",
        lambda rng: {"x": rng.uniform(size=8), "flag": rng.random() < 0.5},
    )
    assert emulated_error(example.model(), written(repair(example)), example.samples()) < 1e-2


def test_an_if_on_a_fixed_size_is_replaced_by_its_branch(repair):
    example = Example(
        """(float[4,1] x) => (float[4] y) { s = Shape(x)  n = Gather(s, one)  c = Equal(n, one)
        o = If(c) <then_branch = t () => (float[4] a) { a = Squeeze(x, one) },
        else_branch = e () => (float[4,1] b) { b = Identity(x) }>  y = Relu(o) }""",
        normal(4, 1),
        {"one": np.array([1])},
    )
    result = repair(example)
    assert "If" not in operators(written(result))
    assert result.diagnosis.unreached == ()


def test_a_functions_attributes_and_their_defaults_are_used(repair):
    example = WithFunctions(
        f"""(float[4,8] x) => (float[4,8] y) {{ g = local.Leak<slope=0.5>(x)  h = local.Leak(g)
        k = local.Outer<by=0.75>(h)  y = local.Outer(k) }}
        {CALLER} Outer <by> (a) => (b) {{ b = local.Leak<slope: float = @by>(a) }}
        {FUNCTION} Leak <slope: float = 0.25> (a) => (b)
        {{ b = LeakyRelu<alpha: float = @slope>(a) }}""",
        normal(4, 8),
    )
    x = example.samples(1)[0]["x"]
    (y,) = run(with_rounding(written(repair(example))), {"x": x})
    np.testing.assert_allclose(y, np.where(x > 0, x, x * 0.5 * 0.25 * 0.75 * 0.25), rtol=2e-3)


COUNTING = Example(
    """(float x) => (float y) { [count] y = Loop(, yes, x) <body = g (int64 i, bool c, float a)
    => (bool k, float b) { [step] b = Add(a, one)  k = Less(b, end) }> }""",
    lambda rng: {"x": 2040.0},
    {"yes": np.True_, "one": 1.0, "end": 2060.0},
)


def test_a_counter_that_stalls_in_fp16_is_kept_in_fp32_without_a_hang(repair, monkeypatch):
    monkeypatch.setattr(loops, "MAX_TRIPS", 200)
    result = repair(COUNTING, inputs=COUNTING.samples(1))
    assert "exceeds the limit" in result.diagnosis.plain.failure
    assert result.passed
    assert {"count", "step"} <= result.plan.pinned


def test_an_endless_loop_is_refused(repair):
    with pytest.raises(
        precfix.InputError, match="Loop 'count' exceeds the limit of 100,000 iterations"
    ):
        repair(COUNTING, inputs=[{"x": np.float32(-1e30)}])
