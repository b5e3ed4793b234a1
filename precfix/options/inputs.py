"""Options that say where samples come from and what shapes they have."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precfix.options import sources, values
from precfix.options.spec import ALL, option

Shapes = Mapping[str, tuple[int, ...]]


def _shapes(help: str) -> Any:
    return option({}, help, values.shapes, "NAME:1x3x8x8", "Inputs", ALL, repeatable=True)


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
    inputs: Path | Iterable[Any] | None = option(
        None, "Real samples: .npz, .npy, Polygraphy's .json, ONNX test data or images, as a file, "
        "a folder or a glob. Without samples, inputs are made up.",
        sources.samples, "PATH", "Inputs", ALL, repeatable=True)
    load_inputs: tuple[sources.InputFile, ...] = option(
        (), "Raw or .npy values for each input, as trtexec takes them.",
        sources.input_files, "NAME:FILE", "Inputs", ALL, repeatable=True)
    data_loader_script: sources.Function | None = option(
        None, "A function that yields samples, as Polygraphy takes it: load_data unless named.",
        sources.function("load_data"), "FILE.py[:NAME]", "Inputs", ALL)
    state: tuple[str, ...] = option(
        (), "Feed an output back as an input. Each folder's samples then form a sequence.",
        _state, "OUTPUT:INPUT", "Inputs", ALL, repeatable=True)
    max_samples: int | None = option(
        None, "Read only the first N samples.",
        values.whole(1), "N", "Inputs", ALL)
    input_range: tuple[float, float] | None = option(
        None, "The range of made-up float inputs. Unless given, the usual ranges are covered.",
        values.interval, "LOW:HIGH", "Inputs", ALL)
    seed: int = option(
        0, "The seed of made-up inputs.",
        values.whole(0), "N", "Inputs", ALL)
    shapes: Shapes = _shapes("The shape of each dynamic input.")
    min_shapes: Shapes = _shapes("The least shapes that the engine must take.")
    opt_shapes: Shapes = _shapes("The shapes to optimise and time the engine for.")
    max_shapes: Shapes = _shapes("The largest shapes that the engine must take.")
    image_mean: tuple[float, ...] | None = option(
        None, "Subtracted from each pixel: one number, or one for each channel.",
        values.numbers, "MEAN", "Images", ALL)
    image_std: tuple[float, ...] | None = option(
        None, "Divides each pixel: 255 gives 0..1, and 1 keeps 0..255. Below 1, this and the mean "
        "apply to pixels in 0..1, as in torchvision.",
        _deviations, "STD", "Images", ALL)
    image_size: tuple[int, int] | None = option(
        None, "The size to bring images to, where the model leaves it open.",
        _image_size, "HxW", "Images", ALL)
    image_layout: str | None = option(
        None, "Where the channels are, if the model's shape does not tell.",
        values.one_of("nchw", "nhwc"), "nchw|nhwc", "Images", ALL)
    image_order: str = option(
        "rgb", "The order of the colours.",
        values.one_of("rgb", "bgr"), "rgb|bgr", "Images", ALL)
    image_fit: str = option(
        "stretch", "How to bring an image to the size.",
        values.one_of("stretch", "crop", "letterbox"), "stretch|crop|letterbox", "Images", ALL)
# fmt: on
