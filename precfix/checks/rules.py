"""A rule for one output, with all settings filled in, and the error measure that it applies."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from precfix.checks import measures, tasks
from precfix.checks.default import Distance, Pooled, integer_ratios
from precfix.checks.measures import AGREEMENT, Tied
from precfix.checks.parts import Part
from precfix.checks.ratios import ErrorRatio, capped
from precfix.model.graph.weights import Array


@dataclass(frozen=True)
class Rule:
    """One check of one output.

    `at` is a mask's threshold or the index of the CTC blank. `axis` indexes the classes, channels
    or lines of text. `parts` are the parts of the output whose values are too small to affect its
    overall error.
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
        # If every value is above the threshold, there is no mask boundary to check.
        return bool(inside.any() and (are_labels or not inside.all()))

    def on_labels(self, want: Array, got: Array, tied: Tied | None) -> tuple[float, ErrorRatio]:
        """Compare values as labels. Return the share that differs and the error/tolerance ratio."""
        if self.kind == "default":
            share, results = integer_ratios(want, got, tied)
            return share, max(results, key=lambda result: result.ratio)
        least = self.limit or AGREEMENT
        share, result = measures.unequal(measures.differing(want, got, tied), least)
        if self.kind == "iou":
            labels = [side > self.at for side in (want, got)] if self.at else [want, got]
            return share, tasks.label_iou_ratio(
                labels[0], labels[1], None if self.at else tied, least
            )
        return share, result if self.kind == "equal" else ErrorRatio(0.0)

    def on_numbers(
        self, want: Array, got: Array, distance: Distance, tolerance: float, pool: Pooled
    ) -> ErrorRatio:
        """Compare values as numbers, and return the error/tolerance ratio."""
        if self.kind in ("top", "iou", "ctc"):
            return self._on_task(want, got, self.limit or AGREEMENT, tolerance)
        if self.kind in ("default", "l2"):
            results = distance.error_ratios(self.limit or tolerance, pool, self.parts)
            result = max(results, key=lambda each: each.ratio)
            result = result._replace(rows=distance.rows() / (self.limit or tolerance))
        elif self.kind in ("abs", "cosine"):
            result = max(
                self._by_part(*measures.as_numbers(want, got)), key=lambda each: each.ratio
            )
        else:  # NaN and Inf are already checked, and `Comparison` applies the other kinds
            return ErrorRatio(0.0)
        return result._replace(noise=distance.noise())

    def _by_part(self, want: Array, got: Array) -> Iterator[ErrorRatio]:
        """Yield the ratio of the whole output and of each small-valued part.

        A limit that suits the large values would otherwise let the small ones be lost.
        """
        measure = measures.absolute_error_ratio if self.kind == "abs" else measures.cosine_ratio
        yield measure(want, got, self.limit or 0.0)
        for part in (part for part in self.parts if part.is_in(want)):
            ours, theirs = part.of(want), part.of(got)
            if self.kind == "abs":
                scale = max(measures.peak(ours), math.sqrt(part.power))
                yield measure(ours, theirs, min(self.limit or 0.0, capped(1) * scale))
            else:
                yield measure(ours.reshape(1, -1), theirs.reshape(1, -1), self.limit or 0.0)

    def _on_task(self, want: Array, got: Array, least: float, tolerance: float) -> ErrorRatio:
        def moved(values: Array, to: int) -> Array:
            return values[None] if self.axis is None else np.moveaxis(values, self.axis, to)

        if self.kind == "top":
            return tasks.top_k_ratio(moved(want, -1), moved(got, -1), self.k, least, tolerance)
        if self.kind == "ctc":
            return tasks.ctc_ratio(moved(want, 0), moved(got, 0), int(self.at), least, tolerance)
        want, got = measures.as_numbers(want, got)
        return tasks.iou_ratio(moved(want, 0), moved(got, 0), self.at, least, tolerance)


DEFAULT, RANDOM, FINITE = Rule("default"), Rule("random"), Rule("finite")
