"""Options that say where samples come from and what shapes they have."""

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
    return option({}, help, "NAME:1x3x8x8", "Inputs", repeatable=True)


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
        None, "Real samples: .npz, .npy, Polygraphy's .json, ONNX test data or images, as a file, "
        "a folder or a glob. Without samples, inputs are made up.",
        "PATH", "Inputs", repeatable=True)
    load_inputs: Annotated[tuple[sources.InputFile, ...], parsed_by(sources.input_files)] = option(
        (), "Raw or .npy values for each input, as trtexec takes them.",
        "NAME:FILE", "Inputs", repeatable=True)
    data_loader_script: Annotated[sources.Function, sources.parsed_as("load_data")] | None = option(
        None, "A function that yields samples, as Polygraphy takes it: load_data unless named.",
        "FILE.py[:NAME]", "Inputs")
    state: Annotated[tuple[str, ...], parsed_by(_state)] = option(
        (), "Feed an output back as an input. Each folder's samples then form a sequence.",
        "OUTPUT:INPUT", "Inputs", repeatable=True)
    max_samples: Count | None = option(
        None, "Read only the first N samples.", "N", "Inputs")
    input_range: Annotated[tuple[float, float], parsed_by(values.interval)] | None = option(
        None, "The range of made-up float inputs. Unless given, the usual ranges are covered.",
        "LOW:HIGH", "Inputs")
    seed: Index = option(
        0, "The seed of made-up inputs.", "N", "Inputs")
    shapes: Shapes = _shapes("The shape of each dynamic input.")
    min_shapes: Shapes = _shapes("The least shapes that the engine must take.")
    opt_shapes: Shapes = _shapes("The shapes to optimise and time the engine for.")
    max_shapes: Shapes = _shapes("The largest shapes that the engine must take.")
    image_mean: Annotated[tuple[float, ...], parsed_by(values.numbers)] | None = option(
        None, "Subtracted from each pixel: one number, or one for each channel.", "MEAN", "Images")
    image_std: Annotated[tuple[float, ...], parsed_by(_deviations)] | None = option(
        None, "Divides each pixel: 255 gives 0..1, and 1 keeps 0..255. Below 1, this and the mean "
        "apply to pixels in 0..1, as in torchvision.", "STD", "Images")
    image_size: Annotated[tuple[int, int], parsed_by(_image_size)] | None = option(
        None, "The size to bring images to, where the model leaves it open.", "HxW", "Images")
    image_layout: Annotated[str, one_of("nchw", "nhwc")] | None = option(
        None, "Where the channels are, if the model's shape does not tell.", "nchw|nhwc", "Images")
    image_order: Annotated[str, one_of("rgb", "bgr")] = option(
        "rgb", "The order of the colours.", "rgb|bgr", "Images")
    image_fit: Annotated[str, one_of(*_FITS)] = option(
        "stretch", "How to bring an image to the size: stretch, crop, letterbox, which is centred, "
        "or letterbox-top-left.", "FIT", "Images")
    image_pad: Annotated[Index, Field(le=255)] = option(
        114, "The pixel value around a letterbox, in 0..255. DeepStream's is 0.", "VALUE", "Images")
    image_resize: Annotated[str, one_of("smooth", "bilinear", "nearest")] = option(
        "smooth", "How to resize: smooth as Pillow does, bilinear as OpenCV does, or nearest as "
        "DeepStream does by default.", "METHOD", "Images")
# fmt: on
