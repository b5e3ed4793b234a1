"""Rewrite a network's stem, its first Conv with stride 2, to have more channels and no stride.

Three input channels use a GPU kernel poorly. The padded image is therefore split into phases, by
even and odd rows and by four neighbouring columns, and the phases become channels. The weights are
split likewise. The Conv is then written as a ConvTranspose, which is faster and accumulates in
FP32.
"""

import itertools

import numpy as np

from precfix.model.graph.edit import Changes, Steps, require
from precfix.model.graph.model import Node
from precfix.model.graph.operators import FIRST_WITH_PAD_INPUT
from precfix.model.graph.weights import Weight
from precfix.repairs.rewrites.convs import is_plain, mirrored
from precfix.repairs.rewrites.matching import Editor, for_each_node

_STRIDE = 2
_ROWS, _COLUMNS = 2, 4
_MOST_CHANNELS = 4


@for_each_node
def transpose_stems(editor: Editor, node: Node) -> Changes:
    return _transposed(Steps(editor, node)) if is_stem(editor, node) else None


def is_stem(editor: Editor, node: Node) -> bool:
    """Whether the node is a Conv with stride 2 and few input channels.

    Raises `NotApplicable` for a stem that cannot be rewritten.
    """
    if node.kind != "Conv" or not (is_plain(editor.model, node) and editor.is_fp32(node)):
        return False
    _, channels, *kernel_size = editor.model.weights[node.inputs[1]].shape
    halves = node.attribute("strides") == [_STRIDE] * 2 and min(kernel_size) > 1
    if not halves or channels > _MOST_CHANNELS:
        return False
    require(max(node.attribute("dilations", [1])) == 1, "the Conv has dilation")
    require(editor.model.opset >= FIRST_WITH_PAD_INPUT, f"it needs opset {FIRST_WITH_PAD_INPUT}")
    return True


def _transposed(steps: Steps) -> list[Node]:
    image, kernel, *bias = filter(None, steps.node.inputs)
    height, width = steps.model.weights[kernel].shape[2:]
    top, left, bottom, right = steps.node.attribute("pads", [0] * 4)
    rows, columns = -height % _ROWS, -width % _COLUMNS  # of zeros, so that the kernel splits evenly
    pads = steps.integers("pads", 0, 0, top, left, 0, 0, bottom + rows, right + columns)
    image = steps.add("Pad", image, pads)
    values = np.pad(steps.editor.array(kernel), [(0, 0), (0, 0), (0, rows), (0, columns)])
    starts = list(itertools.product(range(_ROWS), range(_COLUMNS)))
    packed = np.concatenate([values[:, :, r::_ROWS, c::_COLUMNS] for r, c in starts], axis=1)
    dilations = [_ROWS // _STRIDE, _COLUMNS // _STRIDE]
    return steps.end(
        "ConvTranspose",
        steps.add("Concat", *(_part(steps, image, *start) for start in starts), axis=1),
        steps.constant("kernel", mirrored(Weight.of(packed))),
        *bias,
        dilations=dilations,
        pads=[
            (kernel_size - 1) * step
            for kernel_size, step in zip(packed.shape[2:], dilations, strict=True)
        ]
        * 2,
    )


def _part(steps: Steps, image: str, row: int, column: int) -> str:
    """Slice one phase from the image.

    An earlier start has an earlier end, so that all parts have one size.
    """
    rows, columns = (
        slice(row, row + 1 - _ROWS, _STRIDE),
        slice(column, column + 1 - _COLUMNS, _STRIDE),
    )
    return steps.sliced(image, {2: rows, 3: columns})
