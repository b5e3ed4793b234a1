"""Find out whether a model detects, classifies or segments, and what its classes are called."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from precfix.checks.axes import channel_axis
from precfix.checks.criteria import fullest
from precfix.checks.detectors.decoding import Detector
from precfix.checks.detectors.evidence import are_probabilities
from precfix.checks.detectors.recognition import find_detectors
from precfix.checks.detectors.tables import Outputs
from precfix.checks.detectors.ultralytics import export_of
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.plugins import plugin_nodes
from precfix.model.runtime.session import CpuSession, RuntimeFailure
from precfix.output.deployment.deepstream_task import PictureTask
from precfix.samples.read import has_inputs
from precfix.samples.synthetic import random_samples
from precfix.workflow.session import Session

_LEAST_EXTENT_IN_PIXELS = 2
_TASKS_OF_CHECKS = {"top": "classification", "iou": "segmentation"}


def picture_task(session: Session) -> PictureTask | None:
    """Infer the task from the metadata, the labels, the checks and the values of the outputs."""
    model, options = session.structure.model, session.options
    inputs, outputs = model.graph.inputs, model.graph.outputs
    if not inputs or len(model.value(inputs[0]).shape or ()) != 4:
        return None
    if not (examples := _examples(session)):
        return None
    names, stated = _names(session), _stated_tasks(session)
    if len(outputs) == 1 and isinstance(first := examples[0][outputs[0]], np.ndarray):
        is_row = first.ndim > 1 and 1 < first.shape[1] == first[:1].size
        sums_to_one = is_row and are_probabilities(first) and abs(first[0].sum() - 1) < 1e-2
        if is_row and (sums_to_one or "classification" in stated):
            return PictureTask("classification", first.shape[1], names, is_usual=sums_to_one)
        if first.ndim == 4 and "segmentation" in stated:
            axis = channel_axis(model, outputs[0], first.shape)
            return PictureTask("segmentation", first.shape[axis], names, is_usual=axis == 1)
    try:
        found = find_detectors(model, examples, outputs, options.box_layout)
    except InputError:  # the layout is meant for only some of the outputs
        return None
    if len(found) != 1 or not (has_inputs(options) or _is_as_exported(found[0], model)):
        return None
    return _of_detector(found[0], examples, names)


def _is_as_exported(detector: Detector, model: Model) -> bool:
    """Whether a layout that was inferred from synthetic inputs agrees with the export.

    On such inputs, the corners of a box may be out of order, which can suggest a wrong layout.
    Ultralytics gives final detections as corners, except for rotated boxes and RT-DETR.
    """
    export = export_of(model)
    has_corners = export and detector.is_final and export.task != "obb" and not export.is_rt_detr
    return detector.is_on_grid or (detector.box_form == "xyxy") == bool(has_corners)


def _examples(session: Session) -> Sequence[Outputs]:
    """Return FP32 outputs from which the task can be inferred.

    Without real samples, synthetic ones are used, but only for a model with Ultralytics' metadata.
    """
    model = session.structure.model
    if has_inputs(session.options):
        return fullest(session.reference, model.graph.outputs)
    if not export_of(model) or plugin_nodes(model):
        return ()
    _, sample = next(random_samples(model, replace(session.options, input_range=(0, 1))))
    try:
        return [CpuSession(model, lean=True).run(sample)]
    except RuntimeFailure:
        return ()


def _names(session: Session) -> tuple[str, ...]:
    if export := export_of(session.structure.model):
        return export.names
    classes = session.scoring.dataset.classes if session.scoring else None
    if not classes or classes.numbering != "model" or not classes.names:
        return ()
    return tuple(classes.names.get(number, "") for number in range(max(classes.names) + 1))


def _stated_tasks(session: Session) -> set[str | None]:
    export = export_of(session.structure.model)
    stated = {_TASKS_OF_CHECKS.get(check.kind) for check in session.options.check}
    stated |= {"classification"} if export and export.task == "classify" else set()
    return stated | {session.scoring.dataset.task if session.scoring else None}


def _of_detector(
    detector: Detector, examples: Sequence[Outputs], names: tuple[str, ...]
) -> PictureTask:
    tables = [detector.table.of(each) for each in examples]
    extent = max(detector.part(rows, detector.box_form).max(initial=0) for rows in tables)
    classes = len(names) or None
    if "scores" in detector.columns:
        classes = detector.probabilities(tables[0][:, :1], "scores").shape[-1]
    in_pixels = bool(extent > _LEAST_EXTENT_IN_PIXELS)
    return PictureTask("detection", classes, names[:classes], detector, in_pixels)
