"""No check may pass an output of which one part is zeroed, swapped or shifted."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from precfix.checks.criteria import Checks
from precfix.checks.detectors.recognition import find_detectors
from precfix.errors import InputError
from tests.checks.test_rules import f32, judged
from tests.checks.test_task_checks import TEXT, blob, frames, named, passing_on, under
from tests.detectors import CELLS, CLASSES, EXPORTS, POINTS, SIDE, Scene, joined, transposed
from tests.loading import loaded, options
from tests.models import Example, matrix

SCENES = [Scene.drawn(seed) for seed in range(2)]
TOLERANCES = (0.01, 0.05, 2.0)


def judge(wanted, model=None, **given):
    """Fit the checks to these outputs, and return a function that judges others by them."""
    wanted = list(map(named, wanted))
    checks = Checks(model or passing_on(wanted[0]), options(**given))
    checks.fit({str(index): each for index, each in enumerate(wanted)})
    return lambda got: judged(zip(wanted, map(named, got), strict=True), checks.comparison())


def described(model, task):
    names = dict(enumerate(f"it's class {number}" for number in range(CLASSES)))
    header = type(model.header)()
    header.CopyFrom(model.header)
    for key, value in {"task": task, "names": names, "kpt_shape": [POINTS, 3]}.items():
        header.metadata_props.add(key=key, value=str(value))
    return replace(model, header=header)


def swapped(values):
    """Swap the first two entries of a row. Prototypes swap planes, and plain lists their halves."""
    if values.ndim == 1 or values.shape[0] != len(CELLS):
        return np.roll(values, len(values) // 2 + 1, axis=0)
    return values[:, ::-1]


SHIFTS = {"centres": CELLS[:, 2:] * 0.6, "sizes": CELLS[:, 2:] * 1.5, "scores": -0.28, "labels": 1}
SHIFTS |= {"angles": 0.2, "confidences": -0.4, "coefficients": 1.0, "prototypes": 1.0}
SHIFTS["points"] = CELLS[:, 2, None, None] * (np.arange(POINTS) == 2)[:, None]


def faults(export):
    for part in ("centres", "sizes", "scores", "labels", *export.parts):
        yield f"{part} zeroed", part, lambda values: values * 0
        yield (
            f"{part} shifted",
            part,
            lambda v, p=part: np.maximum(v + SHIFTS[p], v.min().clip(max=0)),
        )
        if part != "confidences":  # which are all alike
            yield f"{part} swapped", part, swapped


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_is_read_from_its_values_its_metadata_and_its_name(name):
    export = EXPORTS[name]
    wanted = [export.outputs(scene) for scene in SCENES]
    model, scene = passing_on({"picture": np.zeros((1, 3, SIDE, SIDE))} | wanted[0]), SCENES[0]
    ways = [(model, None), (model, export.layout)]
    for known, layout in ways + [(described(model, export.task), None)] * bool(export.task):
        detector, *others = find_detectors(known, wanted, list(wanted[0]), layout)
        assert not others
        assert detector.layout.replace(f"scores:{CLASSES}", "scores") == export.layout
        assert detector.outputs == set(wanted[0])
        found = detector.decode(wanted[0], 0.25)
        found = found.taking(found.scores.argsort())
        objects = scene.objects[scene.scores[scene.objects].argsort()]
        assert found.labels.tolist() == scene.labels[objects].tolist()
        np.testing.assert_allclose(found.scores, scene.scores[objects], atol=2e-3)
        centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
        centres *= SIDE if centres.max() < 1.5 else 1
        np.testing.assert_allclose(centres, scene.centres[objects], atol=0.7)


@pytest.mark.parametrize("check", ["boxes", None])
@pytest.mark.parametrize("name", EXPORTS)
def test_no_part_of_a_detection_can_be_lost(name, check):
    export, rng = EXPORTS[name], np.random.default_rng(0)
    wanted = [export.outputs(scene) for scene in SCENES]
    noisy = [s.changed("centres", lambda v: v + rng.normal(size=v.shape) / 100) for s in SCENES]
    for tolerance in TOLERANCES if check else TOLERANCES[1:2]:
        verdict = judge(wanted, check=check, tolerance=tolerance)
        assert verdict(map(export.outputs, noisy)).failure is None
        for fault, part, change in faults(export):
            got = (export.outputs(scene.changed(part, change)) for scene in SCENES)
            assert not verdict(got).passed, (fault, tolerance)


@pytest.mark.parametrize("check", ["boxes", None])
@pytest.mark.parametrize("factor", [0.5, 0.8])
def test_scores_may_not_all_fall_under_the_threshold(check, factor):
    scenes, export = [Scene.drawn(seed, (0.26, 0.3)) for seed in range(2)], EXPORTS["detect"]
    verdict = judge(map(export.outputs, scenes), check=check, tolerance=0.3)
    fainter = (scene.changed("scores", lambda values: values * factor) for scene in scenes)
    assert not verdict(map(export.outputs, fainter)).passed


@pytest.mark.parametrize("angle", [0.02, 1.5])
def test_angles_go_by_radians(angle):
    export = EXPORTS["obb, end to end"]
    scene = SCENES[0].changed("angles", lambda values: values * 0 + angle)
    verdict = judge([export.outputs(scene)], check="boxes")
    for turn, passes in ((0.003, True), (np.pi, True), (0.14, False)):
        turned = replace(scene, angles=scene.angles + turn)
        assert verdict([export.outputs(turned)]).passed == passes


@pytest.mark.parametrize("check", ["boxes", None])
@pytest.mark.parametrize("form", ["detect", "detect with NMS", "RT-DETR in three outputs", None])
def test_a_small_box_far_from_the_origin_counts(form, check):
    def write(scene):
        return EXPORTS[form].outputs(scene) if form else joined(scene.xyxy)

    scene = replace(SCENES[0], centres=SCENES[0].centres * 14, sizes=SCENES[0].sizes * 0 + 10)
    verdict = judge([write(scene)], check=check)
    assert verdict([write(scene.changed("centres", lambda values: values + 0.1))]).passed
    accuracy = verdict([write(scene.changed("centres", lambda values: values + 1))])
    assert "worst mismatch: box" in accuracy.failure


def test_an_ambiguous_layout_is_refused_with_the_names_to_choose_from():
    scene = SCENES[0].changed("angles", lambda values: values / 2.1)
    want = transposed(scene.xywh, scene.table, scene.angles)
    with pytest.raises(InputError, match=r"as xywh,scores in .* as xywh,scores,angle in .*--box-l"):
        judge([want], check="boxes")
    turned = transposed(scene.xywh, scene.table, scene.angles - 0.1)
    assert not judge([want], check="boxes", box_layout="xywh, scores, angle")([turned]).passed
    model = described(passing_on(named(want)), "obb")
    assert "worst mismatch: angle" in judge([want], model, check="boxes")([turned]).failure


def test_a_yolov5_with_one_class_is_not_taken_for_oriented_boxes():
    want = named(joined(SCENES[0].xywh, SCENES[0].scores, np.full(len(CELLS), 0.99)))
    found = find_detectors(passing_on(want), [want], ["y"])
    assert [each.layout for each in found] == ["xywh,objectness,scores"]


def test_columns_of_unknown_meaning_must_be_named():
    scene = SCENES[0]
    want, got = (joined(scene.xywh, scene.table, scene.coefficients[:, :7] * k) for k in (1, 0))
    with pytest.raises(InputError, match="--box-layout"):
        judge([want], check="boxes")
    verdict = judge([want], check="boxes", box_layout=["xywh", "scores", "extras:7"])
    assert verdict([want]).passed and "extras" in verdict([got]).failure


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ("xyxy,scores", "does not fit 'y'"),
        ("xywh,scores:3", "does not fit 'y'"),
        ("xywh,scores,keypoints", "a count for all but one"),
        ("yolov8", "from xyxy, xywh"),
        ("scores", "one kind of box"),
    ],
)
def test_a_wrong_layout_gets_a_message(layout, message):
    with pytest.raises(InputError, match=message):
        judge([EXPORTS["detect"].outputs(SCENES[0])], check="boxes", box_layout=layout)


@pytest.mark.parametrize("text", ["__import__('os').abort()", "{", "[" * 500, "7", ""])
def test_damaged_metadata_leaves_it_to_the_values(text):
    want = EXPORTS["pose"].outputs(SCENES[0])
    model = described(passing_on(want), "pose")
    for entry in model.header.metadata_props[1:]:
        entry.value = text
    assert [d.layout for d in find_detectors(model, [want], ["y"])] == [EXPORTS["pose"].layout]


RNG = np.random.default_rng(1)


@pytest.mark.parametrize(
    "values",
    [
        RNG.normal(size=(1, 84, 1344)),
        RNG.uniform(size=(1, 8, 32, 32)),
        expit(RNG.normal(-4, 2, (1, 21, 32, 32))),
        RNG.normal(size=(64, 4)).clip(0) * 30,
        RNG.dirichlet(np.ones(6), (2, 50)),
    ],
    ids=["features", "picture", "maps", "four features", "softmax"],
)
def test_other_outputs_are_no_detectors(values):
    assert not find_detectors(passing_on(named(values)), [named(values)], ["y"])


def points(rng):
    return np.dstack([rng.uniform(0, 640, (3, 17, 2)), rng.uniform(0.1, 0.4, (3, 17))])


def pose(rng):
    return np.hstack([rng.normal(size=(4, 3)) * 900, rng.normal(size=(4, 4)) * 0.02])


@pytest.mark.parametrize("check", [None, "l2:3", "abs:5", "cosine:0.999"])
@pytest.mark.parametrize("tolerance", TOLERANCES)
@pytest.mark.parametrize(("draw", "small"), [(points, np.s_[..., 2]), (pose, np.s_[..., 3:])])
def test_a_small_part_is_judged_on_its_own_scale(draw, small, tolerance, check):
    wanted = [draw(np.random.default_rng(seed)) for seed in range(4)]
    verdict = judge(wanted, check=check, tolerance=tolerance)
    assert verdict(each * (1 + 1e-3 * RNG.normal(size=each.shape)) for each in wanted).passed
    for change in (np.zeros_like, np.negative):
        got = [each.copy() for each in wanted]
        for each in got:
            each[small] = change(each[small])
        assert not verdict(got).passed


def test_a_concat_tells_a_tiny_part_from_channels_that_are_switched_off():
    wanted = [RNG.normal(size=(2, 43)) * np.repeat([1, 1e-8], [40, 3]) for _ in range(4)]
    flushed = [each.astype(np.float16) for each in wanted]
    assert judge(wanted)(flushed).passed
    text = "(float[2,40] a, float[2,3] b) => (float[2,43] y) { y = Concat<axis=1>(a, b) }"
    assert "3 of the indices 40 to 42" in judge(wanted, loaded(text))(flushed).failure


@pytest.mark.parametrize("tolerance", TOLERANCES)
@pytest.mark.parametrize(
    ("check", "want"),
    [
        (None, expit(blob(12))),
        (None, np.float32(3)),
        ("top1", RNG.normal(size=(16, 10))),
        ("top3", RNG.normal(size=(16, 10))),
        ("ctc", frames(TEXT)),
        *(("iou", expit(blob(12)) * top) for top in (1, 100, 255)),
        ("iou", blob(12)),
        ("iou", np.log(expit(blob(12)))),
        ("iou", expit(blob(12)) * 10 + 50),
    ],
)
def test_each_check_can_fail_at_any_tolerance(check, want, tolerance):
    verdict = judge([want], check=check, tolerance=tolerance)
    assert verdict([want * (1 + 1e-5)]).passed
    others = [want * 0 + want.min() * (check is not None)]
    if want.ndim:
        others += [want.max() + want.min() - want, np.roll(want, want.shape[-1] // 2, axis=-1)]
    assert not any(verdict([other]).passed for other in others)


@pytest.mark.parametrize("axis", [0, 2])
def test_iou_judges_each_mask_of_three_axes(axis):
    masks = [blob(60)[0, 0], blob(2)[0, 0]]
    assert not under(
        "iou", np.stack(masks, axis), np.stack([masks[0], -abs(masks[1])], axis)
    ).passed


def test_a_threshold_below_every_value_checks_nothing():
    want = named(expit(blob(12)) * 255)
    assert Checks(passing_on(want), options(check="iou@-1")).fit({"0": want}).unexercised == ["y"]


@pytest.mark.parametrize("noise", [0.003, 0.01, 0.02, 0.04])
def test_iou_passes_exactly_the_masks_that_keep_its_limit(noise):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        want = f32(rng.normal(size=(1, 1, 32, 32)))
        got = f32(want + noise * rng.normal(size=want.shape))
        overlap = ((want > 0) & (got > 0)).sum() / ((want > 0) | (got > 0)).sum()
        passed = judge([want], check="iou", tolerance=0.05)([got]).passed
        assert passed == (overlap >= 0.99) or abs(overlap - 0.99) < 2e-4


def test_near_ties_may_not_change_most_classes():
    want = np.tile([5, 4.99, 1, 0, 0], (20, 1))
    verdict = judge([want], check="top1", tolerance=0.05)
    for rows, passes in ((2, True), (20, False)):
        got = want.copy()
        got[:rows, 1] = 5.01
        assert verdict([got]).passed == passes


BESIDE_SCORES = Example(
    """(float[1,16,16,16] x) => (float[1,20,16,16] y) {
    [body] a = Conv<pads=[1,1,1,1]>(x, u)  b = Relu(a)  [where] r = Conv(b, v)  o = Add(r, grid)
    [pixels] boxes = Mul(o, stride)  [what] l = Conv(b, w, bias)  s = Sigmoid(l)
    [join] y = Concat<axis=1>(boxes, s) }""",
    lambda rng: {"x": rng.normal(size=(1, 16, 16, 16))},
    {
        "u": matrix(16, 16, 3, 3),
        "v": matrix(4, 16, 1, 1, gain=0.3),
        "grid": np.stack([*np.mgrid[:16, :16] + 0.5, *np.full((2, 16, 16), 5)])[None],
        "stride": 32.0,
        "w": matrix(16, 16, 1, 1, gain=0.6, seed=1),
        "bias": np.full(16, -2.0),
    },
)


@pytest.mark.parametrize("target", ["dla-int8", "int8"])
def test_boxes_and_scores_never_share_an_int8_range(target, repair):
    plan = repair(BESIDE_SCORES, target=target, jetpack="5.1", tolerance=0.3).plan
    assert {"body", "what"} <= plan.int8 and "join" not in plan.int8
    assert "y" not in plan.int8_ranges and plan.int8_ranges.get("s", 1) < 2


@pytest.mark.parametrize("task", ["detect", "segment", "pose", "obb"])
def test_beside_a_score_of_boxes_the_other_parts_are_still_checked(task):
    export = EXPORTS[task]
    wanted = [export.outputs(scene) for scene in SCENES]
    model = passing_on(wanted[0])
    checks = Checks(model, options(labels="labels")).fit(dict(enumerate(wanted)))
    (detector,) = find_detectors(model, wanted, list(wanted[0]))
    checks = checks.leaving(detector.outputs, detector)
    assert checks.only_finite == (task == "detect")
    for part in ("scores", *export.parts):
        got = (export.outputs(scene.changed(part, np.zeros_like)) for scene in SCENES)
        accuracy = judged(zip(wanted, got, strict=True), checks.comparison())
        assert accuracy.passed == (part == "scores")
