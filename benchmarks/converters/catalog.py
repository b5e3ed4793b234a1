"""The peers, and how each one is called. Their libraries are imported only to convert."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from numpy import ndarray
    from onnx import ModelProto

TOLERANCE = 1e-2


@dataclass(frozen=True)
class AutoCast:
    """NVIDIA ModelOpt AutoCast, which keeps nodes in FP32 where a tensor exceeds `data_max`.

    Attributes:
        data_max: None leaves AutoCast's default.
        per_node: Calibrate node by node. The ranges are the same; it is slower and needs far
            less memory than the default, which holds every tensor of every sample.
    """

    distribution: ClassVar[str] = "nvidia-modelopt"
    data_max: float | None = None
    per_node: bool = False

    def samples(self, folder: Path) -> list[Path]:
        return sorted(folder.glob("*.npz"))

    def convert(self, model: Path, folder: Path) -> ModelProto:
        from modelopt.onnx.autocast import convert_to_mixed_precision

        threshold = {} if self.data_max is None else {"data_max": self.data_max}
        return convert_to_mixed_precision(
            str(model),
            keep_io_types=True,
            calibration_data=str(folder),
            calibrate_per_node=self.per_node,
            **threshold,
        )


@dataclass(frozen=True)
class OnnxConverter:
    """onnxconverter-common, which bisects the node list while ONNX Runtime judges one sample."""

    distribution: ClassVar[str] = "onnxconverter-common"

    def samples(self, folder: Path) -> list[Path]:
        return sorted(folder.glob("*.npz"))[:1]

    def convert(self, model: Path, folder: Path) -> ModelProto:
        import numpy as np
        import onnx
        from onnxconverter_common.auto_mixed_precision import auto_convert_mixed_precision

        from benchmarks.metrics import relative_l2

        def validate(references: Sequence[ndarray], results: Sequence[ndarray]) -> bool:
            pairs = zip(references, results, strict=True)
            return all(relative_l2(reference, result) <= TOLERANCE for reference, result in pairs)

        (sample,) = self.samples(folder)
        return auto_convert_mixed_precision(
            onnx.load(model), dict(np.load(sample)), validate, keep_io_types=True
        )


Peer = AutoCast | OnnxConverter

PEERS: dict[str, Peer] = {
    "autocast": AutoCast(),
    "autocast-65504": AutoCast(data_max=65504),
    "autocast-16376": AutoCast(data_max=16376),
    "autocast-4096": AutoCast(data_max=4096),
    "onnxconverter": OnnxConverter(),
}
