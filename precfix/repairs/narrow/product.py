"""One narrow Conv, or the sum of two, as one FP16 ConvTranspose."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from precfix.formats import FP16
from precfix.graph.convs import as_transposed, mirrored
from precfix.graph.edit import Steps
from precfix.graph.model import Node
from precfix.graph.weights import FLOAT, Array, Weight
from precfix.repairs.narrow.choice import is_strided
from precfix.repairs.narrow.pairs import kernel_for_pair


@dataclass(frozen=True)
class Product:
    """The kernel's axes are the terms, the results and then the taps."""

    operand: str
    kernel: Weight
    bias: Array | None
    attributes: Mapping[str, Any]

    @classmethod
    def of(cls, steps: Steps, conv: Node, operand: str, *, paired: bool) -> Product:
        """`operand` is the Conv's input in FP16, or the pair of that input."""
        model = steps.editor.model
        kernel = model.weights[conv.inputs[1]]
        kernel = mirrored(kernel) if conv.kind == "Conv" else kernel
        kernel = kernel_for_pair(kernel) if paired else kernel
        bias = next((model.weights[name].array() for name in conv.inputs[2:] if name), None)
        if is_strided(conv):
            operand = _taps_as_channels(steps, conv, operand, kernel.shape[2:])
            return cls(operand, _as_pointwise(kernel), bias, {})
        own = {name: conv.attribute(name) for name in conv.attributes}
        return cls(operand, kernel, bias, as_transposed(model, conv) or own)

    @property
    def bias_shape(self) -> tuple[int, ...]:
        return (self.kernel.shape[1], *(1 for _ in self.kernel.shape[2:]))

    def plus(self, steps: Steps, other: Product) -> Product:
        """Both must be pointwise."""
        biases = [bias for bias in (self.bias, other.bias) if bias is not None]
        operand = steps.add("Concat", self.operand, other.operand, axis=1)
        kernel = Weight.stacked([self.kernel, other.kernel])
        return Product(operand, kernel, np.sum(biases, 0) if biases else None, {})

    def twice(self) -> Product:
        """With a second copy of all the result's channels."""
        terms, results, *taps = self.kernel.shape
        kernel = self.kernel.through(
            lambda values: np.concatenate([values, values], 1), "twice", (terms, 2 * results, *taps)
        )
        bias = None if self.bias is None else np.tile(self.bias, 2)
        return replace(self, kernel=kernel, bias=bias)

    def in_fp16(self, steps: Steps) -> str:
        """The sum alone, with no bias."""
        kernel = steps.constant("kernel", self.kernel.cast(FP16.onnx_type))
        return steps.add("ConvTranspose", self.operand, kernel, **self.attributes)

    def with_bias(self, steps: Steps, tensor: str) -> str:
        if self.bias is None:
            return tensor
        bias = self.bias.reshape(-1, *self.bias_shape[1:])
        return steps.add("Add", tensor, steps.constant("bias", bias))

    def in_fp32(self, steps: Steps) -> str:
        return self.with_bias(steps, steps.add("Cast", self.in_fp16(steps), to=FLOAT))


def channel_parts(steps: Steps, tensor: str, count: int, channels: int) -> list[str]:
    starts = range(0, count * channels, channels)
    return [steps.cut(tensor, {1: slice(start, start + channels)}) for start in starts]


def _taps_as_channels(steps: Steps, conv: Node, tensor: str, taps: Sequence[int]) -> str:
    """What each tap of a strided Conv reads. A ConvTranspose has no stride of that kind."""
    rank = len(taps)
    if any(pads := conv.attribute("pads", [])):
        widths = steps.integers("pads", 0, 0, *pads[:rank], 0, 0, *pads[rank:])
        tensor = steps.add("Pad", tensor, widths)
    strides, dilations = conv.attribute("strides"), conv.attribute("dilations", [1] * rank)
    cuts = (
        [slice(tap * gap, (tap + 1 - count) * gap, stride) for tap in range(count)]
        for count, stride, gap in zip(taps, strides, dilations, strict=True)
    )
    parts = [steps.cut(tensor, dict(enumerate(cut, 2))) for cut in itertools.product(*cuts)]
    return steps.add("Concat", *parts, axis=1) if len(parts) > 1 else parts[0]


def _as_pointwise(kernel: Weight) -> Weight:
    """A mirrored kernel, for those channels."""
    terms, results, *taps = kernel.shape
    shape = (terms * math.prod(taps), results, *(1 for _ in taps))

    def dealt(values: Array) -> Array:
        return values.reshape(terms, results, -1)[..., ::-1].transpose(2, 0, 1).reshape(shape)

    return kernel.through(dealt, "pointwise", shape)
