"""Convert image files to samples: (pixel - mean) / deviation, in the model's size and layout."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps

from precfix.errors import InputError, first_line
from precfix.model.graph.model import Model, Sample, Shape
from precfix.model.graph.weights import Array
from precfix.options import Options
from precfix.samples.check import checked
from precfix.samples.limits import check_size
from precfix.samples.placement import Placement, placed
from precfix.samples.shapes import show
from precfix.samples.stacks import Labelled

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
CHANNEL_COUNTS = frozenset(_MODES)
_TIFF_BITS = 258  # the tag BitsPerSample


@dataclass(frozen=True)
class _ImageFormat:
    """The image format of the model's input.

    `batch` is None if the input has no batch axis. `size` is the width and the height.
    """

    batch: int | None
    channels: int
    channels_first: bool
    size: tuple[int, int] | None


def read_images(model: Model, options: Options, files: Mapping[str, Path]) -> Labelled:
    """Read image files as samples of one batch each.

    `files` maps labels to paths. An incomplete last batch is filled with the first images.
    """
    batch, paths = batch_size(model, options), cycle(files.values())
    for label in list(files)[::batch]:
        yield label, read_batch(model, options, list(islice(paths, batch)))[0]


def batch_size(model: Model, options: Options) -> int:
    """Return the number of images in one sample."""
    return _image_format(model, options).batch or 1


def read_batch(
    model: Model, options: Options, paths: Sequence[Path]
) -> tuple[Sample, list[Placement]]:
    """Read at most one batch of images as a sample, and return it with each image's placement.

    An incomplete batch is filled by repeating its images.
    """
    frame, name = _image_format(model, options), model.graph.inputs[0]
    mean, deviation = normalisation(options, frame.channels, required=model.is_float(name))
    batch = frame.batch or 1
    if frame.size:
        check_size(f"The input '{name}'", (batch, frame.channels, *frame.size[::-1]), 4)
    pictures, placements = zip(*(_pixels(path, frame, options) for path in paths), strict=True)
    values = (np.stack(list(islice(cycle(pictures), batch))) - mean) / deviation
    values = values.transpose(0, 3, 1, 2) if frame.channels_first else values
    sample = checked(model, paths[0].name, {name: values if frame.batch else values[0]})
    return sample, list(placements)


def _image_format(model: Model, options: Options) -> _ImageFormat:
    if len(names := model.graph.inputs) != 1:
        raise InputError(
            f"Images can fill only one input, but the model needs {len(names)} "
            f"({', '.join(names)}). Give each of the other inputs with --load-inputs "
            "NAME:FILE.npy."
        )
    name = names[0]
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
            f"The shape {show(shape)} of '{name}' does not show which axis has the 1, 3 or 4 "
            "channels. Give --image-layout nchw or nhwc."
        )
    first = options.image_layout == "nchw" if options.image_layout else first
    channels, height, width = shape[-3:] if first else (shape[-1], *shape[-3:-1])
    if isinstance(channels, int) and channels not in _MODES:
        raise InputError(
            f"With this --image-layout, '{name}' of shape {show(shape)} has {channels} channels, "
            "but images have 1, 3 or 4. Correct --image-layout, or give arrays with --inputs."
        )
    batch = None if len(shape) == 3 else shape[0] if isinstance(shape[0], int) else 1
    height, width = options.image_size or (height, width)
    size = (width, height) if isinstance(width, int) and isinstance(height, int) else None
    if size is None and (batch or 1) > 1:
        raise InputError(
            "All images in a batch must have the same size, but the model's height or width is "
            "dynamic. Give --image-size."
        )
    return _ImageFormat(batch, channels if isinstance(channels, int) else 3, first, size)


def normalisation(options: Options, channels: int, *, required: bool) -> tuple[Array, Array]:
    """Return the mean and the standard deviation for pixel values in 0..255.

    There is no default for a float input, because the scale decides whether the model overflows.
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
            "channels. Correct the number of values."
        )
    fractions, largest_mean = deviation.max() < 1, np.abs(mean).max()
    if largest_mean > 1 if fractions else 0 < largest_mean < 1:
        raise InputError(
            "One of --image-mean and --image-std seems to be for pixels in 0..1, and the other "
            "for 0..255. Give both for 0..255, such as 127.5 and 127.5."
        )
    unit = 255 if fractions else 1
    return (mean * unit).astype(np.float32), (deviation * unit).astype(np.float32)


@contextmanager
def opened(path: Path, remedy: str) -> Iterator[ImageFile.ImageFile]:
    """Open an image file. Any failure to decode it becomes an error that ends with `remedy`."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path) as stored:
                yield stored
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise InputError(f"{path} is not a usable image ({first_line(error)}). {remedy}") from error


def _pixels(path: Path, frame: _ImageFormat, options: Options) -> tuple[Array, Placement]:
    """Load one image as an HWC array in the input's size, and return it with its placement."""
    with opened(path, "Remove it, or save the preprocessed sample as .npy.") as stored:
        if _has_over_8_bits(stored):
            raise ValueError("it has more than 8 bits in a channel")
        if getattr(stored, "n_frames", 1) > 1 and stored.format != "MPO":
            raise ValueError("it contains several images")
        image = (ImageOps.exif_transpose(stored) or stored).convert(_MODES[frame.channels])
        pixels, placement = placed(image, frame.size, options)
    if options.image_order == "bgr" and frame.channels > 1:
        pixels = pixels[..., [2, 1, 0, 3][: frame.channels]]
    return pixels, placement


def _has_over_8_bits(stored: ImageFile.ImageFile) -> bool:
    """Whether an image has more than 8 bits per channel.

    Pillow reduces colour images to 8 bits as it decodes them, so this reads the decoder's settings.
    """
    settings = stored.tile[0][3] if stored.tile else ()
    first, *others = settings if isinstance(settings, tuple) and settings else (settings,)
    if stored.format == "PPM" and others and others[0] > 255:  # the largest value
        return True
    bits = getattr(stored, "tag_v2", {}).get(_TIFF_BITS, (8,))
    return stored.mode.startswith(("I", "F")) or max(bits) > 8 or str(first).endswith(";16B")
