"""Hold the names in a plan against the model that it is applied to."""

from precfix.errors import InputError
from precfix.graph.model import Model
from precfix.graph.structure import Structure
from precfix.plan import Plan
from precfix.repairs.narrow import can_be_narrow
from precfix.repairs.products import sum_in


def check_references(structure: Structure, plan: Plan) -> None:
    """Refuse a plan that names what the model lacks, rather than silently skip a repair."""
    model = structure.model
    named = [placement.name for placement in (*plan.fp32_nodes, *plan.gpu_nodes)]
    named += [rescale.node for rescale in plan.rescales] + [edit.node for edit in plan.constants]
    for name in named:
        if name not in model.nodes:
            raise InputError(
                f"The plan names the node '{name}', which the model lacks or which is constant. "
                "Correct the name, or remove the entry."
            )
    for name in plan.split_products:
        if name not in plan.pinned or not sum_in(model, model.nodes[name]):
            raise InputError(
                f"The plan splits the product '{name}', which is not a Conv, Gemm or MatMul of "
                "`fp32_nodes` that can be split. Remove it from `split_products`."
            )
    for name in plan.narrow_products:
        suits = name in plan.pinned and can_be_narrow(model, model.nodes[name])
        if not suits or plan.target != "fp16":
            raise InputError(
                f"The plan gives '{name}' FP16 operands. That needs the target fp16, and a Conv of "
                "`fp32_nodes` with one group and constant weights. Remove it from "
                "`narrow_products`."
            )
    for edit in plan.constants:
        tensor = _float_operand(model, edit.node, edit.input)
        if tensor not in model.weights:
            raise InputError(
                f"The plan edits input {edit.input} of '{edit.node}', which is not a constant. "
                "Remove the entry from `constants`."
            )
    for rescale in plan.rescales:
        _float_operand(model, rescale.node, rescale.input)


def _float_operand(model: Model, node: str, index: int) -> str:
    operands = model.nodes[node].operands
    if not (0 <= index < len(operands) and model.is_float(operands[index])):
        raise InputError(
            f"The plan refers to input {index} of '{node}', which has no such float input. "
            "Correct the number, counting from 0, or remove the entry."
        )
    return operands[index]
