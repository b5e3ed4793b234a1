"""Compute a Conv over patches that do not overlap as a MatMul.

    conv(x, w) = patches(x) @ w, where each row of patches(x) is one patch

That is how vision transformers begin. With three channels and a large kernel, the Conv is slow,
and TensorRT-RTX accumulates its hundreds of terms in FP16.
"""

import math

from precfix.model.graph.edit import Changes, Steps, require
from precfix.model.graph.model import Node
from precfix.repairs.rewrites.matching import Editor, for_each_node

_SMALLEST_PATCH = 16


@for_each_node
def multiply_patches(editor: Editor, node: Node) -> Changes:
    if node.kind != "Conv" or not (
        editor.is_fp32(node) and editor.model.has_constant_weights(node)
    ):
        return None
    patch = editor.model.weights[node.inputs[1]].shape[2:]
    if len(patch) != 2 or tuple(node.attribute("strides", ())) != patch:
        return None
    require(math.prod(patch) >= _SMALLEST_PATCH, "its patches are too small for a speed-up")
    require(not any(node.attribute("pads", [])), "it pads the image")
    plain = node.attribute("group", 1) == max(node.attribute("dilations", [1])) == 1
    require(plain, "it has groups or dilation")
    image = (editor.model.value(node.inputs[0]).shape or (None,) * 4)[2:]
    tiled = all(isinstance(a, int) and a % b == 0 for a, b in zip(image, patch, strict=True))
    require(tiled, "the image's size is not a fixed multiple of the patch's")
    return _as_matmul(Steps(editor, node))


def _as_matmul(steps: Steps) -> list[Node]:
    model, (image, kernel, *bias) = steps.model, filter(None, steps.node.inputs)
    width, channels, patch_height, patch_width = model.weights[kernel].shape
    size = [int(size or 0) for size in (model.value(image).shape or ())[2:]]
    rows, columns = size[0] // patch_height, size[1] // patch_width
    cut = steps.reshape(image, 0, channels, rows, patch_height, columns, patch_width)
    cut = steps.add("Transpose", cut, perm=[0, 2, 4, 1, 3, 5])
    patches = steps.reshape(cut, 0, rows * columns, channels * patch_height * patch_width)
    matrix = steps.constant("kernel", model.weights[kernel].array().reshape(width, -1).T.copy())
    tokens = steps.add("MatMul", patches, matrix)
    tokens = steps.add("Add", tokens, *bias) if bias else tokens
    return steps.end("Transpose", steps.reshape(tokens, 0, rows, columns, width), perm=[0, 3, 1, 2])
