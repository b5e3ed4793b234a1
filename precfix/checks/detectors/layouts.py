"""The layouts that detectors are exported with, in the syntax of `--box-layout`."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from precfix.checks.detectors.evidence import SPARSE, are_probabilities
from precfix.checks.detectors.ultralytics import Export
from precfix.model.graph.weights import Array

_CERTAIN = 0.85
_DECODED = ("xyxy", "xywh")
# Finished detections as PaddleDetection, YOLOv7 and SSD's DetectionOutput list them.
_OTHER_TABLES = ("class,score,xyxy", "image,xyxy,class,score", "image,class,score,xyxy")
# Plain distances, or distributions of distances with 7 to 32 bins.
_DISTANCES = ("distances", *(f"distances:{bins}" for bins in range(7, 33)))


def layouts_of_export(export: Export, masks: int) -> Iterator[str]:
    """Yield the layouts that an export of this task has: plain, after NMS, and cut off for DLA."""
    points, depth = export.keypoints or (0, 0)
    tails = {
        "detect": "",
        "segment": f",masks:{masks}" if masks else None,
        "pose": f",{'keypoints' if depth == 3 else 'points'}:{points}" if points else None,
        "obb": ",angle",
    }
    if (tail := tails.get(export.task)) is None:
        return
    scores = f"scores:{len(export.names)}"
    for box in _DECODED:
        yield from (f"{box},{scores}{tail}", f"{box},score,class{tail}")
    # On a grid, key points and angles are not decoded yet.
    undecoded = tail if export.task in ("detect", "segment") else ",extras"
    yield from (f"{box},{scores}{rest}" for box in _DISTANCES for rest in ("", undecoded))


def usual_layouts(rows: Array, masks: int) -> Iterator[str]:
    """Yield the layouts that a table with these rows may have, given `masks` prototypes."""
    width = rows.shape[1]
    yield from (*_DECODED, *_OTHER_TABLES)
    for box, tail in product(_DECODED, _tails(width - 6, masks)):
        yield f"{box},score,class{tail}"
    # Scores that are probabilities end at the first column that is not a probability.
    end = next((i for i in range(4, width) if not are_probabilities(rows[:, i])), width)
    tails = {"", *_tails(width - end, masks), *([f",masks:{masks}"] if masks else [])}
    medians = np.median(rows[:, 4:], axis=0) if rows[:, 4:].size else np.zeros(1)
    if end == width > 5 and _CERTAIN > medians[-1] > SPARSE > medians[:-1].max(initial=0):
        tails.add(",angle")  # a class would be absent from most boxes, or the only one
    for box, scores, tail in product(_DECODED, ("scores", "objectness,scores"), sorted(tails)):
        yield f"{box},{scores}{tail}"
    heads = (*(f"{box},scores" for box in _DISTANCES), *(f"scores,{box}" for box in _DISTANCES[1:]))
    for head in (*heads, "offsets,objectness,scores", "anchors,objectness,scores"):
        yield from (head, f"{head},masks:{masks}") if masks else (head,)


def _tails(width: int, masks: int) -> Iterator[str]:
    """Yield the possible meanings of `width` columns after a detection's box, score and class."""
    if width == 0:
        yield ""
    elif width == masks:
        yield f",masks:{masks}"
    elif width == 1:
        yield ",angle"
    elif width > 0:
        yield from (f",keypoints:{width // 3}",) if not width % 3 else ()
        yield from (f",points:{width // 2}",) if not width % 2 else ()
