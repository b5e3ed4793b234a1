"""Find which outputs make up a detector, and in which layout."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise, permutations

import numpy as np

from precfix.checks.detectors.decoding import Detector
from precfix.checks.detectors.evidence import Evidence, activation_of, are_probabilities
from precfix.checks.detectors.layouts import layouts_of_export, usual_layouts
from precfix.checks.detectors.tables import Outputs, Size, Table, View, views_of
from precfix.checks.detectors.ultralytics import export_of
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.weights import Array
from precfix.options.box_layout import BOXES, columns_of

# The number of rows per sample that are used to estimate the columns' distributions.
_ROWS = 512
_MOST_COLUMNS, _MOST_VIEWS_OF_A_LEVEL, _MOST_CANDIDATE_VIEWS = 2048, 3, 8
# The next level has this many times fewer cells, which is not exactly 4 for odd sizes.
_COARSER = (2.5, 4.5)
_MOST_CHANNELS = 4
_HOW_TO_NAME = (
    "Name the columns in order with --box-layout, as in xywh,objectness,scores or "
    "xyxy,score,class,keypoints:17"
)


def find_detectors(
    model: Model, samples: Sequence[Outputs], names: Collection[str], layout: str | None = None
) -> list[Detector]:
    """Return the layouts that fit these outputs best. More than one means that it is ambiguous.

    A `layout` from the user takes precedence over the model's metadata, and the metadata over
    inference from the values.
    """
    finder = _Finder(samples, names, picture_size(model))
    if layout:
        if named := finder.best(lambda *_: [layout], Evidence.is_possible):
            return named
        raise InputError(
            f"--box-layout {layout} does not fit {_shapes(samples[0], names)}. The columns must "
            "add up to a row, corners must be in order, and classes must be whole numbers. If "
            "boxes and scores are separate outputs, name the box first."
        )
    export = export_of(model)
    stated = export and finder.best(lambda _, n: layouts_of_export(export, n), Evidence.is_possible)
    return stated or finder.best(usual_layouts, lambda e: e.is_possible() and e.is_likely())


def the_detector(
    model: Model, samples: Sequence[Outputs], names: Collection[str], layout: str | None, user: str
) -> Detector:
    """Return the only layout that fits these outputs, or raise an error that asks for it.

    `user` is the flag that needs the layout, which the error message names.
    """
    found = find_detectors(model, samples, names, layout)
    remedy = f"{_HOW_TO_NAME}, and the outputs with --check OUTPUT=boxes."
    if user == "--labels":
        remedy = f"{_HOW_TO_NAME}. If the model is not a detector, give labels for its task."
    if not found:
        raise InputError(
            f"{user} finds no decoded boxes with scores, and no detection heads, in "
            f"{_shapes(samples[0], names)}. {remedy}"
        )
    if len(found) > 1 and any(np.any(s[each.main]) for each in found for s in samples):
        readings = (f"{each.layout} in {_shapes(samples[0], each.outputs)}" for each in found)
        raise InputError(
            f"{user} can read the outputs in more than one way: as {', or as '.join(readings)}. "
            f"{remedy}"
        )
    return found[0]


def picture_size(model: Model) -> Size | None:
    """Return the height and width of the model's input image, if its size is fixed."""
    for name in model.graph.inputs:
        match model.value(name).shape:
            case (_, int(channels), int(height), int(width)) if channels <= _MOST_CHANNELS < width:
                return height, width
            case (_, int(height), int(width), int(channels)) if channels <= _MOST_CHANNELS < width:
                return height, width
    return None


def _shapes(outputs: Outputs, names: Iterable[str]) -> str:
    return ", ".join(f"'{n}' {list(getattr(outputs[n], 'shape', ()))}" for n in sorted(names))


class _Finder:
    """Tries layouts on each table that the outputs can form."""

    def __init__(
        self, samples: Sequence[Outputs], names: Collection[str], picture: Size | None
    ) -> None:
        self._samples, self._picture, self._rows = samples, picture, cache(self._some_rows)
        self._widths: dict[View, int] = {}
        # The views that have the same images and boxes on every sample.
        self._levels = defaultdict[tuple[tuple[int, ...], ...], list[View]](list)
        for name in filter(self._is_numeric, names):
            for view in views_of(name, samples[0][name].shape):
                shapes = [view.grid(sample[name]).shape for sample in samples]
                if len({shape[-1] for shape in shapes}) == 1 and 0 < shapes[0][-1] <= _MOST_COLUMNS:
                    self._widths[view] = shapes[0][-1]
                    self._levels[tuple((s[0], math.prod(s[1:-1])) for s in shapes)].append(view)

    def _is_numeric(self, name: str) -> bool:
        values = [sample[name] for sample in self._samples]
        arrays = all(isinstance(v, np.ndarray) and v.dtype.kind in "iuf" for v in values)
        return arrays and len({each.ndim for each in values}) == 1

    def _some_rows(self, view: View) -> Array:
        found = []
        for sample in self._samples:
            grid = view.grid(sample[view.output])
            count = math.prod(grid.shape[:-1])
            places = np.linspace(0, count - 1, min(count, _ROWS)).astype(int)
            found.append(grid[np.unravel_index(places, grid.shape[:-1])])
        return np.concatenate(found).astype(np.float32)

    def best(
        self, layouts: Callable[[Array, int], Iterable[str]], fits: Callable[[Evidence], bool]
    ) -> list[Detector]:
        """Return the fitting layouts that explain the most values, preferring simple ones."""
        found: dict[tuple[float, ...], list[Detector]] = defaultdict(list)
        with np.errstate(all="ignore"):
            for table in self._tables():
                for evidence in filter(fits, self._readings(table, layouts)):
                    found[self._rank(evidence)].append(evidence.detector)
        return found[max(found)] if found else []

    def _rank(self, evidence: Evidence) -> tuple[float, ...]:
        detector, view = evidence.detector, evidence.detector.table.levels[0][0]
        values = sum(1 + self._samples[0][name].size for name in detector.outputs)
        # Where the metadata allows both, values that are in order are corners.
        plain = detector.activation == "none", detector.box_form == "xyxy", not detector.is_on_grid
        return (
            values,
            detector.is_final,
            evidence.is_likely(),
            *plain,
            view.anchors,
            -self._widths[view],
        )

    def _tables(self) -> Iterator[Table]:
        for key, views in self._levels.items():
            most = _MOST_VIEWS_OF_A_LEVEL if len(views) <= _MOST_CANDIDATE_VIEWS else 1
            for level in (each for n in range(most) for each in permutations(views, n + 1)):
                distinct = len({view.output for view in level}) == len(level)
                if distinct and (len(level) == 1 or self._can_hold_boxes(level[0])):
                    yield Table((level, *self._coarser(level, key[0][1])))

    def _can_hold_boxes(self, view: View) -> bool:
        return self._widths[view] == 5 or not self._widths[view] % 4

    def _coarser(self, level: tuple[View, ...], cells: int) -> Iterator[tuple[View, ...]]:
        """Yield the levels that have the same columns for fewer and fewer cells."""
        for key, views in self._levels.items():
            if _COARSER[0] * key[0][1] < cells < _COARSER[1] * key[0][1]:
                found: list[View] = []
                for view in level:
                    found += self._counterpart(view, [v for v in views if v not in found])
                if len(found) == len(level):
                    yield from (tuple(found), *self._coarser(tuple(found), key[0][1]))
                    return

    def _counterpart(self, view: View, others: list[View]) -> list[View]:
        """Pick the view of another level that has the same form and the most similar values."""

        def difference(other: View) -> tuple[bool, float]:
            ours, theirs = self._rows(view), self._rows(other)
            kinds = are_probabilities(ours) != are_probabilities(theirs)
            return kinds, abs(float(np.median(ours) - np.median(theirs)))

        same = (v for v in others if replace(v, output=view.output) == view)
        alike = [other for other in same if self._widths[other] == self._widths[view]]
        return sorted(alike, key=difference)[:1] if len(alike) > 1 else alike

    def _readings(
        self, table: Table, layouts: Callable[[Array, int], Iterable[str]]
    ) -> Iterator[Evidence]:
        ends = [*accumulate(self._widths[view] for view in table.levels[0])]
        if ends[-1] < 4:
            return
        rows = np.block([[self._rows(view) for view in level] for level in table.levels])
        rows = rows[np.isfinite(rows).all(axis=1) & (rows != rows[:, :1]).any(axis=1)]  # no padding
        medians = np.median(rows, axis=0, keepdims=True) if len(rows) else rows
        prototypes, masks = self._prototypes(table)
        for layout in dict.fromkeys(layouts(rows, masks)):
            columns = columns_of(layout, ends[-1])
            if columns and (len(ends) == 1 or _follows_outputs(columns, ends)):
                if "masks" in columns and len(range(ends[-1])[columns["masks"]]) != masks:
                    continue
                made_of = prototypes if "masks" in columns else None
                detector = Detector(table, layout, columns, "none", made_of, self._picture)
                detector = replace(detector, activation=activation_of(detector, rows))
                yield Evidence(detector, self._samples, rows, medians)

    def _prototypes(self, table: Table) -> tuple[str | None, int]:
        """Return the largest 4-D output outside the table, and its number of channels."""
        outputs = {k: v for k, v in self._samples[0].items() if k not in table.outputs}
        planes = (name for name, values in outputs.items() if getattr(values, "ndim", 0) == 4)
        if (name := max(planes, key=lambda each: outputs[each].size, default=None)) is None:
            return None, 0
        _, first, middle, last = outputs[name].shape
        return name, last if first == middle != last else first


def _follows_outputs(columns: dict[str, slice], ends: list[int]) -> bool:
    """Whether the box is in the first output, and each other output is one word of the layout."""
    spans = {(each.start, each.stop) for each in columns.values()}
    in_first = all(columns[word].stop <= ends[0] for word in BOXES if word in columns)
    return in_first and spans.issuperset(pairwise(ends))
