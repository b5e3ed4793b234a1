"""`pool-stems` for any kernel, and what it leaves to `transpose-stems`."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import precfix
from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import to_proto
from precfix.repairs.rewrites import FASTER, applicable
from precfix.targets.platforms import Platform
from tests import zoo
from tests.doubles import FakeEngines
from tests.models import Example, emulated_error, matrix, parse
from tests.oracle import run

BIAS = np.linspace(-1, 1, 8)
CONV = "c = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w, b)"
POOL = "MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>"
# Its result is far beyond FP16's range.
POOLED_STEM = Example(
    f"""(float[8,3,64,48] x) => (float[8,8,16,12] y) {{
    {CONV}  r = Relu(c)  p = {POOL}(r)  y = Conv(p, v) }}""",
    zoo.pixels(8, 3, 64, 48),
    {
        "w": matrix(64, 3, 7, 7, gain=3000),
        "b": np.tile(BIAS, 8),
        "v": matrix(8, 64, 1, 1, gain=1e-3),
    },
)


def applied(body, sizes="16,12", taps=(7, 7)):
    text = f"(float[N,3,{sizes}] x) => (float[N,8,H,W] y) {{ {body} }}"
    proto = parse(text, w=matrix(8, 3, *taps), b=BIAS)
    return proto, *applicable(normalized(read_model(proto).model), FASTER, Platform())


@st.composite
def axes(draw):
    """The size, the taps, and two pads with which the Conv halves that size."""
    taps = draw(st.integers(2, 9))
    padding = taps - draw(st.integers(1, 2))
    before = draw(st.integers(0, padding))
    return 4 * draw(st.integers(1, 4)), taps, before, padding - before


@settings(max_examples=100, deadline=None)
@given(axes(), axes(), st.booleans())
def test_the_function_is_kept(rows, columns, biased):
    sizes, taps, before, after = map(list, zip(rows, columns, strict=True))
    conv = f"c = Conv<strides=[2,2], pads={before + after}>(x, w{', b' * biased})"
    body = f"{conv}  r = Relu(c)  y = {POOL}(r)"
    proto, made, model = applied(body, ",".join(map(str, sizes)), taps)
    assert made == ("pool-stems",)
    onnx.checker.check_model(written := to_proto(model), full_check=True)
    sample = {"x": np.random.default_rng(0).normal(size=(2, 3, *sizes)).astype(np.float32)}
    np.testing.assert_allclose(run(written, sample)[0], run(proto, sample)[0], atol=2e-5)


@pytest.mark.parametrize(
    ("body", "sizes"),
    [
        (f"r = Relu(c)  y = {POOL}(r)", "P,Q"),
        (f"r = Relu(c)  y = {POOL}(r)", "16,14"),
        (f"r = Relu(c)  y = {POOL}(r)", "15,12"),
        (f"r = LeakyRelu(c)  y = {POOL}(r)", "16,12"),
        (f"y = {POOL}(c)", "16,12"),
        (f"r = Relu(c)  y = {POOL.replace('[1,1,1,1]', '[0,0,1,1]')}(r)", "16,12"),
        (f"r = Relu(c)  y = {POOL.replace('>', ', ceil_mode=1>')}(r)", "16,12"),
        (f"r = Relu(c)  y = {POOL.replace('Max', 'Average')}(r)", "16,12"),
        (f"r = Relu(c)  p, i = {POOL}(r)  f = Cast<to=1>(i)  y = Add(p, f)", "16,12"),
        (f"r = Relu(c)  p = {POOL}(r)  g = GlobalMaxPool(r)  y = Add(p, g)", "16,12"),
    ],
)
def test_a_look_alike_is_only_transposed(body, sizes):
    assert applied(f"{CONV}  {body}", sizes)[1] == ("transpose-stems",)


def test_a_scale_passes_through_it(tmp_path, monkeypatch):
    FakeEngines(tmp_path, milliseconds=lambda plan: 2 - len(plan.rewrites)).install(monkeypatch)
    model = POOLED_STEM.model()
    result = precfix.repair(model, POOLED_STEM.samples(), output=tmp_path / "out", explore=True)
    assert (result.plan.rewrites, result.plan.fp32_nodes) == (("pool-stems",), ())
    assert result.plan.scales and not result.plan.rescales
    assert emulated_error(model, onnx.load(result.files[0]), POOLED_STEM.samples(2, 9)) < 2e-3
