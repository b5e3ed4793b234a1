"""Plans: written, edited by hand, and applied."""

from pathlib import Path

import onnx
import pytest

import precfix
from precfix.storage.plan_file import read_plan
from tests import zoo
from tests.models import Example


@pytest.fixture
def apply(tmp_path):
    def call(example, plan=tmp_path / "out/plan.yaml", **options):
        given = {"output": tmp_path / "again", "backend": "emulator", "no_engine": True} | options
        return precfix.apply(example.model(), plan, **given)

    return call


def edit(tmp_path, old, new):
    path = tmp_path / "out/plan.yaml"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    "name", ["CONV_SILU", "TWO_MASKS", "ANGLES", "LOG_SUM_EXP", "AREAS", "HEALTHY"]
)
def test_apply_rebuilds_the_same_model(name, repair, apply):
    example = getattr(zoo, name)
    result = repair(example)
    again = apply(example)
    assert (again.plan, again.shapes) == (result.plan, result.shapes)
    assert again.files[0].read_bytes() == result.files[0].read_bytes()
    assert again.verification.verdict == "unchecked"


def test_a_plan_of_format_1_opens_whole():
    stored = read_plan(Path(__file__).parents[1] / "data/release-0.1.0/plan-edited.yaml")
    plan = stored.plan
    assert (plan.target, plan.io_dtype, plan.rewrites) == ("dla", "fp16", ("stable-forms",))
    assert [(p.name, p.reason) for p in plan.fp32_nodes] == [("1e3", "rounding"), ("no", "user")]
    assert [(p.dtype, p.device) for p in plan.layers] == [("fp16", "gpu"), *[("fp32", "gpu")] * 2]
    assert [(p.name, p.reason) for p in plan.gpu_nodes] == [("/conv", "wrong on DLA")]
    assert plan.exponents == {"a": 3, "b": 3, "c": -2}
    assert [(r.node, r.input, r.exponent) for r in plan.rescales] == [("area", 1, 4)]
    assert [(c.node, c.input, c.reason, c.value) for c in plan.constants] == [
        ("pad", 1, "mask", 32768)
    ]
    assert stored.shapes == {"min": {"x": (1, 8)}, "opt": {"x": (4, 8)}, "max": {"x": (9, 8)}}


def test_narrow_products_of_format_1_become_fp32_layers(repair, apply, tmp_path):
    stored = repair(zoo.CONV_OVERFLOW)
    (tmp_path / "old.yaml").write_text(
        f"""format: 1
model: {{sha256: {stored.model_sha256}}}
target: fp16
fp32_nodes:
- {{name: stem, reason: rounding}}
- {{name: hot, reason: rounding}}
split_products: [stem]
narrow_products: [stem, hot]
gpu_nodes: []
scales:
- {{exponent: 8, reason: overflow, tensors: [c, d, p, f]}}
"""
    )
    result = apply(zoo.CONV_OVERFLOW, tmp_path / "old.yaml", inputs=zoo.CONV_OVERFLOW.samples())
    assert result.verification.verdict == "passed"
    assert [(x.name, x.dtype, x.reason) for x in result.plan.layers] == [
        (name, "fp32", "rounding") for name in ("stem", "hot")
    ]
    assert read_plan(tmp_path / "again/plan.yaml").plan == result.plan
    assert "format: 2" in (tmp_path / "again/plan.yaml").read_text()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("fp32_nodes: []", "fp32_nodes: [head]"),
        ("layers: []", "layers: [{dtype: fp32, nodes: [head]}]"),
    ],
)
def test_an_edited_plan_is_applied_and_checked_and_left_as_it_is(old, new, repair, apply, tmp_path):
    repair(zoo.CONV_OVERFLOW)
    edit(tmp_path, old, f"{new}  # for safety")
    result = apply(zoo.CONV_OVERFLOW, inputs=zoo.CONV_OVERFLOW.samples(), output=tmp_path / "out")
    assert result.verification.verdict == "passed"
    types = {w.name: w.data_type for w in onnx.load(result.files[0]).graph.initializer}
    assert (types["w3"], types["w2"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    assert "# for safety" in (tmp_path / "out/plan.yaml").read_text()


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("format: 2", "format: 3", "has format 3.*Upgrade"),
        ("layers: []", "layers: [{dtype: int4, nodes: [head]}]", "`dtype` cannot be 'int4'"),
        ("layers: []", "layers: [{device: dla, nodes: [head]}]", "`device` cannot be 'dla'"),
        ("layers: []", "layers: [{dtype: fp32, nodes: [head, head]}]", "listed twice"),
        ("fp32_nodes: []", "fp32_node: []", r"line \d+: .*Did you mean 'fp32_nodes'"),
        ("fp32_nodes: []", "fp32_nodes: [nobody]", "'nobody', which the model lacks"),
        ("tensors: [", "tensors: [x, ", "scales 'x'"),
        ("- exponent: ", "- exponent: 0.", r"line \d+: `exponent` cannot be"),
        ("scales:", "rewrites: [magic]\nscales:", "the rewrite 'magic'"),
    ],
)
def test_a_mistake_in_a_plan_is_named(old, new, expected, repair, apply, tmp_path):
    repair(zoo.CONV_OVERFLOW)
    edit(tmp_path, old, new)
    with pytest.raises(precfix.InputError, match=expected):
        apply(zoo.CONV_OVERFLOW)


def retrained(example, factor):
    return Example(
        example.text, example.draw, example.weights | {"w2": example.weights["w2"] * factor}
    )


def test_a_plan_refuses_another_model_unless_only_the_weights_changed(repair, apply):
    example = zoo.CONV_OVERFLOW
    repair(example)
    with pytest.raises(precfix.InputError, match="made for another model"):
        apply(zoo.CONV_SILU, new_weights=True, inputs=example.samples())
    with pytest.raises(precfix.InputError, match="add --new-weights"):
        apply(retrained(example, 1.1))
    with pytest.raises(precfix.InputError, match="must be verified again"):
        apply(retrained(example, 1.1), new_weights=True)
    again = {"new_weights": True, "inputs": example.samples()}
    assert apply(retrained(example, 1.1), **again).verification.verdict == "passed"
    assert "too little headroom" in apply(retrained(example, 12), **again).warnings[0]
    assert apply(retrained(example, 100), **again).verification.verdict == "failed"
