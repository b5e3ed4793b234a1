"""Derive from a plan the exponent at which each node reads each operand.

A constant is simply stored at that exponent. Any other operand that is stored at a different one
gets an inserted Mul.
"""

from collections.abc import Mapping

from precfix.errors import InputError
from precfix.model.graph.model import Node
from precfix.model.precision.scaling_rules import slots, tensor_at
from precfix.model.precision.structure import Structure
from precfix.plan import Plan

Reads = Mapping[tuple[str, int], int]  # (node, operand) -> exponent, where that is not 0


def operand_exponents(structure: Structure, plan: Plan) -> Reads:
    """Return the exponent at which each node reads each operand, where that is not 0."""
    model, stored = structure.model, plan.exponents
    chosen: dict[str, dict[int, int]] = {}
    for rescale in plan.rescales:
        chosen.setdefault(rescale.node, {})[rescale.input] = rescale.exponent
    touched = {node.name for name in stored for node, _ in model.uses(name)} | chosen.keys()
    for name in stored:
        producer = model.producers.get(name)
        if producer is None or producer.name not in structure.rules or not model.is_float(name):
            raise InputError(
                f"The plan scales '{name}', which is not a float tensor that a layer of the "
                "model can scale. Remove it from `scales`."
            )
        touched.add(producer.name)
    reads: dict[tuple[str, int], int] = {}
    for name in touched & structure.rules.keys():
        found = node_exponents(structure, model.nodes[name], stored, chosen.get(name, {}))
        if found is None:
            raise InputError(
                f"The plan's scales do not pass through the layer '{name}' "
                f"({model.nodes[name].op}). Undo the change to its tensors' exponents, or run "
                "`precfix repair` again."
            )
        reads |= {(name, slot): exponent for slot, exponent in found.items() if exponent}
    return reads


def node_exponents(
    structure: Structure, node: Node, stored: Mapping[str, int], chosen: Mapping[int, int]
) -> dict[int, int] | None:
    """Solve one node's equations for its operands. None means that they have no solution.

    Where there is a choice, computed operands are read as stored, so constants absorb the scale.
    """
    model, equations = structure.model, structure.rules[node.name].equations
    floats = [slot for slot in slots(node) if model.is_float(tensor_at(node, slot))]
    known: dict[int, float] = {s: stored.get(tensor_at(node, s), 0) for s in floats if s < 0}
    known.update(chosen)
    open_slots = sorted(
        (slot for slot in floats if slot not in known),
        key=lambda slot: node.operands[slot] in model.weights,
    )
    while open_slots:
        for equation in equations:
            unknown = [slot for slot in equation if slot not in known]
            if len(unknown) == 1:
                rest = sum(c * known[slot] for slot, c in equation.items() if slot in known)
                known[unknown[0]] = -rest / equation[unknown[0]]
        left = [slot for slot in open_slots if slot not in known]
        if len(left) == len(open_slots):
            slot = left.pop(0)
            known[slot] = stored.get(node.operands[slot], 0)
        open_slots = left
    satisfied = all(not sum(c * known[s] for s, c in equation.items()) for equation in equations)
    if not satisfied or not all(float(exponent).is_integer() for exponent in known.values()):
        return None
    return {slot: int(exponent) for slot, exponent in known.items() if slot >= 0}
