"""Resize an image to the input's size as a deployed pipeline does, and record the mapping."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from precfix.model.graph.weights import Array
from precfix.options import Options

_Size = tuple[int, int]
_Box = tuple[float, float, float, float]
_PILLOW_FILTERS = {"smooth": Image.Resampling.BILINEAR, "nearest": Image.Resampling.NEAREST}


@dataclass(frozen=True)
class Placement:
    """The mapping from an image's pixels to the input's. Each pair has x, or the width, first.

    A point of the image is at `point * scale + offset` in the input. A crop has a negative offset.
    """

    picture: _Size
    input: _Size
    scale: tuple[float, float] = (1.0, 1.0)
    offset: tuple[float, float] = (0.0, 0.0)

    def in_picture(self, corners: Array) -> Array:
        """Map boxes from the input's pixels to the image's, and clip them to the image."""
        moved = (corners - np.tile(self.offset, 2)) / np.tile(self.scale, 2)
        return np.asarray(moved.clip(0, np.tile(self.picture, 2)))


def placed(image: Image.Image, size: _Size | None, options: Options) -> tuple[Array, Placement]:
    """Fit an image to `size`, and return it as an HWC array with its placement.

    If `size` is None, the image keeps its own size.
    """
    size = size or image.size
    whole, target = np.array(image.size), np.array(size)
    taken, filled, corner = whole, target, np.zeros(2, int)
    if options.image_fit == "crop":
        taken = np.minimum(target * (whole / target).min(), whole)
    elif options.image_fit == "letterbox":  # Ultralytics rounds the size
        filled = np.rint(whole * (target / whole).min()).astype(int).clip(1)
        corner = (target - filled) // 2
    elif options.image_fit == "letterbox-top-left":  # YOLOX and nvinfer round it down
        tight = (target / whole).argmin()
        filled = (whole * target[tight] // whole[tight]).clip(1)
    start, scale = (whole - taken) / 2, filled / taken
    (left, top), (width, height) = corner.tolist(), filled.tolist()
    box = (*start.tolist(), *(start + taken).tolist())
    pixels = np.full((*size[::-1], len(image.getbands())), options.image_pad, np.uint8)
    inner = _resized(image, (width, height), box, options.image_resize)
    pixels[top : top + height, left : left + width] = inner
    offset = corner - start * scale
    return pixels, Placement(image.size, size, tuple(scale.tolist()), tuple(offset.tolist()))


def _resized(image: Image.Image, size: _Size, box: _Box, method: str) -> Array:
    """Resize the part of an image that lies within `box`."""
    if method in _PILLOW_FILTERS:
        return np.atleast_3d(np.asarray(image.resize(size, _PILLOW_FILTERS[method], box)))
    left, top, right, bottom = box
    pixels = np.atleast_3d(np.asarray(image))
    rows = interpolated(pixels, 0, top + (np.arange(size[1]) + 0.5) * (bottom - top) / size[1])
    values = interpolated(rows, 1, left + (np.arange(size[0]) + 0.5) * (right - left) / size[0])
    return np.asarray(values + 0.5, np.uint8)


def interpolated(values: Array, axis: int, places: Array) -> Array:
    """Interpolate between the two nearest values, as OpenCV's INTER_LINEAR does on each axis.

    The first value's centre is at 0.5. Positions beyond the outer centres get the edge values.
    """
    last = values.shape[axis] - 1
    places = (places - 0.5).clip(0, last)
    below = places.astype(int)
    weights = (places - below).astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
    first = values.take(below, axis).astype(np.float32, copy=False)
    return np.asarray(first + (values.take(np.minimum(below + 1, last), axis) - first) * weights)
