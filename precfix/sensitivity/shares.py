"""The error model's result: what each rounding adds to the outputs' squared relative error."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from precfix.results import ErrorCause
from precfix.targets.precision import Precision


class Rounding(NamedTuple):
    """One source of error, which exists as long as the `node` is less precise than `ends_at`.

    An operand that its producer has already rounded is not rounded again. So if there is a
    `source`, the error exists only when that node has at least the precision `source_from`.
    """

    node: str
    cause: ErrorCause
    ends_at: Precision
    source: str | None = None
    source_from: Precision = Precision.TF32


@dataclass(frozen=True)
class Shares:
    """Each rounding's share of the outputs' squared relative error.

    For weights with compensated rounding, `nearest` has their shares under round-to-nearest.
    """

    values: Mapping[Rounding, float]
    nearest: Mapping[Rounding, float] = field(default_factory=dict)

    @property
    def before_compensation(self) -> "Shares":
        return Shares({**self.values, **self.nearest})

    @cached_property
    def for_unquantized_results(self) -> "Shares":
        """The shares if INT8 layers quantize their inputs but not their outputs."""
        values = defaultdict[Rounding, float](float)
        for each, value in self.values.items():
            if each.cause != "INT8 results":
                is_read = each.cause == "INT8 activations"
                values[each._replace(source=None) if is_read else each] += value
        return Shares(dict(values), self.nearest)

    def under(self, precision: Callable[[str], Precision]) -> Iterator[tuple[Rounding, float]]:
        """Yield the shares that remain when each node has the given precision."""
        for each, value in self.values.items():
            fresh = each.source is None or precision(each.source).rank >= each.source_from.rank
            if fresh and precision(each.node).rank < each.ends_at.rank:
                yield each, value

    def error(self, precision: Callable[[str], Precision]) -> float:
        """Predict the relative L2 error."""
        return math.sqrt(sum(value for _, value in self.under(precision)))
