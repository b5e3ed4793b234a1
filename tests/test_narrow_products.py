"""FP32 Convs that read FP16 operands."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import precfix
from benchmarks.rounding import run
from precfix.backends.emulator import rounding_twin
from precfix.graph.export import to_proto
from precfix.graph.runtime import Session
from precfix.plan import Plan
from precfix.repairs.convert import convert
from precfix.repairs.narrow import can_be_narrow
from tests import zoo
from tests.doubles import FakeEngines, Tf32Engines, with_fused_casts
from tests.graphs import pins, structure_of
from tests.models import Example, matrix, parse

BIAS = np.linspace(-1, 1, 8)


def conv(expression, shape, kernel, result="[N,8,H,W]"):
    text = f"(float[{','.join(map(str, shape))}] x) => (float{result} y) {{ [c] y = {expression} }}"
    return parse(text, w=matrix(*kernel), b=BIAS)


def narrowed(proto, narrow, split=()):
    structure = structure_of(proto)
    plan = Plan(
        fp32_nodes=pins(structure.rules), narrow_products=tuple(narrow), split_products=tuple(split)
    )
    model = convert(structure, plan)
    onnx.checker.check_model(to_proto(model), full_check=True)
    return model


def error(proto, model, shape):
    sample = {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
    expected = run(proto, sample)[0]
    found = Session(rounding_twin(with_fused_casts(model))).run(sample)["y"]
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


@st.composite
def axes(draw):
    """The size, the taps, the stride, the dilation and the two pads."""
    taps, dilation = draw(st.integers(1, 4)), draw(st.integers(1, 2))
    pad = st.integers(0, (taps - 1) * dilation)
    return draw(st.integers(8, 11)), taps, draw(st.integers(1, 3)), dilation, draw(pad), draw(pad)


@settings(max_examples=60, deadline=None)
@given(st.lists(axes(), min_size=1, max_size=2), st.booleans())
def test_a_split_keeps_sixteen_bits_where_fp16_operands_keep_eleven(dimensions, biased):
    sizes, taps, strides, dilations, before, after = map(list, zip(*dimensions, strict=True))
    attributes = f"strides={strides}, dilations={dilations}, pads={before + after}"
    shape, result = (2, 16, *sizes), "[N,8,H,W]" if len(sizes) == 2 else "[N,8,W]"
    proto = conv(f"Conv<{attributes}>(x, w{', b' * biased})", shape, (8, 16, *taps), result)
    assert 1e-4 < error(proto, narrowed(proto, "c"), shape) < 5e-4
    assert error(proto, narrowed(proto, "c", "c"), shape) < 2.0**-15


def test_a_transposed_conv_keeps_its_attributes():
    expression = "ConvTranspose<strides=[2,2], pads=[1,0,1,0], output_padding=[1,0]>(x, w, b)"
    proto = conv(expression, shape := (1, 4, 5, 5), (4, 8, 3, 3))
    assert error(proto, narrowed(proto, "c", "c"), shape) < 2.0**-15


@pytest.mark.parametrize(
    ("expression", "channels", "kernel"),
    [
        ("Conv<group=2>(x, w)", 16, (8, 8, 3, 3)),
        ('Conv<auto_pad="SAME_UPPER">(x, w)', 16, (8, 16, 3, 3)),
        ("Conv<pads=[1,1,1,1]>(x, w)", 16, (8, 16, 1, 1)),
        ("Conv<strides=[2,2]>(x, w)", 16, (8, 16, 7, 7)),
        ("Conv<strides=[2,2]>(x, w)", 3, (8, 3, 3, 3)),
        ("Conv(x, x)", 16, (1, 1)),
        ("MatMul(x, w)", 8, (8, 8)),
    ],
)
def test_other_products_are_refused(expression, channels, kernel):
    proto = conv(expression, (8, channels, 8, 8), kernel)
    model = structure_of(proto).model
    assert not can_be_narrow(model, model.nodes["c"])
    with pytest.raises(precfix.InputError, match="Remove it from `narrow_products`"):
        narrowed(proto, "c")


@pytest.mark.parametrize(
    "plan",
    [
        Plan(narrow_products=("c",)),
        Plan(narrow_products=("absent",)),
        Plan("bf16", fp32_nodes=pins("c"), narrow_products=("c",)),
    ],
)
def test_the_conv_must_be_pinned_in_a_plan_for_fp16(plan):
    with pytest.raises(precfix.InputError, match="Remove it from `narrow_products`"):
        convert(structure_of(conv("Conv(x, w)", (1, 4, 5, 5), (8, 4, 1, 1))), plan)


def shortcut(second):
    text = f"""(float[2,16,7,7] x) => (float[2,8,4,4] y) {{
        [a] p = Conv<strides=[2,2]>(x, one, b)  h = MaxPool<kernel_shape=[4,4]>(x)
        [b] q = {second}  [join] y = Add(p, q) }}"""
    kernels = {"one": (8, 16, 1, 1), "three": (8, 16, 3, 3), "all": (8, 16, 4, 4)}
    return parse(text, b=BIAS, **{name: matrix(*shape) for name, shape in kernels.items()})


@pytest.mark.parametrize(
    ("second", "products", "sums"),
    [
        ("Conv(h, one, b)", 1, 0),
        ("Conv<pads=[1,1,1,1]>(h, three)", 2, 1),
        ("Conv(h, all)", 2, 0),
    ],
)
@pytest.mark.parametrize(("split", "limit"), [("ab", 2.0**-15), ("b", 5e-4)])
def test_two_convs_that_are_added_become_one_or_are_added_apart(
    second, products, sums, split, limit
):
    model = narrowed(proto := shortcut(second), "ab", split)
    ops = [node.op for node in model.nodes.values()]
    assert (ops.count("ConvTranspose"), ops.count("ReduceSum")) == (products, sums)
    assert error(proto, model, (2, 16, 7, 7)) < limit


def test_pointwise_convs_stay_two_where_one_is_broadcast():
    text = """(float[2,16,H,W] x) => (float[2,8,H,W] y) {
        [a] p = Conv(x, w)  h = GlobalAveragePool(x)  [b] q = Conv(h, w)  y = Add(p, q) }"""
    proto = parse(text, w=matrix(8, 16, 1, 1))
    assert error(proto, narrowed(proto, "ab", "ab"), (2, 16, 5, 6)) < 2.0**-15


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("sizes", [(7, 6), (3, 6)])
def test_convs_of_open_sizes_are_added_apart_and_may_still_broadcast(sizes, opset):
    """With three rows, the second Conv's result has one."""
    text = f"""(float[N,16,H,W] x) => (float[N,8,H,W] y) {{
        [a] p = Conv(x, one)  [b] q = Conv<pads=[{int(sizes[0] > 3)},1,{int(sizes[0] > 3)},1]>(x, w)
        y = Add(p, q) }}"""
    proto = parse(text, opset, one=matrix(8, 16, 1, 1), w=matrix(8, 16, 3, 3))
    model = narrowed(proto, "ab", "ab")
    assert "ReduceSum" in {node.op for node in model.nodes.values()}
    assert error(proto, model, (2, 16, *sizes)) < 2.0**-15


def residual(gain):
    """Its first Conv's result has a sine taken, so that its rounding is enlarged by `gain`."""
    blocks = "".join(
        f"""[down{i}] d{i} = Conv(t{i}, down) r{i} = Relu(d{i}) [up{i}] u{i} = Conv(r{i}, up)
        s{i} = Add(u{i}, t{i}) t{i + 1} = Relu(s{i}) """
        for i in range(10)
    )
    return Example(
        f"""(float[1,8,8,8] x) => (float[1,32,8,8] t10) {{
        [first] a = Conv(x, w)  t0 = Sin(a)  {blocks} }}""",
        zoo.normal(1, 8, 8, 8),
        {
            "w": matrix(32, 8, 1, 1, gain=gain),
            "down": matrix(8, 32, 1, 1),
            "up": matrix(32, 8, 1, 1, gain=0.2, seed=1),
        },
    )


def test_a_cnn_that_fails_in_fp32_gets_narrow_convs_and_few_splits(tmp_path, monkeypatch):
    Tf32Engines(tmp_path).install(monkeypatch)
    example = residual(gain=100)
    result = precfix.repair(example.model(), example.samples(), output=tmp_path / "out")
    assert result.passed and len(result.plan.narrow_products) == 21
    # The others are split only where that is free.
    assert set(result.plan.split_products) == {"first", *(f"up{i}" for i in range(10))}
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert report["plan"]["narrow_products"] == list(result.plan.narrow_products)
    again = precfix.apply(example.model(), tmp_path / "out/plan.yaml", output=tmp_path / "again")
    assert again.plan == result.plan
    assert again.files[0].read_bytes() == result.files[0].read_bytes()


def test_every_conv_stays_split_where_that_is_as_fast_as_plain_fp16(tmp_path, monkeypatch):
    Tf32Engines(tmp_path, milliseconds=lambda plan: 1.0).install(monkeypatch)
    example = residual(gain=100)
    result = precfix.repair(example.model(), example.samples(), output=tmp_path / "out")
    assert result.passed and result.builds == 3
    assert result.plan.split_products == result.plan.narrow_products != ()


def test_tf32_is_split_where_sixteen_bits_are_too_few(tmp_path, monkeypatch):
    Tf32Engines(tmp_path).install(monkeypatch)
    example = residual(gain=100)
    options = {"output": tmp_path / "out", "tolerance": 1e-3}
    result = precfix.repair(example.model(), example.samples(), **options)
    assert result.passed and "first" in result.plan.split_products
    assert result.plan.narrow_products == ()


@pytest.mark.parametrize("options", [{"keep_fp32": "up3"}, {"keep_fp16": "up3"}])
def test_a_conv_whose_type_the_user_chose_is_left_so(options, tmp_path, monkeypatch):
    FakeEngines(tmp_path, broken=lambda plan: 0.03 * (not plan.split_products)).install(monkeypatch)
    example = residual(gain=1)
    plan = precfix.repair(example.model(), example.samples(), output=tmp_path / "o", **options).plan
    assert len(plan.narrow_products) == 20 and "up3" not in plan.narrow_products
