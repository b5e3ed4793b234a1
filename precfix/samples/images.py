"""Turn image files into samples: (pixel - mean) / deviation, in the model's size and layout."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from precfix.errors import InputError, first_line
from precfix.graph.model import Model, Shape
from precfix.graph.weights import Array
from precfix.options import Options
from precfix.samples.limits import check_size
from precfix.samples.shapes import show
from precfix.samples.stacks import Labelled

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
CHANNEL_COUNTS = frozenset(_MODES)
_TIFF_BITS = 258  # the tag BitsPerSample
_LETTERBOX_GREY = 114  # as the YOLO family pads


@dataclass(frozen=True)
class _Frame:
    """What the model takes. `batch` is None without a batch axis; `size` is width and height."""

    batch: int | None
    channels: int
    channels_first: bool
    size: tuple[int, int] | None


def read_images(model: Model, options: Options, files: Mapping[str, Path]) -> Labelled:
    """Read images as samples.

    `files` are given by label. The last batch is filled from the start.
    """
    if len(names := model.graph.inputs) != 1:
        raise InputError(
            f"Images fill one input, but the model needs {len(names)} ({', '.join(names)}). "
            "Give each of the others with --load-inputs NAME:FILE.npy."
        )
    frame = _frame(model, options, name := names[0])
    mean, deviation = normalisation(options, frame.channels, required=model.is_float(name))
    batch, paths = frame.batch or 1, cycle(files.values())
    if frame.size:
        check_size(f"The input '{name}'", (batch, frame.channels, *frame.size[::-1]), 4)
    for label in list(files)[::batch]:
        pixels = np.stack([_pixels(path, frame, options) for path in islice(paths, batch)])
        values = (pixels - mean) / deviation
        values = values.transpose(0, 3, 1, 2) if frame.channels_first else values
        yield label, {name: values if frame.batch else values[0]}


def _frame(model: Model, options: Options, name: str) -> _Frame:
    declared = model.interface[name].shape
    asked = options.opt_shapes.get(name) or options.shapes.get(name)
    shape: Shape = asked or declared or ()
    if len(shape) not in (3, 4):
        raise InputError(
            f"The input '{name}' has shape {show(declared)}, which is not that of an image. "
            "Give arrays with --inputs, or set the shape with --shapes."
        )
    first, last = shape[-3] in _MODES, shape[-1] in _MODES
    if not options.image_layout and first == last:
        raise InputError(
            f"The shape {show(shape)} of '{name}' does not tell where 1, 3 or 4 channels are. "
            "Give --image-layout nchw or nhwc."
        )
    first = options.image_layout == "nchw" if options.image_layout else first
    channels, height, width = shape[-3:] if first else (shape[-1], *shape[-3:-1])
    if isinstance(channels, int) and channels not in _MODES:
        raise InputError(
            f"In that layout '{name}', of shape {show(shape)}, has {channels} channels, and "
            "images have 1, 3 or 4. Correct --image-layout, or give arrays with --inputs."
        )
    batch = None if len(shape) == 3 else shape[0] if isinstance(shape[0], int) else 1
    height, width = options.image_size or (height, width)
    size = (width, height) if isinstance(width, int) and isinstance(height, int) else None
    if size is None and (batch or 1) > 1:
        raise InputError("The images of one batch need one size. Give --image-size.")
    return _Frame(batch, channels if isinstance(channels, int) else 3, first, size)


def normalisation(options: Options, channels: int, *, required: bool) -> tuple[Array, Array]:
    """Give the mean and the deviation, in units of pixels.

    The scale decides whether a model overflows, so none is assumed.
    """
    if required and options.image_std is None:
        raise InputError(
            "The model takes floats, so say how its pixels are scaled: --image-std 255 for 0..1, "
            "--image-std 1 for 0..255, or the --image-mean and --image-std it was trained with."
        )
    mean, deviation = np.array(options.image_mean or (0,)), np.array(options.image_std or (1,))
    if not {len(mean), len(deviation)} <= {1, channels}:
        raise InputError(
            f"--image-mean and --image-std take one number, or one for each of {channels} "
            "channels. Correct their length."
        )
    fractions, largest_mean = deviation.max() < 1, np.abs(mean).max()
    if largest_mean > 1 if fractions else 0 < largest_mean < 1:
        raise InputError(
            "One of --image-mean and --image-std looks meant for pixels in 0..1, and the other "
            "for 0..255. Give both for 0..255, such as 127.5 and 127.5."
        )
    unit = 255 if fractions else 1
    return (mean * unit).astype(np.float32), (deviation * unit).astype(np.float32)


def _pixels(path: Path, frame: _Frame, options: Options) -> Array:
    """Height, width and channels."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as stored:
                if _is_deep(stored):
                    raise ValueError("it has more than 8 bits in a channel")
                if getattr(stored, "n_frames", 1) > 1 and stored.format != "MPO":
                    raise ValueError("it holds several pictures")
                image = (ImageOps.exif_transpose(stored) or stored).convert(_MODES[frame.channels])
            image = _resized(image, frame.size, options.image_fit) if frame.size else image
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InputError(
            f"{path} is not a usable image ({first_line(error)}). "
            "Remove it, or save the preprocessed sample as .npy."
        ) from error
    pixels = np.atleast_3d(np.asarray(image))
    if options.image_order == "bgr" and frame.channels > 1:
        return pixels[..., [2, 1, 0, 3][: frame.channels]]
    return pixels


def _is_deep(stored: ImageFile.ImageFile) -> bool:
    """Pillow cuts colour to 8 bits as it decodes, so only its decoder's settings tell."""
    settings = stored.tile[0][3] if stored.tile else ()
    first, *others = settings if isinstance(settings, tuple) and settings else (settings,)
    if stored.format == "PPM" and others and others[0] > 255:  # the largest value
        return True
    bits = getattr(stored, "tag_v2", {}).get(_TIFF_BITS, (8,))
    return stored.mode.startswith(("I", "F")) or max(bits) > 8 or str(first).endswith(";16B")


def _resized(image: Image.Image, size: tuple[int, int], fit: str) -> Image.Image:
    method = Image.Resampling.BILINEAR
    if fit == "crop":
        return ImageOps.fit(image, size, method)
    if fit == "letterbox":
        return ImageOps.pad(image, size, method, (_LETTERBOX_GREY,) * len(image.mode))
    return image.resize(size, method)
