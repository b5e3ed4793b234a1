"""Decode a detector's outputs, whatever their layout, into detections."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit, softmax

from precfix.checks.detectors.detections import Detections
from precfix.checks.detectors.tables import Outputs, Size, Table
from precfix.model.graph.weights import Array
from precfix.options.box_layout import BOXES

Activation = Literal["none", "sigmoid", "softmax"]
# A head that is exported without its anchor decoding does not contain the anchor sizes. This size,
# in grid cells, is among the smallest in use, so a box's shift is never underestimated.
_NOMINAL_ANCHOR = 1.5
_LARGEST_LOG_SIZE = 20.0
_PROTOTYPE_STRIDE = 4
# Coordinates up to this value are normalized to the image size, and larger ones are pixels.
_NORMALIZED = 1.5


@dataclass(frozen=True)
class Detector:
    """The layout of a detector's outputs: where its boxes, scores and other columns are.

    `columns` maps each word of the `layout` to columns of the `table`. `activation` converts the
    scores to probabilities. `prototypes` names the output with the mask prototypes. `picture` is
    the size of the input image, if it is known.
    """

    table: Table
    layout: str
    columns: Mapping[str, slice]
    activation: Activation = "none"
    prototypes: str | None = None
    picture: Size | None = None

    @property
    def outputs(self) -> set[str]:
        return self.table.outputs | ({self.prototypes} if self.prototypes else set())

    @property
    def main(self) -> str:
        """The output that contains the boxes, or that of the finest grid if there are several."""
        return self.table.levels[0][0].output

    @property
    def box_form(self) -> str:
        return next(word for word in BOXES if word in self.columns)

    @property
    def is_on_grid(self) -> bool:
        """Whether boxes are given relative to their cells."""
        return self.box_form not in ("xyxy", "xywh")

    @property
    def is_final(self) -> bool:
        """Whether each row is a finished detection, which needs no NMS."""
        return "class" in self.columns

    def part(self, rows: Array, *words: str) -> Array:
        """Return the columns of the first of these words that is in the layout, or no columns."""
        return rows[..., next((self.columns[w] for w in words if w in self.columns), slice(0))]

    def probabilities(self, rows: Array, *words: str) -> Array:
        """Return these columns as probabilities, or ones if the layout does not have them."""
        values = self.part(rows, *words)
        if not values.shape[-1]:
            return np.ones((*values.shape[:-1], 1), np.float32)
        if self.activation == "softmax":  # its last class is the background
            return np.asarray(softmax(values, -1)[..., :-1])
        return values if self.activation == "none" else np.asarray(expit(values))

    def scores(self, rows: Array) -> Array:
        """Return each row's score for each class."""
        classes = self.probabilities(rows, "scores", "score")
        if "objectness" not in self.columns:
            return classes
        return np.asarray(classes * self.probabilities(rows, "objectness"))

    def decode(self, outputs: Outputs, least: float, most: int | None = None) -> Detections:
        """Decode the detections that score at least `least`, up to `most` per image."""
        table = self.table.of(outputs)
        scores = self.scores(table)
        images, places, classes = found = np.nonzero(_among_best(scores, least, most))
        rows = table[images, places].astype(np.float64)
        cells = self.table.cells(outputs, self.picture)[places] if self.is_on_grid else rows[:, :0]
        points, depth = self.part(rows, "keypoints", "points"), 2 + ("keypoints" in self.columns)
        points = points.reshape(len(rows), points.shape[1] // depth, depth)
        return Detections(
            self.part(rows, "image")[:, 0] if "image" in self.columns else images,
            self.part(rows, "class")[:, 0] if self.is_final else classes,
            scores[found],
            self.corners(rows, cells),
            self.part(rows, "angle").sum(axis=1),
            points[..., :2],
            points[..., 2] if depth == 3 else np.ones(points.shape[:2]),
            self.part(rows, "masks"),
            self.part(rows, "extras"),
        )

    def in_pixels(self, found: Detections) -> Detections:
        """Convert normalized boxes to pixels. The image size must be known."""
        assert self.picture
        reach = np.abs(found.boxes).max(axis=1)
        if self.is_on_grid or not len(reach) or np.median(reach) > _NORMALIZED:
            return found
        return found._replace(boxes=found.boxes * np.tile(self.picture[::-1], 2))

    def corners(self, rows: Array, cells: Array) -> Array:
        """Decode the boxes of these rows. On a grid, `cells` has each row's x, y and stride."""
        form, values = self.box_form, self.part(rows, self.box_form)
        places, strides = cells[:, :2], cells[:, 2:]
        if form == "xyxy":
            return values
        if form == "distances":
            sides = side_distances(values) * [-1, -1, 1, 1]
            return np.asarray((np.tile(places + 0.5, 2) + sides) * strides)
        centres, sizes = values[:, :2], values[:, 2:]
        if form == "offsets":
            centres = (centres + places) * strides
            sizes = np.exp(np.minimum(sizes, _LARGEST_LOG_SIZE)) * strides
        elif form == "anchors":
            doubled = 2 * self.probabilities(rows, "anchors")
            centres = (doubled[:, :2] - 0.5 + places) * strides
            sizes = doubled[:, 2:] ** 2 * _NOMINAL_ANCHOR * strides
        return np.hstack([centres - sizes / 2, centres + sizes / 2])

    def mask(self, outputs: Outputs, image: int, coefficients: Array, box: Array) -> Array:
        """Compute the logits of one detection's mask within a box, at the prototypes' size."""
        assert self.prototypes
        planes = outputs[self.prototypes][image]
        planes = planes if len(planes) == len(coefficients) else np.moveaxis(planes, -1, 0)
        sides = np.array(planes.shape[:0:-1])
        pixels = np.array(self.picture[::-1]) if self.picture else sides * _PROTOTYPE_STRIDE
        scale = sides / (pixels if np.abs(box).max() > _NORMALIZED else 1)
        left, top = np.floor(box[:2] * scale).clip(0, sides - 1).astype(int)
        right, bottom = np.ceil(box[2:] * scale).clip((left + 1, top + 1), sides).astype(int)
        return np.tensordot(coefficients, planes[:, top:bottom, left:right], 1)


def _among_best(scores: Array, least: float, most: int | None) -> Array:
    """Mark the scores of at least `least` that are among the `most` best of their image."""
    marks: Array = scores >= least
    for marked, own in zip(marks, scores, strict=True):
        if most is not None and (excess := np.count_nonzero(marked) - most) > 0:
            worst = np.argpartition(own[marked], excess - 1)[:excess]
            marked.flat[np.flatnonzero(marked)[worst]] = False
    return marks


def side_distances(values: Array) -> Array:
    """Decode the distances to a box's four sides, which may be the logits of distributions."""
    if (bins := values.shape[-1] // 4) == 1:
        return values
    logits = values.reshape(len(values), 4, bins)
    return np.asarray(softmax(logits, axis=2) @ np.arange(bins) if len(values) else logits[..., 0])
