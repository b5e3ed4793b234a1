"""Compute an FP32 Conv on FP16 operands, with its sum, bias and result in FP32.

That is as exact as TF32, and faster. The Conv becomes a ConvTranspose, whose kernel in TensorRT-RTX
adds up in FP32 and hands that sum, unrounded, to the Cast and the Add that are fused into it.
"""

from precfix.repairs.narrow.choice import can_be_narrow, joined_convs, splits_for_free
from precfix.repairs.narrow.network import with_narrow_products

__all__ = ["can_be_narrow", "joined_convs", "splits_for_free", "with_narrow_products"]
