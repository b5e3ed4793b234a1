"""Test whether a detector's FP32 outputs are possible, and likely, under a given layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from precfix.checks.detectors.decoding import Activation, Detector
from precfix.checks.detectors.tables import Outputs, pyramid
from precfix.model.graph.weights import Array

_NEARLY_ALL = 0.99
_CONFIDENT = 0.25
# Most of a detector's scores belong to no object, so their median lies below this.
SPARSE = 0.1
# The median box centre is at least this far into the image, unlike the median of scores.
_MIDDLE = 0.1
# Fewer rows than this do not show how their values are distributed.
_ENOUGH_ROWS = 8


def are_probabilities(values: Array) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1 + 1e-5)


def activation_of(detector: Detector, rows: Array) -> Activation:
    """Infer the activation that converts a detector's scores to probabilities.

    It is a softmax if the last class, the background, has the largest logit in most rows.
    """
    scores = detector.part(rows, "scores", "score")
    if are_probabilities(scores) and are_probabilities(detector.part(rows, "objectness")):
        return "none"
    if detector.is_on_grid or scores.shape[1] == 1:
        return "sigmoid"
    return "softmax" if np.mean(scores.argmax(axis=1) == scores.shape[1] - 1) > 0.5 else "sigmoid"


@dataclass(frozen=True)
class Evidence:
    """A possible layout of the outputs, with the values that are used to test it.

    `rows` are taken evenly from the table of some `samples`. `medians` is one row with the median
    of each column.
    """

    detector: Detector
    samples: Sequence[Outputs]
    rows: Array
    medians: Array

    def is_possible(self) -> bool:
        """Whether classes are integers, corners are in order, and sizes are not negative."""
        detector, form = self.detector, self.detector.box_form
        counters = np.hstack([self._part("class"), self._part("image")])
        if (counters != counters.round()).any():
            return False
        if detector.is_on_grid:
            return (form == "anchors") == bool(self._grid.shape[1] > 1)
        if detector.table.levels[0][0].anchors > 1:
            return False
        if form == "xyxy":
            return self._are_corners and "angle" not in detector.columns
        return _nearly_all(self._boxes[:, 2:] >= 0)

    def is_likely(self) -> bool:
        """Whether the values are distributed as they are in detectors with this layout."""
        if not len(self.rows):
            return True
        boxes = self._on_grid() if self.detector.is_on_grid else self._decoded()
        return boxes and self._has_its_tail() and self._agrees_on_objectness()

    def _part(self, *words: str) -> Array:
        return self.detector.part(self.rows, *words)

    @cached_property
    def _boxes(self) -> Array:
        return self._part(self.detector.box_form)

    @cached_property
    def _are_corners(self) -> bool:
        return _nearly_all((self._boxes[:, 2:] >= self._boxes[:, :2]).all(axis=1))

    @cached_property
    def _is_normalized(self) -> bool:
        """Whether coordinates are normalized to the image size, with a few boxes beyond it."""
        return bool(np.mean(np.abs(self._boxes - 0.5) <= 0.55) >= 0.95)

    @cached_property
    def _is_sparse(self) -> bool:
        return bool(np.median(self.detector.scores(self.medians)) < SPARSE)

    @cached_property
    def _grid(self) -> Array:
        view = self.detector.table.levels[0][0]
        return view.grid(self.samples[0][view.output])

    @cached_property
    def _has_cells(self) -> bool:
        """Whether the rows can be the cells of grids."""
        if len(self.detector.table.levels) > 1 or self._grid.ndim > 4:
            return bool(min(self._grid.shape[2:-1]) > 1)
        return pyramid(self._grid.shape[2], self.detector.picture) is not None

    @cached_property
    def _counts_cells(self) -> bool:
        """Whether the coordinates are too small to be pixels of an image with this many cells."""
        least = math.sqrt(math.prod(self._grid.shape[2:-1])) / 4 if self._has_cells else 0.0
        least = max(least, 8.0 if len(self.detector.table.levels) > 1 else 2.0)
        return bool(np.median(np.abs(self._boxes[:, :2]).max(axis=1)) < least)

    def _decoded(self) -> bool:
        detector, boxes, level = self.detector, self._boxes, self.detector.table.levels[0]
        are_corners = detector.box_form == "xyxy"
        if not are_corners and self._are_corners and "angle" not in detector.columns:
            return False
        if detector.activation != "none" and len(level) == 1:
            return False
        if detector.is_final:
            return len(level) > 1 or level[0].axis == -1
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2 if are_corners else boxes[:, :2]
        if not (np.median(centres, axis=0) > _MIDDLE * np.quantile(centres, 0.9, axis=0)).all():
            return False
        if len(detector.columns) == 1:  # with no scores, only small boxes look like nothing else
            sizes = boxes[:, 2:] - boxes[:, :2] * are_corners
            small = np.median(sizes) < np.median(centres) / 4
            return bool(small and len(boxes) >= _ENOUGH_ROWS and not self._counts_cells)
        if not self._is_normalized:
            return not self._counts_cells
        sums = (self.rows.sum(axis=1), boxes.sum(axis=1))
        if any(np.allclose(each, 1, atol=1e-3) for each in sums):
            return False  # the classes of a softmax
        return level[0].batched and self._is_sparse and bool(np.median(centres) > 2 * SPARSE)

    def _on_grid(self) -> bool:
        detector, boxes, form = self.detector, self._boxes, self.detector.box_form
        if not self._is_sparse:
            return False
        if form != "distances" and detector.probabilities(self.medians, "objectness") >= SPARSE:
            return False
        if form == "anchors":
            values = detector.probabilities(self.rows, "anchors")
            return bool(self._has_cells and np.mean(np.abs(values - 0.5) < 0.4) > 0.75)
        if form == "offsets":
            within_cell = np.abs(detector.part(self.medians, "offsets")[:, :2] - 0.5).max() < 1
            return bool(within_cell) and not self._is_normalized
        if not self._has_cells or are_probabilities(boxes):
            return False
        sides, scores = (detector.part(self.medians, word) for word in ("distances", "scores"))
        in_one_output = len(detector.table.levels[0]) == 1 and detector.activation != "none"
        if in_one_output and sides.min() <= scores.max():
            return False  # the split must lie where the columns turn into low logits
        if boxes.shape[1] > 4:
            return not any(map(are_probabilities, boxes.T))
        in_cells = in_one_output or (self._counts_cells and not self._is_normalized)
        return in_cells and bool(np.mean(boxes > 0) > 0.9)

    def _has_its_tail(self) -> bool:
        """Whether angles look like radians, and key points have the same scale as the boxes."""
        if np.abs(self._part("angle")).max(initial=0) > 2 * math.pi:
            return False
        if not (points := self._part("keypoints", "points")).size:
            return True
        depth = 2 + ("keypoints" in self.detector.columns)
        points = points.reshape(len(points), -1, depth)
        scale = np.median(np.abs(points[..., :2]), axis=0) / np.median(np.abs(self._boxes[:, :2]))
        return are_probabilities(points[..., 2:]) and bool((scale > 0.1).all())

    def _agrees_on_objectness(self) -> bool:
        """Whether the scores agree with the layout about having an objectness column.

        Class scores that are conditional on an object are high when objectness is high, and often
        when it is low too. If the values are inconclusive, both layouts are accepted.
        """
        detector, level = self.detector, self.detector.table.levels[0]
        has, scores = "objectness" in detector.columns, self._part("scores")
        if len(level) > 1 or detector.is_final or (not has and scores.shape[1] < 2):
            return True
        if detector.box_form in ("xyxy", "xywh") and level[0].axis == 1:
            return not has  # exporters that put the boxes last have no objectness
        if detector.box_form == "anchors" or self._boxes.shape[1] > 4:
            return True
        found = [self._first_and_rest(sample) for sample in self.samples]
        first, rest = (np.concatenate(each) > _CONFIDENT for each in zip(*found, strict=True))
        share, low, high = (
            (rest[first].mean(), 0.2, 0.5) if first.any() else (rest.mean(), 0.05, 0.2)
        )
        return bool(share >= low if has else share <= high)

    def _first_and_rest(self, sample: Outputs) -> tuple[Array, Array]:
        """Return each row's first score, which may be objectness, and its best other score."""
        rows = self.detector.table.of(sample)
        scores = self.detector.probabilities(rows, "scores")
        if "objectness" in self.detector.columns:
            return self.detector.probabilities(rows, "objectness").ravel(), scores.max(-1).ravel()
        return scores[..., 0].ravel(), scores[..., 1:].max(-1).ravel()


def _nearly_all(flags: Array | np.bool_) -> bool:
    return bool(np.count_nonzero(flags) >= _NEARLY_ALL * flags.size)
