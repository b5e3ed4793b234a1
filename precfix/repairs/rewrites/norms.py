"""Replace a decomposed normalization by its ONNX operator.

    RMSNormalization(x)   = x / sqrt(mean(x^2) + epsilon) * gain
    LayerNormalization(x) = RMSNormalization(x - mean(x)) + bias

The operator's kernel accumulates in FP32, so the squares no longer need to fit in FP16.
"""

from dataclasses import dataclass

import numpy as np

from precfix.errors import InputError
from precfix.model.graph.edit import NotApplicable
from precfix.model.graph.model import Model, Node, make_node
from precfix.model.graph.operators import power_of
from precfix.model.graph.weights import Array
from precfix.model.normalize.opset import upgrade
from precfix.repairs.rewrites.matching import Editor, either_way

_OPSETS = {"LayerNormalization": 17, "RMSNormalization": 23}


@dataclass(frozen=True)
class _Norm:
    op: str
    source: str
    epsilon: float
    gain: Array
    bias: Array | None
    last: Node


def fuse_layer_norms(editor: Editor) -> Model:
    return _fuse(editor, "LayerNormalization")


def fuse_rms_norms(editor: Editor) -> Model:
    return _fuse(editor, "RMSNormalization")


def _fuse(editor: Editor, op: str) -> Model:
    if not (found := _norms(editor, op)):
        return editor.model
    try:
        editor = editor.on(upgrade(editor.model, _OPSETS[op], op))
    except InputError:
        editor.refusals |= dict.fromkeys(found, f"ONNX cannot convert it to opset {_OPSETS[op]}")
        return editor.model
    found = _norms(editor, op)

    def replacement(node: Node) -> list[Node] | None:
        if (norm := found.get(node.name)) is None:
            return None
        parts = (("gain", norm.gain), ("bias", norm.bias))
        weights = [editor.weight(f"{node.name}/{k}", v) for k, v in parts if v is not None]
        inputs = [norm.source, *weights]
        return [make_node(op, inputs, node.outputs[0], node.name, axis=-1, epsilon=norm.epsilon)]

    return editor.finish(replacement)


def _norms(editor: Editor, op: str) -> dict[str, _Norm]:
    return {norm.last.name: norm for _, norm in editor.matches(_match) if norm.op == op}


def _match(editor: Editor, node: Node) -> _Norm | None:
    """Match a normalization in which `node` is the division by the standard deviation."""
    if node.kind not in ("Div", "Mul") or not editor.is_fp32(node):
        return None
    for value, other in either_way(node)[: 1 if node.kind == "Div" else 2]:
        guarded = _under_root(editor, other, 0.5 if node.kind == "Div" else -0.5)
        added = editor.with_constant(editor.made_by(guarded, "Add")) if guarded else None
        squares = _averaged(editor, added[0]) if added and added[1].size == 1 else None
        square = editor.made_by(squares, "Pow", "Mul") if squares else None
        if not (added and square and power_of(editor.model, square) == 2):
            continue
        if editor.origin(square.inputs[0]) == editor.origin(value):
            return _with_affine(editor, node, editor.origin(value), float(added[1].item()))
    return None


def _under_root(editor: Editor, tensor: str, power: float) -> str | None:
    """Return t if `tensor` is t raised to `power` in one or two steps."""
    node = editor.made_by(tensor, "Sqrt", "Pow", "Reciprocal", "Div")
    if node is None:
        return None
    if node.kind == "Div":
        is_reciprocal = editor.model.scalar(node.inputs[0]) == 1
        step, source = -1.0 if is_reciprocal else None, node.inputs[1]
    else:
        step, source = power_of(editor.model, node), node.inputs[0]
    if step == power:
        return source
    return _under_root(editor, source, 0.5) if step == -1 and power == -0.5 else None


def _averaged(editor: Editor, tensor: str) -> str | None:
    """Return t if `tensor` is its mean over the last axis."""
    mean = editor.made_by(tensor, "ReduceMean")
    if mean is None or not mean.attribute("keepdims", 1):
        return None
    last = (editor.rank(mean.inputs[0]) or 0) - 1
    return mean.inputs[0] if editor.axes(mean) in ([-1], [last]) else None


def _with_affine(editor: Editor, node: Node, value: str, epsilon: float) -> _Norm:
    op, source = "RMSNormalization", value
    if centred := editor.made_by(value, "Sub"):
        averaged = _averaged(editor, centred.inputs[1])
        if averaged and editor.origin(averaged) == editor.origin(centred.inputs[0]):
            op, source = "LayerNormalization", centred.inputs[0]
    shape = editor.model.value(source).shape
    width = shape[-1] if shape and isinstance(shape[-1], int) else None
    last, gain, bias = node, None, None
    if step := _per_channel(editor, last, "Mul", width):
        last, gain = step
    elif width is None:
        raise NotApplicable("it has no gain, and its width is not fixed")
    else:
        gain = np.ones(width, np.float32)
    if op == "LayerNormalization":
        last, bias = _per_channel(editor, last, "Add", len(gain)) or (last, np.zeros_like(gain))
    return _Norm(op, source, epsilon, gain, bias, last)


def _per_channel(
    editor: Editor, node: Node, kind: str, width: int | None
) -> tuple[Node, Array] | None:
    """Return the next node and its constant, if that has one value per index of the last axis."""
    reader = editor.sole_reader(node.outputs[0], kind)
    if reader is None or (found := editor.with_constant(reader)) is None:
        return None
    values = found[1]
    fits = 1 <= values.ndim <= (editor.rank(node.outputs[0]) or 1)
    if fits and values.size == values.shape[-1] == (width or max(2, values.size)):
        return reader, values.reshape(-1)
    return None
