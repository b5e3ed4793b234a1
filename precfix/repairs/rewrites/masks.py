"""Drop an attention mask that hides nothing, and compute other masks with Mul instead of Where.

    Where(keep, 0, m) = (1 - keep) * m        Where(hide, m, 0) = hide * m

For a Where, TensorRT-RTX first works out which blocks of the attention it may skip. That takes six
kernels, which cost more than they save on short sequences.
"""

import math

import numpy as np

from precfix.calibration.special_constants import SMALLEST_MASK
from precfix.model.graph.edit import Changes, Steps, require
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import FLOAT
from precfix.repairs.rewrites.matching import Editor, either_way, for_each_node

_LONGEST = 512


@for_each_node
def drop_empty_masks(editor: Editor, node: Node) -> Changes:
    if node.kind == "Add" and editor.sole_reader(node.outputs[0], "Softmax"):
        for scores, mask in either_way(node):
            if _changes_nothing(editor.model, mask, scores):
                return Steps(editor, node).end("Identity", scores)
    return None


def _changes_nothing(model: Model, mask: str, scores: str) -> bool:
    """Whether the mask is all zeros, and does not broadcast the scores either."""
    weight, shape = model.weights.get(mask), model.value(scores).shape
    if weight is None or shape is None or len(weight.shape) > len(shape):
        return False
    sizes = zip(weight.shape[::-1], shape[::-1], strict=False)
    return all(own in (1, size) for own, size in sizes) and not weight.array().any()


@for_each_node
def multiply_masks(editor: Editor, node: Node) -> Changes:
    model = editor.model
    if node.kind != "Where" or not editor.is_fp32(node):
        return None
    given = [model.scalar(name) for name in node.inputs[1:] if not editor.rank(name)]
    if len(given) != 2 or 0 not in given or not _is_added(model, node.outputs[0]):
        return None
    mask = given[1 - given.index(0)]
    if mask is None or not mask <= -SMALLEST_MASK:
        return None
    require(math.isfinite(mask), "the mask is infinite, and 0 times that would be NaN")
    sizes = [size for size in model.value(node.outputs[0]).shape or () if isinstance(size, int)]
    require(max(sizes, default=0) <= _LONGEST, f"it covers over {_LONGEST} tokens")
    steps = Steps(editor, node)
    hidden = steps.add("Cast", node.inputs[0], to=FLOAT)
    if given[0] == 0:
        hidden = steps.add("Sub", steps.constant("one", np.array(1, np.float32)), hidden)
    return steps.end("Mul", hidden, steps.constant("mask", np.array(mask, np.float32)))


def _is_added(model: Model, tensor: str) -> bool:
    return any(node.kind == "Add" for node, _ in model.uses(tensor))
