"""COCO's mAP, against pycocotools, and from each layout of a detector's outputs."""

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from precfix.checks.labels.dataset import read_dataset
from precfix.checks.labels.scoring import scorer_for
from precfix.errors import InputError
from precfix.samples.placement import Placement
from tests.checks.labels.making import by_class, coco, model_of, unchanged, written
from tests.detectors import CLASSES, EXPORTS, SIDE, Scene

COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def dataset_of(folder, count, objects, categories, size):
    files = [written(folder / f"{n}.jpg", "") for n in range(count)]
    content = coco([file.name for file in files], objects, categories, size)
    return read_dataset(written(folder / "labels.json", content), files)


@pytest.fixture
def crowded(tmp_path, request):
    """Twelve images with objects and crowds, and detections near them, with tied scores."""
    rng, objects, tables = np.random.default_rng(getattr(request, "param", 0)), [], []
    for image in range(12):
        boxes = np.hstack([rng.uniform(10, 40, (9, 2)), rng.uniform(10, 40, (9, 2))])
        classes, crowds = rng.integers(0, 4, 9), rng.random(9) < 0.15
        for n in range(rng.integers(0, 10)):
            objects.append((image, int(classes[n]), boxes[n].tolist(), int(crowds[n])))
        near = rng.integers(0, 9, 30)
        found = boxes[near] + rng.normal(size=(30, 4)).clip(-2, 2) * rng.uniform(0, 4, (30, 1))
        labels = np.where(rng.random(30) < 0.2, rng.integers(0, 5, 30), classes[near])
        corners = found[:, :2], found[:, :2] + found[:, 2:]
        tables.append(np.float32(np.column_stack([*corners, rng.integers(1, 40, 30) / 40, labels])))
    dataset = dataset_of(tmp_path, 12, objects, {n: f"c{n}" for n in range(5)}, (100, 100))
    outputs = {"y": np.stack(tables)}
    scorer = scorer_for(dataset, model_of(outputs, "12,3,100,100"), [outputs], "xyxy,score,class")
    return scorer, scorer.records(range(12), outputs, [unchanged(100, 100)] * 12), tables


@pytest.mark.parametrize("crowded", range(4), indirect=True)
def test_the_score_is_that_of_pycocotools(crowded, tmp_path):
    scorer, records, tables = crowded
    truth = COCO(tmp_path / "labels.json")
    results = [
        {"image_id": image, "category_id": int(label), "bbox": [x, y, u - x, v - y], "score": score}
        for image, table in enumerate(tables)
        for x, y, u, v, score, label in table.tolist()
    ]
    theirs = COCOeval(truth, truth.loadRes(results), "bbox")
    theirs.evaluate()
    theirs.accumulate()
    points = 100 * theirs.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    expected = {f"c{n}": each for n, each in enumerate(points) if each >= 0}
    assert {k: v[0] for k, v in by_class(scorer, records).items()} == pytest.approx(expected)
    assert 5 < scorer.score(records) == pytest.approx(np.mean(list(expected.values())))


def test_a_draw_scores_as_its_images_would(crowded):
    scorer, records, _ = crowded
    rng = np.random.default_rng(0)
    records = [each._replace(scores=each.scores + rng.uniform(0, 0.01, 30)) for each in records]
    weights = rng.multinomial(12, np.full(12, 1 / 12), 5).T
    drawn = [[records[n] for n in np.repeat(range(12), draw)] for draw in weights.T]
    scores = scorer.tallier(records)[1](weights).scores
    np.testing.assert_allclose(scores, [scorer.score(each) for each in drawn])


# An image twice the input's size, which starts beyond the input's left edge.
PLACEMENT = Placement((4 * SIDE, 4 * SIDE), (SIDE, SIDE), (0.5, 0.5), (-100, -120))


def scorer_of_scenes(name, folder, picture=f"1,3,{SIDE},{SIDE}"):
    export, scenes = EXPORTS[name], [Scene.drawn(seed) for seed in range(2)]
    objects = [
        (image, int(s.labels[n]), [*(2 * (s.xyxy[n, :2] + (100, 120))), *(2 * s.sizes[n])])
        for image, s in enumerate(scenes)
        for n in s.objects
    ]
    names = {n: f"c{n}" for n in range(CLASSES)}
    dataset = dataset_of(folder, 2, objects, names, PLACEMENT.picture)
    outputs = [export.outputs(scene) for scene in scenes]
    metadata = {"task": export.task, "names": names, "kpt_shape": [5, 3]} if export.task else {}
    return scorer_for(dataset, model_of(outputs[0], picture, **metadata), outputs, None), outputs


def score_of(scorer, outputs):
    records = [scorer.records([n], each, [PLACEMENT])[0] for n, each in enumerate(outputs)]
    return scorer.score(records)


UNSCORED = {name: "oriented" for name, each in EXPORTS.items() if "angle" in each.layout}
UNSCORED |= {name: "anchors" for name, each in EXPORTS.items() if "anchors" in each.layout}


@pytest.mark.parametrize("name", [name for name in EXPORTS if name not in UNSCORED])
def test_each_layout_finds_its_objects_in_the_image(name, tmp_path):
    scorer, outputs = scorer_of_scenes(name, tmp_path)
    assert score_of(scorer, outputs) == pytest.approx(100)
    broken = [{key: np.full_like(v, np.nan) for key, v in each.items()} for each in outputs]
    assert score_of(scorer, broken) == 0


@pytest.mark.parametrize("name", ["YOLOX", "YOLOv8 in 0..1"])
def test_an_open_input_size_comes_from_the_placement(name, tmp_path):
    assert score_of(*scorer_of_scenes(name, tmp_path, "N,3,H,W")) == pytest.approx(100)


@pytest.mark.parametrize(("name", "cause"), UNSCORED.items())
def test_boxes_that_cannot_be_scored_are_refused(name, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        scorer_of_scenes(name, tmp_path)


def score_of_one_box(dataset, count, given, *others):
    """Score a model with `count` classes, or with finished detections if that is None."""
    boxes = np.array([[-5, 2, 8, 8], *[[12, 2, 18, 8]] * len(others)])
    classes = np.array([given, *others])
    tail = np.eye(count)[classes] if count else np.column_stack([np.ones(len(boxes)), classes])
    outputs = {"y": np.float32(np.hstack([boxes, tail])[None])}
    layout = "xyxy,scores" if count else "xyxy,score,class"
    scorer = scorer_for(dataset, model_of(outputs), [outputs], layout)
    return scorer.score(scorer.records([0], outputs, [unchanged(20, 10)]))


@pytest.mark.parametrize(
    ("ids", "own", "count", "given"),
    [
        (COCO_IDS, 13, 80, [11]),
        (COCO_IDS, 13, 91, [13]),
        (COCO_IDS, 13, 90, [12]),
        ([1, 13], 13, 80, [11]),
        (COCO_IDS, 13, None, [11, 0]),
        (COCO_IDS, 13, None, [13, 84]),
        ([1, 2, 3], 2, 3, [1]),
        ([1, 2, 3], 2, 4, [2]),
        ([0, 1, 2, 3], 2, 3, [1]),
        ([0, 1, 2, 3], 2, None, [2]),
    ],
)
def test_category_ids_become_the_models_classes(ids, own, count, given, tmp_path):
    dataset = dataset_of(tmp_path, 1, [(0, own, (0, 2, 8, 6))], {n: f"c{n}" for n in ids}, (20, 10))
    assert score_of_one_box(dataset, count, *given) == pytest.approx(100)


@pytest.mark.parametrize(("count", "cause"), [(7, "has 7 classes"), (None, "do not show")])
def test_ids_that_may_be_counted_either_way_are_refused(count, cause, tmp_path):
    dataset = dataset_of(tmp_path, 1, [(0, 2, (0, 2, 8, 6))], dict(enumerate("abc", 1)), (20, 10))
    with pytest.raises(InputError, match=f"ids from 1 to 3, and .*{cause}"):
        score_of_one_box(dataset, count, 2)


def test_cocos_80_classes_meet_a_model_of_its_ids_only_if_they_are_listed(tmp_path):
    files = [written(tmp_path / "a.jpg", "")]
    written(tmp_path / "a.txt", "11 0.2 0.5 0.4 0.6")
    with pytest.raises(InputError, match="suggests COCO's category ids"):
        score_of_one_box(read_dataset(tmp_path, files), 91, 13)
    written(tmp_path / "classes.txt", "\n".join(f"c{n}" for n in range(80)))
    assert score_of_one_box(read_dataset(tmp_path, files), 91, 13) == pytest.approx(100)
    with pytest.raises(InputError, match="the class 11, but the model's 5 classes"):
        score_of_one_box(read_dataset(tmp_path, files), 5, 1)


def test_the_best_of_very_many_boxes_are_suppressed_and_cut_to_a_hundred(tmp_path):
    dataset = dataset_of(tmp_path, 1, [(0, 1, (0, 2, 8, 6))], {0: "a", 1: "b"}, (20, 10))
    corners = np.random.default_rng(0).uniform(9, 19, (4000, 2)) / (1, 2)
    rows = np.hstack([corners, corners + 0.2, np.full((4000, 2), 0.3)])
    rows[-2:] = [[0, 2, 8, 6.9, 0, 0.8], [0, 2, 8, 8, 0, 0.9]]
    outputs = {"y": np.float32(rows[None])}
    scorer = scorer_for(dataset, model_of(outputs), [outputs], "xyxy,scores")
    (record,) = scorer.records([0], outputs, [unchanged(20, 10)])
    assert record.scores.tolist() == pytest.approx([0.9] + [0.3] * 99)
    assert by_class(scorer, [record]) == {"b": (pytest.approx(100), 1)}
