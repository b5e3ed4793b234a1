"""Decode a detector that ends at its heads, as PicoDet does, and YOLOv8 where it is cut for DLA.

Each stride has class scores for a grid of cells, and for each of a box's four sides a distribution
over its distance from the cell's centre, in strides.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from precfix.checks.detections import Detections, Layout, Outputs, find_layout
from precfix.checks.tasks import are_probabilities
from precfix.graph.weights import Array

_BINS = range(7, 33)
_MOST_ASPECT = 4


@dataclass(frozen=True)
class Heads:
    """A detector's undecoded outputs.

    `levels` pairs the outputs of scores and of distances, the finest grid first. `aspect` is the
    grids' width over their height, for outputs that list the cells in one axis.
    """

    levels: tuple[tuple[str, str], ...]
    aspect: float
    has_logits: bool
    is_final = False

    @property
    def outputs(self) -> set[str]:
        return {name for level in self.levels for name in level}

    @property
    def main(self) -> str:
        return self.levels[0][1]

    def extent(self, outputs: Outputs) -> float:
        """Give the longer side of the image. Boxes are measured in cells of the finest grid."""
        return float(max(self._grid(outputs[self.main]).shape[1:3]))

    def decode(self, outputs: Outputs, least: float) -> Detections:
        found, finest = [], self._grid(outputs[self.main]).shape[2]
        for level in self.levels:
            scores, distances = (self._grid(outputs[name]) for name in level)
            scores = expit(scores) if self.has_logits else scores
            images, rows, columns, labels = hits = np.nonzero(scores >= least)
            bins = distances[images, rows, columns].reshape(len(rows), 4, distances.shape[3] // 4)
            sides = softmax(bins, axis=2) @ np.arange(bins.shape[2]) if len(rows) else bins[..., 0]
            centres = np.stack([columns, rows] * 2, axis=1) + 0.5
            stride = 2 ** round(math.log2(finest / scores.shape[2]))
            boxes = (centres + sides * [-1, -1, 1, 1]) * stride
            found.append(Detections(images, labels, scores[hits], boxes, boxes[:, :0]))
        return Detections(*map(np.concatenate, zip(*found, strict=True)))

    def _grid(self, values: Array) -> Array:
        """Arrange the values as [image, row, column, channel]."""
        values = np.asarray(values, np.float32)
        if values.ndim == 4:
            return np.moveaxis(values, 1, 3)
        images, cells, channels = values.shape
        width = min(_divisors(cells), key=lambda w: abs(math.log(w * w / cells / self.aspect)))
        return values.reshape(images, -1, width, channels)


def find_detector(samples: Sequence[Outputs], names: Sequence[str]) -> Layout | Heads | None:
    """Find the detector from the reference's outputs on some samples, among those `names`."""
    return _find_heads(samples, names) or find_layout(samples, names)


def _find_heads(samples: Sequence[Outputs], names: Sequence[str]) -> Heads | None:
    by_cells: dict[int, list[str]] = {}
    for name in names:
        values = samples[0][name]
        if isinstance(values, np.ndarray) and values.dtype.kind == "f" and values.ndim in (3, 4):
            cells = values.shape[1] if values.ndim == 3 else math.prod(values.shape[2:])
            by_cells.setdefault(cells, []).append(name)
    pairs = [_level(samples, found) for _, found in sorted(by_cells.items(), reverse=True)]
    if len(levels := tuple(filter(None, pairs))) < 2:
        return None
    has_logits = not all(are_probabilities(s[name]) for s in samples for name, _ in levels)
    return Heads(levels, _aspect(samples[0][levels[0][1]]), has_logits)


def _level(samples: Sequence[Outputs], names: list[str]) -> tuple[str, str] | None:
    """Recognise one level's outputs.

    Most scores are near 0, or far below it as logits. The logits of distances are not.
    """
    if len(names) != 2 or not all(samples[0][name].size for name in names):
        return None

    def likeness(name: str) -> tuple[bool, float]:
        return not are_probabilities(samples[0][name]), float(np.median(samples[0][name]))

    scores, distances = sorted(names, key=likeness)
    values = samples[0][distances]
    bins = values.shape[1 if values.ndim == 4 else 2] / 4
    return (scores, distances) if bins in _BINS and not are_probabilities(values) else None


def _aspect(distances: Array) -> float:
    """Infer the aspect ratio of a flattened grid.

    A cell is most like the one below it, which lies one row's length further on.
    """
    if distances.ndim == 4:
        return 1.0
    cells = distances.shape[1]
    widths = [w for w in _divisors(cells) if cells / _MOST_ASPECT <= w * w <= cells * _MOST_ASPECT]
    unlike = {w: np.abs(distances[:, w:] - distances[:, :-w]).mean() for w in widths if w < cells}
    return float(min(unlike, key=unlike.__getitem__, default=cells) ** 2 / cells)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
