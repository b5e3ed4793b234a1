"""`transpose-stems` at any size and padding."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import precfix
from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import to_proto
from precfix.repairs.rewrites import rewritten
from tests import zoo
from tests.doubles import FakeEngines
from tests.models import Example, emulated_error, matrix, parse
from tests.oracle import run

HALVING = "strides=[2,2]"
BIAS = np.linspace(-1, 1, 6)
# Its result is far beyond FP16's range, and one side of the image is odd.
STEM = Example(
    f"""(float[2,3,21,20] x) => (float[2,6,11,10] y) {{
    c = Conv<{HALVING}, pads=[3,3,3,3]>(x, w, b)  r = Relu(c)  y = Conv(r, v) }}""",
    zoo.pixels(2, 3, 21, 20),
    {"w": matrix(6, 3, 7, 7, gain=3000), "b": BIAS, "v": matrix(6, 6, 1, 1, gain=1e-3)},
)


def transposed(attributes, shape, kernel, opset=17):
    text = f"""(float[N,{",".join(map(str, shape))}] x) => (float[N,6,H,W] y) {{
        y = Conv<{attributes}>(x, w, b) }}"""
    proto = parse(text, opset, w=matrix(6, *kernel), b=BIAS)
    model = normalized(read_model(proto).model)
    return proto, model, rewritten(model, "transpose-stems")


@st.composite
def axes(draw):
    """The size, the taps and the two pads."""
    taps = draw(st.integers(2, 7))
    pad = st.integers(0, taps + 1)
    return draw(st.integers(9, 14)), taps, draw(pad), draw(pad)


@settings(max_examples=100, deadline=None)
@given(axes(), axes(), st.booleans())
def test_the_function_is_kept(rows, columns, fixed):
    sizes, taps, before, after = map(list, zip(rows, columns, strict=True))
    shape = (3, *sizes) if fixed else (3, "P", "Q")
    proto, _, model = transposed(f"{HALVING}, pads={before + after}", shape, (3, *taps))
    assert model.graph.nodes[-1].op == "ConvTranspose"
    onnx.checker.check_model(written := to_proto(model), full_check=True)
    sample = {"x": np.random.default_rng(0).normal(size=(2, 3, *sizes)).astype(np.float32)}
    np.testing.assert_allclose(run(written, sample)[0], run(proto, sample)[0], atol=2e-5)


@pytest.mark.parametrize(
    ("attributes", "shape", "kernel", "opset"),
    [
        (HALVING, (8, 9, 9), (8, 3, 3), 17),
        (HALVING, (3, 9, 9), (3, 1, 1), 17),
        (HALVING, (3, 9, 9), (3, 3, 3), 10),
        ("strides=[2,1]", (3, 9, 9), (3, 3, 3), 17),
        (f"{HALVING}, dilations=[2,2]", (3, 9, 9), (3, 3, 3), 17),
        (f'{HALVING}, auto_pad="SAME_UPPER"', (3, 8, 8), (3, 3, 3), 17),
        (f"{HALVING}, group=3", (3, 8, 8), (1, 3, 3), 17),
    ],
)
def test_a_look_alike_is_left_alone(attributes, shape, kernel, opset):
    _, model, rewritten = transposed(attributes, shape, kernel, opset)
    assert rewritten is model


def test_a_scaled_stem_wins_by_its_latency_and_is_applied_again(tmp_path, monkeypatch):
    FakeEngines(tmp_path, milliseconds=lambda plan: 2 - len(plan.rewrites)).install(monkeypatch)
    result = precfix.repair(STEM.model(), STEM.samples(), output=tmp_path / "out", explore=True)
    assert (result.plan.rewrites, result.plan.fp32_nodes) == (("transpose-stems",), ())
    assert result.plan.scales
    assert emulated_error(STEM.model(), onnx.load(result.files[0]), STEM.samples(4, 9)) < 2e-3
    again = precfix.apply(STEM.model(), tmp_path / "out/plan.yaml", output=tmp_path / "again")
    assert again.files[0].read_bytes() == result.files[0].read_bytes()


def test_keeping_the_stem_rules_out_that_rewrite_alone(tmp_path, monkeypatch):
    normed = Example(
        f"""(float[2,3,20,20] x) => (float[2,6,9,9] y) {{ [stem] c = Conv<{HALVING}>(x, w)
        d = Conv(c, v)  y = BatchNormalization(d, gain, b, b, gain) }}""",
        zoo.normal(2, 3, 20, 20),
        {"w": matrix(6, 3, 3, 3), "v": matrix(6, 6, 1, 1), "b": BIAS, "gain": BIAS + 2},
    )
    FakeEngines(tmp_path, milliseconds=lambda plan: 3 - len(plan.rewrites)).install(monkeypatch)
    options = {"keep_fp32": "stem", "explore": True, "output": tmp_path / "out"}
    plan = precfix.repair(normed.model(), normed.samples(), **options).plan
    assert (plan.rewrites, plan.pinned) == (("fold-batch-norms",), {"stem"})
