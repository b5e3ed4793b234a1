"""Split arrays that stack many samples into single samples, reading one at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from precfix.model.graph.model import Model
from precfix.model.graph.weights import Array
from precfix.options import Options
from precfix.samples.check import check_input_names, fitted_shape
from precfix.samples.shapes import Sizes, fits

Labelled = Iterator[tuple[str, Mapping[str, Any]]]


class Stack(Protocol):
    """An array whose shape is known before its values are read."""

    @property
    def shape(self) -> Sizes: ...

    def pieces(self, count: int, shape: Sizes) -> Iterator[Array]:
        """Yield all the values, in order, as `count` arrays of `shape`."""


@dataclass(frozen=True)
class InMemory:
    """A stack whose values are already loaded."""

    array: Array

    @property
    def shape(self) -> Sizes:
        return self.array.shape

    def pieces(self, count: int, shape: Sizes) -> Iterator[Array]:
        return iter(self.array.reshape(count, *shape))


def unstacked(
    model: Model, options: Options, label: str, stacks: Mapping[str, Stack], *, alone: bool
) -> Labelled:
    """Yield the samples in a set of arrays, which may each stack several samples.

    `alone` means that no other samples were given, so the shape flags may set the batch size.
    """
    check_input_names(model, label, stacks)
    cuts = {
        name: _cut(model, name, stack.shape, options if alone else None)
        for name, stack in stacks.items()
    }
    counts = {count for count, _ in cuts.values()}
    count = counts.pop() if len(counts) == 1 else 1
    if counts:  # the inputs disagree, so none is a stack
        cuts = {name: (1, stack.shape) for name, stack in stacks.items()}
    streams = {
        name: stacks[name].pieces(count, fitted_shape(model, label, name, shape))
        for name, (_, shape) in cuts.items()
    }
    for index in range(count):
        sample = {name: next(stream) for name, stream in streams.items()}
        yield (label if count == 1 else f"{label}[{index}]"), sample


def _cut(model: Model, name: str, sizes: Sizes, options: Options | None) -> tuple[int, Sizes]:
    """Return the number of samples in an array, and the shape of each."""
    declared = model.interface[name].shape
    if not sizes or declared is None:
        return 1, sizes
    if fits(sizes[1:], declared):
        return sizes[0], sizes[1:]
    batch = declared[0] if declared else None
    if options and not isinstance(batch, int) and fits(sizes, declared):
        usual = options.opt_shapes.get(name) or options.shapes.get(name)
        largest = options.max_shapes.get(name) or usual
        if largest and sizes[0] > largest[0]:
            batch = (usual or largest)[0]
    if isinstance(batch, int) and batch and sizes[0] and sizes[0] % batch == 0:
        shape = (batch, *sizes[1:])
        if fits(shape, declared):
            return sizes[0] // batch, shape
    return 1, sizes
