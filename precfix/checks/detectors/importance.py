"""Estimate how much an error in each of a detector's output values changes its detections."""

import numpy as np
from scipy.special import softmax

from precfix.checks.detectors.decoding import Detector, side_distances
from precfix.checks.detectors.tables import Outputs
from precfix.model.graph.weights import Array

# An image with no object counts as one with an object of this score.
_LEAST_NORM = 0.5


def importance(detector: Detector, outputs: Outputs) -> dict[str, Array]:
    """Return a weight for each value, such that the weighted errors form a relative error.

    Errors in scores are relative to the norm of all scores. Errors in the rest of a row are
    relative to the size of its box, and are weighted by its score.
    """
    table = detector.table.of(outputs).astype(np.float32)
    if not table.size:  # NMS has kept no detection
        return detector.table.scattered(table, outputs)
    rows = table.reshape(-1, table.shape[-1])
    best = detector.scores(rows).max(axis=1, keepdims=True)
    norm = max(float(np.linalg.norm(best)), _LEAST_NORM)
    factors = np.zeros_like(rows)
    with np.errstate(all="ignore"):
        for word, columns in detector.columns.items():
            if word in ("scores", "score", "objectness"):
                factors[:, columns] = _slope_of_score(detector, rows, word) / norm
            elif word not in ("class", "image"):
                factors[:, columns] = _slope_of_shape(detector, rows, word) * best / norm
    factors = np.nan_to_num(factors, posinf=0, neginf=0)
    return detector.table.scattered(factors.reshape(table.shape), outputs)


def _slope_of_score(detector: Detector, rows: Array, word: str) -> Array:
    own = detector.probabilities(rows, word)
    if detector.activation == "softmax":
        own = np.hstack([own, 1 - own.sum(axis=1, keepdims=True)])
    other = detector.probabilities(rows, "scores" if word == "objectness" else "objectness")
    slope = np.ones_like(own) if detector.activation == "none" else own * (1 - own)
    return np.asarray(slope * other.max(axis=1, keepdims=True))


def _slope_of_shape(detector: Detector, rows: Array, word: str) -> Array:
    values = detector.part(rows, word)
    if word == "angle":
        return np.ones(values.shape)
    if word in ("masks", "extras"):
        return np.asarray(1 / np.linalg.norm(values, axis=1, keepdims=True))
    corners = detector.corners(rows, np.tile([0, 0, 1], (len(rows), 1)))
    sizes = np.abs(corners[:, 2:] - corners[:, :2])
    against = 1 / np.maximum(sizes, np.median(sizes) / 16)  # a flat box must not outweigh all
    if word in ("keypoints", "points"):
        each = np.hstack([against, np.ones((len(rows), int(word == "keypoints")))])
        return np.tile(each, values.shape[1] // each.shape[1])
    if word in ("offsets", "anchors"):
        return np.hstack([against, np.ones(against.shape)])
    sides = np.tile(against, 2)
    if (bins := values.shape[1] // 4) == 1:
        return np.asarray(sides)
    slopes = softmax(values.reshape(len(rows), 4, bins), axis=2)
    slopes *= np.abs(np.arange(bins) - side_distances(values)[..., None]) * sides[..., None]
    return np.asarray(slopes.reshape(values.shape))
