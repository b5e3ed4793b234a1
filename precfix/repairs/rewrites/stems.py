"""Give the Conv with which a network halves an image four times the channels, and no stride.

Three channels fill a kernel badly. So the image is dealt into its four phases, by even and odd rows
and columns, which become channels, and the weights likewise. The product is then written as a
ConvTranspose, whose FP16 kernels in TensorRT-RTX add up in FP32:

    conv(x, w) = conv_transpose(x, w mirrored, with its two channel axes swapped)
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from precfix.graph.model import Model, Node
from precfix.graph.weights import Array
from precfix.repairs.rewrites.matching import Editor, Steps

_MOST_CHANNELS = 4
_PHASES = ((0, 0), (0, 1), (1, 0), (1, 1))
_FIRST_OPSET_WITH_PAD_INPUT = 11


@dataclass(frozen=True)
class _Axis:
    """One spatial axis of a Conv of stride 2, with its padding `before` and `after`."""

    size: int
    taps: int
    before: int
    after: int

    @property
    def zeros(self) -> tuple[int, int]:
        """Around the kernel, so that it begins on an even place and has an even length."""
        return self.before % 2, (self.before + self.taps) % 2

    @property
    def crops(self) -> tuple[int, int]:
        """What the ConvTranspose yields beyond the Conv's result, at either end."""
        reach = (self.taps + sum(self.zeros)) // 2 - 1
        first = reach - (self.before + 1) // 2
        wanted = (self.size + self.before + self.after - self.taps) // 2 + 1
        return first, (self.size + 1) // 2 + reach - first - wanted


def transpose_stems(model: Model) -> Model:
    editor = Editor(model)

    def replacement(node: Node) -> list[Node] | None:
        axes = _axes(editor, node)
        return _transposed(Steps(editor, node), axes) if axes else None

    return editor.finish(replacement) if model.opset >= _FIRST_OPSET_WITH_PAD_INPUT else model


def _axes(editor: Editor, node: Node) -> list[_Axis]:
    """Empty unless the node is a stem that can be transposed."""
    model = editor.model
    if node.kind != "Conv" or node.inputs[1] not in model.weights or not editor.is_wide(node):
        return []
    _, channels, *kernel = model.weights[node.inputs[1]].shape
    sizes = [
        size for size in (model.value(node.inputs[0]).shape or ())[2:] if isinstance(size, int)
    ]
    halves = node.attribute("strides") == [2, 2] and len(sizes) == 2 and min(kernel) > 1
    plain = node.attribute("group", 1) == max(node.attribute("dilations", [1])) == 1
    if not (halves and plain) or channels > _MOST_CHANNELS:
        return []
    pads = node.attribute("pads", [0] * 4)
    axes = list(map(_Axis, sizes, kernel, pads[:2], pads[2:]))
    known_pads = b"SAME" not in node.attribute("auto_pad", b"")
    return axes if known_pads and all(min(axis.crops) >= 0 for axis in axes) else []


def _transposed(steps: Steps, axes: Sequence[_Axis]) -> list[Node]:
    image, kernel, *bias = filter(None, steps.node.inputs)
    image = _dealt_image(steps, image, [axis.size for axis in axes])
    kernel = steps.constant("kernel", _dealt_kernel(steps.editor.array(kernel), axes))
    crops = [axis.crops[end] for end in (0, 1) for axis in axes]
    return steps.end("ConvTranspose", image, kernel, *bias, pads=crops)


def _dealt_image(steps: Steps, image: str, sizes: Sequence[int]) -> str:
    def whole(role: str, *values: int) -> str:
        return steps.constant(role, np.array(values, np.int64))

    if any(odd := [size % 2 for size in sizes]):
        image = steps.add("Pad", image, whole("pads", *[0] * 6, *odd))
    ends = whole("ends", *(size + size % 2 for size in sizes))
    bounds = ends, whole("axes", 2, 3), whole("steps", 2, 2)
    parts = [steps.add("Slice", image, whole("starts", *phase), *bounds) for phase in _PHASES]
    return steps.add("Concat", *parts, axis=1)


def _dealt_kernel(kernel: Array, axes: Sequence[_Axis]) -> Array:
    even = np.pad(kernel, [(0, 0), (0, 0), *(axis.zeros for axis in axes)])
    dealt = np.concatenate([even[:, :, row::2, column::2] for row, column in _PHASES], axis=1)
    return np.ascontiguousarray(dealt[:, :, ::-1, ::-1].swapaxes(0, 1))
