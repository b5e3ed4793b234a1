"""Compute a ResNet's first Conv, Relu and MaxPool on blocks of 4 x 4 pixels, which become channels.

Each block gives the Conv's 2 x 2 results as four sets of channels, and the pooling is a Max over
shifted sets. No pixel is copied twice, as it is for `transpose-stems`, but the size must be fixed.
"""

import itertools

import numpy as np

from precfix.model.graph.edit import Changes, Steps, require
from precfix.model.graph.model import Node
from precfix.model.graph.weights import Array, Weight
from precfix.repairs.rewrites.convs import mirrored
from precfix.repairs.rewrites.matching import Editor, for_each_node
from precfix.repairs.rewrites.stems import is_stem

_BLOCK, _SETS = 4, 2
_POOLING = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]}


@for_each_node
def pool_stems(editor: Editor, pool: Node) -> Changes:
    if pool.kind != "MaxPool" or any(pool.outputs[1:]) or max(pool.attribute("dilations", [1])) > 1:
        return None
    relu = editor.made_by(pool.inputs[0], "Relu")
    conv = editor.made_by(relu.inputs[0], "Conv") if relu else None
    if not (relu and conv and is_stem(editor, conv)):
        return None
    alone = all(editor.sole_reader(node.outputs[0], "Relu", "MaxPool") for node in (conv, relu))
    require(alone, "other layers read the outputs of the Conv or the Relu")
    usual = all(pool.attribute(name) == value for name, value in _POOLING.items())
    require(usual, "it is not 3 x 3 with a stride of 2 and a padding of 1")
    tensors = conv.inputs[0], conv.outputs[0], pool.outputs[0]
    sizes = [(editor.model.value(name).shape or (None,) * 4)[2:] for name in tensors]
    exact = all(
        isinstance(last, int) and (first, middle) == (_BLOCK * last, _SETS * last)
        for first, middle, last in zip(*sizes, strict=True)
    )
    require(exact, f"the image's size is not a fixed multiple of {_BLOCK}")
    return _pooled(Steps(editor, pool), conv)


def _pooled(steps: Steps, conv: Node) -> list[Node]:
    """Write the pooled stem.

    The sets begin one block early. After the Relu, zeros there stand for the pool's padding.
    """
    image, kernel, *bias = filter(None, conv.inputs)
    values, after = _for_blocks(steps.editor.array(kernel), conv.attribute("pads", [0] * 4)[:2])
    before = [
        kernel_size - 1 - count for kernel_size, count in zip(values.shape[2:], after, strict=True)
    ]
    sets = steps.add(
        "ConvTranspose",
        steps.add("SpaceToDepth", image, blocksize=_BLOCK),
        steps.constant("kernel", mirrored(Weight.of(values))),
        *(steps.constant("bias", np.tile(steps.editor.array(name), _SETS**2)) for name in bias),
        pads=[*(count - 1 for count in after), *before],
    )
    rows = steps.add("Max", *_window(steps, steps.add("Relu", sets), 2, len(values) // _SETS))
    return steps.end("Max", *_window(steps, rows, 3, len(values) // _SETS**2))


def _window(steps: Steps, sets: str, axis: int, channels: int) -> list[str]:
    """Return the three tensors that a pooling window covers along one axis.

    They are the second result of the previous block, and both results of the block itself. The mask
    is applied after the Slice, because it gives NaN in a batch if it is fused into the Conv.
    """
    size = (steps.model.value(steps.node.outputs[0]).shape or ())[axis]
    assert isinstance(size, int)
    inside = (np.arange(size) > 0).astype(np.float32).reshape(-1, *[1] * (3 - axis))
    first, second = slice(channels), slice(channels, None)
    before = steps.sliced(sets, {1: second, axis: slice(-1)})
    own = (steps.sliced(sets, {1: part, axis: slice(1, None)}) for part in (first, second))
    return [steps.add("Mul", before, steps.constant("inside", inside)), *own]


def _for_blocks(kernel: Array, pads: list[int]) -> tuple[Array, list[int]]:
    """Return the weights of a Conv over blocks, and how many blocks it reaches beyond its own."""
    results, channels, *kernel_size = kernel.shape
    after = [
        max((count + 1 - pad) // _BLOCK, 1) for count, pad in zip(kernel_size, pads, strict=True)
    ]
    rows, columns = (-(-pad // _BLOCK) + 1 + count for pad, count in zip(pads, after, strict=True))
    padded = np.zeros(
        (_SETS, _SETS, results, channels, _BLOCK * rows, _BLOCK * columns), np.float32
    )
    for row, column in itertools.product(range(_SETS), repeat=2):
        top, left = -pads[0] % _BLOCK + 2 * row, -pads[1] % _BLOCK + 2 * column
        padded[row, column, ..., top : top + kernel_size[0], left : left + kernel_size[1]] = kernel
    blocks = padded.reshape(-1, channels, rows, _BLOCK, columns, _BLOCK).transpose(0, 3, 5, 1, 2, 4)
    return blocks.reshape(len(blocks), -1, rows, columns), after
