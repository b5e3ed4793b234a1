"""Fold constant scales and shifts into the weights of a product that stands next to them.

    product(x, w) * s + t = product(x, w * s) + t     after a Conv, ConvTranspose or Gemm
    conv(x * s + t, w)    = conv(x + t / s, w * s)    before a Conv
                          = conv(x, w * s) + sum(w t) if it has no padding

Each node that goes is one rounding less, of its result and of its constant. What lands in weights
can then be rounded with compensation.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from precfix.model.graph.edit import Steps, require
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.repairs.rewrites.batch_norm import affine_step
from precfix.repairs.rewrites.matching import Changes, Editor

_AFFINE = ("BatchNormalization", "Mul", "Add", "Div")


def fold_affine(editor: Editor, *, keeps_smoothing: bool = False) -> Model:
    """Fold what stands after each product, and then what stands before each Conv.

    A scale before a Conv that differs between channels may even them out for INT8, as SmoothQuant's
    does. Folding it would hand the Conv the uneven tensor, so `keeps_smoothing` leaves it.
    """
    before = partial(_fold_before, keeps_smoothing=keeps_smoothing)
    return editor.on(editor.apply(_fold_after)).apply(before)


def _takes_folding(editor: Editor, node: Node, *kinds: str) -> bool:
    return node.kind in kinds and editor.model.has_constant_weights(node) and editor.is_fp32(node)


def _step(editor: Editor, node: Node, channels: int, rank: int) -> tuple[Array, Array] | None:
    if node.kind != "Div":
        return affine_step(editor, node, channels, rank)
    constant = node.inputs[1] in editor.model.weights
    found = affine_step(editor, replace(node, op="Mul"), channels, rank) if constant else None
    return (1 / found[0], found[1]) if found and found[0].all() else None


def _bias(editor: Editor, node: Node, channels: int) -> Array:
    if not any(node.inputs[2:]):
        return np.zeros(channels)
    values = editor.array(node.inputs[2])
    require(values.shape == (channels,), "its bias is not one number for each channel")
    return values.astype(np.float64)


def _with(editor: Editor, node: Node, source: str, kernel: Array, bias: Array) -> Node:
    parts = (("weight", kernel), ("bias", bias))
    names = (editor.weight(f"{node.name}/affine_{k}", v.astype(np.float32)) for k, v in parts)
    return replace(node, inputs=(source, *names))


def _fold_after(editor: Editor, node: Node) -> Changes:
    if not _takes_folding(editor, node, "Conv", "ConvTranspose", "Gemm"):
        return None
    if not editor.sole_reader(node.outputs[0], *_AFFINE):
        return None
    kernel = editor.array(node.inputs[1])
    outputs_first = node.kind == "Conv" or node.attribute("transB")
    axis = 0 if outputs_first else 1
    require(outputs_first or node.attribute("group", 1) == 1, "it is a grouped ConvTranspose")
    require(node.attribute("beta", 1.0) == 1, "it scales its bias")
    channels = kernel.shape[axis]
    scale, shift, last = np.ones(channels), _bias(editor, node, channels), node
    while reader := editor.sole_reader(last.outputs[0], *_AFFINE):
        if (step := _step(editor, reader, channels, kernel.ndim)) is None:
            break
        scale, shift, last = scale * step[0], shift * step[0] + step[1], reader
    if last is node:
        return None
    kernel = kernel * scale.reshape(-1, *[1] * (kernel.ndim - 1 - axis))
    made = replace(_with(editor, node, node.inputs[0], kernel, shift), outputs=last.outputs[:1])
    return {node.name: [], last.name: [made]}


def _fold_before(editor: Editor, conv: Node, *, keeps_smoothing: bool) -> Changes:
    """Fold the scales and shifts before a Conv into it.

    A shift of the model's own input stays, since it may take away a large offset.
    """
    if not _takes_folding(editor, conv, "Conv"):
        return None
    model, kernel, groups = editor.model, editor.array(conv.inputs[1]), conv.attribute("group", 1)
    bias = _bias(editor, conv, len(kernel))
    channels, source, count = kernel.shape[1] * groups, conv.inputs[0], 0
    scale, shift = np.ones(channels), np.zeros(channels)
    while (maker := model.producers.get(source)) and maker.kind in _AFFINE:
        data = model.computed_inputs(maker)
        shape = model.value(data[0]).shape if len(data) == 1 else None
        step = _step(editor, maker, channels, kernel.ndim)
        alone = len(model.uses(source)) == 1 and source not in model.interface
        fits = shape is not None and len(shape) == kernel.ndim and shape[1] == channels
        if not (step and alone and fits and step[0].all()) or data[0] in model.graph.inputs:
            break
        if keeps_smoothing and np.ptp(np.abs(step[0])):
            require(count, "the scale before it may be there to even out its input for INT8")
            break
        scale, shift, source, count = scale * step[0], shift + scale * step[1], data[0], count + 1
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
    return [*steps.nodes, _with(editor, conv, source, kernel, bias)]
