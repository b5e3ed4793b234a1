"""The error that TensorRT's FP16 kernels add beyond rounding their results, by release.

`python -m benchmarks.kernels` measures this, one operator at a time. Pools and reductions
accumulate in FP32 on every release that was measured.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from precfix.targets.platforms import RTX, Platform

# A tensor core adds this many terms exactly, and then rounds its accumulator.
TERMS_A_STEP = 16
SumKind = Literal["dense Conv", "depthwise Conv", "ConvTranspose", "MatMul"]


@dataclass(frozen=True)
class Kernels:
    """The least accurate kernels that one release's builder may pick.

    Attributes:
        fp16_sums: The kinds of Conv and GEMM layer that may accumulate in FP16.
        excess: For operators that round intermediate values, the ratio of their error to the
            error of rounding only the result.
        drops_casts: Whether the builder removes Casts to FP32 around a Conv or GEMM layer, as
            `model/precision/rtx_builder.py` describes.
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
    """Return a release's kernels. If it was not measured, assume the worst measured errors."""
    return _MEASURED.get(str(platform.tensorrt), _WORST)
