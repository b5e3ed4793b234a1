"""Dynamic shapes: their spellings, the engine's profile, and samples at its corners."""

import numpy as np
import onnx
import pytest

from precfix.errors import InputError
from precfix.options import parse_option
from precfix.samples.read import gather
from precfix.samples.shapes import find_profile, timing_sample
from tests.loading import loaded, options
from tests.models import Example, emulated_error

TEXT = """(float[N,T] x, int64[N,T] mask) => (float[N,T] y) {
    m = Cast<to=1>(mask)  y = Mul(x, m) }"""
SUMMING = Example(
    "(float[N,T] x) => (float[N,1] y) { s = ReduceSum(x, last)  y = Sqrt(s) }",
    lambda rng: {"x": rng.uniform(50, 100, (2, 16))},
    {"last": [-1]},
)


def sample(*shape, mask=1):
    x = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    return {"x": x, "mask": np.broadcast_to(mask, shape)}


@pytest.fixture
def read(tmp_path):
    def call(text=TEXT, weights=None, **given):
        model, chosen = loaded(text, **weights or {}), options(**given)
        samples = gather(model, chosen, tmp_path)
        profile = find_profile(model, chosen, samples)
        return samples, {name: bounds.shapes for name, bounds in profile.items()}

    return call


@pytest.mark.parametrize(
    "written",
    [
        "input:0:1x3,b:2",
        "'input:0':1x3,'b':2",
        "input:0:[1,3] b:[2]",
        "input:0:[1, 3], b:[2]",
        "input:0:(1, 3) b:(2,)",
        ["input:0:1X3", "b: 2"],
        [{"input:0": "1x3"}, {"b": "2"}],
        {"input:0": ["1", "3"], "b": 2},
        {"input:0": (1, 3), "b": (2,)},
    ],
)
def test_spellings(written):
    assert parse_option("shapes", written)[1] == {"input:0": (1, 3), "b": (2,)}


@pytest.mark.parametrize(
    "written",
    [
        *("", "1x3", "a:", ":1x3", "a:-1x3", "a:1x3x", "a:1.5", "a:[1,,3]", "a:[1 3]", "a:1,3"),
        *("a:1,a:2", "a:99999999999", "a:Nx3,b:2", "a:[-1,3] b:[2]", {"a": "1xx3"}),
    ],
)
def test_an_invalid_shape_is_refused(written):
    with pytest.raises(InputError, match="--shapes cannot be"):
        parse_option("shapes", written)


def test_the_profile_and_its_corners_come_from_the_samples(read):
    samples, profile = read(inputs=[sample(1, 8), sample(4, 2), sample(4, 2)])
    assert profile["x"] == profile["mask"] == ((1, 2), (4, 2), (4, 8))
    assert [shapes["x"] for shapes in samples.shapes[3:]] == [(1, 2), (4, 8)]
    assert samples.derived == 2


def test_flags_add_derived_samples_and_carry_over_by_the_dimensions_name(read):
    flags = {"min_shapes": "x:1x1", "opt_shapes": "x:2x4", "max_shapes": "x:3x5"}
    samples, profile = read(inputs=[sample(2, 3)], **flags)
    assert profile["mask"] == ((1, 1), (2, 4), (3, 5))
    assert samples.labels[1:] == [
        f"derived from 0 at the {word} shape" for word in ("min", "max", "opt")
    ]
    assert samples.get(2)["x"].tolist() == [[0, 1, 2, 0, 1], [3, 4, 5, 3, 4], [0, 1, 2, 0, 1]]
    assert timing_sample(samples, options(**flags)) == 3


def test_nothing_is_derived_where_a_real_sample_has_the_shape(read):
    samples, _ = read(inputs=[sample(1, 2), sample(2, 4)], min_shapes="x:1x2", max_shapes="x:2x4")
    assert samples.derived == 0


@pytest.mark.parametrize(
    ("mask", "flags", "derived"),
    [
        ([0, 0, 1, 1], {"min_shapes": "x:1x2"}, [1, 1]),
        ([1, 1, 0, 0], {"min_shapes": "x:1x2"}, [1, 1]),
        ([0, 1, 2, 3], {"max_shapes": "x:1x6"}, [0, 1, 2, 3, 4, 5]),
    ],
)
def test_derived_masks_are_not_empty_and_positions_go_on(read, mask, flags, derived):
    samples, _ = read(inputs=[sample(1, 4, mask=mask)], **flags)
    assert samples.get(1)["mask"].tolist() == [derived]


def test_a_model_with_a_plugin_gets_derived_samples_too(read):
    text = "(float[N,T] x) => (float[N,T] y) { y = Squash(x) }"
    samples, _ = read(text, inputs=[np.ones((2, 3))], max_shapes="x:4x6")
    assert ([shapes["x"] for shapes in samples.shapes], samples.warnings) == ([(2, 3), (4, 6)], [])


def test_random_samples_reach_both_ends(read):
    samples, profile = read(min_shapes="x:1x2", opt_shapes="x:2x4", max_shapes="x:3x9")
    assert {shapes["mask"] for shapes in samples.shapes} == set(profile["mask"])
    assert profile["mask"] == ((1, 2), (2, 4), (3, 9))


def test_a_corner_that_cannot_run_is_an_error_only_if_a_flag_names_it(read):
    text = "(float[H,W] x) => (float[6] y) { y = Reshape(x, six) }"
    given = {"inputs": [np.ones((2, 3)), np.ones((3, 2))], "weights": {"six": [6]}}
    samples, _ = read(text, **given)
    assert (len(samples), len(samples.warnings)) == (2, 2)
    with pytest.raises(InputError, match="correct --max-shapes"):
        read(text, **given, max_shapes="x:3x3")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {},
            r"\[N, T\], so the size of axis 1, 'T', is unknown. Set it with --shapes x:1xSIZE",
        ),
        ({"shapes": "z:1x2"}, "the model's inputs are x, mask"),
        ({"shapes": "x:1x2x3"}, r"the model declares \[N, T\]"),
        ({"min_shapes": "x:4x4", "max_shapes": "x:2x2"}, "lies outside"),
        ({"inputs": [sample(1, 9)], "max_shapes": "x:1x8"}, "in sample 0 lies outside"),
    ],
)
def test_a_message_names_the_dimension_and_the_flag(read, given, message):
    with pytest.raises(InputError, match=message):
        read(**given)


def test_a_sum_that_overflows_only_at_the_largest_shape_is_repaired(repair, tmp_path):
    long = [{"x": np.full((4, 4096), 75, np.float32)}]
    for flags, is_accurate in (({}, False), ({"max_shapes": "x:4x4096"}, True)):
        assert repair(SUMMING, **flags).passed
        repaired = onnx.load(tmp_path / "out" / "model.onnx")
        assert (emulated_error(SUMMING.model(), repaired, long) < 1e-2) == is_accurate
    assert [d.dim_param for d in repaired.graph.input[0].type.tensor_type.shape.dim] == ["N", "T"]
