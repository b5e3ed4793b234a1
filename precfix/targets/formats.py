"""The floating-point formats that a plan can ask for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str
    onnx_type: int
    largest: float
    smallest_normal: float
    smallest: float
    whole_numbers: float  # every integer up to this magnitude is exact

    @property
    def label(self) -> str:
        return self.name.upper()


FP32 = Format("fp32", 1, 3.4028234663852886e38, 2.0**-126, 2.0**-149, 2.0**24)
FP16 = Format("fp16", 10, 65504.0, 2.0**-14, 2.0**-24, 2.0**11)
BF16 = Format("bf16", 16, 3.3895313892515355e38, 2.0**-126, 2.0**-133, 2.0**8)

# The format that each target computes in. "fp32" is for baselines and equivalence checks.
TARGET_FORMATS = {"bf16": BF16, "fp32": FP32} | dict.fromkeys(
    ("fp16", "int8", "dla", "dla-int8"), FP16
)
DLA_TARGETS = {"dla": "fp16", "dla-int8": "int8"}  # each with its GPU equivalent
INT8_TARGETS = ("int8", "dla-int8")
INT8_STEPS = 127  # on either side of 0

FP32_LABEL = "FP32"  # the label of the baseline, which is FP32 as trtexec builds it
WITHOUT_INT8 = "repaired FP16"  # the label of an INT8 plan that has no INT8 layer


def plain_label(target: str) -> str:
    """Return the label of a plain conversion, with no repair and no quantization."""
    return f"plain {target.replace('-int8', '').replace('int8', 'fp16').upper()}"


def gpu_label(target: str) -> str:
    """Return the label of a DLA plan that is built entirely for the GPU."""
    return f"GPU {DLA_TARGETS.get(target, target).upper()}"
