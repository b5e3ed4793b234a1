"""A detector's mean average precision, as COCO defines it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from precfix.checks.detectors.decoding import Detector
from precfix.checks.detectors.detections import MOST_RANKED, Detections, iou
from precfix.checks.detectors.tables import Outputs
from precfix.checks.labels.metric import Scorer, Tally, class_table, joined
from precfix.checks.labels.numbering import class_names, model_numbers
from precfix.checks.labels.truth import BoxLabels
from precfix.errors import InputError
from precfix.model.graph.weights import Array
from precfix.samples.placement import Placement

_OVERLAPS, _RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
# The score and NMS thresholds of Ultralytics' validation, and COCO's limit on detections.
_LEAST_SCORE, _NMS_OVERLAP, _MOST_DETECTIONS = 0.001, 0.7, 100
_FALSE, _HIT, _IN_CROWD = range(3)


class Matches(NamedTuple):
    """One image's detections, their outcome at each IoU threshold, and its objects' classes."""

    classes: Array
    scores: Array
    outcomes: Array
    objects: Array


class MeanAP(Scorer):
    """Scores a detector by mAP, averaged over the IoU thresholds 0.5 to 0.95."""

    name = "mAP50-95"
    chance = 0.5
    detector: Detector

    def __init__(
        self,
        dataset: BoxLabels,
        detector: Detector,
        examples: Sequence[Outputs],
        names: Sequence[str],
    ) -> None:
        _check_supported(detector)
        self._dataset, self.detector, self.outputs = dataset, detector, detector.table.outputs
        if detector.is_final:
            found = (detector.decode(each, _LEAST_SCORE).labels for each in examples)
            seen = {int(label) for labels in found for label in labels if label >= 0}
            self._numbers = model_numbers(dataset, len(names) or None, names, seen)
        else:
            count = detector.scores(detector.table.of(examples[0])[:, :1]).shape[-1]
            self._numbers = model_numbers(dataset, count, names)
        self._names = class_names(dataset.classes, self._numbers, names)

    def records(
        self,
        first_picture_indices: Sequence[int],
        outputs: Outputs,
        placements: Sequence[Placement],
    ) -> list[Matches]:
        detector = replace(self.detector, picture=placements[0].input[::-1])
        with np.errstate(all="ignore"):
            found = detector.decode(outputs, _LEAST_SCORE, MOST_RANKED)
            finite = np.isfinite(found.boxes.sum(axis=1) + found.scores + found.labels)
            found = detector.in_pixels(found.taking(finite))
            return [
                self._record(index, found.taking(found.images == image), placements[image])
                for image, index in enumerate(first_picture_indices)
            ]

    def _record(self, index: int, found: Detections, placement: Placement) -> Matches:
        if self.detector.is_final:
            found = found.taking(np.argsort(-found.scores, kind="stable")[:_MOST_DETECTIONS])
        else:
            found = found.taking(found.after_nms(_LEAST_SCORE, _NMS_OVERLAP, _MOST_DETECTIONS))
        rows, classes = self._dataset.boxes[index], found.labels.round().astype(np.int32)
        objects = np.array([self._numbers.get(int(own), -1) for own in rows[:, 0]], np.int32)
        boxes, crowds = placement.in_picture(found.boxes), rows[:, 5] > 0
        overlaps = _overlaps(boxes, rows[:, 1:5] * np.tile(placement.picture, 2), crowds)
        outcomes = _outcomes(overlaps * (classes[:, None] == objects), crowds)
        return Matches(classes, found.scores.astype(np.float32), outcomes, objects[~crowds])

    def tallier(self, records: Sequence[Matches]) -> tuple[Array, Callable[[Array], Tally]]:
        objects, owners = joined([each.objects for each in records])
        classes = np.unique(objects)
        labelled = class_table(classes, objects, owners, np.ones(len(objects)), len(records))
        labels, pictures = joined([each.classes for each in records])
        outcomes = np.concatenate([each.outcomes for each in records])
        order = np.lexsort((-np.concatenate([each.scores for each in records]), labels))
        starts, ends = (np.searchsorted(labels[order], classes, side) for side in ("left", "right"))
        ranked = [order[start:end] for start, end in zip(starts, ends, strict=True)]
        curves = [_Curve(pictures[rows], outcomes[rows]) for rows in ranked]

        def tally(weights: Array) -> Tally:
            amounts = labelled @ weights
            points = [curve.points(weights, n) for curve, n in zip(curves, amounts, strict=True)]
            return Tally.of_equal_classes(np.reshape(points, amounts.shape), amounts)

        return classes, tally


class _Curve:
    """The precision-recall curve of one class.

    The detections are sorted by score once. A bootstrap draw only changes how often each of them
    counts.
    """

    def __init__(self, pictures: Array, outcomes: Array) -> None:
        # Precision is read only at hits, so false detections need only be counted.
        self._places = np.flatnonzero(outcomes.any(axis=1))
        self._pictures = pictures[: self._places.max(initial=-1) + 1]
        self._outcomes = outcomes[self._places].T

    def points(self, weights: Array, objects: Array) -> Array:
        """Compute the average precision of each draw, over all recalls and overlaps."""
        counts = weights.T[:, self._pictures]
        own = counts[:, None, self._places]  # [draw, overlap, detection]
        hits = (own * (self._outcomes == _HIT)).cumsum(axis=2)
        judged = counts.cumsum(axis=1)[:, None, self._places]
        if (in_crowd := self._outcomes == _IN_CROWD).any():
            judged = judged - (own * in_crowd).cumsum(axis=2)
        best = np.maximum.accumulate((hits / judged.clip(1))[..., ::-1], axis=2)[..., ::-1]
        reached = np.searchsorted(_RECALLS, hits / objects.clip(1)[:, None, None], "right")
        areas = (best * np.diff(reached, prepend=0)).sum(axis=2)
        return np.asarray(100 * areas.mean(axis=1) / len(_RECALLS))


def _overlaps(boxes: Array, objects: Array, crowds: Array) -> Array:
    """Compute each box's IoU with each object, and for a crowd, the part of the box within it."""
    boxes = boxes[:, None]
    within = boxes.clip(np.tile(objects[:, :2], 2), np.tile(objects[:, 2:], 2))
    has_area = (boxes[..., 2:] > boxes[..., :2]).all(axis=2)
    return np.asarray(iou(boxes, np.where(crowds[:, None], within, objects)) * has_area)


def _outcomes(overlaps: Array, crowds: Array) -> Array:
    """Match each detection in turn to the unmatched object with the best IoU, per threshold."""
    in_crowd = overlaps[:, crowds].max(axis=1, initial=0)[:, None] >= _OVERLAPS
    outcomes = np.where(in_crowd, _IN_CROWD, _FALSE).astype(np.uint8)
    overlaps = overlaps[:, ~crowds][:, ::-1]  # of equals, COCO takes the last
    free = np.ones((len(_OVERLAPS), overlaps.shape[1]), bool)
    for row in np.flatnonzero(overlaps.max(axis=1, initial=0) >= _OVERLAPS[0]):
        offered = overlaps[row] * free
        hits = offered.max(axis=1) >= _OVERLAPS
        outcomes[row, hits], free[hits, offered.argmax(axis=1)[hits]] = _HIT, False
    return outcomes


def _check_supported(detector: Detector) -> None:
    if detector.box_form == "anchors":
        raise InputError(
            "--labels needs the sizes of the boxes, but the model was exported without its "
            "anchors. Export it with its box decoding, or use --check boxes without --labels."
        )
    if "angle" in detector.columns:
        raise InputError(
            "--labels cannot score oriented boxes. Use --check boxes without --labels, or if the "
            "last column is not an angle, name the columns with --box-layout."
        )
    if not {"score", "scores", "objectness"} & detector.columns.keys():
        raise InputError(
            f"--labels finds boxes in '{detector.main}', but no scores to rank them by. Name the "
            "columns with --box-layout, as in xyxy,score,class."
        )
