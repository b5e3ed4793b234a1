"""The base of top-1, mAP and mIoU: a record for each image, and a score for any set of them."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from precfix.checks.detectors.decoding import Detector
from precfix.checks.detectors.tables import Outputs
from precfix.model.graph.weights import Array
from precfix.samples.placement import Placement

Record = Any  # small and picklable; each metric has its own


class Tally(NamedTuple):
    """The points of each class and its number of objects, images or pixels, as [class, draw].

    A draw is one bootstrap sample of the images. `shares` are the classes' weights in the score.
    """

    points: Array
    amounts: Array
    shares: Array

    @staticmethod
    def of_equal_classes(points: Array, amounts: Array) -> "Tally":
        """Create a tally in which all classes that occur in the labels have the same weight."""
        present = amounts > 0
        return Tally(points, amounts, present / present.sum(axis=0).clip(1))

    @property
    def scores(self) -> Array:
        """The score of each draw, rounded so that three thirds make 100 points."""
        return np.asarray((self.points * self.shares).sum(axis=0).round(10))


class Scorer(ABC):
    """Scores a model's outputs against labels, in points from 0 to 100.

    `outputs` are the outputs that it reads. `chance` is roughly the score of a model that ignores
    its input.
    """

    name: ClassVar[str]
    outputs: set[str]
    chance: float
    detector: Detector | None = None
    _names: Mapping[int, str]

    @abstractmethod
    def records(
        self,
        first_picture_indices: Sequence[int],
        outputs: Outputs,
        placements: Sequence[Placement],
    ) -> list[Record]:
        """Make a record for each image of one batch, given by its index in the dataset."""

    @abstractmethod
    def tallier(self, records: Sequence[Record]) -> tuple[Array, Callable[[Array], Tally]]:
        """List the classes in the labels, with a function that tallies draws of these images.

        It takes how often each image was drawn, as [image, draw].
        """

    def score(self, records: Sequence[Record]) -> float:
        return float(self.tally(records)[1].scores[0]) if records else 0.0

    def tally(self, records: Sequence[Record]) -> tuple[list[str], Tally]:
        """Return the class names and the tally of these records.

        Classes that share a name get their number appended.
        """
        classes, tally = self.tallier(records)
        names = {n: self._names.get(n, str(n)) for n in classes.tolist()}
        times = Counter(names.values())
        distinct = [name if times[name] == 1 else f"{name} ({n})" for n, name in names.items()]
        return distinct, tally(np.ones((len(records), 1)))


def class_table(classes: Array, owners: Array, pictures: Array, values: Array, count: int) -> Any:
    """Add up values as a sparse [class, image], given each value's class and image.

    Values of other classes than the sorted `classes` are left out.
    """
    kept = np.isin(owners, classes)
    places = np.searchsorted(classes, owners[kept]), pictures[kept]
    return csr_array((values[kept].astype(float), places), shape=(len(classes), count))


def joined(columns: Sequence[Array]) -> tuple[Array, Array]:
    """Concatenate one array per image, and also return the image index of each value."""
    return np.concatenate(columns), np.repeat(np.arange(len(columns)), [len(c) for c in columns])


def shapes_of(outputs: Outputs) -> str:
    return ", ".join(f"'{name}' {list(getattr(v, 'shape', ()))}" for name, v in outputs.items())


def numeric(outputs: Outputs) -> dict[str, Array]:
    """Keep the outputs that are arrays of numbers."""
    arrays = {name: each for name, each in outputs.items() if isinstance(each, np.ndarray)}
    return {name: each for name, each in arrays.items() if each.size and each.dtype.kind in "biuf"}
