"""Outputs that may legitimately differ: near-ties, rows selected by value, and randomness."""

import numpy as np
import pytest

from precfix.calibration.run import Calibration
from precfix.calibration.special_constants import SpecialConstants
from precfix.checks.criteria import Checks
from precfix.checks.reference import Reference
from precfix.model.precision.structure import Structure
from precfix.model.runtime.session import CpuSession
from precfix.progress import silent
from precfix.samples.read import gather
from precfix.samples.split import split_samples
from precfix.targets.formats import FP16
from tests.loading import loaded, options
from tests.models import Example, matrix

ARGMAX = "(float[1,6] x) => (int64[1] y) { y = ArgMax<axis=1, keepdims=0>(x) }"
TOP = """(float[B,N] s, float[B,N,4] b) => (float[B,K] scores, float[B,K,4] boxes) {
    scores, i = TopK(s, k)  c = Unsqueeze(i, last)  boxes = GatherND<batch_dims=1>(b, c) }"""
NMS = """(float[1,N,4] b, float[1,1,N] s) => (float[M,4] boxes, float[M] scores, int64[1] count) {
    kept = NonMaxSuppression(b, s, most, overlap, least)  i = Gather<axis=1>(kept, two)
    all = Reshape(b, by_four)  boxes = Gather(all, i)  flat = Reshape(s, last)
    scores = Gather(flat, i)  count = Shape(i) }"""
NMS_WEIGHTS = {"most": [99], "overlap": [0.5], "least": [0.3], "two": 2, "by_four": [-1, 4]}
NONZERO = "(float[H,W] x) => (int64[2,M] y) { over = Greater(x, half)  y = NonZero(over) }"
NOISY = """(float[32,32] x) => (float[32,32] y, float[32,32] clean) {
    n = RandomNormalLike<scale=0.1>(x)  y = Add(x, n)  clean = Neg(x) }"""


class Case:
    """One sample's reference, to compare other outputs with."""

    def __init__(self, folder, text, sample, chosen=None, **weights):
        self.model = loaded(text, **weights)
        self.sample = {name: np.float32(values) for name, values in sample.items()}
        given = options(inputs=[self.sample], **chosen or {})
        self.checks, samples = Checks(self.model, given), gather(self.model, given, folder)
        structure = Structure(self.model, FP16)
        reference = Reference(samples, split_samples(samples), self.checks, folder)
        Calibration(samples, [0], 4, None, silent).record(structure, SpecialConstants(), reference)
        self.checks.fit(reference)
        self.expected = reference.expected(0)
        self.outputs = self.expected.outputs

    def run(self, **changed):
        changed = {name: np.float32(values) for name, values in changed.items()}
        return CpuSession(self.model).run(self.sample | changed)

    def failure(self, outputs):
        comparison = self.checks.comparison()
        comparison.add("0", self.expected, self.outputs | outputs)
        return comparison.result().failure


def test_a_near_tie_may_go_either_way_but_not_elsewhere(tmp_path):
    case = Case(tmp_path, ARGMAX, {"x": [[0.01, 0.45, 0.4502, 0.01, 0.02, 0.01]]})
    assert case.failure({"y": np.array([1])}) is None
    assert case.failure({"y": np.array([0])})


def test_a_clear_winner_must_stay(tmp_path):
    case = Case(tmp_path, ARGMAX, {"x": [[0.01, 0.40, 0.45, 0.01, 0.02, 0.01]]})
    assert case.failure({"y": np.array([1])})


@pytest.fixture
def top(tmp_path):
    rng = np.random.default_rng(0)
    sample = {"s": rng.random((2, 2000)), "b": rng.uniform(0, 640, (2, 2000, 4))}
    return Case(tmp_path, TOP, sample, k=[100], last=[-1])


def test_rounding_may_reorder_and_replace_the_top_rows(top):
    noise = np.random.default_rng(1).normal(size=(2, 2000)) * 5e-4
    got = top.run(s=np.float16(top.sample["s"] + noise), b=np.float16(top.sample["b"]))
    assert np.mean(np.abs(got["boxes"] - top.outputs["boxes"]) > 1) > 0.3
    assert top.failure(got) is None


@pytest.mark.parametrize(
    "fault",
    [
        lambda out: {"boxes": out["boxes"][:, ::-1], "scores": out["scores"][:, ::-1]},
        lambda out: {"boxes": out["boxes"][::-1]},
        lambda out: {"boxes": out["boxes"] * 1.03},
        lambda out: {"scores": out["scores"] * 0},
        lambda out: {"boxes": np.where(np.arange(100)[:, None] < 2, 0, out["boxes"])},
        lambda out: {"boxes": np.where(np.arange(100)[:, None] == 99, np.nan, out["boxes"])},
        lambda out: {"boxes": out["boxes"][:, :50], "scores": out["scores"][:, :50]},
    ],
)
def test_wrong_top_rows_fail(top, fault):
    assert top.failure(fault(top.outputs))


def test_a_full_sort_must_keep_its_order(tmp_path):
    text = "(float[1,8] x) => (int64[1,8] y) { v, y = TopK(x, k) }"
    case = Case(tmp_path, text, {"x": [[1, 2, 3, 4, 4.0001, 6, 7, 8]]}, k=[8])
    assert case.failure(case.run(x=[[1, 2, 3, 4.0001, 4, 6, 7, 8]])) is None
    assert case.failure(case.run(x=np.zeros((1, 8))))


def detections(folder, chosen=None):
    boxes = [[100 * i, 50, 100 * i + 60, 90 + 9 * i] for i in range(1, 6)]
    sample = {"b": [boxes], "s": [[[0.9, 0.7, 0.5, 0.3001, 0.1]]]}
    return Case(folder, NMS, sample, chosen, last=[-1], **NMS_WEIGHTS)


def test_a_box_at_the_threshold_may_go_and_the_rest_come_in_any_order(tmp_path):
    case = detections(tmp_path)
    fewer = case.run(s=[[[0.9, 0.7, 0.5, 0.2999, 0.1]]])
    assert (len(case.outputs["boxes"]), len(fewer["boxes"])) == (4, 3)
    assert case.failure(fewer) is None
    assert case.failure({name: values[::-1] for name, values in case.outputs.items()}) is None


@pytest.mark.parametrize(
    ("scores", "cause"),
    [
        ([0.9, 0.7, 0.1, 0.3001, 0.1], "is missing 1 of the reference's 4 rows"),
        ([0.9, 0.7, 0.5, 0.3001, 0.6], "has 1 rows that are not among"),
        ([0, 0, 0, 0, 0], "is missing 4 of"),
        ([0.7, 0.9, 0.5, 0.3001, 0.1], "is missing 2 of"),
    ],
)
def test_other_detections_fail(tmp_path, scores, cause):
    case = detections(tmp_path, {"check": "count=ignore"})
    assert cause in case.failure(case.run(s=[[scores]]))


def test_a_users_function_sees_detections_of_any_number(tmp_path):
    case = detections(tmp_path, {"check": {"count": "ignore", "*": lambda a, b: len(b) > 1}})
    assert case.failure(case.run(s=[[[0.9, 0.7, 0, 0, 0]]])) is None
    assert case.failure(case.run(s=[[[0.9, 0, 0, 0, 0]]]))


@pytest.mark.parametrize("size", [20, 120])
def test_coordinates_from_nonzero_are_a_set(tmp_path, size):
    rng = np.random.default_rng(0)
    x = rng.random((size, size))
    x[0, 0] = 0.5001
    case = Case(tmp_path, NONZERO, {"x": x}, half=0.5)
    got = case.run(x=np.float16(x))
    assert got["y"].shape != case.outputs["y"].shape
    assert case.failure(got) is None
    assert case.failure(case.run(x=x * 0.9))


def test_a_random_output_must_stay_within_its_spread(tmp_path):
    rng = np.random.default_rng(0)
    case = Case(tmp_path, NOISY, {"x": (x := rng.normal(size=(32, 32)))})
    (warning,) = case.checks.warnings()
    assert "Output 'y' depends on the random layer" in warning
    assert case.failure({"y": np.float32(x + rng.normal(size=x.shape) * 0.1)}) is None
    for wrong in (x * 0, -x, x * np.inf, x[:4]):
        assert case.failure({"y": np.float32(wrong)})
    assert case.failure({"clean": np.float32(-x * 1.02)})


@pytest.mark.parametrize(("training", "warns"), [(True, True), (False, False)])
def test_dropout_is_random_only_in_training(training, warns):
    text = "(float[8] x) => (float[8] y) { y = Dropout(x, ratio, training) }"
    model = loaded(text, ratio=0.5, training=training)
    assert any(Checks(model, options()).warnings()) == warns


def test_a_healthy_detector_with_top_k_needs_no_fp32(repair):
    example = Example(
        """(float[1,500,16] x) => (float[1,100] scores, float[1,100,4] boxes) {
        l = MatMul(x, ws)  p = Sigmoid(l)  s = Squeeze(p, last)  b = MatMul(x, wb)
        scores, i = TopK(s, k)  c = Unsqueeze(i, last)  boxes = GatherND<batch_dims=1>(b, c) }""",
        lambda rng: {"x": rng.normal(size=(1, 500, 16))},
        {"ws": matrix(16, 1), "wb": matrix(16, 4, gain=100), "k": [100], "last": [-1]},
    )
    result = repair(example)
    assert result.passed
    assert not result.plan.fp32_nodes
