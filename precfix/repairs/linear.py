"""A small builder of linear and mixed-integer programs, solved by SciPy's HiGHS."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.csgraph import connected_components

from precfix.model.graph.weights import Array

Expression = Mapping[int, float]  # variable -> coefficient
Constraint = tuple[Expression, float, float]  # with its least and greatest value

# A node limit, unlike a time limit, gives the same answer on every machine.
_NODE_LIMIT = 200


def combine(terms: Iterable[tuple[float, Expression]]) -> dict[int, float]:
    """Add up linear expressions, each multiplied by its factor."""
    total: dict[int, float] = {}
    for factor, expression in terms:
        for variable, coefficient in expression.items():
            total[variable] = total.get(variable, 0.0) + factor * coefficient
    return {variable: value for variable, value in total.items() if value}


class Program:
    """A minimisation problem with hard constraints, and soft ones that cost a penalty if broken."""

    def __init__(self) -> None:
        self.costs: list[float] = []
        self._bounds: list[tuple[float, float]] = []
        self._whole: list[bool] = []
        self._rows: list[Constraint] = []
        self._soft_rows: list[tuple[Expression, float, float]] = []

    def variable(
        self, cost: float = 0.0, low: float = 0.0, high: float = math.inf, *, whole: bool = False
    ) -> int:
        """Add a variable and return its index. A `whole` variable must be an integer."""
        self.costs.append(cost)
        self._bounds.append((low, high))
        self._whole.append(whole)
        return len(self.costs) - 1

    def require(
        self, expression: Expression, low: float = -math.inf, high: float = math.inf
    ) -> None:
        """Add a hard constraint."""
        if expression:
            self._rows.append((expression, low, high))

    def at_least(self, expression: Expression, low: float, price: float) -> None:
        """Add a soft constraint. Each unit by which the expression falls short costs `price`."""
        self._soft_rows.append((expression, low, price))

    def at_most(self, expression: Expression, high: float, price: float) -> None:
        self.at_least(combine([(-1.0, expression)]), -high, price)

    def solve(self) -> Array | None:
        """Minimise the cost and return the variables' values, or None if no solution was found.

        Most equations only say that two exponents are equal. Merging those variables, and then the
        soft constraints that have become identical, keeps the time nearly linear in the model's
        size.
        """
        column = self._merged_columns()
        count = int(column.max(initial=-1)) + 1
        low, high, whole = np.full(count, -np.inf), np.full(count, np.inf), np.zeros(count)
        np.maximum.at(low, column, [bounds[0] for bounds in self._bounds])
        np.minimum.at(high, column, [bounds[1] for bounds in self._bounds])
        whole[column] = self._whole
        columns, unmerged = column.tolist(), np.array_equal(column, np.arange(len(column)))

        def merged(expression: Expression) -> Expression:
            if unmerged:
                return expression
            return combine((factor, {columns[v]: 1.0}) for v, factor in expression.items())

        rows: list[Constraint] = [
            (row, least, most) for e, least, most in self._rows if (row := merged(e))
        ]
        penalties: dict[tuple[tuple[tuple[int, float], ...], float], float] = {}
        for expression, least, price in self._soft_rows:
            key = tuple(sorted(merged(expression).items())), least
            penalties[key] = penalties.get(key, 0.0) + price
        for shortfall, (terms, least) in enumerate(penalties, count):
            rows.append(({**dict(terms), shortfall: 1.0}, least, math.inf))
        if not rows:
            return np.zeros(len(columns))
        extra = (0, len(penalties))
        result = optimize.milp(
            [*np.bincount(column, self.costs, count), *penalties.values()],
            integrality=np.pad(whole, extra),
            bounds=optimize.Bounds(np.pad(low, extra), np.pad(high, extra, constant_values=np.inf)),
            constraints=_constraint(rows, count + len(penalties)),
            options={"node_limit": _NODE_LIMIT, "mip_rel_gap": 1e-3},
        )
        return None if result.x is None else np.asarray(result.x)[column]

    def _merged_columns(self) -> Array:
        pairs = [
            tuple(expression)
            for expression, low, high in self._rows
            if len(expression) == 2
            and low == high == sum(expression.values()) == 0
            and all(self._whole[variable] for variable in expression)
        ]
        ends = np.array(pairs, np.int32).reshape(-1, 2).T
        links = sparse.coo_array((np.ones(len(pairs)), tuple(ends)), shape=(len(self.costs),) * 2)
        return np.asarray(connected_components(links, directed=False)[1], np.int64)


def _constraint(rows: Sequence[Constraint], width: int) -> object:
    """Build the sparse constraint matrix.

    It avoids creating an object for each entry, which would keep the garbage collector busy.
    """
    values = [factor for row, _, _ in rows for factor in row.values()]
    columns = np.array([variable for row, _, _ in rows for variable in row], np.int32)
    starts = np.cumsum([0, *(len(row) for row, _, _ in rows)], dtype=np.int32)
    matrix = sparse.csr_array((values, columns, starts), shape=(len(rows), width)).tocsc()
    return optimize.LinearConstraint(matrix, [row[1] for row in rows], [row[2] for row in rows])
