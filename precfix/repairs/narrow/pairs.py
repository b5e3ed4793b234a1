"""Hold about 16 bits of a number in two FP16 values, which a split Conv reads as two terms.

With A the FP16 value of a, B that of (1 - k) b, and k = 1/32:

    a b ≈ A B + (A + (a - A) / k) (b - B)

The second term is small, so it matters little that its factors are rounded as well. A tensor's pair
has twice its channels: every A, and then every A + (a - A) / k.
"""

import numpy as np

from precfix.formats import FP16
from precfix.graph.edit import Steps
from precfix.graph.weights import Array, Weight
from precfix.repairs.products import head_of

_SHARE = np.float32(1 / 32)
_COARSENER = np.array(2.0**13, np.float32)


def halved(steps: Steps, tensor: str) -> str:
    return steps.add("Cast", tensor, to=FP16.onnx_type)


def pair_of(steps: Steps, tensor: str) -> str:
    """The head is A too, but TensorRT-RTX would write it out in FP32 before casting it."""
    second = _stretched(steps, head_of(steps, tensor, _COARSENER), tensor, np.array(1 / _SHARE))
    return steps.add("Concat", halved(steps, tensor), halved(steps, second), axis=1)


def pair_from_copies(steps: Steps, copies: str, shape: tuple[int, ...]) -> str:
    """The same from a tensor that has each channel twice, by steps that fuse into its Conv.

    `shape` is that of a bias for one copy.
    """
    gains = np.concatenate([np.full(shape, gain, np.float32) for gain in (0, 1 / _SHARE)])
    return halved(steps, _stretched(steps, head_of(steps, copies, _COARSENER), copies, gains))


def restored(steps: Steps, first: str, second: str) -> str:
    """The tensor again, from its pair's two parts in FP32."""
    return _stretched(steps, first, second, np.array(_SHARE))


def _stretched(steps: Steps, start: str, end: str, gain: Array) -> str:
    gap = steps.add("Sub", end, start)
    return steps.add("Add", start, steps.add("Mul", gap, steps.constant("gain", gain)))


def kernel_for_pair(kernel: Weight) -> Weight:
    """For a ConvTranspose, whose first axis is that of the terms."""

    def most(values: Array) -> Array:
        return (values * (1 - _SHARE)).astype(np.float16).astype(np.float32)

    rest = kernel.through(lambda values: values - most(values), "rest", kernel.shape)
    return Weight.stacked([kernel.through(most, "most", kernel.shape), rest])
