"""Split a GEMM layer's long reduction into parts that run in parallel (split-K).

    x W = x1 W1 + x2 W2 + x3 W3 + x4 W4

A GEMM with a small output and a long reduction, such as the second of a transformer's feed-forward
pair at a small batch size, leaves most of a GPU idle. The parts become one batched MatMul, and
TensorRT sums them in the kernel of the normalization that follows.
"""

import math

import numpy as np

from precfix.model.graph.edit import Changes, NotApplicable, Steps, require
from precfix.model.graph.model import Node
from precfix.repairs.rewrites.matching import Editor, for_each_node

_PARTS = 4
_FEWEST_TERMS = 1024
_TERMS_A_COLUMN = 2
_MOST_RESULTS = 2**17


@for_each_node
def divide_sums(editor: Editor, node: Node) -> Changes:
    if not _is_by_matrix(editor, node):
        return None
    matrix = editor.model.weights[node.inputs[1]].shape
    terms, columns = matrix[::-1] if node.attribute("transB", 0) else matrix
    if terms < max(_FEWEST_TERMS, _TERMS_A_COLUMN * columns):
        return None
    if not (shape := editor.model.value(node.outputs[0]).static_shape):
        raise NotApplicable("its shape is not fixed")
    require(not terms % _PARTS, f"its reduction size is not a multiple of {_PARTS}")
    require(0 < math.prod(shape) <= _MOST_RESULTS, "its output is large enough to fill a GPU")
    return _divided(Steps(editor, node), shape)


def _is_by_matrix(editor: Editor, node: Node) -> bool:
    """Whether the node is a MatMul by a constant matrix, or a Gemm that only adds a bias to one."""
    if node.kind not in ("MatMul", "Gemm") or not editor.is_fp32(node):
        return False
    weight = editor.model.weights.get(node.inputs[1])
    unscaled = node.attribute("alpha", 1.0) == node.attribute("beta", 1.0) == 1
    plain = unscaled and not node.attribute("transA", 0)
    return plain and weight is not None and len(weight.shape) == 2


def _divided(steps: Steps, shape: tuple[int, ...]) -> list[Node]:
    source, weight, *bias = filter(None, steps.node.inputs)
    matrix = steps.editor.array(weight)
    matrix = matrix.T if steps.node.attribute("transB", 0) else matrix
    terms, columns = matrix.shape
    parts = steps.reshape(source, math.prod(shape) // columns, _PARTS, terms // _PARTS)
    parts = steps.add("Transpose", parts, perm=[1, 0, 2])
    kernel = np.ascontiguousarray(matrix).reshape(_PARTS, -1, columns)
    parts = steps.add("MatMul", parts, steps.constant("kernel", kernel))
    total = steps.along("ReduceSum", parts, 0, keepdims=0)
    total = steps.add("Add", total, *bias) if bias else total
    return steps.end("Reshape", total, steps.integers("shape", *shape))
