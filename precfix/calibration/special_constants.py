"""Find the constants whose exact value does not affect an output: masks, bounds and epsilons."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from precfix.checks import measures
from precfix.model.graph.flow import BOUNDED, flow_of
from precfix.model.graph.model import SHAPE_READERS, Model, Node
from precfix.model.graph.operators import COMPUTE_BOUND, MOVEMENT, power_of

Use = tuple[str, int]  # a node and one of its operands

SMALLEST_MASK = 8192.0
# A mask is much larger than the scores that it hides, even after a factor such as 1/sqrt(d).
_HUGE_MASK, _HUGE_MASK_SLACK = 2.0**22, 32.0
_GUARDS = frozenset({"Add", "Sum", "Max", "Clip", "Where"})
# A numerator and its norm are both within this many nodes of their common source.
_NORM_DEPTH = 10


@dataclass(frozen=True)
class MaskGroup:
    """Mask constants that reach the same tensors, and so must share FP16's range.

    `carriers` are the tensors that contain the mask values.
    """

    uses: tuple[Use, ...]
    carriers: frozenset[str]
    smallest: float


@dataclass(frozen=True)
class Epsilon:
    """A constant that keeps a divisor or the input of a Log away from 0.

    Where the guarded value is 0, each tensor in `chain` equals `factor * value**power`.
    """

    use: Use
    value: float
    chain: Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class SpecialConstants:
    """The masks, bounds and epsilons of a model, which may be changed to fit a format."""

    masks: tuple[MaskGroup, ...] = ()
    bounds: tuple[Use, ...] = ()
    epsilons: tuple[Epsilon, ...] = ()

    @cached_property
    def uses(self) -> frozenset[Use]:
        """The constant operands that set no limit on a scale, since they can be rewritten."""
        masks = (use for group in self.masks for use in group.uses)
        return frozenset((*masks, *self.bounds, *(epsilon.use for epsilon in self.epsilons)))

    @cached_property
    def windows(self) -> Mapping[str, tuple[float, float]]:
        """For each tensor with mask or epsilon values, the range of magnitudes that are data."""
        found: dict[str, tuple[float, float]] = {}
        for group in self.masks:
            slack = _HUGE_MASK_SLACK if group.smallest >= _HUGE_MASK else 2.0
            found |= dict.fromkeys(group.carriers, (0.0, group.smallest / slack))
        for epsilon in self.epsilons:
            for name, (factor, power) in epsilon.chain.items():
                value = abs(factor) * epsilon.value**power
                found[name] = (value * 1.00001, np.inf) if power > 0 else (0.0, value * 0.99999)
        return found


def find_special_constants(model: Model) -> SpecialConstants:
    constants = [
        (node, index)
        for node in model.nodes.values()
        for index, name in enumerate(node.inputs)
        if name in model.weights and model.is_float(name)
    ]
    bounds = tuple((node.name, index) for node, index in constants if node.kind in BOUNDED)
    epsilons = tuple(guard for guard in find_guards(model) if is_invisible(model, guard))
    return SpecialConstants(_mask_groups(model, constants), bounds, epsilons)


def find_guards(model: Model) -> Iterator[Epsilon]:
    """Yield each constant that keeps a divisor, or the input of a Log, away from 0."""
    for node in model.nodes.values():
        for index, name in enumerate(node.inputs):
            constant = name in model.weights and model.is_float(name)
            if constant and (guard := _epsilon(model, node, index)):
                yield guard


def is_invisible(model: Model, guard: Epsilon) -> bool:
    """Whether the guard's value cannot affect the outputs.

    That is so if it guards a norm that only divides the normalized tensor, which is 0 wherever the
    guard matters. Before a Log, or with any other numerator, the constant determines the result for
    an input of 0.
    """
    node, guarded = model.nodes[guard.use[0]], set[str]()
    for name in node.inputs:
        guarded |= _sources(model, name, vanishing=False)
    pending, seen = list(guard.chain), set(guard.chain)
    while pending:
        if (name := pending.pop()) in model.graph.outputs:
            return False
        for reader, slot in model.uses(name):
            if reader.outputs[0] in seen or reader.kind in SHAPE_READERS:
                continue
            if reader.kind not in ("Mul", "Div"):
                return False
            if (other := reader.inputs[1 - slot]) in model.weights:  # a norm's gain
                seen.add(reader.outputs[0])
                pending.append(reader.outputs[0])
            elif guarded.isdisjoint(_sources(model, other, vanishing=True)):
                return False
    return True


def _sources(model: Model, tensor: str, *, vanishing: bool) -> set[str]:
    """Return the computed tensors within a few nodes before this one.

    If `vanishing`, return only those for which this tensor is 0 whenever they are.
    """
    found, level = set[str](), {tensor}
    for _ in range(_NORM_DEPTH):
        found |= (level := level - model.weights.keys() - {""})
        nodes = [model.producers[name] for name in level if name in model.producers]
        level = {
            name
            for node in nodes
            if not (vanishing and _has_offset(model, node))
            for name in node.inputs
        }
    return found


def _has_offset(model: Model, node: Node) -> bool:
    constant = any(name in model.weights for name in node.inputs)
    return node.kind in ("Exp", "Sigmoid", "Cos") or (node.kind in ("Add", "Sub") and constant)


def divisor_operand(model: Model, node: Node) -> int | None:
    """Return the operand whose relative precision matters however small it gets, if any."""
    if node.kind == "Div":
        return 1
    power = power_of(model, node)
    return 0 if node.kind == "Log" or (power is not None and power < 0) else None


def _mask_groups(model: Model, constants: list[tuple[Node, int]]) -> tuple[MaskGroup, ...]:
    sizes: dict[str, float | None] = {}
    groups: list[MaskGroup] = []
    for node, index in constants:
        # The weights of Conv and GEMM layers are slow to scan, and are never masks.
        if node.kind in BOUNDED or node.kind in COMPUTE_BOUND:
            continue
        name = node.inputs[index]
        if name not in sizes:
            sizes[name] = mask_value(model, name)
        value = sizes[name] or 0.0
        flow = flow_of(model, node, index, negative=value < 0) if value else None
        if flow and not flow.ends:
            size, carriers = abs(value), flow.carriers
            met = [group for group in groups if group.carriers & carriers]
            groups = [group for group in groups if group not in met]
            groups.append(
                MaskGroup(
                    (*(use for group in met for use in group.uses), (node.name, index)),
                    carriers.union(*(group.carriers for group in met)),
                    min([size, *(group.smallest for group in met)]),
                )
            )
    return tuple(groups)


def mask_value(model: Model, name: str) -> float | None:
    """Return the smallest of a constant's large values, or None if it does not look like a mask.

    A mask has at most three distinct large magnitudes.
    """
    values = model.weights[name].array()
    if not values.size or measures.peak(values) < SMALLEST_MASK:
        return None
    large = np.unique(values[np.abs(values) >= SMALLEST_MASK])
    return float(min(large, key=abs)) if 0 < len(np.unique(np.abs(large))) <= 3 else None


def _epsilon(model: Model, node: Node, index: int) -> Epsilon | None:
    if node.kind not in _GUARDS or (node.kind == "Clip" and index != 1):
        return None
    values = model.weights[node.inputs[index]].array()
    if not values.size or not 0 < values.min() == values.max() < SMALLEST_MASK:
        return None
    chain = dict(_powers(model, node.outputs[0], 1.0, 1.0))
    readers = (use for name in chain for use in model.uses(name))
    if not any(divisor_operand(model, reader) == slot for reader, slot in readers):
        return None
    return Epsilon((node.name, index), float(values.max()), chain)


def _powers(
    model: Model, tensor: str, factor: float, power: float, depth: int = 8
) -> Iterator[tuple[str, tuple[float, float]]]:
    yield tensor, (factor, power)
    for node, index in model.uses(tensor) if depth else ():
        out = node.outputs[0]
        other = model.scalar(node.inputs[1 - index]) if node.kind in ("Mul", "Div") else None
        if index == 0 and (raised := power_of(model, node)) and abs(raised) <= 2:
            yield from _powers(model, out, abs(factor) ** raised, power * raised, depth - 1)
        elif other and node.kind == "Div" and index == 1:
            yield from _powers(model, out, other / factor, -power, depth - 1)
        elif other:
            scaled = factor * other if node.kind == "Mul" else factor / other
            yield from _powers(model, out, scaled, power, depth - 1)
        elif index == 0 and node.kind in MOVEMENT | {"Cast"} and model.is_float(out):
            yield from _powers(model, out, factor, power, depth - 1)
