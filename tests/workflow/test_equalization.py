"""Repairs for INT8 of models whose channels are uneven behind an activation."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import precfix
from tests import zoo
from tests.doubles import FAKE_GPU, FakeEngines
from tests.graphs import operators
from tests.models import Example, matrix
from tests.workflow.test_int8 import passes_on_new_inputs

WIDTH = 64
SHAPE = (1, WIDTH, 12, 12)
OUTLIERS = np.where(np.arange(WIDTH) % 32, 1.0, 64.0)
ACTIVATIONS = {
    "SiLU": "g = Sigmoid(a)  b = Mul(a, g)",
    "HardSwish": "b = HardSwish(a)",
    "ReLU6": "b = Clip(a, zero, six)",
}
SMOOTHED = "g = Sigmoid(a)  s = Mul(a, g)  [smooth] b = Mul(s, inverse)"


def two_layers(activation, made, read=None, draw=None):
    """`first` makes channels of the sizes `made`, and `second` expects those of `read`."""
    read = made if read is None else read
    return Example(
        f"""(float{list(SHAPE)} x) => (float{list(SHAPE)} y) {{
        [first] a = Conv<pads=[1,1,1,1]>(x, u)  {activation}
        [second] y = Conv<pads=[1,1,1,1]>(b, v) }}""",
        draw or zoo.normal(*SHAPE),
        {
            "u": matrix(WIDTH, WIDTH, 3, 3) * made[:, None, None, None],
            "v": matrix(WIDTH, WIDTH, 3, 3, seed=1) / read[:, None, None],
            "inverse": 1 / made[:, None, None],
            "zero": 0.0,
            "six": 6.0,
        },
    )


def uneven(name):
    """Behind ReLU6, the large channels reach its bound."""
    return two_layers(ACTIVATIONS[name], OUTLIERS / (32 if name == "ReLU6" else 1))


def written(folder):
    return onnx.load(folder / "model.onnx")


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_uneven_channels_behind_an_activation_reach_int8(name, repair, tmp_path):
    example = uneven(name)
    assert "second" not in repair(example, target="int8", strategies="scale,round").plan.int8
    result = repair(example, target="int8")
    assert result.verification.verdict == "passed" and result.int8.share == 1
    assert passes_on_new_inputs(example, tmp_path / "out")


def test_the_quantizer_after_a_relu6_replaces_its_bounds(repair, tmp_path):
    assert repair(uneven("ReLU6"), target="int8").plan.channel_exponents
    assert not {"Min", "Clip"}.intersection(operators(written(tmp_path / "out")))


@pytest.mark.parametrize("name", ["SiLU", "ReLU6"])
def test_the_plan_gives_the_same_model_with_no_samples(name, repair, tmp_path):
    example, out = uneven(name), tmp_path / "out"
    assert repair(example, target="int8").plan.channel_exponents
    precfix.apply(example.model(), out / "plan.yaml", output=tmp_path / "again", no_engine=True)
    assert written(tmp_path / "again").graph == written(out).graph


@pytest.mark.parametrize(
    ("sizes", "tolerance", "share"),
    [(OUTLIERS**0.25, 0.1, 1), (OUTLIERS, 2e-3, 0)],
    ids=["every layer passes without it", "no layer passes with it"],
)
def test_no_node_is_added_unless_more_layers_reach_int8(sizes, tolerance, share, repair):
    result = repair(two_layers(ACTIVATIONS["SiLU"], sizes), target="int8", tolerance=tolerance)
    assert result.passed and result.int8.share == share and not result.plan.channel_exponents


@pytest.mark.parametrize(("in_int8", "keeps_int8"), [(0.9, True), (1.1, False)])
def test_int8_has_to_beat_fp16_without_the_added_nodes(
    in_int8, keeps_int8, repair, monkeypatch, tmp_path
):
    def milliseconds(plan):
        return in_int8 if plan.int8 else 2.0 if plan.pinned else 1.2 if plan.rewrites else 1.0

    example, rtx = uneven("SiLU"), replace(FAKE_GPU, module="tensorrt_rtx")
    FakeEngines(tmp_path, milliseconds=milliseconds).install(monkeypatch, rtx)
    result = repair(example, target="int8", backend="tensorrt", no_engine=False)
    assert result.verification.proven and passes_on_new_inputs(example, tmp_path / "out")
    assert result.verification.latency.median_ms == min(in_int8, 1.0)
    assert bool(result.plan.int8) == bool(result.plan.channel_exponents) == keeps_int8
    assert keeps_int8 or "no faster than FP16" in result.int8.dropped


def test_an_activation_that_the_user_has_named_keeps_its_form(repair):
    example = two_layers("[named] b = Clip(a, zero, six)", OUTLIERS / 32)
    assert not repair(example, target="int8", keep_fp16="named").plan.channel_exponents


@pytest.mark.parametrize("target", ["int8", "dla-int8"])
def test_a_users_own_smoothing_stays(target, repair, tmp_path):
    # DLA lacks Neg, so the model is folded as a part of its legalization.
    activation = SMOOTHED.replace("s = Mul(a, g)", "n = Mul(a, g)  s = Neg(n)")
    result = repair(two_layers(activation, OUTLIERS, np.ones(WIDTH)), target=target)
    assert "smooth" in {node.name for node in written(tmp_path / "out").graph.node}
    assert result.passed and "second" in result.plan.int8


@pytest.mark.parametrize("activation", ["b = Relu(o)", "g = Sigmoid(o)  b = Mul(o, g)"])
def test_a_concat_of_unlike_scales_reaches_int8(activation, repair, tmp_path):
    example = Example(
        f"""(float{list(SHAPE)} x) => (float{list(SHAPE)} y) {{
        a = Conv(x, u)  o = Conv(x, large)  {activation}  c = Concat<axis=1>(a, b)
        [last] y = Conv<pads=[1,1,1,1]>(c, v) }}""",
        zoo.normal(*SHAPE),
        {
            "u": matrix(WIDTH, WIDTH, 1, 1),
            "large": matrix(WIDTH, WIDTH, 1, 1, gain=500, seed=1),
            "v": matrix(WIDTH, 2 * WIDTH, 3, 3) / np.repeat([1, 500], WIDTH)[:, None, None],
        },
    )
    assert "last" in repair(example, target="int8").plan.int8 and passes_on_new_inputs(
        example, tmp_path / "out"
    )


def test_on_dla_an_added_node_stays_there(repair):
    result = repair(uneven("ReLU6"), target="dla-int8")
    assert result.passed and result.plan.channel_exponents and "second" in result.plan.int8
    assert result.dla.share == 1
