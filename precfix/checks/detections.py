"""Tell how a detector lays out its boxes and scores, and decode them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import expit, softmax

from precfix.checks.tasks import are_probabilities
from precfix.graph.weights import Array

Outputs = Mapping[str, Any]
# By width, tables of finished detections: the columns of the first corner, score and label.
_TABLES = {
    6: ((0, 4, 5), (2, 1, 0)),  # YOLOv10 and end-to-end exports; PaddleDetection
    7: ((1, 6, 5), (3, 2, 1)),  # YOLOv7; SSD's DetectionOutput
}
_CONFIDENT = 0.25
# The median box lies at least this far into the picture.
_MIDDLE = 0.1


class Detections(NamedTuple):
    """One image's detections.

    `boxes` are corners. `extras` are a row's other columns, such as key points.
    """

    images: Array
    labels: Array
    scores: Array
    boxes: Array
    extras: Array

    def taking(self, rows: Array) -> "Detections":
        return Detections(*(column[rows] for column in self))


@dataclass(frozen=True)
class Columns:
    """Some of the values that an output holds for each box.

    `form` says where an output's boxes lie: it has `rows` of values, or `columns`, or is `flat`.
    """

    output: str
    form: Literal["rows", "columns", "flat"]
    start: int = 0
    stop: int | None = None

    def of(self, outputs: Outputs) -> Array:
        """Arrange the outputs as [image, box, column]."""
        values = np.asarray(outputs[self.output], np.float32)
        if self.form == "flat":
            values = values[..., None]
        elif self.form == "columns":
            values = values.swapaxes(-1, -2)
        elif values.ndim > 3 and values.shape[-2] == 1:
            values = values[..., 0, :]
        images = int(np.prod(values.shape[:-2]))
        return values.reshape(images, *values.shape[-2:])[..., self.start : self.stop]

    def part(self, start: int, stop: int | None) -> "Columns":
        return replace(self, start=start, stop=stop)


@dataclass(frozen=True)
class Layout:
    """Where a detector has its boxes and scores.

    With `labels`, the rows are finished detections. Otherwise each class has a score.
    """

    boxes: Columns
    scores: Columns
    labels: Columns | None = None
    objectness: Columns | None = None
    extras: Columns | None = None
    activation: Literal["none", "sigmoid", "softmax"] = "none"
    centred: bool = False  # boxes are a centre and a size

    @property
    def outputs(self) -> set[str]:
        return {part.output for part in (self.boxes, self.scores, self.labels) if part}

    @property
    def main(self) -> str:
        """The output that the check is filed under."""
        return self.boxes.output

    @property
    def is_final(self) -> bool:
        """Whether the rows have been through NMS."""
        return self.labels is not None

    def extent(self, outputs: Outputs) -> float:
        """About the picture's size, in the boxes' unit."""
        return float(np.abs(self.boxes.of(outputs)).max(initial=0))

    def decode(self, outputs: Outputs, least: float) -> Detections:
        """Each box and class with a score of at least `least`."""
        scores = self.scores.of(outputs)
        if self.activation != "none":  # a softmax's last class is the background
            scores = (
                expit(scores) if self.activation == "sigmoid" else softmax(scores, -1)[..., :-1]
            )
        if self.objectness:
            scores = scores * self.objectness.of(outputs)
        images, rows, classes = np.nonzero(scores >= least)
        boxes = self.boxes.of(outputs)[images, rows].astype(np.float64)
        if self.centred:
            boxes = np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
        labels = self.labels.of(outputs)[images, rows, 0] if self.labels else classes
        extras = self.extras.of(outputs)[images, rows] if self.extras else boxes[:, :0]
        return Detections(images, labels, scores[images, rows, classes], boxes, extras)


def find_layout(samples: Sequence[Outputs], names: Sequence[str]) -> Layout | None:
    """Find the layout from the reference's outputs on some samples, among those `names`."""
    numeric = (n for n in names if getattr(samples[0][n], "dtype", np.dtype("O")).kind in "iuf")
    shapes = {name: samples[0][name].shape for name in numeric}
    reader = _Reader(samples, {name: shape for name, shape in shapes.items() if shape})
    tables = [name for name, shape in shapes.items() if len(shape) > 1]
    for guess in (reader.separate, reader.table, reader.yolo):
        for layout in filter(None, map(guess, tables)):
            if fitted := reader.with_box_format(layout):
                return fitted
    return None


@dataclass(frozen=True)
class _Reader:
    samples: Sequence[Outputs]
    shapes: Mapping[str, tuple[int, ...]]

    def _values(self, columns: Columns) -> Array:
        """Arrange the values as [box, column], over all samples."""
        found = (columns.of(sample) for sample in self.samples)
        return np.concatenate([rows for images in found for rows in images])

    def _are_labels(self, columns: Columns) -> bool:
        values = self._values(columns)
        return values.shape[1] == 1 and bool((values == values.round()).all())

    def separate(self, name: str) -> Layout | None:
        """Boxes in one output, and scores or labels in others."""
        if (width := self.shapes[name][-1]) not in (4, 5):
            return None
        boxes = Columns(name, "rows", 0, 4)
        others = list(filter(None, (self._beside(boxes, n) for n in self.shapes if n != name)))
        labels = next(filter(self._are_labels, others), None)
        scored = (each for each in others if not self._are_labels(each))
        scores = boxes.part(4, 5) if width == 5 else next(scored, None)
        if scores is None or (width == 5 and not labels):
            return None
        values = self._values(scores)
        layout = Layout(boxes, scores, labels if values.shape[1] == 1 else None)
        if are_probabilities(values):
            return layout
        background = np.mean(values.argmax(axis=1) == values.shape[1] - 1) > 0.5
        exclusive = background and values.shape[1] > 1
        return replace(layout, activation="softmax" if exclusive else "sigmoid")

    def _beside(self, boxes: Columns, name: str) -> Columns | None:
        """The form in which that output has a value or a row for each box."""
        forms = [Columns(name, "flat"), Columns(name, "rows"), Columns(name, "columns")]
        for columns in forms if len(self.shapes[name]) > 1 else forms[:1]:
            if all(columns.of(s).shape[:2] == boxes.of(s).shape[:2] for s in self.samples):
                return columns
        return None

    def table(self, name: str) -> Layout | None:
        rows = Columns(name, "rows")
        for corner, score, label in _TABLES.get(self.shapes[name][-1], ()):
            scores, labels = rows.part(score, score + 1), rows.part(label, label + 1)
            if self._are_labels(labels) and are_probabilities(self._values(scores)):
                return Layout(rows.part(corner, corner + 4), scores, labels)
        return None

    def yolo(self, name: str) -> Layout | None:
        """A box, perhaps its objectness, the classes' scores, and perhaps more."""
        shape = self.shapes[name]
        if len(shape) != 3 or min(shape[1:]) < 5:
            return None
        whole = Columns(name, "columns" if shape[1] < shape[2] else "rows")
        values = self._values(whole)
        fits = [are_probabilities(column) for column in values.T[4:]]
        if (end := 4 + [*fits, False].index(False)) == 4 or values[:, :4].max() <= 0:
            return None
        if np.median(values[:, :2]) < _MIDDLE * values[:, :2].max():
            return None  # scores, which are mostly near 0, whereas boxes lie all over the picture
        if any(np.allclose(self.samples[0][name].sum(axis), 1, atol=1e-3) for axis in (1, 2)):
            return None  # one softmax over the whole row
        layout = Layout(whole.part(0, 4), whole.part(4, end), extras=whole.part(end, None))
        if whole.form == "rows" and end > 5 and _has_objectness(values[:, 4:end]):
            return replace(layout, scores=whole.part(5, end), objectness=whole.part(4, 5))
        return layout

    def with_box_format(self, layout: Layout) -> Layout | None:
        """Tell corners from centres and sizes.

        Corners are in order, and sizes are not negative. None if the boxes are neither.
        """
        boxes = self._values(layout.boxes)
        if (boxes[:, 2:] >= boxes[:, :2]).all(axis=1).sum() >= 0.99 * len(boxes):
            return layout
        return replace(layout, centred=True) if np.mean(boxes[:, 2:] >= 0) >= 0.99 else None


def _has_objectness(scores: Array) -> bool:
    """Classes that are conditional on an object are high with it, and often without it too."""
    first, classes = scores[:, 0] > _CONFIDENT, scores[:, 1:].max(axis=1) > _CONFIDENT
    return bool(classes[first].mean() > 0.5 if first.any() else classes.mean() > 0.25)
