"""Write the lines that tell nvinfer what a model's outputs mean, and which parser reads them.

The keys, their values and the parsers' layouts come from the sources in NVIDIA/DeepStream.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from precfix.checks.detectors.decoding import Detector
from precfix.output.deployment.text import comment, one_line
from precfix.storage.output_folder import DEEPSTREAM_LABELS

# Ultralytics' defaults for prediction.
_THRESHOLD, _NMS_IOU, _MOST_BOXES = 0.25, 0.7, 300
_NMS, _NO_CLUSTERING = 2, 4
_TO_BUILD = "Build it from tools/yolo_deepstream in NVIDIA's DeepStream repository"
_FOR_COCO = f"{_TO_BUILD}, with NUM_CLASSES_YOLO set to your number of classes"
_OBB = "NvDsInferParseCustomYoloV11OBB"
# The parsers for a single output with boxes in pixels. The key is the column layout, and whether
# the column axis comes before the box axis.
_PARSERS = {
    ("xywh,scores", True): ("NvDsInferParseYoloV11", _TO_BUILD),
    ("xywh,scores", False): ("NvDsInferParseCustomYoloV8", _FOR_COCO),
    ("xywh,objectness,scores", False): ("NvDsInferParseCustomYoloV7", _FOR_COCO),
    ("xywh,scores,angle", True): (_OBB, "Recent releases have it in libnvds_infercustomparser.so"),
}


@dataclass(frozen=True)
class PictureTask:
    """The vision task of a model, as far as nvinfer needs to know it.

    `classes` is None if neither the outputs nor the class names give the number of classes.
    `is_usual` means that a detector's boxes are in pixels, that a classifier outputs probabilities,
    or that a segmentation output has its class axis before height and width.
    """

    kind: Literal["detection", "classification", "segmentation"]
    classes: int | None
    names: tuple[str, ...] = ()
    detector: Detector | None = None
    is_usual: bool = True


def labels_text(task: PictureTask) -> str:
    """Return the text of the labels file.

    nvinfer skips empty lines and splits at semicolons, so both are replaced in the class names.
    """
    names = (*task.names, *[""] * ((task.classes or 0) - len(task.names)))
    words = [one_line(name).replace(";", ",").strip() or str(i) for i, name in enumerate(names)]
    return (";" if task.kind == "classification" else "\n").join(words) + "\n"


def task_lines(task: PictureTask | None) -> Iterator[str]:
    """Yield the last lines of the `[property]` group, and any group that follows it."""
    if not task:
        yield from comment(
            "precfix does not know what the outputs mean, so nvinfer passes the raw tensors to "
            "your program. If you have your own parser, set network-type to 0 for a detector or 1 "
            "for a classifier."
        )
        yield from ("network-type=100", "output-tensor-meta=1")
        return
    if task.classes:
        yield f"labelfile-path={DEEPSTREAM_LABELS}"
    if task.detector:
        yield from _detector(task, task.detector)
    elif task.kind == "segmentation":
        yield from ("network-type=2", f"segmentation-output-order={int(not task.is_usual)}")
        yield from comment("nvinfer's own parser takes the best class that exceeds this score.")
        yield "segmentation-threshold=0"
    else:
        yield from ("network-type=1", f"classifier-threshold={_THRESHOLD}")
        yield from comment(
            "nvinfer's own parser reads these probabilities."
            if task.is_usual
            else "nvinfer's own parser treats these logits as probabilities. It finds the right "
            "class, but for correct confidences, end the model with a Softmax."
        )


def _detector(task: PictureTask, detector: Detector) -> Iterator[str]:
    has_masks, parser = bool(detector.prototypes), _parser(task, detector)
    yield from ("network-type=3", "output-instance-mask=1") if has_masks else ("network-type=0",)
    if task.classes:
        yield f"num-detected-classes={task.classes}"
    else:
        yield from comment(
            "The number of classes is not known from the outputs. Add num-detected-classes."
        )
    needs_nms = not detector.is_final
    parser_does_nms = (
        has_masks or "angle" in detector.columns
    )  # nvinfer's own NMS only handles axis-aligned boxes without masks.
    clusters = needs_nms and not parser_does_nms
    yield f"cluster-mode={_NMS if clusters else _NO_CLUSTERING}"
    key = "parse-bbox-instance-mask-func-name" if has_masks else "parse-bbox-func-name"
    columns = f"Each box has the columns {detector.layout}, which nvinfer's own parser cannot read."
    if parser:
        yield from comment(f"{columns} The parser below can. {parser[1]}, and add custom-lib-path.")
        yield f"{key}={parser[0]}"
    else:
        task_of_parser = ", and that does NMS" * (needs_nms and parser_does_nms)
        yield from comment(
            f"{columns} DeepStream ships no parser for them. Add custom-lib-path and {key} for "
            f"one that reads them{task_of_parser}."
        )
    yield from ("", "[class-attrs-all]", f"pre-cluster-threshold={_THRESHOLD}")
    if clusters:
        yield from (f"nms-iou-threshold={_NMS_IOU}", f"topk={_MOST_BOXES}")


def _parser(task: PictureTask, detector: Detector) -> tuple[str, str] | None:
    if len(detector.outputs) > 1 or detector.activation != "none" or not task.is_usual:
        return None
    words = ",".join(sorted(detector.columns, key=lambda word: detector.columns[word].start))
    return _PARSERS.get((words, detector.table.levels[0][0].axis == 1))
