"""A small builder of linear and mixed-integer programs, solved by SciPy's HiGHS."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from scipy import optimize, sparse

from precfix.graph.weights import Array

Expression = Mapping[int, float]  # variable -> coefficient

# A node limit, unlike a time limit, gives the same answer on every machine.
_NODE_LIMIT = 200


def combine(terms: Iterable[tuple[float, Expression]]) -> dict[int, float]:
    total: dict[int, float] = {}
    for factor, expression in terms:
        for variable, coefficient in expression.items():
            total[variable] = total.get(variable, 0.0) + factor * coefficient
    return {variable: value for variable, value in total.items() if value}


class Program:
    def __init__(self) -> None:
        self.costs: list[float] = []
        self._bounds: list[tuple[float, float]] = []
        self._whole: list[bool] = []
        self._rows: list[tuple[Expression, float, float]] = []

    def variable(
        self, cost: float = 0.0, low: float = 0.0, high: float = math.inf, *, whole: bool = False
    ) -> int:
        self.costs.append(cost)
        self._bounds.append((low, high))
        self._whole.append(whole)
        return len(self.costs) - 1

    def require(
        self, expression: Expression, low: float = -math.inf, high: float = math.inf
    ) -> None:
        if expression:
            self._rows.append((expression, low, high))

    def solve(self) -> Array | None:
        """Minimise the cost. None means that no solution was found."""
        if not self._rows:
            return np.zeros(len(self.costs))
        entries = [(c, i, v) for i, (row, _, _) in enumerate(self._rows) for v, c in row.items()]
        values, rows, columns = zip(*entries, strict=True)
        matrix = sparse.csc_array(
            (values, (np.array(rows, np.int32), np.array(columns, np.int32))),
            shape=(len(self._rows), len(self.costs)),
        )
        _, lows, highs = zip(*self._rows, strict=True)
        result = optimize.milp(
            self.costs,
            integrality=np.array(self._whole, np.uint8),
            bounds=optimize.Bounds(*zip(*self._bounds, strict=True)),
            constraints=optimize.LinearConstraint(matrix, lows, highs),
            options={"node_limit": _NODE_LIMIT, "mip_rel_gap": 1e-3},
        )
        return None if result.x is None else np.asarray(result.x)
