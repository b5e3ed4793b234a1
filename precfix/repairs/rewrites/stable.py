"""Replace formulas whose Exp overflows by forms whose Exp never exceeds 1.

log(1 + exp(x))       = relu(x) + log(1 + exp(-|x|))
log(sum(exp(x)))      = m + log(sum(exp(x - m))), where m = max(x)
exp(x) / sum(exp(x))  = Softmax(x)
1 / (1 + exp(x))      = Sigmoid(-x)
log(Softmax(x))       = LogSoftmax(x)
"""

from dataclasses import replace

import numpy as np

from precfix.model.graph.edit import Changes, Steps, require
from precfix.model.graph.model import Node
from precfix.model.graph.operators import FIRST_WITH_ONE_SOFTMAX_AXIS, FIRST_WITH_REDUCE_AXES_INPUT
from precfix.repairs.rewrites.matching import Editor, for_each_node


@for_each_node
def stable_forms(editor: Editor, node: Node) -> Changes:
    if node.kind not in ("Log", "Div", "Reciprocal") or not editor.is_fp32(node):
        return None
    forms = (_softplus, _log_sum_exp, _log_softmax) if node.kind == "Log" else (_sigmoid, _softmax)
    return next(filter(None, (form(editor, Steps(editor, node)) for form in forms)), None)


def _one_plus_exp(editor: Editor, tensor: str) -> str | None:
    found = editor.with_constant(editor.made_by(tensor, "Add"))
    if not found or found[1].size != 1 or found[1].item() != 1:
        return None
    exp = editor.made_by(found[0], "Exp")
    return exp.inputs[0] if exp and found[1].ndim <= (editor.rank(found[0]) or 0) else None


def _sum_of_exp(editor: Editor, tensor: str) -> tuple[Node, Node, list[int]] | None:
    total = editor.made_by(tensor, "ReduceSum")
    exp = editor.made_by(total.inputs[0], "Exp") if total else None
    axes = editor.axes(total) if total else None
    return (total, exp, axes) if total and exp and axes else None


def _softplus(editor: Editor, steps: Steps) -> list[Node] | None:
    if not (x := _one_plus_exp(editor, steps.node.inputs[0])):
        return None
    one = editor.weight("one", np.array(1, np.float32))
    small = steps.add("Exp", steps.add("Neg", steps.add("Abs", x)))
    return steps.end("Add", steps.add("Relu", x), steps.add("Log", steps.add("Add", small, one)))


def _log_sum_exp(editor: Editor, steps: Steps) -> list[Node] | None:
    if not (found := _sum_of_exp(editor, steps.node.inputs[0])):
        return None
    total, exp, axes = found
    x, keeps = exp.inputs[0], total.attribute("keepdims", 1)

    def largest(keepdims: int) -> str:
        if editor.model.opset < FIRST_WITH_REDUCE_AXES_INPUT:
            return steps.add("ReduceMax", x, axes=axes, keepdims=keepdims)
        given = editor.weight("axes", np.array(axes, np.int64))
        return steps.add("ReduceMax", x, given, keepdims=keepdims)

    top = largest(1)
    rest = steps.add("Log", steps.repeat(total, steps.add("Exp", steps.add("Sub", x, top))))
    return steps.end("Add", top if keeps else largest(0), rest)


def _log_softmax(editor: Editor, steps: Steps) -> list[Node] | None:
    if not (softmax := editor.made_by(steps.node.inputs[0], "Softmax")):
        return None
    return [replace(softmax, name=steps.node.name, op="LogSoftmax", outputs=steps.node.outputs)]


def _sigmoid(editor: Editor, steps: Steps) -> list[Node] | None:
    node = steps.node
    if node.kind == "Div" and (
        editor.model.scalar(node.inputs[0]) != 1 or editor.rank(node.inputs[0])
    ):
        return None
    x = _one_plus_exp(editor, node.inputs[-1])
    return steps.end("Sigmoid", steps.add("Neg", x)) if x else None


def _softmax(editor: Editor, steps: Steps) -> list[Node] | None:
    node = steps.node
    if node.kind != "Div" or not (found := _sum_of_exp(editor, node.inputs[1])):
        return None
    total, exp, axes = found
    if editor.origin(node.inputs[0]) != exp.outputs[0] or not total.attribute("keepdims", 1):
        return None
    is_last = axes[0] in (-1, (editor.rank(exp.inputs[0]) or 0) - 1)
    any_axis = editor.model.opset >= FIRST_WITH_ONE_SOFTMAX_AXIS
    require(len(axes) == 1 and (is_last or any_axis), "a Softmax cannot normalize over its axes")
    return steps.end("Softmax", exp.inputs[0], axis=axes[0])
