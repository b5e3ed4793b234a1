"""Options for input samples, their shapes and image preprocessing."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from precfix.options import sources, values
from precfix.options.spec import option
from precfix.options.values import (
    Count,
    Index,
    Shapes,
    one_of,
    parsed_by,
)

_FITS = ("stretch", "crop", "letterbox", "letterbox-top-left")


def _shapes(help: str) -> Any:
    return option({}, help, "NAME:1x3x8x8", "Dynamic shapes", repeatable=True)


def _image_size(value: Any) -> tuple[int, int]:
    found = values.sizes(value)
    if len(found) not in (1, 2) or 0 in found:
        raise ValueError("HEIGHTxWIDTH such as 480x640, or one number for a square")
    return found[0], found[-1]


def _deviations(value: Any) -> tuple[float, ...]:
    if min(found := values.numbers(value)) <= 0:
        raise ValueError("numbers above 0")
    return found


def _state(value: Any) -> tuple[str, ...]:
    pairs = [f"{k}:{v}" for k, v in value.items()] if isinstance(value, Mapping) else value
    if not all(":" in pair for pair in values.names(pairs)):
        raise ValueError("an output and the input that it feeds, such as next_state:state")
    return values.names(pairs)


# fmt: off
@dataclass(frozen=True)
class InputOptions:
    inputs: Annotated[Path | Iterable[Any], parsed_by(sources.samples)] | None = option(
        None, "Real input samples, as a file, a folder or a glob: .npz, .npy, images, Polygraphy's "
        ".json or ONNX test data. Without samples, precfix uses synthetic inputs.",
        "PATH", "Inputs", repeatable=True)
    load_inputs: Annotated[tuple[sources.InputFile, ...], parsed_by(sources.input_files)] = option(
        (), "A raw or .npy file for each input, in trtexec's syntax.",
        "NAME:FILE", "Inputs", repeatable=True)
    data_loader_script: Annotated[sources.Function, sources.parsed_as("load_data")] | None = option(
        None, "A Python function that yields samples, as in Polygraphy. NAME defaults to "
        "load_data.", "FILE.py[:NAME]", "Inputs")
    state: Annotated[tuple[str, ...], parsed_by(_state)] = option(
        (), "For a streaming model, feed this output back into this input. The samples in each "
        "folder then form one sequence.", "OUTPUT:INPUT", "Inputs", repeatable=True)
    max_samples: Count | None = option(
        None, "Read only the first N samples.", "N", "Inputs")
    input_range: Annotated[tuple[float, float], parsed_by(values.interval)] | None = option(
        None, "The range of synthetic float inputs. By default, several common ranges are used.",
        "LOW:HIGH", "Inputs")
    seed: Index = option(
        0, "The random seed for synthetic inputs.", "N", "Inputs")
    shapes: Shapes = _shapes("The shape of each dynamic input.")
    min_shapes: Shapes = _shapes(
        "The smallest shapes that the engine must accept.")
    opt_shapes: Shapes = _shapes(
        "The shapes to optimize and time the engine for.")
    max_shapes: Shapes = _shapes(
        "The largest shapes that the engine must accept.")
    image_mean: Annotated[tuple[float, ...], parsed_by(values.numbers)] | None = option(
        None, "The mean to subtract from each pixel: one number, or one for each channel.",
        "MEAN", "Images")
    image_std: Annotated[tuple[float, ...], parsed_by(_deviations)] | None = option(
        None, "The number to divide each pixel by, or one for each channel: 255 gives 0..1, and 1 "
        "keeps 0..255. If it is below 1, pixels are first scaled to 0..1, as in torchvision.",
        "STD", "Images")
    image_size: Annotated[tuple[int, int], parsed_by(_image_size)] | None = option(
        None, "The size to resize images to, if the model's height and width are dynamic.",
        "HxW", "Images")
    image_layout: Annotated[str, one_of("nchw", "nhwc")] | None = option(
        None, "The input's layout, if precfix cannot tell it from the shape.",
        "nchw|nhwc", "Images")
    image_order: Annotated[str, one_of("rgb", "bgr")] = option(
        "rgb", "The channel order that the model expects.", "rgb|bgr", "Images")
    image_fit: Annotated[str, one_of(*_FITS)] = option(
        "stretch", "How to fit an image to the input size: stretch, crop, letterbox (centered) or "
        "letterbox-top-left.", "FIT", "Images")
    image_pad: Annotated[Index, Field(le=255)] = option(
        114, "The pixel value of letterbox padding, in 0..255. DeepStream uses 0.",
        "VALUE", "Images")
    image_resize: Annotated[str, one_of("smooth", "bilinear", "nearest")] = option(
        "smooth", "The interpolation for resizing: smooth (as in Pillow), bilinear (as in OpenCV) "
        "or nearest (DeepStream's default).", "METHOD", "Images")
# fmt: on
