"""Find how small the inputs of a Log or a division can get, whether or not a sample shows it.

A guard such as `x + 1e-10` sets a floor. Before a Log, that floor determines the result for an
input of 0, such as silent audio, and every value down to it gives a different result. So the floor
must not underflow in the guard, or in the sums of non-negative values that lead to the guard.
"""

import math
from collections.abc import Iterator, Mapping

from precfix.calibration.ranges import Ranges, peak_of
from precfix.calibration.special_constants import Use, find_guards, is_invisible
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import COMPUTE_BOUND, MOVEMENT, power_of
from precfix.model.precision.scaling_rules import OUT, slots, tensor_at

Floors = Mapping[Use, float]  # by node and slot, the smallest magnitude that must stay normal

# A subnormal value that has lost this many bits is still accurate to 1%.
SPARE_BITS = 4
_PASSING = MOVEMENT | {"Add", "Sum", "Min", "Max", "Clip", "Cast", "ReduceSum", "ReduceMean"}
_PROBABILITIES = frozenset({"Softmax", "Sigmoid"})
# With no floor, a probability can be as small as FP32 allows.
_LEAST_PROBABILITY = 1e-37


def find_floors(model: Model, ranges: Ranges) -> Floors:
    """Return the smallest magnitude that each affected operand and result must represent."""
    least: dict[str, float] = {}
    floors: dict[Use, float] = {}
    for guard in find_guards(model):
        if is_invisible(model, guard):
            continue
        readers = (reader for name in guard.chain for reader, _ in model.uses(name))
        spare = 2.0**SPARE_BITS if all(reader.kind == "Log" for reader in readers) else 1.0
        result = model.nodes[guard.use[0]].outputs[0]
        least[result] = min(least.get(result, math.inf), guard.value * spare)
        for name, (factor, power) in guard.chain.items():
            if power > 0:
                floor = abs(factor) * guard.value**power * spare
                floors |= {(node.name, slot): floor for node, slot in model.uses(name)}
    for node in model.nodes.values():
        if node.kind == "Log" and _origin(model, node.inputs[0]) in _PROBABILITIES:
            least[node.inputs[0]] = floors[node.name, 0] = _LEAST_PROBABILITY
    for node in reversed(list(model.nodes.values())):
        if (floor := least.get(node.outputs[0], 0.0)) and node.kind not in ("Relu", "Abs"):
            floors[node.name, OUT] = floor
            for slot, needed in _operand_floors(model, node, floor, ranges):
                name = tensor_at(node, slot)
                floors[node.name, slot] = min(floors.get((node.name, slot), math.inf), needed)
                least[name] = min(least.get(name, math.inf), needed)
    return floors


def _origin(model: Model, tensor: str) -> str | None:
    """Return the operator that computed a tensor, ignoring data movement and casts."""
    node = model.producers.get(model.origin(tensor, (MOVEMENT | {"Cast"}) - {"Where"}))
    return node.kind if node else None


def _operand_floors(
    model: Model, node: Node, floor: float, ranges: Ranges
) -> Iterator[tuple[int, float]]:
    """Yield the floor that each operand inherits from the result.

    Small values of mixed signs come from cancellation, which no range preserves.
    """
    data = [slot for slot in slots(node) if slot >= 0 and node.operands[slot] in ranges]
    if node.bodies or any(ranges[node.operands[slot]].negative for slot in data):
        return
    constants = [model.weights[name] for name in node.inputs if name in model.weights]
    if node.kind in _PASSING:
        yield from ((slot, floor) for slot in data)
    elif power_of(model, node) == 0.5:
        yield 0, floor**2
    elif node.kind in COMPUTE_BOUND | {"Mul"} and len(data) == 1 and constants:
        factors = constants[0].array()
        if factors.min() >= 0 and (gain := peak_of(factors)):
            yield data[0], floor / gain
