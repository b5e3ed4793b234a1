"""The bound on the next input's error, what counts as evidence for it, and what is held out."""

import numpy as np
import pytest

import precfix
from benchmarks.coverage import measure
from benchmarks.small_models import KINDS
from precfix.checks.comparison import Comparison, Criteria, Expected
from precfix.checks.criteria import Checks
from precfix.checks.risk import assess
from precfix.output.report.summary import summary
from precfix.results import SampleError
from tests import zoo
from tests.checks.test_rules import TWO_HEADS, judged
from tests.graphs import written
from tests.loading import loaded, options
from tests.models import Example, emulated_error, matrix


def risk(ratios, noise=0.0):
    return assess(SampleError(i, i, ratio, noise) for i, ratio in enumerate(ratios))


def bound(ratios, **more):
    return risk(ratios, **more).bound


@pytest.mark.parametrize("count", [6, 48])
@pytest.mark.parametrize("spread", [0.05, 0.3, 0.8])
def test_about_one_new_ratio_in_a_hundred_is_beyond_the_bound(count, spread):
    draws = np.exp(np.random.default_rng(0).normal(0, spread, (300, count + 100)))
    assert np.mean([row[count:] > bound(row[:count]) for row in draws]) < 0.0125


def test_few_or_widely_varying_samples_demand_more_margin():
    steady, varying = [0.45, 0.5, 0.55], [0.2, 0.5, 0.55]
    assert bound([0.5]) > bound(steady) > bound(steady * 20) > 0.55
    assert bound(varying) > bound(steady)
    assert bound(steady, noise=0.9) > bound(steady)


@pytest.mark.parametrize("seed", range(5))
def test_the_failure_rate_is_one_in_a_hundred_where_the_bound_meets_the_limit(seed):
    ratios = np.exp(np.random.default_rng(seed).normal(0, 0.3, 8))
    assert risk(ratios / bound(ratios)).rate == pytest.approx(0.01)


def test_a_rule_over_all_samples_does_not_hide_how_much_they_vary():
    rng, comparison = np.random.default_rng(0), Comparison(Criteria(0.01))
    ratios = [0.05, 0.6, 0.1, 0.3, 0.04, 0.2]
    for index, ratio in enumerate(ratios):
        want = rng.choice([-1.0, 1.0], (256, 256))
        got = want + 0.25 * ratio * (np.arange(want.size) == 0).reshape(want.shape)
        comparison.add(str(index), Expected({"y": want}), {"y": got})
    found = comparison.result()
    assert found.passed and found.rule.startswith("maximum elementwise error")
    assert found.bound == pytest.approx(bound(ratios), rel=1e-3)


def close(expected, actual):
    return bool(np.abs(actual - expected).max() < 0.05)


def mean_error(expected, actual):
    return 1 - max(np.abs(expected[s]["y"] - actual[s]["y"]).mean() for s in actual)


@pytest.mark.parametrize(
    "given",
    [
        {"check": "l2:0.02"},
        {"check": "abs:0.05"},
        {"check": "cosine:0.9995"},
        {"check": "top1"},
        {"check": close},
        {"check": "ignore", "metric": mean_error},
    ],
    ids=lambda given: str(given["check"])[:16],
)
def test_every_kind_of_check_reports_an_error_to_tolerance_ratio(given):
    rng = np.random.default_rng(0)
    wanted, noise = np.float32(rng.normal(size=(2, 8, 200, 10)))
    checks = Checks(loaded(TWO_HEADS), options(**given))
    found = [
        judged(zip(wanted, wanted + size * noise, strict=True), checks.comparison())
        for size in 0.002 * 1.2 ** np.arange(30)
    ]
    passing = [each for each in found if each.passed]
    assert passing[0].holds and not passing[-1].holds and not found[-1].passed
    assert passing[0].ratio < passing[-1].ratio / 2 and 0.7 < passing[-1].ratio <= 1


def test_one_sample_far_larger_than_the_others_sets_the_scales(repair):
    samples = [
        {"x": s["x"] / (1 if i == 7 else 500)} for i, s in enumerate(zoo.CONV_OVERFLOW.samples())
    ]
    result = repair(zoo.CONV_OVERFLOW, inputs=samples)
    assert emulated_error(zoo.CONV_OVERFLOW.model(), written(result), samples) < 1e-2


PICTURES = Example(
    "(float[1,16,8,8] x) => (float[1,16,6,6] y) { [conv] y = Conv(x, w) }",
    zoo.normal(1, 16, 8, 8),
    {"w": matrix(16, 16, 3, 3)},
)


def test_held_out_samples_shape_no_int8_range_or_weight(repair):
    samples = PICTURES.samples()
    dimmer = [{"x": s["x"] * (0.9 if i % 2 else 1)} for i, s in enumerate(samples)]
    first, second = (repair(PICTURES, inputs=given, target="int8") for given in (samples, dimmer))
    assert first.plan.int8 and first.plan == second.plan
    assert (second.verification.held_out, second.verification.evidence.samples) == (4, 8)


def test_a_range_that_only_its_own_sample_fits_is_not_trusted(repair):
    """The plan's ranges come from the bright sample too, so it passes every sample."""
    samples = [{"x": s["x"] * (1 if i else 2.5)} for i, s in enumerate(PICTURES.samples())]
    result = repair(PICTURES, inputs=samples, target="int8", tolerance=0.1)
    assert result.int8.all_int8.passed and not result.int8.all_int8.holds
    assert result.verification.verdict == "passed" and not result.plan.int8


def test_apply_takes_no_fitted_sample_as_evidence(repair, tmp_path):
    samples, given = PICTURES.samples(), {"backend": "emulator", "no_engine": True}
    plan = repair(PICTURES, target="int8").files[0].with_name("plan.yaml")
    fitted, whole, new = (
        precfix.apply(PICTURES.model(), plan, inputs, output=tmp_path / "again", **given)
        for inputs in (samples[::2], samples, PICTURES.samples(seed=5))
    )
    assert fitted.verification.verdict == "unproven"
    assert "fitted to every sample" in dict(summary(fitted))["Evidence"]
    assert whole.verification.verdict == new.verification.verdict == "passed"
    assert (whole.verification.held_out, new.verification.held_out) == (4, 0)


def test_frames_of_one_clip_count_once(repair):
    rng, scenes = np.random.default_rng(0), PICTURES.samples(2)
    frames = [{"x": s["x"] + np.float32(rng.normal(0, 0.05, (1, 16, 8, 8)))} for s in scenes * 4]
    result = repair(PICTURES, inputs=frames)
    assert result.verification.evidence.samples == 2 and "6 of the samples" in result.warnings[0]
    one_scene = repair(PICTURES, inputs=frames[::2], target="int8")
    assert not one_scene.plan.int8 and "count as one" in one_scene.int8.dropped


def test_inputs_that_share_only_each_channels_mean_are_distinct(repair):
    means = np.arange(16, dtype=np.float32).reshape(16, 1, 1) * 10
    example = Example(
        "(float[1,16,16,16] x) => (float[1,16,16,16] y) { y = Relu(x) }",
        lambda rng: {"x": means + rng.normal(size=(1, 16, 16, 16))},
    )
    assert repair(example).verification.evidence.samples == 8


def test_copies_count_once(repair):
    two = zoo.CONV_OVERFLOW.samples(2)
    once, often = (repair(zoo.CONV_OVERFLOW, inputs=given) for given in (two, two * 8))
    assert often.verification.evidence == once.verification.evidence
    assert often.verification.held_out == 0 and "14 of the samples are copies" in often.warnings[0]


def test_zeros_prove_nothing_and_leave_the_usual_ranges_covered(repair):
    result = repair(zoo.CONV_OVERFLOW, inputs=[{"x": np.zeros((1, 3, 12, 12), np.float32)}])
    assert "only on all-zero inputs" in dict(summary(result))["Verdict"]
    assert result.verification.verdict == "unproven" and result.verification.evidence is None
    pictures = zoo.CONV_OVERFLOW.samples()
    assert emulated_error(zoo.CONV_OVERFLOW.model(), written(result), pictures) < 1e-2


@pytest.mark.parametrize(("ids", "counted"), [(np.ones, 0), (np.arange, 1)])
def test_zeros_beside_a_mask_are_blank_but_not_beside_tokens(ids, counted, repair):
    example = Example(
        "(float[4,8] x, int64[4] ids) => (float[4,8] y) { e = Gather(table, ids)  y = Add(x, e) }",
        lambda rng: {"x": np.zeros((4, 8)), "ids": ids(4, dtype=np.int64)},
        {"table": matrix(4, 8)},
    )
    assert bool(repair(example).verification.evidence) == counted


def test_accepted_plans_pass_on_new_inputs_without_keeping_everything_in_fp32():
    """The quick version of benchmarks/coverage.py."""
    runs = [measure(kind, seed, 8) for kind in KINDS for seed in (0, 1)]
    # Only FP32 as trtexec builds it is delivered without the margin.
    assert all(run.verdict == "passed" or run.fp32_nodes == 1 for run in runs)
    runs = [run for run in runs if run.verdict == "passed"]
    assert len(runs) >= 12
    assert np.mean([run.failed / run.tried for run in runs]) <= 0.01
    assert max(run.failed / run.tried for run in runs) <= 0.05
    assert np.mean([run.failed_with_scales / run.tried for run in runs]) > 0.1
    assert np.mean([run.fp32_work for run in runs]) < 0.65


def test_a_few_saturated_samples_do_not_prove_a_single_score(repair):
    example = Example(
        "(float[1,32] x) => (float[1,1] y) { h = MatMul(x, w)  y = Sigmoid(h) }",
        zoo.normal(1, 32),
        {"w": 4 * np.ones((32, 1))},
    )
    tight = {"tolerance": 2e-3, "strategies": "scale"}
    sure = [{"x": each["x"] - each["x"].mean() + 0.11} for each in example.samples(2)]
    result = repair(example, inputs=sure, **tight)
    assert result.verification.accuracy.holds and result.verification.verdict == "unproven"
    assert "so few values" in dict(summary(result))["Verdict"]
    assert emulated_error(example.model(), written(result), example.samples(32)) > 2e-3


def test_a_thin_margin_is_widened_where_scales_cost_no_latency(repair):
    example = Example(
        "(float[16,32] x) => (float[16,32] y) { h = MatMul(x, w)  y = MatMul(h, v) }",
        zoo.normal(16, 32),
        {"w": matrix(32, 32, gain=2e-5), "v": matrix(32, 32, gain=1e3, seed=1)},
    )
    result = repair(example)
    assert 0.5 < result.diagnosis.plain.bound <= 1 and not result.plan.rescales
    assert emulated_error(example.model(), written(result), example.samples(20, seed=5)) < 1e-3
