"""The data for the report's gallery: images, with the boxes, masks or classes found in them."""

import base64
import io
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageColor

from precfix.model.graph.weights import Array

_LONGEST_SIDE, _MASK_OPACITY = 480, 130
_GOLDEN_ANGLE = 137.5  # which keeps the hues of neighbouring classes apart


@dataclass(frozen=True)
class Box:
    """A detection in the input's pixels. It is rotated about its centre by `degrees`."""

    corners: tuple[float, ...]
    degrees: float
    label: int
    text: str
    points: tuple[tuple[float, float], ...] = ()
    mask: str | None = None  # the URI of an image that fills the box

    @property
    def colour(self) -> str:
        return colour_of(self.label)


@dataclass(frozen=True)
class Findings:
    """What FP32 or the plan finds in an image. `mask` is the URI of an overlay for all of it."""

    caption: str
    boxes: tuple[Box, ...] = ()
    mask: str | None = None


@dataclass(frozen=True)
class Pair:
    """One image, with the input's width and height, and the findings of FP32 and of the plan."""

    label: str
    picture: str
    size: tuple[int, int]
    fp32: Findings
    plan: Findings


def colour_of(label: int) -> str:
    """Return the CSS colour of a class."""
    return f"hsl({label * _GOLDEN_ANGLE % 360:.0f},85%,50%)"


def picture_uri(pixels: Array) -> str:
    """Encode an HWC image with values in 0..255 as the data URI of a small JPEG."""
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return _uri(image, "jpeg")


def mask_uri(labels: Array) -> str:
    """Encode a map of classes as the data URI of a PNG. Negative classes are transparent."""
    step = -(-max(labels.shape) // (_LONGEST_SIDE // 2))
    present, places = np.unique(small := labels[::step, ::step], return_inverse=True)
    colours = [
        (*ImageColor.getrgb(colour_of(n)), _MASK_OPACITY * (n >= 0)) for n in present.tolist()
    ]
    return _uri(Image.fromarray(np.array(colours, np.uint8)[places.reshape(small.shape)]), "png")


def _uri(image: Image.Image, kind: str) -> str:
    image.save(stream := io.BytesIO(), kind)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"
