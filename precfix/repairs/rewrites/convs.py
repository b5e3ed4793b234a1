"""Write a Conv as a ConvTranspose, whose FP16 kernels in TensorRT-RTX accumulate in FP32.

At stride 1, conv(x, w) = conv_transpose(x, w mirrored, with its two channel axes swapped).
"""

import numpy as np

from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array, Weight


def is_plain(model: Model, node: Node) -> bool:
    """Whether a Conv or ConvTranspose has one group, constant weights and explicit padding."""
    stated = b"SAME" not in node.attribute("auto_pad", b"")
    return model.has_constant_weights(node) and stated and node.attribute("group", 1) == 1


def as_transposed(model: Model, node: Node) -> dict[str, list[int]] | None:
    """Return the attributes of the equivalent ConvTranspose at stride 1, if there is one."""
    if node.kind != "Conv" or not is_plain(model, node):
        return None
    kernel_size = model.weights[node.inputs[1]].shape[2:]
    dilations = node.attribute("dilations", [1] * len(kernel_size))
    reaches = [(count - 1) * step for count, step in zip(kernel_size, dilations, strict=True)] * 2
    pads = node.attribute("pads", [0] * len(reaches))
    crops = [reach - pad for reach, pad in zip(reaches, pads, strict=True)]
    return {"pads": crops, "dilations": dilations} if min(crops) >= 0 else None


def mirrored(kernel: Weight) -> Weight:
    """Convert a Conv's weights to those of the equivalent ConvTranspose."""
    results, terms, *kernel_size = kernel.shape

    def mirror(values: Array) -> Array:
        return np.ascontiguousarray(np.flip(values, tuple(range(2, values.ndim))).swapaxes(0, 1))

    return kernel.through(mirror, "mirrored", (terms, results, *kernel_size))
