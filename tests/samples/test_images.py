"""A folder of images as samples."""

import numpy as np
import pytest
from PIL import Image, ImageOps

from precfix.errors import InputError
from precfix.samples.images import batch_size, read_batch
from precfix.samples.read import gather
from precfix.storage.plan_options import written_options
from tests.loading import loaded, options

COLOUR = (255, 102, 0)


@pytest.fixture
def read(tmp_path):
    (folder := tmp_path / "images" / "cats").mkdir(parents=True)
    for index in range(3):
        Image.new("RGB", (16, 8), COLOUR).save(folder / f"{index}.PNG")

    def call(shape, kind="float", **given):
        model = loaded(f"({kind}[{shape}] x) => ({kind}[{shape}] y) {{ y = Identity(x) }}")
        return gather(model, options(inputs=folder.parent, **given), tmp_path / "scratch")

    return call


@pytest.mark.parametrize(
    ("given", "pixel"),
    [
        ({"image_std": 1}, COLOUR),
        ({"image_std": 255, "image_order": "bgr"}, (0, 0.4, 1)),
        ({"image_mean": "127.5", "image_std": "127.5"}, (1, -0.2, -1)),
        ({"image_mean": "0.5,0.4,0.2", "image_std": [0.25, 0.2, 0.1]}, (2, 0, -2)),
    ],
)
def test_pixels_are_normalised(read, given, pixel):
    samples = read("1,3,6,5", **given)
    assert samples.labels == ["cats/0.PNG", "cats/1.PNG", "cats/2.PNG"]
    np.testing.assert_allclose(samples.get(0)["x"][0, :, 2, 2], pixel, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "given", "count", "sizes"),
    [
        ("N,6,5,3", {}, 3, (1, 6, 5, 3)),
        ("2,1,6,5", {}, 2, (2, 1, 6, 5)),
        ("3,H,W", {}, 3, (3, 8, 16)),
        ("N,3,H,W", {"image_size": "6x5"}, 3, (1, 3, 6, 5)),
        ("N,C,H,W", {"shapes": "x:3x3x6x5"}, 1, (3, 3, 6, 5)),
        ("1,3,6,3", {"image_layout": "nhwc"}, 3, (1, 3, 6, 3)),
    ],
)
def test_size_layout_and_batch_follow_the_model(read, shape, given, count, sizes):
    assert read(shape, image_std=255, **given).shapes == [{"x": sizes}] * count


@pytest.mark.parametrize(("fit", "corner"), [("crop", COLOUR), ("letterbox", (114, 114, 114))])
def test_a_model_that_takes_bytes_gets_them_as_they_are(read, fit, corner):
    pixels = read("1,8,8,3", "uint8", image_fit=fit).get(0)["x"][0]
    assert (tuple(pixels[0, 0]), tuple(pixels[4, 4]), pixels.dtype) == (corner, COLOUR, np.uint8)


@pytest.mark.parametrize(
    ("shape", "given", "message"),
    [
        ("1,3,6,5", {}, "say how its pixels are scaled"),
        ("1,3,6,5", {"image_mean": 0.5, "image_std": 255}, "seems to be for pixels in 0..1"),
        ("1,3,6,5", {"image_std": "1,2"}, "each of 3 channels"),
        ("1,3,6,3", {"image_std": 1}, "Give --image-layout"),
        ("1,3,6,5", {"image_std": 1, "image_layout": "nhwc"}, "has 5 channels"),
        ("2,3,H,W", {"image_std": 1}, "Give --image-size"),
        ("1,3,H,W", {"image_std": 1, "image_size": 99999}, "limit of 2 GiB"),
        ("1,90", {"image_std": 1}, "not that of an image"),
    ],
)
def test_nothing_is_guessed(read, shape, given, message):
    with pytest.raises(InputError, match=message):
        read(shape, **given)


def test_a_16_bit_or_damaged_image_is_refused(read, tmp_path):
    Image.new("I;16", (4, 4), 4000).save(path := tmp_path / "images" / "cats" / "1.PNG")
    with pytest.raises(InputError, match="more than 8 bits"):
        read("1,1,4,5", image_std=1)
    path.write_text("not an image")
    with pytest.raises(InputError, match=r"1\.PNG is not a usable image"):
        read("1,1,4,5", image_std=1)


def byte_model(shape):
    return loaded(f"(uint8[{shape}] x) => (uint8[{shape}] y) {{ y = Identity(x) }}")


def read_one(tmp_path, pixels, size, **given):
    """Read a grey image into an input of this height and width."""
    Image.fromarray(np.uint8(pixels)).save(path := tmp_path / "one.png")
    model = byte_model(f"1,1,{size[0]},{size[1]}")
    sample, (placement,) = read_batch(model, options(image_layout="nchw", **given), [path])
    return sample["x"][0, 0], placement


@pytest.mark.parametrize("resize", ["smooth", "bilinear", "nearest"])
@pytest.mark.parametrize("fit", ["stretch", "crop", "letterbox", "letterbox-top-left"])
@pytest.mark.parametrize("shape", [(90, 160), (160, 90)])
def test_a_placement_leads_back_to_the_image(shape, fit, resize, tmp_path):
    picture = np.zeros(shape)
    picture[40:70, 50:80] = 255
    given = {"image_fit": fit, "image_resize": resize, "image_pad": 0}
    pixels, placement = read_one(tmp_path, picture, (70, 80), **given)
    rows, columns = np.nonzero(pixels > 127)
    box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert (placement.picture, placement.input) == (shape[::-1], (80, 70))
    np.testing.assert_allclose(placement.in_picture(box), [50, 40, 80, 70], atol=1.2)


@pytest.mark.parametrize(
    ("fit", "column"),
    [("letterbox", [7, 200, 200, 200, 7, 7]), ("letterbox-top-left", [200, 200, 7, 7, 7, 7])],
)
def test_a_letterbox_is_rounded_placed_and_padded_as_its_pipelines_do(fit, column, tmp_path):
    pixels, _ = read_one(tmp_path, np.full((9, 20), 200), (6, 6), image_fit=fit, image_pad=7)
    assert pixels.T.tolist() == [column] * 6


@pytest.mark.parametrize(
    ("resize", "row", "expected"),
    [
        ("bilinear", [0, 10, 30, 255, 255, 50, 60, 0], [20, 55]),
        ("bilinear", [0, 100], [0, 25, 75, 100]),
        ("nearest", [0, 10, 30, 255, 50, 60], [10, 50]),
    ],
)
def test_unsmoothed_resizing_reads_only_the_nearest_pixels(resize, row, expected, tmp_path):
    pixels, _ = read_one(tmp_path, [row], (1, len(expected)), image_resize=resize)
    assert pixels.tolist() == [expected]


def test_a_smooth_crop_is_pillows(tmp_path):
    picture = np.random.default_rng(0).integers(0, 256, (37, 61), np.uint8)
    expected = ImageOps.fit(Image.fromarray(picture), (12, 10), Image.Resampling.BILINEAR)
    pixels, _ = read_one(tmp_path, picture, (10, 12), image_fit="crop")
    np.testing.assert_array_equal(pixels, expected)


def test_a_short_batch_is_filled_with_its_own_images(tmp_path):
    paths, model = [tmp_path / "a.png", tmp_path / "b.png"], byte_model("3,1,6,5")
    for value, path in enumerate(paths, 1):
        Image.new("L", (8 * value, 8), value).save(path)
    sample, placements = read_batch(model, options(), paths)
    assert (batch_size(model, options()), sample["x"].dtype) == (3, np.uint8)
    assert sample["x"][:, 0, 0, 0].tolist() == [1, 2, 1]
    assert [each.picture for each in placements] == [(8, 8), (16, 8)]


def test_a_plan_records_how_images_were_resized():
    given = {"image_fit": "letterbox-top-left", "image_pad": 0, "image_resize": "nearest"}
    assert written_options(options(**given)).items() >= given.items()


@pytest.mark.parametrize("value", [256, -1, 0.5])
def test_the_padding_is_a_pixel_value(value):
    with pytest.raises(InputError, match="--image-pad"):
        options(image_pad=value)
