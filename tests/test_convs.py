"""Convs as ConvTransposes, and when the search turns to them."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import precfix
from benchmarks.rounding import run
from precfix.graph.export import to_proto
from precfix.graph.load import normalized, read_model
from precfix.repairs.rewrites import REWRITES
from tests import zoo
from tests.doubles import FAKE_GPU, FakeEngines
from tests.models import Example, emulated_error, matrix, parse

RTX = replace(FAKE_GPU, module="tensorrt_rtx", version="1.4.0.76")
BIAS = np.linspace(-1, 1, 16) / 3


def conv(attributes, sizes, kernel, opset=17):
    dims, open_ = ",".join(map(str, sizes)), ",".join("PQR"[: len(sizes)])
    text = (
        f"(float[2,16,{dims}] x) => (float[2,16,{open_}] y) {{ y = Conv<{attributes}>(x, w, b) }}"
    )
    return parse(text, opset, w=matrix(16, *kernel), b=BIAS)


def rewrite(name, proto):
    model = normalized(read_model(proto).model)
    return model, REWRITES[name](model)


def assert_same_function(proto, model, shape):
    onnx.checker.check_model(written := to_proto(model), full_check=True)
    sample = {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
    np.testing.assert_allclose(run(written, sample)[0], run(proto, sample)[0], atol=2e-5)


@st.composite
def axes(draw):
    """Size, taps, stride, dilation and the two pads."""
    taps, stride = draw(st.integers(1, 5)), draw(st.integers(1, 3))
    dilation = draw(st.integers(1, 2)) if stride == 1 else 1
    pad = st.integers(0, taps - 1)
    return draw(st.integers(9, 14)), taps, stride, dilation, draw(pad), draw(pad)


@settings(max_examples=150, deadline=None)
@given(st.lists(axes(), min_size=1, max_size=2))
def test_a_transposed_conv_keeps_the_function_at_any_size_stride_and_padding(drawn):
    sizes, taps, strides, dilations, before, after = map(list, zip(*drawn, strict=True))
    assume(np.prod(strides) <= 4)
    proto = conv(f"{strides=}, {dilations=}, pads={before + after}", sizes, (16, *taps))
    _, model = rewrite("transpose-convs", proto)
    assert model.graph.nodes[-1].op == "ConvTranspose"
    assert_same_function(proto, model, (2, 16, *sizes))


def test_open_sizes_allow_a_stride_of_one():
    proto = conv("pads=[1,1,1,1]", "HW", (16, 3, 3))
    _, model = rewrite("transpose-convs", proto)
    assert [node.op for node in model.graph.nodes] == ["ConvTranspose"]
    assert_same_function(proto, model, (2, 16, 7, 5))


@pytest.mark.parametrize(
    ("attributes", "sizes", "kernel"),
    [
        ("strides=[2,2]", "HW", (16, 3, 3)),
        ("strides=[2,2], dilations=[2,2]", (9, 9), (16, 3, 3)),
        ("strides=[4,4]", (8, 8), (16, 4, 4)),
        ("pads=[1,1,1,1]", (8, 8), (16, 1, 1)),
        ('auto_pad="SAME_UPPER"', (8, 8), (16, 3, 3)),
        ("group=2", (8, 8), (8, 3, 3)),
    ],
)
def test_a_conv_with_no_such_transpose_is_left_alone(attributes, sizes, kernel):
    model, rewritten = rewrite("transpose-convs", conv(attributes, sizes, kernel))
    assert rewritten is model


@pytest.mark.parametrize(
    ("attributes", "taps", "is_stem"),
    [
        ("strides=[2,2], pads=[3,3,3,3]", 7, True),
        ("strides=[2,2], pads=[0,0,1,1]", 3, True),
        ("pads=[1,1,1,1]", 3, False),
        ("strides=[2,2]", 1, False),
    ],
)
def test_a_stem_has_few_channels_and_four_phases(attributes, taps, is_stem):
    text = f"(float[2,3,14,15] x) => (float[2,8,H,W] y) {{ y = Conv<{attributes}>(x, w) }}"
    proto = parse(text, w=matrix(8, 3, taps, taps))
    model, rewritten = rewrite("transpose-stems", proto)
    assert (rewritten is not model) == is_stem
    assert_same_function(proto, rewritten, (2, 3, 14, 15))
    assert REWRITES["transpose-convs"](model) is model


BLOCK = Example(
    """(float[1,16,8,8] x) => (float[1,16,8,8] y) {
    [inner] a = Conv<pads=[1,1,1,1]>(x, w, b)  r = Relu(a)
    [outer] c = Conv<pads=[1,1,1,1]>(r, v, b)  [join] s = Add(c, x)  y = Relu(s) }""",
    zoo.normal(1, 16, 8, 8),
    {
        "w": matrix(16, 16, 3, 3),
        "v": matrix(16, 16, 3, 3, seed=1),
        "b": BIAS,
    },
)


def summing_badly(plan):
    return 0.02 * ("transpose-convs" not in plan.rewrites and not plan.pinned >= {"inner", "outer"})


def test_convs_are_transposed_before_any_is_pinned(tmp_path, monkeypatch):
    FakeEngines(tmp_path, broken=summing_badly).install(monkeypatch, RTX)
    result = precfix.repair(BLOCK.model(), BLOCK.samples(), output=tmp_path / "out")
    assert result.passed and result.builds == 3
    assert (result.plan.rewrites, result.plan.pinned) == (
        ("transpose-convs",),
        set(),
    )
    assert emulated_error(BLOCK.model(), onnx.load(result.files[0]), BLOCK.samples(4, 9)) < 2e-3
    again = precfix.apply(BLOCK.model(), tmp_path / "out/plan.yaml", output=tmp_path / "again")
    assert again.files[0].read_bytes() == result.files[0].read_bytes()


@pytest.mark.parametrize(
    ("environment", "faults", "options"),
    [
        (FAKE_GPU, {}, {}),
        (RTX, {}, {"strategies": "pin"}),
        (RTX, {"unbuildable": lambda plan: "transpose-convs" in plan.rewrites}, {}),
    ],
)
def test_pins_serve_where_transposing_does_not(environment, faults, options, tmp_path, monkeypatch):
    FakeEngines(tmp_path, broken=summing_badly, **faults).install(monkeypatch, environment)
    result = precfix.repair(BLOCK.model(), BLOCK.samples(), output=tmp_path / "out", **options)
    assert result.passed and result.plan.pinned == {"inner", "outer"}
    assert "transpose-convs" not in result.plan.rewrites


def test_convs_that_pass_as_they_are_cost_no_further_build(tmp_path, monkeypatch):
    FakeEngines(tmp_path).install(monkeypatch, RTX)
    result = precfix.repair(BLOCK.model(), BLOCK.samples(), output=tmp_path / "out")
    assert (result.builds, result.plan.rewrites) == (2, ())
