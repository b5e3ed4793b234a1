"""The precisions that a plan can give a layer."""

from enum import Enum


class Precision(str, Enum):
    """The precision of a layer's tensors and accumulator. The values are used in plan files.

    The members are ordered from the fastest to the most accurate.
    """

    INT8 = "int8"
    BF16 = "bf16"
    FP16 = "fp16"
    # FP16 tensors around a GEMM layer that accumulates in FP32.
    FP16_FP32_SUM = "fp16-fp32-sum"
    # FP32 tensors and accumulators. Conv and GEMM operands and other constants have FP16's 11 bits.
    TF32 = "tf32"
    FP32 = "fp32"

    def __str__(self) -> str:
        return str(self.value)

    @property
    def label(self) -> str:
        return "FP16 with FP32 accumulation" if self is Precision.FP16_FP32_SUM else self.name

    @property
    def rank(self) -> int:
        """The position among the members. A higher rank is more accurate."""
        return _RANKS[self]

    @property
    def stores_fp32(self) -> bool:
        return self.rank >= Precision.TF32.rank


_RANKS = {precision: rank for rank, precision in enumerate(Precision)}
