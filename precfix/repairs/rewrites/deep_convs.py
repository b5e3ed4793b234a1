"""Write Convs with many terms per output as ConvTransposes, which TensorRT-RTX runs faster.

A Conv whose output is added to another tensor is left unchanged, since a ConvTranspose that is
fused with a shortcut's Add can have a race condition.
"""

import math

from precfix.model.graph.edit import Changes, Steps, require
from precfix.model.graph.model import Node
from precfix.repairs.rewrites.convs import as_transposed, mirrored
from precfix.repairs.rewrites.matching import Editor, for_each_node

_FEWEST_TERMS = 2048


@for_each_node
def transpose_deep_convs(editor: Editor, node: Node) -> Changes:
    model = editor.model
    if not (attributes := as_transposed(model, node)) or not editor.is_fp32(node):
        return None
    image, kernel, *bias = filter(None, node.inputs)
    _, channels, *kernel_size = model.weights[kernel].shape
    if (
        len(kernel_size) != 2
        or min(kernel_size) == 1
        or channels * math.prod(kernel_size) < _FEWEST_TERMS
    ):
        return None
    readers = {reader.kind for reader, _ in model.uses(node.outputs[0])}
    require(readers.isdisjoint(("Add", "Sum")), "its output is added to a shortcut")
    require(max(node.attribute("strides", [1])) == 1, "it has a stride")
    steps = Steps(editor, node)
    kernel = steps.constant("kernel", mirrored(model.weights[kernel]))
    return steps.end("ConvTranspose", image, kernel, *bias, **attributes)
