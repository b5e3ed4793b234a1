"""Write the configuration that DeepStream's nvinfer needs to run the engine."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.options import Options
from precfix.output.deployment.deepstream_task import PictureTask, task_lines
from precfix.output.deployment.text import comment, one_line
from precfix.results import Result
from precfix.samples.images import CHANNEL_COUNTS, normalisation
from precfix.storage.output_folder import SCRIPT

_HALF = ("float16", "bfloat16")


def deepstream_config(
    model: Model,
    settings: Mapping[str, Any],
    result: Result,
    options: Options,
    task: PictureTask | None,
) -> str:
    """Return the text of deepstream.txt."""
    if refusal := _integer_picture(result):
        return "".join(f"{line}\n" for line in comment(refusal))
    lines = [*_comments(settings, result), "[property]", "gie-unique-id=1"]
    lines.append(f"model-engine-file={settings['engine']}")
    lines.append(f"network-mode={1 if result.plan.int8 else 2}")
    lines += [f"int8-calib-file={settings['calibration']}"] if settings.get("ranges") else []
    first = settings["profile"].get(model.graph.inputs[0]) if model.graph.inputs else None
    _, usual, largest = first["shapes"] if first else ((), (), ())
    lines += [f"batch-size={largest[0]}"] if largest else []
    lines += _picture(usual[1:], options) if len(usual) == 4 else []
    names = (
        one_line(name).replace("\\", "\\\\").replace(";", r"\;") for name in model.graph.outputs
    )
    lines.append(f"output-blob-names={';'.join(names)}")
    if "dla_core" in settings:
        lines += ["enable-dla=1", f"use-dla-core={settings['dla_core']}"]
    return "".join(f"{line}\n" for line in (*lines, *task_lines(task)))


def _integer_picture(result: Result) -> str | None:
    """Return the reason for writing no configuration, if the image input has an integer type."""
    first = result.inputs[0] if result.inputs else None
    if not first or len(first.shape) != 4 or "float" in first.type:
        return None
    return (
        f"There is no configuration for this model. Its input '{first.name}' is {first.type}, but "
        "nvinfer always writes float32 into the input buffer. Export the model with a float32 "
        "input, and repair that model."
    )


def binding_warnings(result: Result) -> list[str]:
    """Warn about 16-bit bindings, which DeepStream would misread.

    Only a model with an image input gets the warning, since nvinfer runs no others.
    """
    half = [each for each in (*result.inputs, *result.outputs) if each.type in _HALF]
    if not half or not result.inputs or len(result.inputs[0].shape) != 4:
        return []
    return [
        f"The binding '{half[0].name}' is {half[0].type}. DeepStream's own preprocessing and "
        "parsers assume float32, and would give wrong results. To use them, keep FP32 bindings "
        "(--io-dtype fp32)."
    ]


def _comments(settings: Mapping[str, Any], result: Result) -> Iterator[str]:
    yield from comment(
        "Settings for DeepStream's nvinfer. Do not add `onnx-file`. If it is set and the engine "
        "fails to load, nvinfer builds its own engine, which does not follow the plan."
    )
    if not result.platform.is_classic or result.verification.engine == "absent":
        yield from comment(f"First build the engine with {SCRIPT} on the DeepStream machine.")
    for side, bindings in (("Input", result.inputs), ("Output", result.outputs)):
        for binding in bindings:
            yield from comment(f"{side} {binding.name}: {binding.type} {list(binding.shape)}")
    for caution in binding_warnings(result):
        yield from comment(f"WARNING: {caution}")
    for path in settings["plugins"]:
        yield from comment(
            f"Add {path} to LD_PRELOAD. `custom-lib-path` takes only one library, and your output "
            "parser may need it."
        )


def _picture(sizes: Sequence[int], options: Options) -> Iterator[str]:
    """Yield the lines that describe the input image and its preprocessing.

    nvinfer expects the dimensions as channels, height and width, for both NCHW and NHWC inputs.
    """
    is_last = sizes[0] not in CHANNEL_COUNTS and sizes[2] in CHANNEL_COUNTS
    is_last = options.image_layout == "nhwc" if options.image_layout else is_last
    channels, height, width = (sizes[2], *sizes[:2]) if is_last else sizes
    yield f"infer-dims={channels};{height};{width}"
    yield f"network-input-order={int(is_last)}"
    if options.image_std is None:
        yield from comment(
            "Add your net-scale-factor, offsets and model-color-format. precfix writes them if you "
            "give it --image-mean and --image-std."
        )
        return
    try:
        mean, deviation = normalisation(options, channels, required=True)
    except InputError as error:  # the samples were arrays, so the repair did not need it
        yield from comment(f"The preprocessing is left out. {error}")
        return
    if (spread := np.abs(deviation / deviation.mean() - 1).max()) > 0:
        yield from comment(
            "WARNING: nvinfer uses one scale factor for all channels, so the inputs are up to "
            f"{spread:.1%} off. precfix did not check the effect. For exact inputs, divide by the "
            "standard deviations inside the model."
        )
    yield f"net-scale-factor={1 / float(deviation.mean()):.9g}"
    yield f"offsets={';'.join(f'{value:.7g}' for value in np.broadcast_to(mean, channels))}"
    yield f"model-color-format={2 if channels == 1 else int(options.image_order == 'bgr')}"
    yield from _resizing(options)


def _resizing(options: Options) -> Iterator[str]:
    """Yield the lines that resize an image, with comments where nvinfer differs from precfix."""
    if options.image_resize == "smooth":
        yield from comment(
            "The samples were resized with antialiasing, which nvinfer's bilinear filter does not "
            "do. To check the inputs that nvinfer produces, repair with --image-resize bilinear."
        )
    yield f"scaling-filter={int(options.image_resize != 'nearest')}"
    is_letterbox = options.image_fit.startswith("letterbox")
    yield f"maintain-aspect-ratio={int(is_letterbox)}"
    if is_letterbox:
        if options.image_pad:
            yield from comment(
                f"nvinfer always pads with 0, but the samples used {options.image_pad}. "
                "To check the inputs that nvinfer produces, repair with --image-pad 0."
            )
        yield f"symmetric-padding={int(options.image_fit == 'letterbox')}"
    elif options.image_fit == "crop":
        yield from comment(
            "The samples were cropped, but nvinfer stretches images. Crop them first."
        )
