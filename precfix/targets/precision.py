"""The precisions that a plan can give a layer."""

from enum import Enum


class Precision(str, Enum):
    """How a layer stores its tensors and adds up its sums. The values are the plan file's words.

    The members run from the fastest to the most accurate.
    """

    INT8 = "int8"
    BF16 = "bf16"
    FP16 = "fp16"
    # FP16 tensors around a matrix product that accumulates in FP32.
    FP16_FP32_SUM = "fp16-fp32-sum"
    # FP32 tensors and sums, with FP16's 11 bits in a product's operands, or in other constants.
    TF32 = "tf32"
    FP32 = "fp32"

    def __str__(self) -> str:
        return str(self.value)

    @property
    def label(self) -> str:
        return "FP16 with FP32 sums" if self is Precision.FP16_FP32_SUM else self.name

    @property
    def rank(self) -> int:
        """Its place among the members, by which precisions are compared."""
        return _RANKS[self]

    @property
    def stores_fp32(self) -> bool:
        return self.rank >= Precision.TF32.rank


_RANKS = {precision: rank for rank, precision in enumerate(Precision)}
