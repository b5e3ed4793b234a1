"""Fold a per-channel scale and shift into the Conv before it.

    (conv(x, w) + b) * s + t = conv(x, w * s) + (b * s + t)

This covers BatchNormalization and the Mul and Add that a frozen one is exported as. The Conv's own
output, which may be far larger than the normalised one, is then never stored or rounded.
"""

from dataclasses import replace

import numpy as np

from precfix.model.graph.edit import require
from precfix.model.graph.model import Node
from precfix.model.graph.weights import Array
from precfix.repairs.rewrites.matching import SHARED_OUTPUT, Changes, Editor, for_each_node


@for_each_node
def fold_batch_norms(editor: Editor, conv: Node) -> Changes:
    weights = editor.model.weights
    if conv.kind != "Conv" or not editor.is_fp32(conv):
        return None
    if any(node.kind == "BatchNormalization" for node, _ in editor.model.uses(conv.outputs[0])):
        require(editor.model.has_constant_weights(conv), "its weights are not constant")
        require(editor.sole_reader(conv.outputs[0], "BatchNormalization"), SHARED_OUTPUT)
    elif not editor.model.has_constant_weights(conv):
        return None
    shape = weights[conv.inputs[1]].shape
    scale, shift = np.ones(shape[0]), np.zeros(shape[0])
    if len(conv.inputs) > 2 and conv.inputs[2]:
        shift += weights[conv.inputs[2]].array()
    last, scaled = conv, False
    while reader := editor.sole_reader(last.outputs[0], "BatchNormalization", "Mul", "Add"):
        if (step := affine_step(editor, reader, shape[0], len(shape))) is None:
            break
        scale, shift = scale * step[0], shift * step[0] + step[1]
        last, scaled = reader, scaled or reader.kind != "Add"
    if not scaled:
        return None
    kernel = weights[conv.inputs[1]].array() * scale.reshape(-1, *[1] * (len(shape) - 1))
    inputs = (
        conv.inputs[0],
        editor.weight(f"{conv.name}/folded_weight", kernel.astype(np.float32)),
        editor.weight(f"{conv.name}/folded_bias", shift.astype(np.float32)),
    )
    return {conv.name: [], last.name: [replace(conv, inputs=inputs, outputs=last.outputs[:1])]}


def affine_step(editor: Editor, node: Node, channels: int, rank: int) -> tuple[Array, Array] | None:
    """The node as a scale and a shift for each channel, if it is no more than that."""
    if node.kind == "BatchNormalization":
        given = [editor.model.weights.get(name) for name in node.inputs[1:]]
        arrays = [w.array().astype(np.float64) for w in given if w and w.shape == (channels,)]
        if len(arrays) != 4 or any(node.outputs[1:]):
            return None
        gain, bias, mean, variance = arrays
        scale = gain / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return scale, bias - mean * scale
    if (found := editor.with_constant(node)) is None or found[1].ndim > rank:
        return None
    shape = (1,) * (rank - found[1].ndim) + found[1].shape
    if found[1].size != shape[1] or shape[1] not in (1, channels):
        return None
    values = found[1].reshape(-1).astype(np.float64)
    return (values, np.zeros(1)) if node.kind == "Mul" else (np.ones(1), values)
