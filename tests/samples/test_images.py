"""A folder of images as samples."""

import numpy as np
import pytest
from PIL import Image

from precfix.errors import InputError
from precfix.samples.read import gather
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
        ("1,3,6,5", {"image_mean": 0.5, "image_std": 255}, "looks meant for pixels in 0..1"),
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


def test_a_deep_or_damaged_image_is_refused(read, tmp_path):
    Image.new("I;16", (4, 4), 4000).save(path := tmp_path / "images" / "cats" / "1.PNG")
    with pytest.raises(InputError, match="more than 8 bits"):
        read("1,1,4,5", image_std=1)
    path.write_text("not an image")
    with pytest.raises(InputError, match=r"1\.PNG is not a usable image"):
        read("1,1,4,5", image_std=1)
