"""Index masks, and the mIoU of a model's maps against them."""

import numpy as np
import pytest
from PIL import Image

from precfix.checks.labels.dataset import read_dataset
from precfix.checks.labels.drop import paired_drop
from precfix.checks.labels.scoring import scorer_for
from precfix.errors import InputError
from precfix.samples.placement import Placement
from tests.checks.labels.making import by_class, model_of, pictures, unchanged, written

MASK = np.array([[0, 0, 1, 1], [0, 255, 1, 2]])


@pytest.fixture
def two(tmp_path):
    return pictures(tmp_path / "images/val", "a.jpg", "b_leftImg8bit.png")


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "I;16"])
def test_a_mask_gives_its_indices(mode, two, tmp_path):
    image = Image.fromarray(np.uint16(MASK) if mode == "I;16" else np.uint8(MASK)).convert(mode)
    if mode == "P":
        image.putpalette(np.random.default_rng(0).bytes(768))
    (tmp_path / "masks").mkdir()
    image.save(tmp_path / "masks/a.png")
    dataset = read_dataset(tmp_path / "masks", two)
    assert (dataset.task, dataset.pictures) == ("segmentation", two[:1])
    assert dataset.label(0).tolist() == MASK.tolist()
    assert "not scored: 1" in dataset.warnings[0]


def test_masks_may_lie_beside_their_images_and_add_to_their_names(two, tmp_path):
    for name in ("a_mask.png", "b_gtFine_labelTrainIds.png"):
        written(tmp_path / "images/val" / name, MASK)
    dataset = read_dataset(tmp_path / "images/val", two)
    assert (dataset.task, dataset.pictures, dataset.warnings) == ("segmentation", two, [])


def test_a_black_and_white_mask_has_two_classes(two, tmp_path):
    written(tmp_path / "masks/a.png", np.array([[0, 255]]))
    dataset = read_dataset(tmp_path / "masks", two[:1])
    assert dataset.label(0).tolist() == [[0, 1]]
    assert "255 is read as class 1" in dataset.warnings[0]


def test_a_yaml_names_the_masks_and_maps_their_values(two, tmp_path):
    written(tmp_path / "truth/val/a.png", MASK)
    text = "val: images/val\nmasks_dir: truth\nlabel_mapping: {-1: 0, 0: ignore_label, 2: 0}"
    dataset = read_dataset(written(tmp_path / "data.yaml", text), None)
    assert dataset.label(0).tolist() == [[255, 255, 1, 1], [255, 255, 1, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (np.dstack([MASK, MASK, 0 * MASK]), "contains colours"),
        (np.full((2, 4), 255), "contain only 255"),
        ("text", "not a usable image"),
    ],
)
def test_an_unusable_mask_is_refused(content, message, two, tmp_path):
    written(tmp_path / "masks/a.png", content)
    with pytest.raises(InputError, match=message):
        read_dataset(tmp_path / "masks", two)


@pytest.fixture
def scored(two, tmp_path):
    def call(mask, outputs, placement=None, picture=None):
        placement = placement or unchanged(*mask.shape[::-1])
        dataset = read_dataset(written(tmp_path / "masks/a.png", mask).parent, two[:1])
        outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
        model = model_of(outputs, picture or "1,3,{1},{0}".format(*placement.input))
        scorer = scorer_for(dataset, model, [outputs], None)
        return scorer, scorer.records([0], outputs, [placement])

    return call


def enlarged(values):
    return np.kron(values, np.ones((4, 4), int))


GIVEN = enlarged([[0, 1, 1, 1], [0, 2, 1, 3]])
PLANES = np.eye(5, dtype=np.float32)[GIVEN][None]


@pytest.mark.parametrize("picture", [None, "N,3,H,W"])
@pytest.mark.parametrize(
    "outputs",
    [
        PLANES,
        PLANES.transpose(0, 3, 1, 2) * 9 - 4,
        GIVEN[None],
        np.float32(GIVEN[None, None]),
        {"classes": np.ones((1, 5)), "main": PLANES, "auxiliary": -PLANES},
    ],
)
def test_each_form_of_map_gives_the_same_score(outputs, picture, scored):
    scorer, records = scored(enlarged(MASK), outputs, picture=picture)
    points = {"0": (pytest.approx(200 / 3), 48), "1": (75, 48), "2": (0, 16)}
    assert (scorer.name, by_class(scorer, records)) == ("mIoU", points)
    assert scorer.score(records) == pytest.approx((200 / 3 + 75) / 3)
    assert 100 / 7 < scorer.chance < 25


@pytest.mark.parametrize("values", [(0.1, 0.9), (-4.5, 4.5)])
def test_one_coarse_plane_is_interpolated_before_its_threshold(values, scored):
    low, high = values
    plane = np.float32([[low, low, (low + 3 * high) / 4, low]] * 2)
    mask = np.tile(np.isin(np.arange(16), (9, 10)), (8, 1))
    scorer, records = scored(mask, plane[None, None])
    assert scorer.score(records) == 100


@pytest.mark.parametrize(
    ("placement", "given", "pixels"),
    [
        (Placement((32, 16), (16, 16), (0.5, 0.5), (0, 4)), np.pad(GIVEN, ((4, 4), (0, 0))), 128),
        (Placement((32, 16), (8, 8), (0.5, 0.5), (-4, 0)), GIVEN[:, 4:12], 64),
    ],
)
def test_only_the_part_of_the_image_that_is_in_the_input_counts(placement, given, pixels, scored):
    scorer, records = scored(GIVEN, given[None], placement)
    assert scorer.score(records) == 100
    assert sum(count for _, count in by_class(scorer, records).values()) == pixels


@pytest.mark.parametrize("good", [PLANES, np.float32(GIVEN[None])])
def test_nan_is_no_class(good, scored):
    scorer, reference = scored(GIVEN, good)
    broken = scorer.records([0], {"y": good * np.nan}, [unchanged(16, 8)])
    drop = paired_drop(scorer, reference, broken)
    assert (drop.reference, drop.score, drop.low, len(drop.classes)) == (100, 0, 100, 4)


@pytest.mark.parametrize(
    ("mask", "outputs", "message"),
    [
        (GIVEN + 2, PLANES, "the class 5, but the model's 5 classes"),
        (GIVEN, np.ones((1, 84, 2100)), "no output is a segmentation map"),
        (GIVEN.T, PLANES, "is 8x16, but its image is 16x8"),
    ],
)
def test_masks_that_do_not_fit_are_refused(mask, outputs, message, scored):
    with pytest.raises(InputError, match=message):
        scored(mask, outputs, unchanged(16, 8))
