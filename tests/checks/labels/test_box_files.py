"""A detector's labels: YOLO's text files, COCO's JSON and Ultralytics' YAML."""

import numpy as np
import pytest
from PIL import ExifTags, Image

from precfix.checks.labels.dataset import read_dataset
from precfix.errors import InputError
from tests.checks.labels.making import coco, pictures, written

ROW, BOX = "2 0.75 0.5 0.25 0.5\n", [[2, 12.5, 2.5, 17.5, 7.5]]


@pytest.fixture
def two(tmp_path):
    return pictures(tmp_path / "images/val", "a.jpg", "b.jpg")


@pytest.mark.parametrize(
    "text",
    [
        ROW,
        "\ufeff2.0\t0.75  0.5 0.25 0.5 \r\n\r\n",
        "2 0,75 0,5 0,25 0,5",
        "2,0.75,0.5,0.25,0.5",
        "2 0.75 0.5 0.25 0.5 0.93",
        "2 0.625 0.25 0.875 0.75 0.7 0.75",
        "2 0.875 0.75 0.625 0.75 0.625 0.25 0.875 0.25",
        "2 0.75 0.5 0.25 0.5 0.7 0.4 2",
        "2 0.75 0.5 0.25 0.5 0.7 0.4 2 0 0 0",
    ],
)
def test_each_kind_of_row_gives_its_box(text, two, tmp_path):
    if text.startswith("2 0.625"):  # polygons of one length alone could be key points
        written(tmp_path / "labels/b.txt", ROW)
    written(tmp_path / "labels/a.txt", text)
    dataset = read_dataset(tmp_path / "labels", two)
    assert dataset.task == "detection"
    np.testing.assert_allclose(dataset.label(0), BOX)


def test_an_image_with_no_file_is_background(two, tmp_path):
    written(tmp_path / "images/val/a.txt", ROW)
    written(tmp_path / "images/val/classes.txt", "cat\ndog\nsea lion\n")
    dataset = read_dataset(tmp_path / "images/val", two)
    assert (dataset.pictures, dataset.label(1).shape) == (two, (0, 5))
    assert dataset.classes.names[2] == "sea lion"
    assert [each.split("val ")[-1] for each in dataset.warnings] == [
        "count as background: 1, such as b.jpg."
    ]


def test_another_splits_namesake_is_not_an_images_label(two, tmp_path):
    for name, text in {"val/a": ROW, "train/a": "0 .5 .5 1 1", "train/b": "0 .5 .5 1 1"}.items():
        written(tmp_path / f"labels/{name}.txt", text)
    dataset = read_dataset(tmp_path / "labels", two)
    assert [dataset.label(n).tolist() for n in (0, 1)] == [BOX, []]


def test_boxes_are_in_the_upright_image(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (10, 20)).save(tmp_path / "a.jpg", exif=exif)
    written(tmp_path / "a.txt", ROW)
    assert read_dataset(tmp_path, [tmp_path / "a.jpg"]).label(0).tolist() == BOX


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a", ROW + "2 15 5 5 5", r"a\.txt, line 2: 15 looks like pixels"),
        ("a", "cat 0.5 0.5 0.2 0.2", "is not five or more numbers"),
        ("a", "2 0.5 0.5 nan 0.2", "is not five or more numbers"),
        ("a", "0.5 0.5 0.2 0.2 1", "0.5 is not a class number"),
        ("a", "2 0.5 0.5 -0.2 0.2", "negative size"),
        ("a", "2 0.5 0.5 0.2 0.2 0.5 0.5", "polygon or a box with key points"),
        ("a", "", "have no objects"),
        ("x", ROW, "match no image"),
    ],
)
def test_unusable_text_files_are_refused(name, text, message, two, tmp_path):
    written(tmp_path / f"labels/{name}.txt", text)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / "labels", two)


def test_misnamed_files_do_not_turn_most_images_into_background(tmp_path):
    files = pictures(tmp_path / "images", "a.jpg", "b.jpg", "c.jpg")
    for name in ("a", "b_label", "c_label"):
        written(tmp_path / f"labels/{name}.txt", ROW)
    with pytest.raises(InputError, match="Most images have no label"):
        read_dataset(tmp_path / "labels", files)
    with pytest.raises(InputError, match="--inputs"):
        read_dataset(tmp_path / "labels", None)


@pytest.mark.parametrize(
    ("place", "text"),
    [
        ("data.yaml", "path: .\nval: images/val\ntrain: images/absent"),
        ("data.yml", "val: [images/val]\nnc: 3"),
        ("configs/data.yaml", "path: ..\nvalidation: images\\val"),
        ("configs/data.yaml", "path: {root}\nval: val.txt"),
        ("data.yaml", "path: /of/another/machine\nval: images/val"),
        ("data.yaml", "val: ../images/val"),
    ],
)
def test_a_yaml_names_the_images(place, text, two, tmp_path):
    written(tmp_path / "labels/val/a.txt", ROW)
    written(tmp_path / "val.txt", f"./images/val/a.jpg\r\n{two[1]}\r\n\r\n")
    text = text.format(root=tmp_path) + "\nnames: [cat, dog, no]"
    dataset = read_dataset(written(tmp_path / place, text), None)
    assert (dataset.pictures, dataset.label(0).tolist()) == (two, BOX)
    assert dataset.classes.names[2] == "no"


def test_a_yaml_labels_the_given_images_of_any_split(two, tmp_path):
    given = pictures(tmp_path / "images/train", "a.jpg")
    written(tmp_path / "labels/val/a.txt", "0 .5 .5 1 1")
    written(tmp_path / "labels/train/a.txt", "2 0.75 0.5 0.25 0.5 0.7 0.4")
    written(tmp_path / "test.txt", "./images/test/never-downloaded.jpg")
    text = "train: images/train\nval: images/val\ntest: test.txt\nkpt_shape: [1, 2]"
    dataset = read_dataset(written(tmp_path / "data.yaml", text), given)
    assert (dataset.pictures, dataset.label(0).tolist(), dataset.warnings) == (given, BOX, [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: images/val", "there is no `val`"),
        ("val: images/other", "line 1: .*other does not exist"),
        ("val: {images: a}", "must be a folder"),
        ("val: val.txt", r"val\.txt, line 1: gone\.jpg does not exist"),
        ("val: images/val", r"For a\.jpg, it would be .*labels/val/a\.txt"),
        ("val: images/val\nnames: {cat: 0}", "line 2: `names` cannot be"),
    ],
)
def test_an_unusable_yaml_is_refused(text, message, two, tmp_path):
    written(tmp_path / "val.txt", "gone.jpg")
    with pytest.raises(InputError, match=message):
        read_dataset(written(tmp_path / "data.yaml", text), None)


def test_cocos_json_finds_its_images_and_follows_their_size(two, tmp_path):
    pictures(tmp_path / "images/train", "a.jpg", "b.jpg")
    objects = [(0, 2, (25, 5, 10, 10)), (0, 2, (0, 0, 9, 9), 1)]
    content = coco(["a.jpg", "b.jpg"], objects, {2: "cat"}, size=(40, 20))
    dataset = read_dataset(written(tmp_path / "annotations/instances_val.json", content), None)
    assert (dataset.pictures, dataset.label(0).tolist(), len(dataset.label(1))) == (two, BOX, 0)


def test_an_image_that_the_json_does_not_list_is_not_scored(two, tmp_path):
    content = coco(["b.jpg"], [(0, 2, (12.5, 2.5, 5, 5))], {2: "cat"}, size=(None, None))
    dataset = read_dataset(written(tmp_path / "val.json", content), two)
    assert (dataset.pictures, dataset.label(0).tolist()) == (two[1:], BOX)
    assert "not scored: 1" in dataset.warnings[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "is not JSON"),
        ([{"image_id": 1, "score": 0.5}], "it is a list"),
        (coco(["a.jpg"], [(0, 2, (1, 1, 2, 2, 0.3))], {2: "cat"}), "at annotations.0.bbox"),
        (coco(["a.jpg"], [(0, 5, (1, 1, 2, 2))], {2: "cat"}), "the category 5"),
        (coco(["a.jpg"], [], {2: "cat"}), "has no object"),
    ],
)
def test_an_unusable_json_is_refused(content, message, two, tmp_path):
    with pytest.raises(InputError, match=message):
        read_dataset(written(tmp_path / "val.json", content), two)
