"""A classifier's top-1 accuracy."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from precfix.checks.detectors.evidence import are_probabilities
from precfix.checks.detectors.tables import Outputs
from precfix.checks.labels.metric import Scorer, Tally, class_table, numeric, shapes_of
from precfix.checks.labels.numbering import class_names, model_numbers
from precfix.checks.labels.truth import ClassLabels
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.weights import Array
from precfix.samples.placement import Placement


class Answer(NamedTuple):
    """One image's true class and predicted class. `given` is -1 if the output is not finite."""

    truth: int
    given: int


@dataclass(frozen=True)
class _Head:
    """An output with `width` values for each image.

    A single value is the class, or if there is a `threshold`, the score of class 1 against class 0.
    """

    output: str
    width: int
    threshold: float | None

    @property
    def count(self) -> int | None:
        """The number of classes, if it is known from the output."""
        return self.width if self.width > 1 else None if self.threshold is None else 2

    def classes(self, outputs: Outputs) -> list[int]:
        rows = np.asarray(outputs[self.output], float).reshape(-1, self.width)
        if self.width > 1:
            given = rows.argmax(axis=1)
        else:
            given = rows[:, 0] if self.threshold is None else rows[:, 0] > self.threshold
        return list(map(int, np.where(np.isfinite(rows.max(axis=1)), given, -1)))


class Top1(Scorer):
    """Scores a classifier by the share of images whose top class is correct."""

    name = "top-1"

    def __init__(
        self, dataset: ClassLabels, model: Model, examples: Sequence[Outputs], names: Sequence[str]
    ) -> None:
        self._head = _the_head(dataset, model, examples, names)
        numbers = model_numbers(dataset, self._head.count or len(names) or None, names)
        self._truth = [numbers[number] for number in dataset.numbers]
        self._names = class_names(dataset.classes, numbers, names)
        self.outputs = {self._head.output}
        self.chance = 100 * max(Counter(self._truth).values()) / len(self._truth)

    def records(
        self,
        first_picture_indices: Sequence[int],
        outputs: Outputs,
        placements: Sequence[Placement],
    ) -> list[Answer]:
        given = self._head.classes(outputs)
        return [
            Answer(self._truth[index], given[n]) for n, index in enumerate(first_picture_indices)
        ]

    def tallier(self, records: Sequence[Answer]) -> tuple[Array, Callable[[Array], Tally]]:
        truth, given = np.array(records).T
        classes, count = np.unique(truth), len(records)
        right, labelled = (
            class_table(classes, truth, np.arange(count), values, count)
            for values in (truth == given, np.ones(count))
        )

        def tally(weights: Array) -> Tally:
            amounts = labelled @ weights
            return Tally(100 * (right @ weights) / amounts.clip(1), amounts, amounts / count)

        return classes, tally


def _the_head(
    dataset: ClassLabels, model: Model, examples: Sequence[Outputs], names: Sequence[str]
) -> _Head:
    """Pick the output that contains the classes. Logits beside their probabilities count as one."""
    heads = [h for name in numeric(examples[0]) if (h := _head(model, name, examples))]
    if not heads:
        raise InputError(
            f"{dataset.source} gives each image a class, but no output has a score for each "
            f"class: {shapes_of(examples[0])}. Give labels for this model's task, such as boxes "
            "for a detector."
        )
    classes = dataset.classes
    counts = (len(names), len(classes.names), max(classes.used) + 1)
    exact = next(filter(None, ([h for h in heads if h.count == count] for count in counts)), None)
    enough = [h for h in heads if (h.count or math.inf) > max(classes.used)]
    heads = sorted(exact or enough or heads[:1], key=lambda head: -head.width)
    if any(head.classes(each) != heads[0].classes(each) for head in heads for each in examples):
        found = shapes_of({head.output: examples[0][head.output] for head in heads})
        raise InputError(
            f"The classes in {dataset.source} could belong to any of these outputs: {found}. "
            "Export the model with only the output that they belong to."
        )
    return heads[0]


def _head(model: Model, name: str, examples: Sequence[Outputs]) -> _Head | None:
    values = np.asarray(examples[0][name])
    width = math.prod(values.shape[1:])
    if values.ndim == 1 and values.dtype.kind == "f" and not _counts_pictures(model, name):
        width = values.size
    elif width != max(values.shape[1:], default=1):
        return None
    if values.dtype.kind != "f":  # bytes may be scores, but wider ones list the best classes
        return _Head(name, width, None) if width == 1 or values.itemsize == 1 else None
    if width > 1:
        return _Head(name, width, None)
    scores = np.concatenate([np.ravel(each[name]) for each in examples])
    if scores.max() > 1 and (scores == scores.round()).all():
        return _Head(name, 1, None)
    return _Head(name, 1, 0.5 if are_probabilities(scores) else 0.0)


def _counts_pictures(model: Model, output: str) -> bool:
    """Whether the only axis of an output is the batch, and not the classes."""
    (size, *_), picture = model.value(output).shape or (None,), model.value(model.graph.inputs[0])
    return not isinstance(size, int) or (picture.shape or ())[:-3] == (size,)
