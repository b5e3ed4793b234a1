"""Choose together each tensor's exponent, the Muls to insert and the nodes to keep in FP32.

The first stage is a linear program that puts a price on each FP32 node, each inserted Mul and each
bit lost to underflow. An FP32 node or a Mul costs the same however many bits it shifts by, which is
not linear. So the program is solved a few times, with each price divided by the previous shift,
which drives small shifts to zero. The second stage keeps those FP32 nodes and Muls, and finds the
best integer exponents.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from precfix.calibration.special_constants import Use
from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import Node
from precfix.model.graph.operators import COMPUTE_BOUND
from precfix.model.graph.weights import Array
from precfix.model.precision.scaling_rules import OUT, slots, tensor_at
from precfix.repairs.headroom import hard_ceilings, held_values
from precfix.repairs.linear import Expression, Program, combine

# The prices of keeping a node in FP32, in units of one inserted Mul: an ordinary node, a Conv or
# GEMM layer, and a node that should stay in reduced precision.
_PIN, _HEAVY_PIN, _FORBIDDEN_PIN = 40.0, 400.0, 1e5
_PARTIAL_SUM_BIT = 1.0
_ROUNDS = 4
_FIRST_SHIFT = 4.0
# With a larger exponent, a square would overflow even in FP32.
_MAX_EXPONENT = 48
# A tensor that needs scaling gets this many spare bits, if that adds no FP32 node and no Mul.
_SPARE_BITS = 2
_EPSILON = 1e-6


@dataclass(frozen=True)
class UnderflowBudget:
    """How far below the normal range the values that matter may fall, in bits.

    Each bit beyond `free` costs `price`. Beyond `most`, the node is kept in FP32. With `forgives`,
    underflow that also occurs under plain conversion is accepted.
    """

    name: str
    free: int
    price: float
    most: int
    forgives: bool


UNDERFLOW_BUDGETS = (
    UnderflowBudget("scaled", free=7, price=0.0, most=7, forgives=True),
    UnderflowBudget("scaled for less underflow", free=2, price=0.5, most=7, forgives=False),
    UnderflowBudget("scaled for least underflow", free=0, price=1.0, most=2, forgives=False),
)


@dataclass(frozen=True)
class Solution:
    """The solver's result.

    `reads` has the exponent of every operand. `pins` has the nodes that no scale makes fit, and
    that must be kept in FP32. If `failed` is set, the program could not be solved and there are no
    scales.
    """

    exponents: Mapping[str, int] = field(default_factory=dict)
    reads: Mapping[Use, int] = field(default_factory=dict)
    pins: frozenset[str] = frozenset()
    failed: bool = False


def solve(
    stats: Statistics,
    budget: UnderflowBudget,
    headroom: float,
    pinned: frozenset[str] = frozenset(),
    unpinnable: frozenset[str] = frozenset(),
) -> Solution:
    """Find the scales. `pinned` nodes are in FP32 anyway, and `unpinnable` ones should not be."""
    first = _Layout(stats, budget, headroom, pinned, unpinnable)
    if first.satisfied:
        return Solution()
    found = first.solve()
    if found is None:
        return Solution(failed=True)
    pins, muls = found
    return _Exponents(stats, budget, headroom, pinned | pins, muls).solve(pins)


def underflows(stats: Statistics, solution: Solution) -> bool:
    """Whether any values that matter are subnormal under a solution.

    If none are, a stricter underflow budget has nothing to improve.
    """
    for name in stats.structure.rules:
        node = stats.model.nodes[name]
        for slot, ceiling in _ceilings(stats, node):
            stored = solution.exponents.get(tensor_at(node, slot), 0)
            if solution.reads.get((name, slot), stored) > ceiling:
                return True
    return False


def _ceilings(stats: Statistics, node: Node) -> Iterator[tuple[int, int]]:
    """Yield each slot's largest exponent at which no value that matters is subnormal."""
    normal = stats.structure.target.smallest_normal
    for slot in stats.structure.typed_slots(node):
        requirement = stats.requirements.get((node.name, slot))
        if requirement and requirement.peak and 0 < requirement.finest < math.inf:
            yield slot, math.floor(math.log2(requirement.finest / normal))


class _Stage:
    """The exponent variables and their scaling rules. Each stage adds its own limits and prices."""

    def __init__(self, stats: Statistics, budget: UnderflowBudget, headroom: float) -> None:
        self.stats, self.budget, self.headroom = stats, budget, headroom
        self.program = Program()
        self.nodes = [stats.model.nodes[name] for name in stats.structure.rules]
        self.stored: dict[str, Expression] = {}
        self.at: dict[Use, Expression] = {}

    def exponent(self) -> Expression:
        raise NotImplementedError

    def shift(self, node: Node, slot: int) -> Expression:
        raise NotImplementedError

    def tie(self) -> None:
        """Add a variable for each exponent, and the equations of each node's scaling rule."""
        model = self.stats.model
        for node in self.nodes:
            self.stored |= {name: self.exponent() for name in node.results if model.is_float(name)}
        for node in self.nodes:
            for slot in slots(node):
                if not model.is_float(name := tensor_at(node, slot)):
                    continue
                if name in model.weights:
                    self.at[node.name, slot] = self.exponent()
                else:
                    shift = self.shift(node, slot) if slot >= 0 else {}
                    self.at[node.name, slot] = {**self.stored.get(name, {}), **shift}
            for equation in self.stats.structure.rules[node.name].equations:
                terms = ((factor, self.at[node.name, slot]) for slot, factor in equation.items())
                self.program.require(combine(terms), 0, 0)

    def exits(self) -> Iterator[str]:
        """Yield the tensors for which a scale adds nodes.

        These are the model's outputs, the inputs of nodes with a fixed precision, and the outputs
        of activations that must be rewritten to pass a scale.
        """
        rules = self.stats.structure.rules
        yield from (node.outputs[0] for node in self.nodes if rules[node.name].like_relu)
        model, fixed = self.stats.model, self.stats.structure.precisions.fixed
        for name in self.stored:
            if name in model.interface or any(n.name in fixed for n, _ in model.uses(name)):
                yield name

    def floors(self, node: Node) -> Iterator[tuple[Expression, int, bool]]:
        """Yield each exponent's minimum, and whether it comes only from a bound on partial sums."""
        is_gate = self.stats.structure.rules[node.name].flat_beyond is not None
        if self.stats.structure.rules[node.name].like_relu:  # small values stay unscaled inside it
            yield self.at[node.name, OUT], 0, False
        for held in held_values(self.stats, node, self.headroom):
            clipped = is_gate and held.slot == 0 and node.inputs[0] in self.stored
            if not clipped and held.least_exponent > -_MAX_EXPONENT:
                yield self.at[node.name, held.slot], held.least_exponent, held.bound

    def ceilings(self, node: Node) -> Iterator[tuple[Expression, int]]:
        return ((self.at[node.name, slot], most) for slot, most in _ceilings(self.stats, node))

    def hard_ceilings(self, node: Node) -> Iterator[tuple[Expression, int]]:
        return ((self.at[node.name, slot], most) for slot, most in hard_ceilings(self.stats, node))

    def allowed(self, ceiling: int, bits: int) -> int:
        return max(ceiling + bits, 0) if self.budget.forgives else ceiling + bits


class _Layout(_Stage):
    """The first stage, which decides which nodes stay in FP32 and where Muls are inserted."""

    def __init__(
        self,
        stats: Statistics,
        budget: UnderflowBudget,
        headroom: float,
        pinned: frozenset[str],
        unpinnable: frozenset[str],
    ) -> None:
        super().__init__(stats, budget, headroom)
        self._pinned = pinned
        self._shifts: dict[Use, tuple[int, int]] = {}
        self._pins: dict[str, tuple[int, float]] = {}
        self.satisfied = True  # whether exponents of 0 meet every limit
        self.tie()
        for name in self.exits():
            for variable in self.stored[name]:
                self.program.costs[variable] += 1 / _FIRST_SHIFT
        for node in self.nodes:
            if node.name not in pinned:
                price = _HEAVY_PIN if node.kind in COMPUTE_BOUND else _PIN
                self._limit(node, _FORBIDDEN_PIN if node.name in unpinnable else price)

    def exponent(self) -> Expression:
        tie_break = 0.01 / len(self.nodes)
        up, down = (self.program.variable(tie_break, high=_MAX_EXPONENT) for _ in range(2))
        return {up: 1.0, down: -1.0}

    def shift(self, node: Node, slot: int) -> Expression:
        up, down = (self.program.variable(1 / _FIRST_SHIFT) for _ in range(2))
        self._shifts[node.name, slot] = up, down
        return {up: 1.0, down: -1.0}

    def _limit(self, node: Node, price: float) -> None:
        program, budget = self.program, self.budget
        relief = program.variable(price / _FIRST_SHIFT)
        self._pins[node.name] = relief, price
        for expression, least, is_bound in self.floors(node):
            self.satisfied &= least <= 0
            if is_bound:
                self.program.at_least({**expression, relief: 1.0}, least, _PARTIAL_SUM_BIT)
            else:
                program.require({**expression, relief: 1.0}, low=least)
        for expression, most in self.hard_ceilings(node):
            self.satisfied &= most >= 0
            program.require({**expression, relief: -1.0}, high=most)
        for expression, ceiling in self.ceilings(node):
            self.satisfied &= self.allowed(ceiling, budget.free) >= 0
            program.require({**expression, relief: -1.0}, high=self.allowed(ceiling, budget.most))
            if budget.price:
                self.program.at_most(
                    {**expression, relief: -1.0}, self.allowed(ceiling, budget.free), budget.price
                )

    def solve(self) -> tuple[frozenset[str], frozenset[Use]] | None:
        last = None
        for _ in range(_ROUNDS):
            if (values := self.program.solve()) is None:
                break
            pins = frozenset(
                k for k, (relief, _) in self._pins.items() if values[relief] > _EPSILON
            )
            muls = frozenset(
                k for k, pair in self._shifts.items() if values[[*pair]].sum() > _EPSILON
            )
            settled, last = last == (pins, muls), (pins, muls)
            if settled or not (pins or muls):
                break
            self._reprice(values, pins | self._pinned)
        return last

    def _reprice(self, values: Array, pins: frozenset[str]) -> None:
        model, costs = self.stats.model, self.program.costs
        for relief, price in self._pins.values():
            costs[relief] = price / (values[relief] + 1)
        for (name, slot), pair in self._shifts.items():
            producer = model.producers.get(model.nodes[name].operands[slot])
            in_fp32 = name in pins or (producer is not None and producer.name in pins)
            for variable in pair:
                costs[variable] = (_PIN / 2 if in_fp32 else 1) / (values[[*pair]].sum() + 1)


class _Exponents(_Stage):
    """The second stage, which finds integer exponents that stay clear of both ends of the range."""

    def __init__(
        self,
        stats: Statistics,
        budget: UnderflowBudget,
        headroom: float,
        pinned: frozenset[str],
        muls: frozenset[Use],
    ) -> None:
        super().__init__(stats, budget, headroom)
        self._muls = muls
        self.tie()
        for name in self.exits():
            self._prefer_zero(self.stored[name], 2.0)
        for node in self.nodes:
            if node.name in pinned:
                continue
            for expression, least, is_bound in self.floors(node):
                self.program.at_least(expression, least, 20.0 if is_bound else 1e5)
                if not is_bound:
                    spare = least + _SPARE_BITS
                    self.program.at_least(expression, spare if least > 0 else min(spare, 0), 0.4)
            for expression, most in self.hard_ceilings(node):
                self.program.at_most(expression, most, 1e4)
            for expression, ceiling in self.ceilings(node):
                self.program.at_most(expression, self.allowed(ceiling, 0), 0.5)
                self.program.at_most(expression, self.allowed(ceiling, 3), 4.0)

    def exponent(self) -> Expression:
        expression = {self.program.variable(0, -_MAX_EXPONENT, _MAX_EXPONENT, whole=True): 1.0}
        self._prefer_zero(expression, 0.05 / len(self.nodes))
        return expression

    def shift(self, node: Node, slot: int) -> Expression:
        if (node.name, slot) not in self._muls:
            return {}
        return {self.program.variable(0, -2 * _MAX_EXPONENT, 2 * _MAX_EXPONENT, whole=True): 1.0}

    def _prefer_zero(self, expression: Expression, price: float) -> None:
        self.program.at_least(expression, 0, price)
        self.program.at_most(expression, 0, price)

    def solve(self, pins: frozenset[str]) -> Solution:
        if (values := self.program.solve()) is None:
            return Solution(failed=True)

        def value(expression: Expression) -> int:
            return round(sum(factor * values[v] for v, factor in expression.items()))

        exponents = {name: value(expression) for name, expression in self.stored.items()}
        reads = {use: value(expression) for use, expression in self.at.items() if use[1] >= 0}
        return Solution({name: e for name, e in exponents.items() if e}, reads, pins)
