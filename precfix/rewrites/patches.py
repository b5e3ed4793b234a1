"""Compute a Conv over patches that do not overlap as a MatMul.

    conv(x, w) = patches(x) @ w, where each row of patches(x) is one patch

That is how vision transformers begin. With three channels and a large kernel, the Conv is slow,
and TensorRT-RTX adds its hundreds of terms up in FP16.
"""

import math

from precfix.graph.edit import Steps
from precfix.graph.model import Model, Node
from precfix.rewrites.matching import Editor

_SMALLEST_PATCH = 16


def multiply_patches(model: Model) -> Model:
    editor = Editor(model)

    def replacement(node: Node) -> list[Node] | None:
        return _as_product(Steps(editor, node)) if _takes_patches(editor, node) else None

    return editor.finish(replacement)


def _takes_patches(editor: Editor, node: Node) -> bool:
    model = editor.model
    if node.kind != "Conv" or not editor.is_wide(node):
        return False
    if not all(name in model.weights for name in node.inputs[1:] if name):
        return False
    patch, image = model.weights[node.inputs[1]].shape[2:], model.value(node.inputs[0]).shape
    plain = node.attribute("group", 1) == 1 and max(node.attribute("dilations", [1])) == 1
    return (
        plain
        and not any(node.attribute("pads", []))
        and len(patch) == 2
        and math.prod(patch) >= _SMALLEST_PATCH
        and tuple(node.attribute("strides", ())) == patch
        and image is not None
        and all(isinstance(a, int) and a % b == 0 for a, b in zip(image[2:], patch, strict=True))
    )


def _as_product(steps: Steps) -> list[Node]:
    model, (image, kernel, *bias) = steps.editor.model, filter(None, steps.node.inputs)
    width, channels, high, wide = model.weights[kernel].shape
    size = [int(size or 0) for size in (model.value(image).shape or ())[2:]]
    rows, columns = size[0] // high, size[1] // wide
    cut = steps.reshape(image, 0, channels, rows, high, columns, wide)
    cut = steps.add("Transpose", cut, perm=[0, 2, 4, 1, 3, 5])
    patches = steps.reshape(cut, 0, rows * columns, channels * high * wide)
    matrix = steps.constant("kernel", model.weights[kernel].array().reshape(width, -1).T.copy())
    tokens = steps.add("MatMul", patches, matrix)
    tokens = steps.add("Add", tokens, *bias) if bias else tokens
    return steps.end("Transpose", steps.reshape(tokens, 0, rows, columns, width), perm=[0, 3, 1, 2])
