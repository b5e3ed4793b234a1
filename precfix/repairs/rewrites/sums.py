"""Cut a product's long sum into parts that run side by side.

    x W = x1 W1 + x2 W2 + x3 W3 + x4 W4

A product with few results and many terms, such as the second of a transformer's feed-forward pair
at a small batch, leaves most of a GPU idle. The parts become one batched MatMul, and TensorRT adds
them up in the kernel of the norm that follows.
"""

import math

import numpy as np

from precfix.graph.model import Model, Node
from precfix.graph.weights import Array
from precfix.repairs.rewrites.matching import Editor, Steps

_PARTS = 4
_FEWEST_TERMS = 1024
_TERMS_A_COLUMN = 2
_MOST_RESULTS = 2**17
_FIRST_OPSET_WITH_AXES_INPUT = 13


def divide_sums(model: Model) -> Model:
    editor = Editor(model)

    def replacement(node: Node) -> list[Node] | None:
        matrix = _matrix(editor, node)
        shape = model.value(node.outputs[0]).static_shape
        if matrix is None or not shape or not 0 < math.prod(shape) <= _MOST_RESULTS:
            return None
        terms, columns = matrix.shape
        if terms % _PARTS or terms < max(_FEWEST_TERMS, _TERMS_A_COLUMN * columns):
            return None
        return _divided(Steps(editor, node), matrix, shape)

    return editor.finish(replacement)


def _matrix(editor: Editor, node: Node) -> Array | None:
    """The constant that a MatMul, or a Gemm which is one but for its bias, multiplies by."""
    if node.kind not in ("MatMul", "Gemm") or not editor.is_wide(node):
        return None
    weight = editor.model.weights.get(node.inputs[1])
    unscaled = node.attribute("alpha", 1.0) == node.attribute("beta", 1.0) == 1
    if weight is None or len(weight.shape) != 2 or not unscaled or node.attribute("transA", 0):
        return None
    return weight.array().T if node.attribute("transB", 0) else weight.array()


def _divided(steps: Steps, matrix: Array, shape: tuple[int, ...]) -> list[Node]:
    (source, _, *bias), (terms, columns) = filter(None, steps.node.inputs), matrix.shape
    parts = steps.reshape(source, math.prod(shape) // columns, _PARTS, terms // _PARTS)
    parts = steps.add("Transpose", parts, perm=[1, 0, 2])
    kernel = np.ascontiguousarray(matrix).reshape(_PARTS, -1, columns)
    parts = steps.add("MatMul", parts, steps.constant("kernel", kernel))
    if steps.editor.model.opset >= _FIRST_OPSET_WITH_AXES_INPUT:
        total = steps.add("ReduceSum", parts, steps.integers("axes", 0), keepdims=0)
    else:
        total = steps.add("ReduceSum", parts, axes=[0], keepdims=0)
    total = steps.add("Add", total, *bias) if bias else total
    return steps.end("Reshape", total, steps.integers("shape", *shape))
