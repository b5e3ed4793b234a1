"""Write the Convs with the longest sums as ConvTransposes, which TensorRT-RTX runs faster.

One whose result is added to another tensor stays, since a ConvTranspose that is fused with a
shortcut's Add can race.
"""

import math

from precfix.graph.edit import Steps
from precfix.graph.model import Model, Node
from precfix.rewrites.convs import as_transposed, mirrored
from precfix.rewrites.matching import Editor

_FEWEST_TERMS = 2048


def transpose_deep_convs(model: Model) -> Model:
    editor = Editor(model)

    def replacement(node: Node) -> list[Node] | None:
        if not ((attributes := as_transposed(model, node)) and _gains(editor, node)):
            return None
        steps, (image, kernel, *bias) = Steps(editor, node), filter(None, node.inputs)
        kernel = steps.constant("kernel", mirrored(model.weights[kernel]))
        return steps.end("ConvTranspose", image, kernel, *bias, **attributes)

    return editor.finish(replacement)


def _gains(editor: Editor, node: Node) -> bool:
    _, channels, *taps = editor.model.weights[node.inputs[1]].shape
    deep = len(taps) == 2 and min(taps) > 1 and channels * math.prod(taps) >= _FEWEST_TERMS
    added = any(reader.kind in ("Add", "Sum") for reader, _ in editor.model.uses(node.outputs[0]))
    return deep and max(node.attribute("strides", [1])) == 1 and not added and editor.is_wide(node)
