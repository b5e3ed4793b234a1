"""Replace a decomposed hard-swish, which rounds three times, by two nodes.

x * clip(x + 3, 0, 6) / 6 = x * HardSigmoid(x), with alpha = 1/6 and beta = 1/2
"""

import numpy as np

from precfix.model.graph.edit import Changes, Steps
from precfix.model.graph.model import Node
from precfix.repairs.rewrites.matching import Editor, either_way, for_each_node


@for_each_node
def fuse_hard_swish(editor: Editor, node: Node) -> Changes:
    if node.kind not in ("Mul", "Div") or not editor.is_fp32(node):
        return None
    if not (x := _match(editor, node)):
        return None
    steps = Steps(editor, node)
    return steps.end("Mul", x, steps.add("HardSigmoid", x, alpha=1 / 6, beta=0.5))


def _match(editor: Editor, node: Node) -> str | None:
    """Return x if the node ends a hard-swish of x.

    The division by 6 may precede or follow the Mul.
    """
    whole = _times_six(editor, node)
    product = editor.made_by(whole, "Mul") if whole else node if node.kind == "Mul" else None
    for x, gate in either_way(product):
        clipped = gate if whole else _times_six(editor, editor.made_by(gate, "Mul", "Div"))
        clip = editor.made_by(clipped, "Clip") if clipped else None
        if clip and _bounds(editor, clip) == [0, 6]:
            shifted = _with_scalar(editor, editor.made_by(clip.inputs[0], "Add"))
            if shifted == (x, 3):
                return x
    return None


def _with_scalar(editor: Editor, node: Node | None) -> tuple[str, float] | None:
    """Split a node into its tensor and its scalar.

    A constant of higher rank than the tensor does not count, since it would add axes.
    """
    found = editor.with_constant(node)
    if not found or found[1].size != 1 or found[1].ndim > (editor.rank(found[0]) or 0):
        return None
    return found[0], float(found[1].item())


def _times_six(editor: Editor, node: Node | None) -> str | None:
    """Return the tensor that the node divides by 6, if it does."""
    if not node or not (found := _with_scalar(editor, node)):
        return None
    divides = node.kind == "Div" and found == (node.inputs[0], 6)
    return found[0] if divides or (node.kind == "Mul" and found[1] == np.float32(1 / 6)) else None


def _bounds(editor: Editor, clip: Node) -> list[float | None]:
    given = [editor.model.scalar(name) for name in clip.inputs[1:]]
    return given or [clip.attribute("min"), clip.attribute("max")]
