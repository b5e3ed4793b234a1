"""Outlier rows, which amplify rounding error too rarely to show in the samples' errors."""

import re

import numpy as np
import onnx
import pytest

import precfix
from benchmarks.small_models import SmallModel, tokens
from precfix.checks.comparison import Comparison, Criteria, Expected
from precfix.output.report.summary import summary
from tests.oracle import error_of, fp32_nodes, runner, with_rounding

ROWS, TOLERANCE = np.arange(1024), 0.005


def with_row_errors(draw, rng):
    """Eight samples, whose rows have the relative errors that `draw` gives them."""
    comparison = Comparison(Criteria(0.01))
    for index in range(8):
        want = rng.choice([-1.0, 1.0], (len(ROWS), 8))
        got = want + draw(rng, index)[:, None] * rng.choice([-1.0, 1.0], want.shape)
        comparison.add(str(index), Expected({"y": want}), {"y": got})
    return comparison.result()


def one_row(rng, error, usual=0.002):
    return np.where(rng.integers(len(ROWS)) == ROWS, error, usual)


@pytest.mark.parametrize(
    ("draw", "output"),
    [
        (lambda rng, index: one_row(rng, 0.05 if index < 2 else 0.002), "y"),
        (lambda rng, index: one_row(rng, 0.05), None),
        (lambda rng, index: np.where(ROWS % 128 == 0, 0.04, 0.002), None),
        (lambda rng, index: one_row(rng, 0.005 if index < 2 else 0.0002, 0.0002), None),
        (lambda rng, index: 0.003 * rng.lognormal(0, 0.5, len(ROWS)), None),
    ],
    ids=["rare", "in every sample", "in fixed places", "far below the limit", "widely varying"],
)
def test_only_outlier_rows_are_extrapolated_beyond_the_limit(draw, output):
    found = [with_row_errors(draw, np.random.default_rng(seed)) for seed in range(5)]
    assert all(each.passed and each.holds == (not output) for each in found)
    assert {each.outlier_rows for each in found} == {output}


class Case:
    def __init__(self, folder, made, rng):
        self.model, self.folder = made.proto(), folder
        self.samples, self.new = made.samples(rng, 8), made.samples(rng, 300)

    def repair(self, copies=1, **options):
        given = {"backend": "emulator", "no_engine": True, "tolerance": TOLERANCE} | options
        return precfix.repair(self.model, self.samples * copies, output=self.folder, **given)

    def failing(self, result, tolerance=TOLERANCE):
        exact, rounded = runner(self.model), runner(with_rounding(onnx.load(result.files[0])))
        return np.mean([error_of(exact(each), rounded(each)) > tolerance for each in self.new])


@pytest.fixture
def case(tmp_path):
    rng = np.random.default_rng(2)
    return Case(tmp_path / "out", tokens(rng), rng)


@pytest.mark.parametrize("copies", [1, 2])
def test_the_layer_that_amplifies_outlier_rows_is_kept_in_fp32_and_no_other(case, copies):
    result = case.repair(copies)
    wide = {node.op_type for node in fp32_nodes(onnx.load(result.files[0]))} - {"Cast"}
    assert result.verification.verdict == "passed" and not case.failing(result)
    assert wide == {"LayerNormalization"}


def test_the_tolerance_that_the_warning_names_needs_no_fp32_and_passes_with_margin(case):
    (said,) = (text for text in case.repair().warnings if "outlier rows" in text)
    looser = TOLERANCE * float(re.search(r"about (\S+) times", said)[1])
    result = case.repair(tolerance=looser)
    assert result.verification.verdict == "passed" and not result.plan.fp32_nodes
    assert case.failing(result, looser) <= 0.01


def test_a_plan_that_leaves_outlier_rows_unfixed_is_unproven(case):
    result = case.repair(strategies="scale,round")
    assert result.verification.accuracy.passed and case.failing(result) > 0.01
    assert result.verification.verdict == "unproven"
    assert "over 1 in 100 new inputs may fail" in dict(summary(result))["Evidence"]


def test_a_spent_budget_gives_no_pass_that_outlier_rows_break(case):
    result = case.repair(time_budget=1e-6)
    assert result.verification.verdict == "unproven" or not case.failing(result)


def faint_rows(rng):
    return np.minimum(1, rng.uniform(0.001, 200, (2048, 1))) * rng.normal(size=(2048, 8))


def test_outlier_rows_that_underflow_get_scales_and_no_fp32(tmp_path):
    text = """(float[2048,8] x) => (float[2048,8] y) { a = MatMul(x, u)  h = MatMul(a, w)
        g = MatMul(h, v)  y = LayerNormalization<epsilon=0.0>(g, gain) }"""
    weights = {name: np.eye(8) * gain for name, gain in {"u": 1e-2, "w": 3e-3, "v": 1e3}.items()}
    made = SmallModel(text, weights | {"gain": np.ones(8)}, faint_rows)
    case = Case(tmp_path / "out", made, np.random.default_rng(0))
    result = case.repair(tolerance=0.02)
    assert result.verification.verdict == "passed" and not result.plan.fp32_nodes
    assert result.plan.exponents and not result.warnings
    assert case.failing(result, 0.02) <= 0.01
