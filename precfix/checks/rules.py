"""A rule for one output, with every setting filled in, and the measure that it stands for."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from precfix.checks import measures, tasks
from precfix.checks.default import Distance, Pooled, integer_grades
from precfix.checks.grades import Grade, capped
from precfix.checks.measures import AGREEMENT, Tied
from precfix.checks.parts import Part
from precfix.model.graph.weights import Array


@dataclass(frozen=True)
class Rule:
    """One check of one output.

    `at` is a mask's threshold or a text's blank. `axis` has the classes, channels or lines.
    `parts` are those of the output that are too small to show in the whole.
    """

    kind: str
    limit: float | None = None
    k: int = 1
    at: float = 0.0
    axis: int | None = None
    parts: tuple[Part, ...] = ()

    def counts(self, want: Array) -> bool:
        """Whether values are compared as labels, which are equal or not."""
        if measures.is_exact(want):
            return self.kind in ("default", "equal", "iou") or want.dtype.kind in "OUS"
        return self.kind == "equal"

    def finds_any(self, want: Array) -> bool:
        """Whether there is a mask or a text to check."""
        if self.kind == "ctc":
            return bool((want.argmax(axis=-1) != self.at % want.shape[-1]).any())
        inside, are_labels = want > self.at, measures.is_exact(want) and not self.at
        # A threshold that lies below every value cuts out no mask.
        return bool(inside.any() and (are_labels or not inside.all()))

    def on_labels(self, want: Array, got: Array, tied: Tied | None) -> tuple[float, Grade]:
        """The share of values that differ, and the grade."""
        if self.kind == "default":
            share, grades = integer_grades(want, got, tied)
            return share, max(grades, key=lambda grade: grade.ratio)
        least = self.limit or AGREEMENT
        share, grade = measures.unequal(measures.differing(want, got, tied), least)
        if self.kind == "iou":
            labels = [side > self.at for side in (want, got)] if self.at else [want, got]
            return share, tasks.other_labels(labels[0], labels[1], None if self.at else tied, least)
        return share, grade if self.kind == "equal" else Grade(0.0)

    def on_numbers(
        self, want: Array, got: Array, distance: Distance, tolerance: float, pool: Pooled
    ) -> Grade:
        if self.kind in ("top", "iou", "ctc"):
            return self._on_task(want, got, self.limit or AGREEMENT, tolerance)
        if self.kind in ("default", "l2"):
            grades = distance.grades(self.limit or tolerance, pool, self.parts)
            grade = max(grades, key=lambda each: each.ratio)
            grade = grade._replace(rows=distance.rows() / (self.limit or tolerance))
        elif self.kind in ("abs", "cosine"):
            grade = max(self._by_part(*measures.as_numbers(want, got)), key=lambda each: each.ratio)
        else:  # finiteness is checked already, and the other kinds see whole outputs
            return Grade(0.0)
        return grade._replace(noise=distance.noise())

    def _by_part(self, want: Array, got: Array) -> Iterator[Grade]:
        """A limit that suits the large values must not let the small ones be lost."""
        measure = measures.too_far if self.kind == "abs" else measures.turned_away
        yield measure(want, got, self.limit or 0.0)
        for part in (part for part in self.parts if part.is_in(want)):
            ours, theirs = part.of(want), part.of(got)
            if self.kind == "abs":
                scale = max(measures.peak(ours), math.sqrt(part.power))
                yield measure(ours, theirs, min(self.limit or 0.0, capped(1) * scale))
            else:
                yield measure(ours.reshape(1, -1), theirs.reshape(1, -1), self.limit or 0.0)

    def _on_task(self, want: Array, got: Array, least: float, tolerance: float) -> Grade:
        def moved(values: Array, to: int) -> Array:
            return values[None] if self.axis is None else np.moveaxis(values, self.axis, to)

        if self.kind == "top":
            return tasks.other_top(moved(want, -1), moved(got, -1), self.k, least, tolerance)
        if self.kind == "ctc":
            return tasks.other_text(moved(want, 0), moved(got, 0), int(self.at), least, tolerance)
        want, got = measures.as_numbers(want, got)
        return tasks.other_mask(moved(want, 0), moved(got, 0), self.at, least, tolerance)


DEFAULT, RANDOM, FINITE = Rule("default"), Rule("random"), Rule("finite")
