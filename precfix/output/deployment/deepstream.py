"""The lines that DeepStream's nvinfer needs to run the engine."""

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
    """Explain why a model that takes pictures as integers gets no configuration."""
    first = result.inputs[0] if result.inputs else None
    if not first or len(first.shape) != 4 or "float" in first.type:
        return None
    return (
        f"There is no configuration for this model. Its input '{first.name}' is {first.type}, and "
        "nvinfer writes float32 into an input whatever its type. Export the model with a float32 "
        "input, and repair that."
    )


def binding_warnings(result: Result) -> list[str]:
    """Warn of bindings that DeepStream would misread.

    Only a model that takes pictures may be meant for nvinfer.
    """
    half = [each for each in (*result.inputs, *result.outputs) if each.type in _HALF]
    if not half or not result.inputs or len(result.inputs[0].shape) != 4:
        return []
    return [
        f"The binding '{half[0].name}' is {half[0].type}. DeepStream's own preprocessing and "
        "parsers use float32 whatever the binding, and would give garbage. For them, keep FP32 "
        "bindings, or ask for them with --io-dtype fp32."
    ]


def _comments(settings: Mapping[str, Any], result: Result) -> Iterator[str]:
    yield from comment(
        "Lines for the configuration of nvinfer. Leave `onnx-file` out: with it, nvinfer answers "
        "an engine that does not load by building its own, which does not follow the plan."
    )
    if not result.platform.is_classic or result.verification.engine == "absent":
        yield from comment(f"First build the engine with {SCRIPT}, where DeepStream runs.")
    for side, bindings in (("Input", result.inputs), ("Output", result.outputs)):
        for binding in bindings:
            yield from comment(f"{side} {binding.name}: {binding.type} {list(binding.shape)}")
    for caution in binding_warnings(result):
        yield from comment(f"WARNING: {caution}")
    for path in settings["plugins"]:
        yield from comment(
            f"Add {path} to LD_PRELOAD. `custom-lib-path` takes only one library, your parser's."
        )


def _picture(sizes: Sequence[int], options: Options) -> Iterator[str]:
    """Write the lines that describe the image.

    nvinfer takes the sizes as channels, height and width in either layout.
    """
    is_last = sizes[0] not in CHANNEL_COUNTS and sizes[2] in CHANNEL_COUNTS
    is_last = options.image_layout == "nhwc" if options.image_layout else is_last
    channels, height, width = (sizes[2], *sizes[:2]) if is_last else sizes
    yield f"infer-dims={channels};{height};{width}"
    yield f"network-input-order={int(is_last)}"
    if options.image_std is None:
        yield from comment(
            "Add your net-scale-factor, offsets and model-color-format. precfix writes them where "
            "it is given --image-mean and --image-std."
        )
        return
    try:
        mean, deviation = normalisation(options, channels, required=True)
    except InputError as error:  # the samples were arrays, so the result does not depend on it
        yield from comment(f"The preprocessing is left out. {error}")
        return
    if (spread := np.abs(deviation / deviation.mean() - 1).max()) > 0:
        yield from comment(
            f"WARNING: nvinfer has one factor for all channels, so they are up to {spread:.1%} "
            "off, which was not checked. For exact inputs, divide by the deviations in the model."
        )
    yield f"net-scale-factor={1 / float(deviation.mean()):.9g}"
    yield f"offsets={';'.join(f'{value:.7g}' for value in np.broadcast_to(mean, channels))}"
    yield f"model-color-format={2 if channels == 1 else int(options.image_order == 'bgr')}"
    yield from _resizing(options)


def _resizing(options: Options) -> Iterator[str]:
    """Write the lines that bring a picture to the input's size, and say what nvinfer cannot do."""
    if options.image_resize == "smooth":
        yield from comment(
            "nvinfer's bilinear filter does not smooth a picture as it shrinks; the samples were "
            "smoothed. To check what nvinfer gives, repair with --image-resize bilinear."
        )
    yield f"scaling-filter={int(options.image_resize != 'nearest')}"
    is_letterbox = options.image_fit.startswith("letterbox")
    yield f"maintain-aspect-ratio={int(is_letterbox)}"
    if is_letterbox:
        if options.image_pad:
            yield from comment(
                f"nvinfer always pads with 0; the samples had {options.image_pad}. To check what "
                "nvinfer gives, repair with --image-pad 0."
            )
        yield f"symmetric-padding={int(options.image_fit == 'letterbox')}"
    elif options.image_fit == "crop":
        yield from comment("nvinfer stretches pictures; the samples were cropped. Crop before it.")
