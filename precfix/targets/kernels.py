"""How a TensorRT's FP16 kernels err beyond rounding their results.

`python -m benchmarks.kernels` measures this, one operator at a time. Pools and reductions add up
in FP32 on every TensorRT that was measured.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from precfix.targets.platforms import RTX, Platform

# A tensor core adds so many products exactly, and then rounds its running sum.
TERMS_A_STEP = 16
SumKind = Literal["dense Conv", "depthwise Conv", "ConvTranspose", "MatMul"]


@dataclass(frozen=True)
class Kernels:
    """The worst that one release's builder may pick.

    Attributes:
        fp16_sums: The products whose running sum may be FP16.
        excess: For operators that round inside, their error over that of rounding the result.
        drops_casts: Whether Casts to FP32 around a matrix product are removed, outside attention.
            An FP32 addition after a product with constant weights then makes it add up in FP32.
    """

    fp16_sums: frozenset[SumKind]
    excess: Mapping[str, float]
    drops_casts: bool = False


_EVERY_SUM = frozenset[SumKind](("dense Conv", "depthwise Conv", "ConvTranspose", "MatMul"))
_WORST = Kernels(_EVERY_SUM, {"Softmax": 2.3, "LayerNormalization": 1.4})
_MEASURED = {
    "8.5": Kernels(_EVERY_SUM, {"Softmax": 1.4}),
    RTX: Kernels(frozenset(("dense Conv", "MatMul")), _WORST.excess, drops_casts=True),
}


def kernels_of(platform: Platform) -> Kernels:
    """A release that was not measured is taken to err as the worst of those that were."""
    return _MEASURED.get(str(platform.tensorrt), _WORST)
