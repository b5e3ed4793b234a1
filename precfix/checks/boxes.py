"""The task check for detectors: each detection must have its like on the other side.

Its like is sought among the boxes before NMS and below the threshold too. So it does not matter
which of two nearly equal boxes NMS keeps, or on which side of the threshold a score falls.
"""

import math
from dataclasses import dataclass

import numpy as np

from precfix.checks.detections import Detections, Layout, Outputs
from precfix.checks.grades import Grade, graded
from precfix.checks.heads import Heads
from precfix.graph.weights import Array

THRESHOLD, LEAST_IOU = 0.25, 0.9
# By so many tolerances a score may differ, and a detection's other columns relatively.
_SCORE, _EXTRAS = 5.0, 10.0
_NMS_IOU, _MOST_KEPT, _MOST_RANKED = 0.45, 300, 3000
_MISSING = 20.0  # the ratio of a detection with nothing like it


@dataclass(frozen=True)
class BoxCheck:
    layout: Layout | Heads
    threshold: float
    least_iou: float
    tolerance: float

    def finds_any(self, outputs: Outputs) -> bool:
        return bool(len(self.layout.decode(outputs, self.threshold).scores))

    def grade(self, want: Outputs, got: Outputs, spared: int) -> Grade:
        """Grade one sample's detections.

        `spared` detections may come or go, where the model's own NMS has met a near-tie.
        """
        lowest = max(self.threshold - 2 * _SCORE * self.tolerance, self.threshold / 10)
        ours, theirs = (self.layout.decode(side, lowest) for side in (want, got))
        # A few pixels are much of a tiny box, so all grow by the tolerance's share of the picture.
        growth = self.tolerance / 2 * self.layout.extent(want)
        worst = Grade(0.0, rule="boxes")
        for side, other, fault in ((ours, theirs, "misses"), (theirs, ours, "makes up")):
            kept = self._after_nms(side)
            ratios = [self._nearest(side.taking(row), other, growth) for row in kept]
            failed = sum(ratio > 1 for ratio in ratios)
            ratio = max(sorted(ratios, reverse=True)[spared:], default=0.0)
            grade = graded(ratio, 1, f"{fault} {failed} of {len(kept)} detections", "boxes")
            if (worst := max(worst, grade, key=lambda each: each.ratio)).why:
                break
        return worst

    def _after_nms(self, found: Detections) -> list[Array]:
        order = np.argsort(-found.scores, kind="stable")[:_MOST_RANKED]
        order, kept = order[found.scores[order] >= self.threshold], list[Array]()
        while order.size and len(kept) < _MOST_KEPT:
            kept.append(order[:1])
            best, order = found.taking(order[:1]), order[1:]
            if not self.layout.is_final:
                rest = found.taking(order)
                order = order[~_alike(best, rest) | (_iou(best.boxes, rest.boxes, 0) <= _NMS_IOU)]
        return kept

    def _nearest(self, one: Detections, others: Detections, growth: float) -> float:
        """The ratio to the limits of the box of the same class that fits best."""
        others = others.taking(_alike(one, others))
        size = float(np.linalg.norm(one.extras)) or math.inf
        ratios = np.maximum.reduce(
            [
                (1 - _iou(one.boxes, others.boxes, growth)) / (1 - self.least_iou + 1e-9),
                np.abs(others.scores - one.scores) / (_SCORE * self.tolerance),
                np.linalg.norm(others.extras - one.extras, axis=1)
                / size
                / _EXTRAS
                / self.tolerance,
            ]
        )
        return float(ratios.min(initial=_MISSING))


def _alike(one: Detections, others: Detections) -> Array:
    same: Array = (others.images == one.images) & (others.labels == one.labels)
    return same


def _iou(one: Array, others: Array, growth: float) -> Array:
    def area(low: Array, high: Array) -> Array:
        product: Array = (high - low + 2 * growth).clip(0).prod(axis=1)
        return product

    shared = area(np.maximum(one[:, :2], others[:, :2]), np.minimum(one[:, 2:], others[:, 2:]))
    union = area(one[:, :2], one[:, 2:]) + area(others[:, :2], others[:, 2:]) - shared
    return np.where(union > 0, shared / np.maximum(union, 1e-300), 1.0)
