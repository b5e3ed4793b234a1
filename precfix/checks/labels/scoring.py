"""Choose the metric and the outputs by which a model is scored on a dataset."""

from collections.abc import Sequence

from precfix.checks.detectors.recognition import the_detector
from precfix.checks.detectors.tables import Outputs
from precfix.checks.detectors.ultralytics import export_of
from precfix.checks.labels.mean_ap import MeanAP
from precfix.checks.labels.mean_iou import MeanIoU
from precfix.checks.labels.metric import Record, Scorer
from precfix.checks.labels.top1 import Top1
from precfix.checks.labels.truth import BoxLabels, ClassLabels, Dataset, MaskLabels
from precfix.errors import InputError
from precfix.model.graph.model import Model

__all__ = ["Record", "Scorer", "scorer_for"]

# The labels that score each of Ultralytics' tasks.
_TASKS = {"classify": "classification", "semantic": "segmentation"}
_TASKS |= dict.fromkeys(("detect", "segment", "pose"), "detection")
_FORMATS = {
    "classification": "a `file,label` table or a folder for each class",
    "detection": "YOLO's text files, COCO's JSON or the dataset's YAML",
    "segmentation": "a folder of index masks",
}


def scorer_for(
    dataset: Dataset, model: Model, examples: Sequence[Outputs], box_layout: str | None
) -> Scorer:
    """Make the scorer for these labels. `examples` are the FP32 outputs of a few batches."""
    export = export_of(model)
    if export and export.task == "obb":
        raise InputError("--labels cannot score oriented boxes. Use --check boxes without it.")
    if export and (task := _TASKS.get(export.task, dataset.task)) != dataset.task:
        raise InputError(
            f"{dataset.source} contains labels for {dataset.task}, but the model's metadata gives "
            f"its task as '{export.task}'. Give {_FORMATS[task]}."
        )
    names = export.names if export else ()
    if isinstance(dataset, ClassLabels):
        return Top1(dataset, model, examples, names)
    if isinstance(dataset, MaskLabels):
        return MeanIoU(dataset, model, examples, names)
    assert isinstance(dataset, BoxLabels)
    detector = the_detector(model, examples, list(examples[0]), box_layout, "--labels")
    return MeanAP(dataset, detector, examples, names)
