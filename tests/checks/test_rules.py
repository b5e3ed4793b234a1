"""The default check on arrays, and the rules that users choose in its place."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from precfix.checks.comparison import Comparison, Criteria, Expected
from precfix.checks.criteria import Checks
from precfix.errors import InputError
from precfix.options import parse_option
from precfix.samples.store import DERIVED
from tests.loading import loaded, options
from tests.models import Example, matrix

TWO_HEADS = "(float[N,10] x) => (float[N,10] y, float[N,10] aux) { y = Neg(x) aux = Relu(x) }"
OVERFLOWING = Example(
    "(float[4,32] x) => (float[4,8] y) { h = MatMul(x, w)  e = Exp(h)  y = Log(e) }",
    lambda rng: {"x": rng.normal(size=(4, 32))},
    {"w": matrix(32, 8, gain=8)},
)


def judged(pairs, comparison=None):
    comparison = comparison or Comparison(Criteria(1e-2))
    for index, (want, got) in enumerate(pairs):
        want, got = (side if isinstance(side, dict) else {"y": side} for side in (want, got))
        comparison.add(str(index), Expected(want), got)
    return comparison.result()


def by(rule, want, got, **more):
    return judged([(want, got)], checks_for(want, check=rule, **more).comparison())


def checks_for(want, **given):
    outputs = want if isinstance(want, dict) else {"y": want, "aux": want}
    return Checks(loaded(TWO_HEADS), options(**given)).fit({"0": outputs})


def f32(values):
    return np.asarray(values, np.float32)


def rounded(values):
    return f32(np.float16(values))


def softmax(logits):
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def table(rng, boxes, rows=None, classes=True):
    """Rows of x1, y1, x2, y2, score and class, padded with zeros."""
    values = np.zeros((rows or boxes, 6))
    values[:boxes, :4] = rng.uniform(100, 640, (boxes, 4))
    values[:boxes, 4] = rng.uniform(0.3, 0.95, boxes)
    values[:boxes, 5] = rng.integers(0, 80, boxes) * classes
    return values, np.s_[..., :4], np.s_[..., 4]


def yolo(rng, anchors, hits, background):
    values = np.zeros((1, 84, anchors))
    values[0, :4] = rng.uniform(50, 640, (4, anchors))
    values[0, 4:] = background * rng.uniform(0.1, 1, (80, anchors))
    values[0, rng.integers(4, 84, hits), rng.integers(0, anchors, hits)] = rng.uniform(0.3, 1, hits)
    return values, np.s_[:, :4], np.s_[:, 4:]


def flattened(rng):
    where = np.arange(600) % 6
    return table(rng, 100)[0].ravel(), where < 4, where == 4


DETECTORS = {
    "300 boxes": lambda rng: table(rng, 300),
    "3 boxes": lambda rng: table(rng, 3),
    "2 boxes": lambda rng: table(rng, 2),
    "1 box": lambda rng: table(rng, 1),
    "1 box of class 0": lambda rng: table(rng, 1, classes=False),
    "1 box in 100 rows": lambda rng: table(rng, 1, 100),
    "flattened": flattened,
    "yolo": lambda rng: yolo(rng, 8400, 40, 1e-3),
    "yolo with one hit": lambda rng: yolo(rng, 8400, 1, 1e-6),
    "yolo with no background": lambda rng: yolo(rng, 2100, 2, 0),
    "yolo with one anchor": lambda rng: yolo(rng, 1, 1, 1e-6),
    "yolo with two anchors": lambda rng: yolo(rng, 2, 2, 1e-3),
}


@pytest.mark.parametrize("layout", DETECTORS)
@pytest.mark.parametrize("box_noise", [0, 0.5])
def test_scores_zeroed_beside_intact_boxes_fail(layout, box_noise):
    """One small value alone may be chance, so a single box takes more than one sample."""
    for seed in range(1 if "yolo" in layout else 20):
        rng, noisy, zeroed = np.random.default_rng(seed), [], []
        for _ in range(4 if layout.startswith("1 box") else 1):
            want, boxes, scores = DETECTORS[layout](rng)
            got = want.copy()
            got[boxes] += rng.normal(size=got[boxes].shape) * box_noise * (got[boxes] != 0)
            noisy.append((f32(want), rounded(got)))
            got[scores] = 0
            zeroed.append((f32(want), rounded(got)))
        assert judged(noisy).passed
        accuracy = judged(zeroed)
        assert accuracy.error < 1e-2
        assert "elementwise error of" in accuracy.failure and "at index" in accuracy.failure


@pytest.mark.parametrize("layout", ["300 boxes", "yolo", "yolo with one hit"])
@pytest.mark.parametrize("fault", [lambda s: s / 2, lambda s: s * 0 + 0.5])
def test_scores_that_are_wrong_but_not_zero_fail(layout, fault):
    want, _, scores = DETECTORS[layout](np.random.default_rng(0))
    got = want.copy()
    got[scores] = fault(got[scores])
    assert not judged([(f32(want), rounded(got))]).passed


def test_a_halved_score_in_each_single_box_fails_over_the_samples():
    rng = np.random.default_rng(0)
    wanted = [f32(table(rng, 1)[0]) for _ in range(8)]
    noise = f32([1.003, 0.997, 1.003, 0.997, 0.5, 1])
    assert "over all samples" in judged([(want, want * noise) for want in wanted]).failure


def relu(values):
    return np.maximum(values, 0)


@pytest.mark.parametrize(
    ("shape", "level", "finish"),
    [
        *(((1, 1000), level, np.asarray) for level in (0.01, 3, 300)),
        *(((1, 1000), level, relu) for level in (1, 30, 300)),
        ((8, 1000), 4, softmax),
        ((1, 10), 3, softmax),
        ((2, 30000), 3, softmax),
        ((1, 256, 7, 7), 1, lambda values: relu(values - 2.5)),
        ((1, 256, 7, 7), 30, lambda values: relu(values - 75)),
        ((1, 64, 16, 16), 2, lambda values: 1 / (1 + np.exp(6 - values))),
        ((1, 1000), 300, lambda values: values * np.abs(values / 300) ** 0.3),
        ((1, 1000), 30, lambda values: values * np.where(np.arange(1000) < 3, 100, 1)),
        ((64, 1), 1, np.asarray),
        ((1, 6), 1, np.asarray),
        ((1, 16), 5, relu),
        ((1, 1), 1, np.cosh),
        ((), 1, np.cosh),
    ],
)
def test_ordinary_rounding_noise_passes(shape, level, finish):
    rng, pairs = np.random.default_rng(0), []
    for _ in range(24):
        exact = rng.normal(size=shape) * level
        noisy = rounded(exact + rng.normal(size=shape) * level * 1e-3)
        pairs.append((f32(finish(exact)), rounded(finish(noisy))))
    assert judged(pairs).failure is None


@pytest.mark.parametrize("size", [1e-30, 1e-3, 1e30])
def test_the_error_is_relative_at_any_magnitude(size):
    want = f32(np.arange(1, 101) * size)
    assert judged([(want, want * f32(1.02))]).error == pytest.approx(0.02, rel=1e-3)
    assert judged([(want, want * f32(1.002))]).passed


@pytest.mark.parametrize(
    ("want", "got", "cause"),
    [
        ([1, 2], [1, np.nan], "NaN or Inf"),
        ([1, 2], [1, np.inf], "NaN or Inf"),
        ([1, -np.inf], [1, -65504], "reference is infinite"),
        ([1, 2], [[1, 2]], "has shape [1, 2]"),
        ([0, 0], [0, 1], "relative L2 error"),
        ([-1e9, 1, 2], [-1e9, 2, 1], "relative L2 error"),
    ],
)
def test_broken_values_are_named(want, got, cause):
    assert cause in judged([(f32(want), f32(got))]).failure


def test_the_worst_row_shows_beside_the_whole():
    want = np.ones((100, 8), np.float32)
    got = want.copy()
    got[7] *= 1.05
    accuracy = judged([(want, got)])
    assert (accuracy.error, accuracy.worst_row_error) == pytest.approx((0.005, 0.05), rel=1e-3)


@pytest.mark.parametrize(("changed", "passes"), [(10, True), (11, False)])
def test_integers_must_be_99_percent_equal(changed, passes):
    want = np.arange(1000)
    assert judged([(want, want + (want < changed))]).passed == passes


def test_a_mask_that_lost_its_only_small_object_fails():
    want = np.arange(10000) < 20
    assert "20 of the 20" in judged([(want, np.zeros_like(want))]).failure


LOGITS = f32([np.arange(10), np.arange(10)[::-1]])


@pytest.mark.parametrize(
    ("rule", "good", "bad", "cause"),
    [
        ("l2:0.05", LOGITS * 1.04, LOGITS * 1.06, "relative L2 error of 0.06"),
        ("abs:0.5", LOGITS + 0.5, LOGITS - 0.75, "absolute error of 0.75"),
        ("cosine:0.999", LOGITS * 3, LOGITS * f32([[1], [0]]), "cosine similarity of 0"),
        ("top1", LOGITS**2, LOGITS * 0, "different top-1 prediction in 100.0%"),
        ("top-3", np.minimum(LOGITS, 7), np.minimum(LOGITS, 6), "different top-3 prediction"),
        ("top3:0.5", LOGITS * f32([[1], [-1]]), -LOGITS, "different top-3 prediction"),
        ("finite", -LOGITS, LOGITS + np.inf, "NaN or Inf"),
        ("y=top1,y=abs:1", LOGITS + 1, LOGITS + 2, "absolute error"),
    ],
)
def test_each_rule_passes_and_fails(rule, good, bad, cause):
    assert by(rule, LOGITS, f32(good)).passed
    assert cause in by(rule, LOGITS, f32(bad)).failure


def test_top_k_forgives_a_near_tie_and_sees_through_masks():
    want = f32([[5, 5.001, 1, 0, -np.inf, -np.inf]])
    assert by("top1", want, want[:, [1, 0, 2, 3, 4, 5]]).passed
    assert not by("top1", want, want[:, [2, 3, 0, 1, 4, 5]]).passed


def test_a_name_wins_over_a_glob_and_a_glob_over_all():
    want, got = {"y": LOGITS, "aux": LOGITS}, {"y": LOGITS, "aux": LOGITS * np.nan}
    assert by(["abs:0", "a*=ignore"], want, got).by_output == {"y": 0}
    assert not by({"a*": "ignore", "aux": "l2"}, want, got).passed
    assert not by("y=ignore", want, got).passed


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("auxx=ignore", "Did you mean 'aux'"),
        ("ignore", "any model would pass"),
        ("top10", "would pass any model"),
        ("y=abs", "a rule such as"),
        ("y=cosine:2", "at most 1 as the limit of cosine"),
        ("y=absent.py", "Cannot read the script"),
    ],
)
def test_unusable_rules_are_refused(rule, message):
    with pytest.raises(InputError, match=message):
        by(rule, LOGITS, LOGITS)


def test_parsed_rules_parse_again_and_pickle():
    _, rules = parse_option("check", ["y=top5:0.9", "a:0=mine.py:fit", "l2:1e-2"])
    assert [(rule.output, str(rule)) for rule in rules] == [
        ("y", "top5:0.9"),
        ("a:0", "mine.py:fit"),
        ("", "l2:0.01"),
    ]
    assert parse_option("check", pickle.loads(pickle.dumps(rules)))[1] == rules


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("return (actual >= expected).all()", "fails"),
        ("return (expected - actual).clip(0).max()", "has an error of 1 according to"),
        ("assert (actual >= expected).all(), 'too low'; return True", "too low"),
    ],
)
def test_a_users_function_gives_a_verdict_or_an_error(tmp_path, body, cause):
    (script := tmp_path / "json.py").write_text(f"def check(expected, actual):\n    {body}\n")
    assert by(str(script), LOGITS, LOGITS + 1).passed
    assert cause in by(str(script), LOGITS, LOGITS - 1).failure


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def check(a, b):\n    return 1 / 0", r"line 2 \(ZeroDivisionError"),
        ("def check(a, b):\n    pass", "returned NoneType"),
        ("def check(a, b):\n    return a == b", "returned ndarray"),
        ("def other(a, b):\n    pass", "has no function 'check'"),
        ("def check(:", "SyntaxError"),
        ("raise SystemExit(2)", "SystemExit"),
    ],
)
def test_a_broken_function_gets_a_message(tmp_path, source, message):
    (script := tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        by(str(script), LOGITS, LOGITS)


def test_the_key_tells_rules_apart():
    chosen = [{"check": rule} for rule in ("abs:1", "abs:1.0000001", "y=abs:1")]
    chosen += [{}, {"tolerance": 0.02}]
    assert len({repr(checks_for(LOGITS, **each).key) for each in chosen}) == len(chosen)
    assert checks_for(LOGITS).key == checks_for(LOGITS).key


def test_an_edited_function_is_not_answered_from_the_cache(repair, tmp_path):
    healthy = replace(OVERFLOWING, weights={"w": matrix(32, 8)})
    script = tmp_path / "mine.py"
    for body, passes in (("True", True), ("expected.tobytes() == actual.tobytes()", False)):
        script.write_text(f"def check(expected, actual):\n    return {body}\n")
        assert repair(healthy, check=str(script)).diagnosis.plain.passed == passes


def agreement(expected, actual):
    return np.mean([expected[s]["y"].argmax(-1) == actual[s]["y"].argmax(-1) for s in expected])


@pytest.mark.parametrize(("wrong", "passes"), [(1, True), (3, False)])
def test_a_task_metric_scores_all_samples_at_once(wrong, passes):
    checks = checks_for(LOGITS, check="ignore", metric=agreement, metric_drop=0.1)
    pairs = [(LOGITS, -LOGITS if index < wrong else LOGITS * 2) for index in range(20)]
    accuracy = judged(pairs, checks.comparison())
    assert accuracy.passed == passes
    assert passes or "agreement falls from 1 to 0.85 over 20 samples" in accuracy.failure


@pytest.mark.parametrize("score", [0, np.nan])
def test_a_metric_that_tells_nothing_leaves_it_to_the_default_check(score):
    assert by("ignore", LOGITS, LOGITS, metric=lambda *_: score).passed
    assert not by("ignore", LOGITS, -LOGITS, metric=lambda *_: score).passed


@pytest.mark.parametrize(("factor", "passes"), [(-1, True), (np.nan, False)])
def test_a_derived_sample_is_kept_from_the_metric_but_must_stay_finite(factor, passes):
    comparison = checks_for(LOGITS, check="ignore", metric=agreement).comparison()
    comparison.add(f"{DERIVED}0", Expected({"y": LOGITS}), {"y": LOGITS * factor})
    assert judged([(LOGITS, LOGITS)], comparison).passed == passes


def test_a_task_metric_steers_a_repair(repair, tmp_path):
    (script := tmp_path / "task.py").write_text(
        "import numpy as np\n"
        "def metric(expected, actual):\n"
        "    gaps = [abs(expected[s]['y'] - actual[s]['y']) for s in expected]\n"
        "    return np.mean(np.array(gaps) < 0.1)\n"
    )
    result = repair(OVERFLOWING, check="ignore", metric=str(script))
    assert result.passed
    assert not result.diagnosis.plain.passed
