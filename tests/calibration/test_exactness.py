"""Repairs stay correct on inputs beyond the samples: large integers, steps, floors, sentinels."""

import numpy as np
import pytest

from tests import zoo
from tests.graphs import written
from tests.models import Example, as_stored, matrix
from tests.oracle import run, with_rounding


def both(example, result, **sample):
    """Return the first output of the original, and of the repaired model."""
    sample = {name: as_stored(values) for name, values in sample.items()}
    return [run(m, sample)[0] for m in (example.model(), with_rounding(written(result)))]


@pytest.mark.parametrize(
    ("result", "body"),
    [
        ("int64", "f = Cast<to=1>(ids)  k = Mul(f, two)  y = Cast<to=7>(k)"),
        ("float", "f = Cast<to=1>(ids)  y = Add(f, two)"),
        ("float", "f = Cast<to=1>(ids)  q = Div(f, three)  y = Floor(q)"),
        ("bool", "f = Cast<to=1>(ids)  y = Equal(f, wanted)"),
        ("float", "f = Cast<to=1>(ids)  y = Mod<fmod=1>(f, three)"),
    ],
)
def test_integers_stay_exact_beyond_the_range_of_the_samples(result, body, repair):
    example = Example(
        f"(int64[64] ids) => ({result}[64] y) {{ {body} }}",
        lambda rng: {"ids": rng.integers(0, 500, 64)},
        {"two": 2.0, "three": 3.0, "wanted": 5000.0},
    )
    np.testing.assert_array_equal(*both(example, repair(example), ids=np.arange(4970, 5034)))


@pytest.mark.parametrize(("places", "pinned"), [(2000, set()), (4096, {"cast", "add"})])
def test_an_index_needs_fp32_only_if_its_axis_is_long_enough(places, pinned, repair):
    example = Example(
        f"""(float[4,{places}] x) => (float[4,1] y) {{
        i = ArgMax<axis=1>(x)  [cast] f = Cast<to=1>(i)  [add] y = Add(f, one) }}""",
        lambda rng: {"x": np.arange(places) == rng.integers(0, 100, (4, 1)) * 1.0},
        {"one": 1.0},
    )
    samples = [{"x": np.float32(sample["x"])} for sample in example.samples()]
    assert repair(example, inputs=samples).plan.pinned == pinned


def test_positions_that_a_mask_counts_stay_in_fp16(repair):
    example = Example(
        """(int64[2,128] mask) => (int64[2,128] y) {
        m = Cast<to=1>(mask)  c = CumSum(m, axis)  y = Cast<to=7>(c) }""",
        lambda rng: {"mask": rng.integers(0, 2, (2, 128))},
        {"axis": np.int64(1)},
    )
    assert repair(example).plan.pinned == set()


def test_what_feeds_a_few_indices_is_exact_and_the_rest_is_not(repair):
    example = Example(
        """(float[2,16] x) => (float[2,16] y) {
        [project] s = MatMul(x, u)  [squash] t = Sigmoid(s)  [stretch] k = Mul(t, rows)
        [index] i = Cast<to=7>(k)  g = Gather(table, i)  h = MatMul(x, w)  y = Add(h, g) }""",
        zoo.normal(2, 16),
        {
            "u": np.linspace(-1, 1, 16) / 3,
            "rows": 63.0,
            "table": matrix(64, 16),
            "w": matrix(16, 16),
        },
    )
    result = repair(example)
    assert result.plan.pinned == {"project", "squash", "stretch", "index"}
    assert [(f.node, f.cause) for f in result.diagnosis.faults] == [("project", "exactness")]


def test_an_image_that_is_rounded_to_bytes_is_left_to_the_check(repair):
    example = Example(
        "(float[1,3,64,64] x) => (uint8[1,3,64,64] y) { c = Conv(x, w)  y = Cast<to=2>(c) }",
        zoo.pixels(1, 3, 64, 64),
        {"w": np.full((3, 3, 1, 1), 0.3)},
    )
    assert repair(example, check="abs:8").plan.pinned == set()


@pytest.mark.parametrize("guard", ["Max(mel, floor)", "Add(mel, floor)", "Clip(mel, floor)"])
@pytest.mark.parametrize("level", [0, 1e-4])
def test_a_floor_under_a_log_keeps_its_value_and_so_does_all_above_it(guard, level, repair):
    example = Example(
        f"""(float[8,16] x) => (float[8,8] y) {{
        p = Mul(x, x)  mel = MatMul(p, bank)  f = {guard}  y = Log(f) }}""",
        zoo.normal(8, 16),
        {"bank": np.abs(matrix(16, 8)), "floor": 1e-10},
    )
    result = repair(example)
    assert result.plan.constants == ()
    quiet = example.samples(1)[0]["x"] * level
    np.testing.assert_allclose(*both(example, result, x=quiet), rtol=1e-2)


def test_a_scale_before_a_log_spares_the_small_values(repair):
    example = Example(
        "(float[64] x) => (float[64] y) { p = Mul(x, x)  s = Add(p, one)  y = Log(s) }",
        lambda rng: {"x": rng.uniform(1e5, 1e6, 64)},
        {"one": 1.0},
    )
    small = np.linspace(0.5, 3, 64)
    np.testing.assert_allclose(*both(example, repair(example), x=small), rtol=1e-2)


@pytest.mark.parametrize(
    "head",
    [
        "p = Softmax(x)  y = Log(p)",
        "p = Softmax(x)  f = Max(p, floor)  y = Log(f)",
        "p = Sigmoid(x)  q = Sub(one, p)  f = Max(q, floor)  y = Log(f)",
    ],
)
def test_the_log_of_a_probability_is_right_for_confident_inputs(head, repair):
    example = Example(
        f"(float[4,16] x) => (float[4,16] y) {{ {head} }}",
        zoo.normal(4, 16),
        {"floor": 1e-15, "one": 1.0},
    )
    confident = np.tile(np.linspace(-14, 12, 16), (4, 1))
    found = both(example, repair(example, strategies="scale,constants,pin"), x=confident)
    np.testing.assert_allclose(*found, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("numerator", ["one", "z"])
def test_an_epsilon_that_determines_the_result_is_not_raised(numerator, repair):
    example = Example(
        "(float[32] x, float[32] z) => (float[32] y) "
        f"{{ s = Add(x, eps)  y = Div({numerator}, s) }}",
        lambda rng: {"x": rng.uniform(1, 2, 32), "z": rng.uniform(1, 2, 32)},
        {"eps": 1e-9, "one": 1.0},
    )
    found = both(example, repair(example), x=np.zeros(32), z=np.ones(32))
    np.testing.assert_allclose(*found, rtol=1e-2)


@pytest.mark.parametrize("far", [1e9, -9999.0])
@pytest.mark.parametrize("last", ["ReduceMin<axes=[1]>(m)", "ReduceMax<axes=[1]>(m)"])
def test_a_sentinel_reaches_the_output_unchanged(far, last, repair):
    example = Example(
        f"""(float[4,16] x, bool[4,16] valid) => (float[4,1] y) {{
        d = Abs(x)  m = Where(valid, d, far)  y = {last} }}""",
        lambda rng: {"x": rng.normal(size=(4, 16)), "valid": np.ones((4, 16), bool)},
        {"far": far},
    )
    _, found = both(example, repair(example), x=np.ones((4, 16)), valid=np.zeros((4, 16), bool))
    assert (found == np.float32(far)).all()


def test_a_mask_on_the_logits_arrives_although_no_sample_hides_anything(repair):
    example = Example(
        """(float[4,16] x, int64[4,16] keep) => (float[4,16] y) {
        k = Cast<to=1>(keep)  drop = Sub(one, k)  bias = Mul(drop, far)  y = Add(x, bias) }""",
        lambda rng: {"x": rng.normal(size=(4, 16)), "keep": np.ones((4, 16), np.int64)},
        {"one": 1.0, "far": -1e9},
    )
    keep = np.eye(4, 16, dtype=np.int64)
    np.testing.assert_allclose(*both(example, repair(example), x=np.ones((4, 16)), keep=keep))


def test_keeping_such_a_node_in_fp16_is_allowed_with_a_warning(repair):
    calm = [sample | {"at": sample["at"] % 5} for sample in zoo.ANGLES.samples()]
    result = repair(zoo.ANGLES, inputs=calm, keep_fp16="Sin")
    assert result.passed and "keep 'sin' out of FP32" in result.warnings[0]
