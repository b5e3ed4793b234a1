"""Fold constant per-channel scales and shifts into the weights of an adjacent Conv or GEMM layer.

    layer(x, w) * s + t = layer(x, w * s) + t       after a Conv, ConvTranspose or Gemm
    conv(x * s + t, w)  = conv(x + t / s, w * s)    before a Conv
                        = conv(x, w * s) + sum(w t) if it has no padding

Each folded node saves two roundings: of its output and of its constant. Values that end up in
weights can also be rounded with error compensation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from precfix.model.graph.edit import Changes, Steps, require
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.repairs.rewrites.matching import Editor, for_each_node

_BATCH_NORM = ("BatchNormalization", "Mul", "Add")
_AFFINE = (*_BATCH_NORM, "Div")


@dataclass(frozen=True)
class _Affine:
    """A node that computes `x * scale + shift`, with one value for each channel or one for all."""

    node: Node
    scale: Array
    shift: Array


@for_each_node
def fold_batch_norms(editor: Editor, conv: Node) -> Changes:
    """Fold a BatchNormalization, or the Mul and Add of a frozen one, into the Conv before it.

    The Conv's own output, which may be far larger than the normalized one, is then never rounded.
    """
    model = editor.model
    if conv.kind != "Conv" or not editor.is_fp32(conv):
        return None
    if any(node.kind == "BatchNormalization" for node, _ in model.uses(conv.outputs[0])):
        require(model.has_constant_weights(conv), "its weights are not constant")
        alone = editor.sole_reader(conv.outputs[0], "BatchNormalization")
        require(alone, "other layers read its output too")
    elif not model.has_constant_weights(conv):
        return None
    chain = _chain_after(editor, conv, _BATCH_NORM)
    if all(step.node.kind == "Add" for step in chain):
        return None
    # Adding 0 turns a bias of -0 into +0, as in the models that stored plans describe.
    return _folded(editor, conv, _bias(editor, conv) + 0, chain, "folded")


def fold_affine(editor: Editor, *, keeps_smoothing: bool = False) -> Model:
    """Fold the scales and shifts after each Conv or GEMM layer, and then those before each Conv.

    A per-channel scale before a Conv may be there to equalize the channels for INT8, as in
    SmoothQuant. Folding it would undo that, so `keeps_smoothing` leaves such a scale in place.
    """
    before = partial(_fold_before, keeps_smoothing=keeps_smoothing)
    return editor.on(editor.apply(_fold_after)).apply(before)


def _takes_folding(editor: Editor, node: Node, *kinds: str) -> bool:
    return node.kind in kinds and editor.model.has_constant_weights(node) and editor.is_fp32(node)


def _as_affine(editor: Editor, node: Node, channels: int, rank: int) -> _Affine | None:
    """Return the node as a per-channel scale and shift, or None if it does more than that."""
    weights = editor.model.weights
    if node.kind == "BatchNormalization":
        given = [weights.get(name) for name in node.inputs[1:]]
        arrays = [w.array().astype(np.float64) for w in given if w and w.shape == (channels,)]
        if len(arrays) != 4 or any(node.outputs[1:]):
            return None
        gain, bias, mean, variance = arrays
        scale = gain / np.sqrt(variance + node.attribute("epsilon", 1e-5))
        return _Affine(node, scale, bias - mean * scale)
    if (found := editor.with_constant(node)) is None or found[1].ndim > rank:
        return None
    shape = (1,) * (rank - found[1].ndim) + found[1].shape
    if found[1].size != shape[1] or shape[1] not in (1, channels):
        return None
    values = found[1].reshape(-1).astype(np.float64)
    if node.kind == "Add":
        return _Affine(node, np.ones(1), values)
    if node.kind == "Mul":
        return _Affine(node, values, np.zeros(1))
    invertible = node.inputs[1] in weights and values.all()
    return _Affine(node, 1 / values, np.zeros(1)) if invertible else None


def _output_axis(node: Node) -> int:
    """Return the axis of a layer's weights that runs along its output channels."""
    return 0 if node.kind == "Conv" or node.attribute("transB") else 1


def _bias(editor: Editor, node: Node) -> Array:
    channels = editor.model.weights[node.inputs[1]].shape[_output_axis(node)]
    if not any(node.inputs[2:]):
        return np.zeros(channels)
    values = editor.array(node.inputs[2])
    require(values.shape == (channels,), "its bias is not one number for each channel")
    return values.astype(np.float64)


def _with_weights(editor: Editor, node: Node, role: str, kernel: Array, bias: Array) -> Node:
    parts = (("weight", kernel), ("bias", bias))
    names = (editor.weight(f"{node.name}/{role}_{k}", v.astype(np.float32)) for k, v in parts)
    return replace(node, inputs=(node.inputs[0], *names))


def _chain_after(editor: Editor, node: Node, kinds: Sequence[str]) -> list[_Affine]:
    """Return the scales and shifts that follow a layer, each the only reader of the one before."""
    shape, chain, last = editor.model.weights[node.inputs[1]].shape, [], node
    while reader := editor.sole_reader(last.outputs[0], *kinds):
        if (step := _as_affine(editor, reader, shape[_output_axis(node)], len(shape))) is None:
            break
        chain.append(step)
        last = reader
    return chain


def _folded(editor: Editor, node: Node, bias: Array, chain: list[_Affine], role: str) -> Changes:
    """Replace a layer and the chain after it by one layer. `role` names its new weights."""
    kernel, scale, last = editor.array(node.inputs[1]), np.ones(len(bias)), chain[-1].node
    for step in chain:
        scale, bias = scale * step.scale, bias * step.scale + step.shift
    kernel = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1 - _output_axis(node)))
    made = replace(_with_weights(editor, node, role, kernel, bias), outputs=last.outputs[:1])
    return {node.name: [], last.name: [made]}


def _fold_after(editor: Editor, node: Node) -> Changes:
    if not _takes_folding(editor, node, "Conv", "ConvTranspose", "Gemm"):
        return None
    if not editor.sole_reader(node.outputs[0], *_AFFINE):
        return None
    grouped = node.kind == "ConvTranspose" and node.attribute("group", 1) != 1
    require(not grouped, "it is a grouped ConvTranspose")
    require(node.attribute("beta", 1.0) == 1, "it scales its bias")
    bias, chain = _bias(editor, node), _chain_after(editor, node, _AFFINE)
    return _folded(editor, node, bias, chain, "affine") if chain else None


def _fold_before(editor: Editor, conv: Node, *, keeps_smoothing: bool) -> Changes:
    """Fold the scales and shifts before a Conv into it.

    A shift that is applied directly to a model input is kept, since it may remove a large offset.
    """
    if not _takes_folding(editor, conv, "Conv"):
        return None
    model, kernel, groups = editor.model, editor.array(conv.inputs[1]), conv.attribute("group", 1)
    bias = _bias(editor, conv)
    channels, source, count = kernel.shape[1] * groups, conv.inputs[0], 0
    scale, shift = np.ones(channels), np.zeros(channels)
    while (maker := model.producers.get(source)) and maker.kind in _AFFINE:
        data = model.computed_inputs(maker)
        shape = model.value(data[0]).shape if len(data) == 1 else None
        step = _as_affine(editor, maker, channels, kernel.ndim)
        alone = len(model.uses(source)) == 1 and source not in model.interface
        fits = shape is not None and len(shape) == kernel.ndim and shape[1] == channels
        if not (step and alone and fits and step.scale.all()) or data[0] in model.graph.inputs:
            break
        if keeps_smoothing and np.ptp(np.abs(step.scale)):
            require(count, "the scale before it may be there to equalize its input for INT8")
            break
        scale, shift = scale * step.scale, shift + scale * step.shift
        source, count = data[0], count + 1
    padded = any(conv.attribute("pads", ())) or b"SAME" in conv.attribute("auto_pad", b"")
    keeps_shift, steps = padded and shift.any(), Steps(editor, conv)
    if not count:
        return None
    require(count > keeps_shift, "it pads with zeros, so the shift before it must stay")
    grouped = kernel.reshape(groups, len(kernel) // groups, kernel.shape[1], -1).astype(np.float64)
    if keeps_shift:
        offset = (shift / scale).reshape(-1, *[1] * (kernel.ndim - 2)).astype(np.float32)
        source = steps.add("Add", source, steps.constant("offset", offset))
    else:
        bias = bias + (grouped * shift.reshape(groups, 1, -1, 1)).sum(axis=(2, 3)).reshape(-1)
    kernel = (grouped * scale.reshape(groups, 1, -1, 1)).reshape(kernel.shape)
    folded = _with_weights(editor, replace(conv, inputs=(source,)), "affine", kernel, bias)
    return [*steps.nodes, folded]
