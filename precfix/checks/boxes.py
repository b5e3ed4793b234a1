"""The task check for detectors: each detection must have a match in the other model's output.

A match may also be a box that NMS suppressed or that scored below the threshold. So it does not
matter which of two nearly equal boxes NMS keeps, or on which side of the threshold a single score
falls.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from precfix.checks.detectors.decoding import Detector
from precfix.checks.detectors.detections import Detections
from precfix.checks.detectors.tables import Outputs
from precfix.checks.ratios import ErrorRatio, Tally, capped, ratio_of
from precfix.checks.tasks import mask_ratio
from precfix.model.graph.weights import Array

THRESHOLD, LEAST_IOU = 0.25, 0.9
# Limits in multiples of the tolerance: the absolute error of a score, and the relative error of a
# column of unknown meaning.
_SCORE, _EXTRAS = 5.0, 10.0
# Under the default check, a box's IoU may fall by this multiple of the tolerance, but not below
# this minimum.
_DEFAULT_LOSS, _DEFAULT_LEAST_IOU = 10.0, 0.75
_NMS_IOU, _MOST_KEPT = 0.45, 300
_UNSCORED = frozenset({"angle", "keypoints", "points", "masks", "extras"})
_MISSING = 20.0  # the error/tolerance ratio of a detection that has no match at all


class _Side(NamedTuple):
    outputs: Outputs
    found: Detections


class _Match(NamedTuple):
    """A detection's error/tolerance ratio, the part with that ratio, and its match's score."""

    ratio: float
    part: str
    score: float


@dataclass(frozen=True)
class BoxCheck:
    """Compares the decoded detections of a candidate with those of the reference.

    `is_scored` means that mAP on labelled images already covers the boxes and scores. Only the
    other parts, such as masks, key points and angles, are then compared.
    """

    detector: Detector
    threshold: float
    least_iou: float
    tolerance: float
    is_scored: bool = False

    @classmethod
    def by_default(cls, detector: Detector, tolerance: float) -> "BoxCheck":
        """Create the check that accompanies the default check, with limits from the tolerance."""
        least_iou = max(1 - _DEFAULT_LOSS * tolerance, _DEFAULT_LEAST_IOU)
        return cls(detector, THRESHOLD, least_iou, tolerance)

    @property
    def compares(self) -> bool:
        """Whether the detections have any part that this check compares."""
        return not self.is_scored or not _UNSCORED.isdisjoint(self.detector.columns)

    def finds_any(self, outputs: Outputs) -> bool:
        """Whether any detection reaches the score threshold."""
        return bool(len(self.detector.decode(outputs, self.threshold).scores))

    def error_ratio(self, want: Outputs, got: Outputs, spared: int) -> ErrorRatio:
        """Return the error/tolerance ratio of one sample's detections.

        Up to `spared` detections may appear or disappear, because of near-ties in the model's own
        NMS.
        """
        if not self.compares:
            return ErrorRatio(0.0)
        lowest = max(self.threshold - 2 * _SCORE * self.tolerance, self.threshold / 4)
        ours, theirs = (_Side(side, self.detector.decode(side, lowest)) for side in (want, got))
        results, tallies = [], []
        for side, other, fault in ((ours, theirs, "misses"), (theirs, ours, "wrongly adds")):
            overlap = 1.0 if self.detector.is_final else _NMS_IOU
            kept = side.found.after_nms(self.threshold, overlap, _MOST_KEPT)
            matches = sorted((self._match(side, row, other) for row in kept), reverse=True)
            failed = sum(match.ratio > 1 for match in matches)
            ratio, part, _ = next(iter(matches[spared:]), _Match(0.0, "", 0.0))
            why = f"{fault} {failed} of {len(kept)} detections (worst mismatch: {part})"
            results.append(ratio_of(ratio, 1, why, "detection agreement"))
            crossed = sum(match.score < self.threshold for match in matches[spared:])
            what = f"{fault} {{}} detections at a score threshold of {self.threshold:g}"
            tallies.append(Tally(what, crossed, len(kept)))
        worst = results[0] if results[0].why else max(results, key=lambda each: each.ratio)
        return worst._replace(tallies=() if self.is_scored else tuple(tallies))

    def _match(self, side: _Side, row: int, other: _Side) -> _Match:
        """Find the closest detection of the same class. Masks are computed only when needed."""
        ours, best = side.found, _Match(_MISSING, "score or class", 0.0)
        theirs = other.found.taking(ours.alike(row, other.found))
        ratios = dict(self._ratios(ours, row, theirs))
        if self.is_scored:
            is_same = np.maximum(ratios.pop("box"), ratios.pop("score")) <= 1
            if not is_same.any():
                return _Match(0.0, "", 0.0)
            theirs, ratios = theirs.taking(is_same), {k: v[is_same] for k, v in ratios.items()}
        worst = np.maximum.reduce([*ratios.values()])
        for place in np.argsort(worst, kind="stable"):
            if not worst[place] < best.ratio:
                break
            parts = {part: float(each[place]) for part, each in ratios.items()}
            if self.detector.prototypes:
                image, box = int(ours.images[row]), ours.boxes[row]
                own = self.detector.mask(side.outputs, image, ours.coefficients[row], box)
                mask = self.detector.mask(other.outputs, image, theirs.coefficients[place], box)
                parts["mask"] = mask_ratio(own, mask, 0.0, self.least_iou, self.tolerance)
            part = max(parts, key=parts.__getitem__)
            best = min(best, _Match(parts[part], part, float(theirs.scores[place])))
        return best

    def _ratios(
        self, ours: Detections, row: int, theirs: Detections
    ) -> Iterator[tuple[str, Array]]:
        """Yield each part's name, and the error/tolerance ratio of every possible match in it."""
        loss = capped(1 - self.least_iou) + 1e-9
        yield "box", (1 - ours.overlap(row, theirs.boxes)) / (1 - self.least_iou + 1e-9)
        yield "score", self._score_ratios(ours.scores[row], theirs.scores)
        turns = (theirs.angles - ours.angles[row] + math.pi / 2) % math.pi - math.pi / 2
        yield "angle", np.abs(turns) / (loss / 2)
        if ours.points.shape[1]:
            size = math.sqrt(np.abs(ours.boxes[row, 2:] - ours.boxes[row, :2]).prod())
            shifts = np.linalg.norm(theirs.points - ours.points[row], axis=2) / (loss * size + 1e-9)
            yield "key points", (shifts * (ours.confidences[row] >= self.threshold)).max(axis=1)
            ratios = self._score_ratios(ours.confidences[row], theirs.confidences)
            yield "key point confidences", ratios.max(axis=1)
        if ours.extras.shape[1]:
            limits = capped(_EXTRAS * self.tolerance) * np.abs(ours.extras).max(axis=0) + 1e-30
            yield "extras columns", (np.abs(theirs.extras - ours.extras[row]) / limits).max(axis=1)

    def _score_ratios(self, ours: Array, theirs: Array) -> Array:
        """Return the ratios of scores. At any tolerance, a score may change by at most half."""
        limits = np.minimum(_SCORE * self.tolerance, capped(1) * np.maximum(ours, self.threshold))
        ratios: Array = np.abs(theirs - ours) / limits
        return ratios
