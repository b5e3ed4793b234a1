"""Compute a Conv as a ConvTranspose, whose FP16 kernels in TensorRT-RTX add up in FP32.

    conv(x, w) = conv_transpose(x, w mirrored, with its two channel axes swapped)

That holds for a stride of 1. For a larger stride, the input is first dealt into its phases, such as
its even and its odd rows, which become channels. That also speeds up a stem, whose three channels
fill the kernels badly.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from precfix.graph.model import Model, Node
from precfix.graph.weights import Array
from precfix.repairs.rewrites.matching import Editor, Steps

_MOST_PHASES = 4
_STEM_CHANNELS = 4
_FIRST_OPSET_WITH_PAD_INPUT = 11


@dataclass(frozen=True)
class _Axis:
    """How a kernel moves along one spatial axis. `size` is the input's, where it is fixed."""

    size: int | None
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def lead(self) -> int:
        """The zeros before the kernel that make its first tap read phase 0."""
        return -self.before % self.stride

    @property
    def phase_taps(self) -> int:
        return math.ceil((self.lead + self.taps) / self.stride)

    @property
    def phases(self) -> list[int]:
        """Those that some tap reads."""
        return sorted({(self.lead + tap) % self.stride for tap in range(self.taps)})

    @property
    def filling(self) -> int:
        """The zeros after the input that make its phases equally long."""
        return -(self.size or 0) % self.stride

    @property
    def crops(self) -> tuple[int, int]:
        """What the ConvTranspose yields beyond the Conv's result, at either end."""
        reach = self.dilation * (self.phase_taps - 1)
        first = reach - (self.before + self.lead) // self.stride
        if self.stride == 1 or self.size is None:
            return first, reach - self.after
        wanted = (self.size + self.before + self.after - self.taps) // self.stride + 1
        return first, (self.size + self.filling) // self.stride + reach - first - wanted

    @property
    def is_transposable(self) -> bool:
        dealt = self.stride == 1 or (self.size is not None and self.dilation == 1)
        return dealt and min(self.crops) >= 0


def transpose_convs(model: Model) -> Model:
    return _transpose(model, lambda channels, axes: channels > _STEM_CHANNELS)


def transpose_stems(model: Model) -> Model:
    def is_stem(channels: int, axes: Sequence[_Axis]) -> bool:
        phases = math.prod(len(axis.phases) for axis in axes)
        return channels <= _STEM_CHANNELS and phases == _MOST_PHASES

    return _transpose(model, is_stem)


def _transpose(model: Model, is_wanted: Callable[[int, Sequence[_Axis]], bool]) -> Model:
    """`is_wanted` is told the number of a Conv's input channels."""
    editor = Editor(model)

    def replacement(node: Node) -> list[Node] | None:
        axes = _axes(editor, node)
        if axes and is_wanted(model.weights[node.inputs[1]].shape[1], axes):
            return _transposed(Steps(editor, node), axes)
        return None

    return editor.finish(replacement)


def _axes(editor: Editor, node: Node) -> list[_Axis]:
    """Empty unless the node is a Conv that can be transposed."""
    model = editor.model
    if node.kind != "Conv" or node.inputs[1] not in model.weights or not editor.is_wide(node):
        return []
    kernel = model.weights[node.inputs[1]].shape[2:]
    plain = node.attribute("group", 1) == 1 and b"SAME" not in node.attribute("auto_pad", b"")
    if not plain or (rank := len(kernel)) > 2:
        return []
    shape = model.value(node.inputs[0]).shape or [None] * (rank + 2)
    sizes = [size if isinstance(size, int) else None for size in shape[2:]]
    strides, dilations = (node.attribute(key, [1] * rank) for key in ("strides", "dilations"))
    pads = node.attribute("pads", [0] * 2 * rank)
    axes = list(map(_Axis, sizes, kernel, strides, dilations, pads[:rank], pads[rank:]))
    most = _MOST_PHASES if model.opset >= _FIRST_OPSET_WITH_PAD_INPUT else 1
    return axes if math.prod(strides) <= most and all(a.is_transposable for a in axes) else []


def _transposed(steps: Steps, axes: Sequence[_Axis]) -> list[Node]:
    image, kernel, *bias = filter(None, steps.node.inputs)
    phases = list(itertools.product(*(axis.phases for axis in axes)))
    if any(axis.stride > 1 for axis in axes):
        image = _dealt_input(steps, image, axes, phases)
    dealt = _dealt_kernel(steps.editor.array(kernel), axes, phases)
    mirrored = np.flip(dealt, tuple(range(2, dealt.ndim))).swapaxes(0, 1)
    return steps.end(
        "ConvTranspose",
        image,
        steps.constant("kernel", np.ascontiguousarray(mirrored)),
        *bias,
        pads=[axis.crops[end] for end in (0, 1) for axis in axes],
        dilations=[axis.dilation for axis in axes],
    )


def _dealt_input(
    steps: Steps, image: str, axes: Sequence[_Axis], phases: Sequence[tuple[int, ...]]
) -> str:
    def whole(role: str, values: Sequence[int]) -> str:
        return steps.constant(role, np.array(values, np.int64))

    if any(fillings := [axis.filling for axis in axes]):
        image = steps.add("Pad", image, whole("pads", [0] * (len(axes) + 4) + fillings))
    bounds = (
        whole("ends", [(axis.size or 2**31 - 1) + axis.filling for axis in axes]),
        whole("axes", range(2, 2 + len(axes))),
        whole("steps", [axis.stride for axis in axes]),
    )
    parts = [steps.add("Slice", image, whole("starts", phase), *bounds) for phase in phases]
    return steps.add("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]


def _dealt_kernel(kernel: Array, axes: Sequence[_Axis], phases: Sequence[tuple[int, ...]]) -> Array:
    zeros = [(a.lead, a.phase_taps * a.stride - a.lead - a.taps) for a in axes]
    padded = np.pad(kernel, [(0, 0), (0, 0), *zeros])
    parts = []
    for phase in phases:
        taps = (slice(start, None, axis.stride) for start, axis in zip(phase, axes, strict=True))
        parts.append(padded[(slice(None), slice(None), *taps)])
    return np.concatenate(parts, axis=1)
