"""Spare a Conv's bias its rounding, which shifts a whole channel and so does not average out.

Between two Convs, each channel is scaled by a factor near 1 that makes its bias a short number.
Before a sum, as at a ResNet's shortcut, the bias becomes a node of its own, which can be pinned.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from precfix.graph.model import Model, Node, make_node
from precfix.graph.weights import Array
from precfix.repairs.rewrites.channels import Side, rescale_channels
from precfix.repairs.rewrites.matching import Editor, Steps

_BITS = 8  # exact in FP16 and in BF16


def spare_biases(model: Model) -> Model:
    return _detach(rescale_channels(model, _shortening))


def _shortening(makers: Sequence[Side], reader: Side) -> Array | None:
    if reader.kind != "Conv" or len(makers) != 2:
        return None
    fraction, _ = np.frexp(makers[1].values.astype(np.float64))
    usable = np.isfinite(fraction) & (fraction != 0)
    short = np.round(fraction * 2**_BITS) / 2**_BITS
    return np.asarray(np.divide(short, fraction, out=np.ones_like(fraction), where=usable))


def _detach(model: Model) -> Model:
    editor = Editor(model)

    def replacement(node: Node) -> list[Node] | None:
        if node.kind != "Conv" or not editor.is_wide(node) or len(node.inputs) < 3:
            return None
        kernel, bias = (model.weights.get(name) for name in node.inputs[1:])
        if not (kernel and bias and editor.sole_reader(node.outputs[0], "Add")):
            return None
        steps, result = Steps(editor, node), editor.names.fresh(f"{node.name}/unbiased")
        shift = steps.constant("bias", bias.array().reshape(1, -1, *[1] * (len(kernel.shape) - 2)))
        adder = make_node(
            "Add", [result, shift], node.outputs[0], editor.names.fresh(f"{node.name}/Add")
        )
        return [replace(node, inputs=node.inputs[:2], outputs=(result,)), adder]

    return editor.finish(replacement)
