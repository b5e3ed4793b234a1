"""Decoded detections, their overlap, and non-maximum suppression."""

from typing import NamedTuple

import numpy as np

from precfix.model.graph.weights import Array

MOST_RANKED = 3000


class Detections(NamedTuple):
    """The detections of one batch. Each array has one row per detection.

    `boxes` are corners, before rotation about their centres by `angles`, in radians. `points` are
    key points of shape [detection, point, xy], with their `confidences`. `coefficients` weight the
    mask prototypes. A field that the detector does not have is 0 or has no columns.
    """

    images: Array
    labels: Array
    scores: Array
    boxes: Array
    angles: Array
    points: Array
    confidences: Array
    coefficients: Array
    extras: Array

    def taking(self, rows: Array) -> "Detections":
        return Detections(*(column[rows] for column in self))

    def alike(self, row: int, others: "Detections") -> Array:
        """Return a mask of the `others` that have the same image and class as this row."""
        same: Array = (others.images == self.images[row]) & (others.labels == self.labels[row])
        return same

    def overlap(self, row: int, boxes: Array) -> Array:
        """Compute the IoU of a row's box with other boxes, assuming that they have its angle."""
        own, cos, sin = self.boxes[row], np.cos(self.angles[row]), np.sin(self.angles[row])
        shifts = (boxes[:, :2] + boxes[:, 2:] - own[:2] - own[2:]) / 2
        turned = shifts @ np.array([[cos, -sin], [sin, cos]])
        return iou(own, boxes + np.tile(turned - shifts, 2))

    def after_nms(self, least_score: float, most_overlap: float, most: int) -> Array:
        """Find the rows that greedy suppression within each class keeps, the best first."""
        order = np.argsort(-self.scores, kind="stable")[:MOST_RANKED]
        order, kept = order[self.scores[order] >= least_score], list[int]()
        while order.size and len(kept) < most:
            kept.append(best := int(order[0]))
            order = order[1:]
            rivals = np.flatnonzero(self.alike(best, self)[order])
            covered = self.overlap(best, self.boxes[order[rivals]]) > most_overlap
            order = np.delete(order, rivals[covered])
        return np.array(kept, int)


def iou(ours: Array, theirs: Array) -> Array:
    """Compute the IoU of boxes that are given as corners. Two empty boxes have an IoU of 1."""

    def area(low: Array, high: Array) -> Array:
        product: Array = (high - low).clip(0).prod(axis=-1)
        return product

    a, b, c, d = ours[..., :2], ours[..., 2:], theirs[..., :2], theirs[..., 2:]
    shared = area(np.maximum(a, c), np.minimum(b, d))
    union = area(a, b) + area(c, d) - shared
    return np.where(union > 0, shared / np.maximum(union, 1e-300), 1.0)
