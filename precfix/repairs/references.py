"""Check that the names in a plan exist in the model that it is applied to."""

from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.operators import MATRIX_PRODUCTS
from precfix.model.precision.structure import Structure
from precfix.plan import Plan
from precfix.repairs.products import sum_in
from precfix.targets.precision import Precision


def check_references(structure: Structure, plan: Plan) -> None:
    """Refuse a plan that names something the model lacks, so that no fix is silently skipped."""
    model = structure.model
    named = [layer.name for layer in plan.layers] + [each.node for each in plan.rounded_weights]
    named += [rescale.node for rescale in plan.rescales] + [edit.node for edit in plan.constants]
    for name in named:
        if name not in model.nodes:
            raise InputError(
                f"The plan names the layer '{name}', which the model lacks or which is constant. "
                "Correct the name, or remove the entry."
            )
    for name in plan.split_products:
        if name not in plan.pinned or not sum_in(model, model.nodes[name]):
            raise InputError(
                f"The plan asks for 3xTF32 in the layer '{name}', but that needs an FP32 Gemm, "
                "MatMul or ungrouped Conv with a static number of input channels, in opset 11 or "
                "later. Remove it from `split_products`."
            )
    for name in sorted(plan.nodes_in(Precision.FP16_FP32_SUM)):
        if model.nodes[name].kind not in MATRIX_PRODUCTS:
            raise InputError(
                f"The plan gives '{name}' the dtype {Precision.FP16_FP32_SUM}, which only a "
                "MatMul, Gemm or Einsum can have. Change its dtype to fp32."
            )
    for node in (node for node in model.nodes.values() if node.name in plan.int8):
        computed = (name for name in node.inputs + node.outputs if name not in model.weights)
        unknown = [
            name for name in computed if model.is_float(name) and name not in plan.int8_ranges
        ]
        if unknown or node.name not in structure.rules or node.bodies:
            raise InputError(
                f"The plan runs the layer '{node.name}' in INT8, but the layer does not support "
                "INT8, or one of its tensors has no range in `int8_ranges`. Remove it from the "
                "plan's INT8 layers."
            )
    for rounded in plan.rounded_weights:
        weight = model.weights.get(_float_operand(model, rounded.node, rounded.input))
        if weight is None or weight.shape != rounded.values.shape:
            raise InputError(
                f"The plan's rounded weights do not fit input {rounded.input} of '{rounded.node}'. "
                "Undo the change to `rewrites`, or remove `rounded_weights`."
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
