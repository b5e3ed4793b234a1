"""The mean intersection over union of a semantic segmentation."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from precfix.checks.detectors.evidence import are_probabilities
from precfix.checks.detectors.recognition import picture_size
from precfix.checks.detectors.tables import Outputs
from precfix.checks.labels.metric import Scorer, Tally, class_table, joined, numeric, shapes_of
from precfix.checks.labels.numbering import beyond_the_model
from precfix.checks.labels.truth import IGNORED, MaskLabels
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.weights import Array
from precfix.samples.placement import Placement, interpolated

# Sizes are rounded, so two aspect ratios count as equal if they are within this factor.
_SAME_ASPECT = 1.15


class Areas(NamedTuple):
    """For each class in one image, its pixels in the mask, in the output, and in both."""

    classes: Array
    labelled: Array
    given: Array
    shared: Array


@dataclass(frozen=True)
class _Map:
    """A segmentation output with `depth` planes along `axis`, which is None if there is none.

    A single plane contains class numbers or, if there is a `threshold`, the score of class 1
    against class 0.
    """

    output: str
    axis: int | None
    depth: int
    threshold: float | None

    @property
    def count(self) -> int | None:
        """The number of classes, if it is known from the output."""
        return self.depth if self.depth > 1 else None if self.threshold is None else 2

    def planes(self, outputs: Outputs) -> Array:
        """Arrange the output as [image, plane, y, x]."""
        values = outputs[self.output]
        values = values if self.axis is None else np.moveaxis(values, self.axis, -3)
        return np.asarray(values.reshape(-1, self.depth, *values.shape[-2:]))

    def classes(self, planes: Array, ys: Array, xs: Array) -> Array:
        """Return the class at each of these rows and columns, or -1 where there is none."""
        if self.count is None:
            found = planes[0][np.ix_(ys.astype(int), xs.astype(int))]
            return np.where((found >= 0) & (found < 2**16), np.rint(found), -1).astype(np.int32)
        scores = (interpolated(interpolated(plane, 1, xs), 0, ys) for plane in planes)
        if self.threshold is not None:
            return np.where(np.isnan(score := next(scores)), -1, score > self.threshold)
        best = np.full((len(ys), len(xs)), -np.inf, np.float32)
        classes = np.full(best.shape, -1, np.int32)
        for number, score in enumerate(scores):
            np.putmask(classes, score > best, number)
            np.fmax(best, score, out=best)
        return classes


class MeanIoU(Scorer):
    """Scores a semantic segmentation by its IoU, averaged over the classes."""

    name = "mIoU"

    def __init__(
        self, dataset: MaskLabels, model: Model, examples: Sequence[Outputs], names: Sequence[str]
    ) -> None:
        self._dataset, self._map = dataset, _the_map(dataset, model, examples)
        self._names = {**dataset.classes.names, **dict(enumerate(names))}
        self._check_classes(dataset.source, max(dataset.classes.used))
        self.outputs = {self._map.output}
        # The better score of two baselines: always predicting the largest class, and guessing in
        # proportion to the classes' areas.
        shares = np.array(list(dataset.pixels.values())) / sum(dataset.pixels.values())
        self.chance = 100 * float(max(shares.max(), (shares / (2 - shares)).sum())) / len(shares)

    def _check_classes(self, source: object, largest: int) -> None:
        if self._map.count and largest >= self._map.count:
            raise beyond_the_model(source, largest, self._map.count)

    def records(
        self,
        first_picture_indices: Sequence[int],
        outputs: Outputs,
        placements: Sequence[Placement],
    ) -> list[Areas]:
        planes = self._map.planes(outputs)
        with np.errstate(all="ignore"):
            return [
                self._record(index, planes[image], placements[image])
                for image, index in enumerate(first_picture_indices)
            ]

    def _record(self, index: int, planes: Array, placement: Placement) -> Areas:
        mask, file = self._dataset.label(index), self._dataset.masks[index]
        if _aspect_ratio(mask.shape, placement.picture[::-1]) > _SAME_ASPECT:
            raise InputError(
                f"The mask {file} is {mask.shape[1]}x{mask.shape[0]}, but its image is "
                f"{placement.picture[0]}x{placement.picture[1]}. Give a mask of the whole image."
            )
        xs, ys = (_centres(placement, axis, mask.shape[1 - axis]) for axis in (0, 1))
        columns, rows = ((places >= 0) & (places < 1) for places in (xs, ys))
        given = self._map.classes(planes, ys[rows] * planes.shape[1], xs[columns] * planes.shape[2])
        mask = mask[rows][:, columns]
        truth, given = mask[mask != IGNORED], given[mask != IGNORED]
        self._check_classes(file, int(truth.max(initial=0)))
        size = max(truth.max(initial=0), given.max(initial=0)) + 1
        parts = truth, given[given >= 0], truth[truth == given]
        areas = np.array([np.bincount(part, minlength=size) for part in parts])
        classes = np.flatnonzero(areas.any(axis=0))
        return Areas(classes, *areas[:, classes])

    def tallier(self, records: Sequence[Areas]) -> tuple[Array, Callable[[Array], Tally]]:
        owners, pictures = joined([each.classes for each in records])
        _, *areas = map(np.concatenate, zip(*records, strict=True))
        classes = np.unique(owners[areas[0] > 0])
        tables = [class_table(classes, owners, pictures, each, len(records)) for each in areas]

        def tally(weights: Array) -> Tally:
            labelled, given, shared = (table @ weights for table in tables)
            points = 100 * shared / (labelled + given - shared).clip(1)
            return Tally.of_equal_classes(points, labelled)

        return classes, tally


def _centres(placement: Placement, axis: int, count: int) -> Array:
    """Return the centres of a mask's pixels along one axis, normalized to the input size."""
    in_picture = (np.arange(count) + 0.5) * placement.picture[axis] / count
    return (in_picture * placement.scale[axis] + placement.offset[axis]) / placement.input[axis]


def _aspect_ratio(ours: Sequence[int], theirs: Sequence[int]) -> float:
    """Return the factor by which the aspect ratios of two sizes differ."""
    return math.exp(abs(math.log(ours[0] * theirs[1] / (ours[1] * theirs[0]))))


def _the_map(dataset: MaskLabels, model: Model, examples: Sequence[Outputs]) -> _Map:
    """Pick the first output with enough classes. Auxiliary heads come after the main one."""
    maps = [each for name in numeric(examples[0]) if (each := _map(model, name, examples))]
    if not maps:
        raise InputError(
            f"{dataset.source} contains masks, but no output is a segmentation map: "
            f"{shapes_of(examples[0])}. Give labels for this model's task, such as boxes for a "
            "detector."
        )
    return next((m for m in maps if (m.count or math.inf) > max(dataset.classes.used)), maps[0])


def _map(model: Model, name: str, examples: Sequence[Outputs]) -> _Map | None:
    shape, picture = examples[0][name].shape, picture_size(model)
    is_batched = len(model.value(model.graph.inputs[0]).shape or ()) != 3
    sides: dict[int | None, tuple[int, ...]] = {None: shape[-2:]} if len(shape) in (2, 3) else {}
    if len(shape) == 4 or (len(shape) == 3 and not is_batched):
        sides = {-3: shape[-2:], -1: shape[-3:-1]}
    fitting = [
        axis
        for axis, size in sides.items()
        if min(size) > 1 and _aspect_ratio(size, picture or size) <= _SAME_ASPECT
    ]
    if not fitting:
        return None
    declared = model.value(name).shape or shape
    # If the image size is dynamic, the class axis is the static one, or else the shorter one.
    axis = min(fitting, key=lambda a: (not isinstance(declared[a], int), shape[a]) if a else ())
    depth = shape[axis] if axis else 1
    values = [each[name] for each in examples]
    if depth > 1 or all((each == np.rint(each)).all() for each in values):
        return _Map(name, axis, depth, None)
    return _Map(name, axis, 1, 0.5 if all(map(are_probabilities, values)) else 0.0)
