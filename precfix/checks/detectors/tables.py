"""Arrange a detector's outputs as one table, with a row for each box."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from precfix.model.graph.weights import Array

Outputs = Mapping[str, Any]
Size = tuple[int, int]  # a height and a width
_ANCHORS = 3  # for each cell, in YOLOv3 to YOLOv7
_USUAL_FINEST_STRIDE = 8
_MOST_ASPECT = 4
# The strides of the grids that a head lists one after the other, the most usual ones first.
_PYRAMIDS = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (8, 16, 32, 64, 128))


@dataclass(frozen=True)
class View:
    """One way to read an output as rows.

    The columns are along `axis`. If that is None, each box has one value. `anchors` is the number
    of boxes that are concatenated along that axis. If the output is `batched`, its first axis
    indexes the images.
    """

    output: str
    axis: int | None
    batched: bool = True
    anchors: int = 1

    def grid(self, values: Array) -> Array:
        """Arrange the values as [image, anchor, ..., column], with the cells in between."""
        values = values if self.batched else values[None]
        if self.axis is None:
            return values[:, None, ..., None]
        if values.ndim == 5:
            return values
        values = np.moveaxis(values, self.axis, -1)
        split = values.reshape(*values.shape[:-1], self.anchors, values.shape[-1] // self.anchors)
        return np.moveaxis(split, -2, 1)

    def rows(self, values: Array) -> Array:
        """Arrange the values as [image, box, column]."""
        grid = self.grid(values)
        return grid.reshape(len(grid), math.prod(grid.shape[1:-1]), grid.shape[-1])


def views_of(name: str, shape: tuple[int, ...]) -> Iterator[View]:
    """Yield each way in which an output of this shape can be read as rows."""
    if len(shape) in (1, 2):
        yield View(name, None, batched=len(shape) == 2)
    if 2 <= len(shape) <= 5:
        yield View(name, -1, batched=len(shape) > 2)
    if len(shape) in (3, 4):
        yield View(name, 1)
        yield from (View(name, a, anchors=_ANCHORS) for a in (1, -1) if not shape[a] % _ANCHORS)


@dataclass(frozen=True)
class Table:
    """Views joined into one table, with one level per grid, the finest first.

    The views of a level are concatenated as columns, and the `levels` are concatenated as rows.
    """

    levels: tuple[tuple[View, ...], ...]

    @property
    def outputs(self) -> set[str]:
        return {view.output for level in self.levels for view in level}

    def of(self, outputs: Outputs) -> Array:
        """Join the outputs as [image, box, column]."""
        return np.block(
            [[view.rows(outputs[view.output]) for view in level] for level in self.levels]
        )

    def scattered(self, table: Array, outputs: Outputs) -> dict[str, Array]:
        """Split a table back into arrays with the outputs' shapes. This is the inverse of `of`."""
        found, top = {}, 0
        for level in self.levels:
            left = 0
            for view in level:
                values = found[view.output] = np.zeros(outputs[view.output].shape, table.dtype)
                places = view.rows(np.arange(values.size).reshape(values.shape))
                _, height, width = places.shape
                values.flat[places] = table[:, top : top + height, left : left + width]
                left += width
            top += height
        return found

    def cells(self, outputs: Outputs, picture: Size | None) -> Array:
        """Return the x, the y and the stride in pixels of each row's grid cell."""
        grids = [level[0].grid(outputs[level[0].output]) for level in self.levels]
        sizes = [(grid.shape[2], grid.shape[-2]) for grid in grids]
        if grids[0].ndim == 4:  # the cells are listed along one axis
            counts = [grid.shape[2] for grid in grids]
            stacked = pyramid(counts[0], picture) if len(grids) == 1 else None
            aspect = picture[1] / picture[0] if picture else _aspect(grids[0][:, 0])
            sizes = stacked or [_sides(count, aspect) for count in counts]
        finest, found = sizes[0][1], []
        pixels = picture[1] if picture and picture[1] > finest else finest * _USUAL_FINEST_STRIDE
        for height, width in sizes:
            y, x = np.indices((height, width)).reshape(2, -1)
            stride = np.full(len(x), 2.0 ** round(math.log2(pixels / width)))
            found += [np.stack([x, y, stride], axis=1)] * grids[0].shape[1]
        return np.concatenate(found)


def pyramid(cells: int, picture: Size | None) -> list[Size] | None:
    """Return the grid sizes of a head whose strides have this many cells in total, or None."""
    for strides in _PYRAMIDS if picture else ():
        height, width = picture or (0, 0)
        sizes = [(-(-height // stride), -(-width // stride)) for stride in strides]
        if sum(map(math.prod, sizes)) == cells:
            return sizes
    for levels in (3, 4):
        coarsest, left = divmod(cells, (4**levels - 1) // 3)
        height, width = _sides(coarsest or 1, 1.0)
        if coarsest and not left and max(height, width) <= _MOST_ASPECT * min(height, width):
            return [(height << level, width << level) for level in reversed(range(levels))]
    return None


def _sides(cells: int, aspect: float) -> Size:
    width = min(_divisors(cells), key=lambda w: abs(math.log(w * w / cells / aspect)))
    return cells // width, width


def _aspect(rows: Array) -> float:
    """Infer the width over the height of a grid whose cells are listed along one axis.

    A cell is most like the one below it, which lies one row's length further on.
    """
    cells = rows.shape[1]
    widths = [w for w in _divisors(cells) if cells / _MOST_ASPECT <= w * w <= cells * _MOST_ASPECT]
    unlike = {w: np.abs(rows[:, w:] - rows[:, :-w]).mean() for w in widths if w < cells}
    return float(min(unlike, key=unlike.__getitem__, default=cells) ** 2 / cells)


def _divisors(number: int) -> Sequence[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
