"""Infer the preprocessing of an Ultralytics export from its metadata."""

from collections.abc import Collection
from typing import Any

from precfix.checks.detectors.ultralytics import export_of
from precfix.model.graph.model import Model
from precfix.storage.plan_options import as_flags

_LETTERBOX = {"image_fit": "letterbox", "image_resize": "bilinear"}
# These follow Ultralytics' predictors. A classifier uses torchvision's Resize and CenterCrop.
_FITS = {
    **dict.fromkeys(("detect", "segment", "pose", "obb"), _LETTERBOX),
    "classify": {"image_fit": "crop"},
}
_RT_DETR = {"image_fit": "stretch", "image_resize": "bilinear"}
_SCALING, _SIZES = ("image_mean", "image_std"), ("image_size", "shapes", "opt_shapes")


def assumed_options(model: Model, given: Collection[str]) -> tuple[dict[str, Any], str | None]:
    """Return the options that the metadata implies, and a line about them for the summary.

    Options that the user has `given` are left out.
    """
    export = export_of(model)
    if not export or export.task not in _FITS or len(model.graph.inputs) != 1:
        return {}, None
    name, options = model.graph.inputs[0], dict[str, Any]()
    if model.is_float(name) and set(_SCALING).isdisjoint(given):
        options["image_std"] = (255.0,)
    is_open = not all(isinstance(size, int) for size in (model.value(name).shape or ())[1:])
    if export.size and is_open and set(_SIZES).isdisjoint(given):
        options["image_size"] = export.size
    fit = _RT_DETR if export.is_rt_detr else _FITS[export.task]
    options |= {key: value for key, value in fit.items() if key not in given}
    flags = " ".join(as_flags(options)).replace("255.0", "255")
    classes = f"{len(export.names)} class{'es' * (len(export.names) > 1)}"
    text = f"Ultralytics' {export.task} task with {classes}"
    return options, f"{text}, from the model's metadata" + f", which implies {flags}" * bool(flags)
