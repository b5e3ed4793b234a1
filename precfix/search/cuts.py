"""Trade time against squared error by minimum cuts.

Each variable says that a layer has at least some precision. Time plus λ times the squared error is
a sum of terms on one or two variables, so its minimum is a cut, and raising λ only adds variables.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from precfix.model.graph.weights import Array

# The source and the sink, which are always and never chosen. The variables are numbered from 2.
ALWAYS, NEVER = 0, 1
# Capacities are integers. The total time is scaled to the first, and no cut includes the second.
_ALL_TIME, _UNCUT = 2**24, 2**29
# Neighbouring choices differ by about this factor in squared error, down to the floor.
_STEP, _FLOOR = 1.1**2, 1e-14


@dataclass
class Terms:
    """Amounts that are paid where the first vertex is chosen, and the second is not."""

    first: list[int] = field(default_factory=list)
    second: list[int] = field(default_factory=list)
    amounts: list[float] = field(default_factory=list)

    def add(self, chosen: int, left_out: int, amount: float) -> None:
        if amount > 0 and chosen not in (NEVER, left_out) and left_out != ALWAYS:
            self.first.append(chosen)
            self.second.append(left_out)
            self.amounts.append(amount)

    def matrix(self, size: int) -> sparse.csr_array:
        return sparse.csr_array(
            (self.amounts, (self.first, self.second)), (size, size), dtype=float
        )


def nested_choices(count: int, time: Terms, error: Terms, implied: Terms) -> Iterator[Array]:
    """Yield masks over `count` vertices, from none chosen to all, each within the next.

    Choosing the first vertex of a term in `implied` chooses the second, which has the lower number.
    """
    times, errors = time.matrix(count), error.matrix(count)
    forced = implied.matrix(count) * _UNCUT

    def paid(terms: sparse.csr_array, chosen: Array) -> float:
        return float(chosen @ (terms @ ~chosen))

    def between(low: Array, high: Array) -> Iterator[Array]:
        most, least, free = paid(errors, low), paid(errors, high), np.flatnonzero(high & ~low)
        if most <= max(_STEP * least, _FLOOR) or len(free) < 2:
            return
        price = max(0.0, paid(times, high) - paid(times, low)) / (most - least)
        capacities = (times + price * errors) * (_ALL_TIME / times.sum()) + forced
        middle = _best_between(capacities, low, free)
        if not 0 < np.count_nonzero(middle & ~low) < len(free):  # all of them pay equally well
            middle = low.copy()
            middle[free[: len(free) // 2]] = True
        yield from between(low, middle)
        yield middle
        yield from between(middle, high)

    none, every = np.arange(count) == ALWAYS, np.arange(count) != NEVER
    yield none
    yield from between(none, every)
    yield every


def _best_between(capacities: sparse.csr_array, low: Array, free: Array) -> Array:
    """Choose among the `free` vertices. Of equally good cuts, this one chooses the fewest."""
    places = np.where(low, ALWAYS, NEVER)
    places[free] = np.arange(2, 2 + len(free))
    merge = sparse.csr_array(
        (np.ones(len(low)), (np.arange(len(low)), places)), (len(low), 2 + len(free))
    )
    graph = sparse.csr_array(merge.T @ capacities @ merge)
    graph = sparse.csr_array(sparse.triu(graph, 1) + sparse.tril(graph, -1))
    graph.data = np.ceil(graph.data).clip(max=_UNCUT)
    graph = graph.astype(np.int32)
    residual = graph - maximum_flow(graph, ALWAYS, NEVER).flow
    reached = breadth_first_order(residual > 0, ALWAYS, return_predecessors=False)
    return np.isin(places, reached)
