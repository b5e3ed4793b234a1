"""Checks of classes, masks, text and boxes."""

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

from precfix.checks.criteria import Checks
from precfix.checks.detectors.importance import importance
from precfix.checks.detectors.recognition import find_detectors
from precfix.checks.fitting import fitting_tasks
from precfix.errors import InputError
from precfix.output.report.summary import summary
from tests.checks.test_default_check import headed
from tests.checks.test_rules import agreement, f32, judged
from tests.loading import loaded, options


def passing_on(outputs):
    """A model that only gives outputs of these shapes, so that its graph tells nothing."""
    ins, outs = (
        ", ".join(f"float[{','.join(map(str, v.shape))}] {k}{end}" for k, v in outputs.items())
        for end in ("_in", "")
    )
    return loaded(f"({ins}) => ({outs}) {{ {' '.join(f'{k} = Neg({k}_in)' for k in outputs)} }}")


def named(values):
    return {k: f32(v) for k, v in (values if isinstance(values, dict) else {"y": values}).items()}


def under(rule, want, got, model=None):
    want, got = named(want), named(got)
    checks = Checks(model or passing_on(want), options(check=rule)).fit({"0": want})
    return judged([(want, got)], checks.comparison())


RNG = np.random.default_rng(0)
SEGMENTS = RNG.normal(size=(1, 5, 12, 12))


def test_top1_looks_along_the_classes_of_nchw():
    brighter = SEGMENTS + 10 * np.arange(12)  # the same classes, but another top along the width
    assert under("top1", SEGMENTS, brighter).passed
    assert not under("top1@3", SEGMENTS, brighter).passed
    assert not under("top1", SEGMENTS, SEGMENTS[:, ::-1]).passed


def test_a_softmax_tells_where_the_classes_are():
    model = loaded("(float[1,5,12,12] x) => (float[1,5,12,12] y) { y = Softmax<axis=3>(x) }")
    assert under("top1", SEGMENTS, SEGMENTS + 10 * np.arange(5)[:, None, None], model).passed


def blob(radius, peak=6.0):
    rows, columns = np.ogrid[-32:32, -32:32]
    return (peak * (1 - np.hypot(rows, columns) / radius))[None, None]


@pytest.mark.parametrize("form", [expit, np.asarray], ids=["probabilities", "logits"])
def test_iou_finds_its_threshold_and_sees_only_the_mask(form):
    assert under("iou", form(blob(12)), form(blob(12, peak=9))).passed
    assert "IoU of 0.8" in under("iou", form(blob(12)), form(blob(11))).failure
    assert under("iou:0.8", form(blob(12)), form(blob(11))).passed


def test_iou_takes_a_threshold_and_judges_each_channel():
    assert not under("iou@0.9", expit(blob(12)), expit(blob(12, peak=9))).passed
    want = np.concatenate([blob(30), blob(2)], axis=1)
    assert "in channel 1" in under("iou", want, want - [[[[0]], [[7]]]]).failure


def frames(path, classes=30, sure=8.0):
    return softmax(sure * np.eye(classes)[list(path)], axis=-1)[None]


TEXT = [0, 0, 3, 3, 0, 7, 0, 0, 7, 0, 12, 0]


@pytest.mark.parametrize("turn", [np.asarray, lambda values: values[..., ::-1]], ids=["0", "-1"])
def test_ctc_compares_the_text_with_the_blank_first_or_last(turn):
    later = [0, 0, 0, 3, 0, 7, 7, 0, 7, 0, 0, 12]
    merged = [0, 0, 3, 3, 0, 7, 7, 7, 7, 0, 12, 0]
    assert under("ctc", turn(frames(TEXT)), turn(frames(later, sure=3))).passed
    assert "different text" in under("ctc", turn(frames(TEXT)), turn(frames(merged))).failure


def test_ctc_reads_time_first():
    want, got = (frames(path).swapaxes(0, 1) for path in (TEXT, [*TEXT[1:], 0]))
    assert under("ctc", want, got).passed


CORNERS = np.array([[40, 40, 200, 180], [44, 38, 204, 182], [300, 320, 420, 600.0]])
SCORES, LABELS = np.array([0.9, 0.7, 0.6]), np.array([2, 2, 5])


def anchors(corners, scores, labels):
    """200 boxes as corners and as centres, and their scores in 8 classes."""
    rng = np.random.default_rng(1)
    low = rng.uniform(0, 500, (200, 2))
    boxes, table = np.hstack([low, low + rng.uniform(10, 90, (200, 2))]), np.full((200, 8), 1e-3)
    boxes[:3], table[range(3), labels] = corners, scores
    return boxes, np.hstack([(boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]]), table


def yolo_v5(*found):
    _, centred, table = anchors(*found)
    best = table.max(axis=1, keepdims=True)
    return np.hstack([centred, best, table / best])[None]


def finished(corners, scores, labels):
    return np.column_stack([corners, scores, labels])[[0, 2]][None]


LAYOUTS = {
    "YOLOv8": lambda *found: np.hstack(anchors(*found)[1:]).T[None],
    "YOLOv5": yolo_v5,
    "a table after NMS": finished,
    "boxes and scores": lambda *found: {
        "boxes": anchors(*found)[0][None],
        "scores": anchors(*found)[2].T[None],
    },
    "boxes and logits": lambda *found: {
        "boxes": anchors(*found)[1][None] / 640,
        "logits": logit(anchors(*found)[2])[None],
    },
    "boxes, scores and labels": lambda corners, scores, labels: {
        "boxes": corners[[0, 2]],
        "scores": scores[[0, 2]],
        "labels": labels[[0, 2]],
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_boxes_are_compared_after_decoding_and_nms(layout):
    made, want = LAYOUTS[layout], LAYOUTS[layout](CORNERS, SCORES, LABELS)
    assert under("boxes", want, made(CORNERS + 1, SCORES + 0.02, LABELS)).passed
    lost, moved = SCORES * [1, 1, 0.1], CORNERS + np.array([[0], [0], [30]])
    for wrong in ((CORNERS, lost, LABELS), (moved, SCORES, LABELS), (CORNERS, SCORES, LABELS + 1)):
        assert "detections" in under("boxes", want, made(*wrong)).failure


@pytest.mark.filterwarnings("error")
def test_an_output_with_no_detection_gets_empty_weights():
    found = named(finished(CORNERS, SCORES, LABELS))
    (detector, *_) = find_detectors(passing_on(found), [found], ["y"], None)
    assert importance(detector, {"y": found["y"][:, :0]})["y"].shape == (1, 0, 6)


def heads(planes, shift=0, score=3.0):
    """Grids of 12 x 8 and 6 x 4, with one object that two cells of the first and one other see."""
    found, rng = {}, np.random.default_rng(0)
    for level, cells in enumerate(([(4, 2), (5, 2)], [(2, 1)])):
        rows, columns = 12 >> level, 8 >> level
        scores = np.full((1, rows, columns, 3), -6.0)
        bins = np.tile(rng.normal(size=(columns, 4, 8)), (1, rows, 1, 1, 1))
        for row, column in cells:
            scores[0, row, column, 1] = score
            bins[0, row, column, :, (6 >> level) + shift] = 20
        both = {f"s{level}": scores, f"d{level}": bins.reshape(1, rows, columns, 32)}
        for name, values in both.items():
            flat = values.reshape(1, rows * columns, -1)
            found[name] = np.moveaxis(values, 3, 1) if planes else flat
    return named(found)


@pytest.mark.parametrize("planes", [False, True])
def test_heads_with_distributions_of_distances_are_decoded(planes):
    want = heads(planes)
    (detector,) = find_detectors(passing_on(want), [want], list(want))
    found = detector.decode(want, 0.25)
    expected = [[-3.5, -1.5, 8.5, 10.5], [-3.5, -0.5, 8.5, 11.5], [-3, -1, 9, 11]]
    np.testing.assert_allclose(found.boxes / 8, expected, atol=1e-4)
    assert under("boxes", want, heads(planes, score=3.1)).passed
    assert "misses 1 of 1" in under("boxes", want, heads(planes, shift=-1)).failure


def test_a_spurious_box_fails():
    want, got = (LAYOUTS["YOLOv8"](CORNERS, SCORES * [1, 1, last], LABELS) for last in (0.01, 1))
    assert "wrongly adds 1 of 2" in under("boxes", want, got).failure


def test_it_does_not_matter_which_of_two_equal_boxes_nms_keeps():
    want, got = (
        LAYOUTS["YOLOv8"](CORNERS, np.array([0.8, other, 0.6]), LABELS) for other in (0.799, 0.801)
    )
    assert under("boxes", want, got).passed


EXAMPLES = {
    "top1": RNG.normal(size=(16, 100)),
    "iou": expit(blob(12)),
    "ctc": frames(TEXT, classes=500),
    "boxes": LAYOUTS["YOLOv8"](CORNERS, SCORES, LABELS),
}


@pytest.mark.parametrize("rule", EXAMPLES)
def test_a_larger_error_gets_a_larger_ratio_long_before_it_fails(rule):
    want = EXAMPLES[rule]
    noise = np.random.default_rng(2).normal(size=want.shape)
    small, large = (under(rule, want, want * (1 + size * noise)) for size in (2e-4, 2e-3))
    assert 0 < 3 * small.ratio < large.ratio < 1


@pytest.mark.parametrize("rule", EXAMPLES)
def test_the_fitting_task_is_told_from_the_outputs(rule):
    outputs = named(EXAMPLES[rule])
    assert list(map(str, fitting_tasks(passing_on(outputs), [outputs], ["y"]))) == [rule]


def test_a_detectors_raw_class_scores_are_neither_boxes_nor_text():
    rng = np.random.default_rng(0)
    heads = named({f"y{n}": expit(rng.normal(-4, 1.5, (1, n, 80))) for n in (1600, 400, 100)})
    hinted = {check.kind for check in fitting_tasks(passing_on(heads), [heads], list(heads))}
    assert not hinted & {"boxes", "ctc"}


@pytest.mark.parametrize(
    ("rule", "message"),
    [("boxes", "no decoded boxes"), ("ctc@900", "beyond the 100"), ("top1@2", "does not exist")],
)
def test_a_task_that_does_not_fit_is_refused(rule, message):
    with pytest.raises(InputError, match=message):
        under(rule, EXAMPLES["top1"], EXAMPLES["top1"])


def test_a_task_check_with_nothing_to_look_at_proves_nothing(repair):
    result = repair(headed(8, 16, "z = Sub(h, m)  y = Sigmoid(z)", m=9.0), check="iou")
    assert result.verification.verdict == "unproven"
    assert any("No sample has anything" in warning for warning in result.warnings)


def test_where_digits_cost_time_the_task_check_is_offered_with_its_score(repair):
    bias = np.where(np.arange(20) == 3, 6.0, 0)
    example = headed(16, 20, "y = Add(h, bias)", bias=bias)
    result = repair(example, tolerance=2e-5)
    hint = result.task_hint
    assert result.plan.fp32_nodes and hint.cost > 1.1 and not hint.measured
    assert hint.check == "top1" and hint.accuracy.passed
    assert "--check top1" in dict(summary(result))["Task"]
    assert not repair(example, tolerance=2e-5, check=hint.check).plan.fp32_nodes
    assert repair(example).task_hint is None


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"check": lambda want, got: (got > want).all()}, "compared with itself"),
        ({"check": lambda want, got: float(np.mean(want == got))}, "belongs in --metric"),
        ({"metric": lambda want, got: 1 - agreement(want, got)}, "is a loss"),
        ({"metric": lambda want, got: 2 - agreement(want, got)}, "is a loss"),
    ],
)
def test_a_function_that_would_mislead_is_refused(given, message, repair):
    with pytest.raises(InputError, match=message):
        repair(headed(16, 20, "y = Tanh(h)"), **given)
