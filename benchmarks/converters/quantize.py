"""Quantize with ModelOpt: python -m benchmarks.converters.quantize [NAME...]"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.export import export
from benchmarks.registry import FOR_INT8, Model, select


def quantized(model: Model) -> Path:
    """With ModelOpt's defaults, but FP32 scales: TensorRT 8.5 reads no others."""
    if not (path := model.folder / "modelopt.onnx").exists():
        from modelopt.onnx.quantization import quantize

        samples = [np.load(file) for file in sorted(model.inputs.glob("*.npz"))]
        quantize(
            str(model.onnx),
            calibration_data={k: np.concatenate([s[k] for s in samples]) for k in samples[0]},
            calibration_eps=["cpu"],
            high_precision_dtype="fp32",
            opset=model.opset,
            output_path=str(path),
        )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(FOR_INT8)}")
    for model in select(parser, parser.parse_args().names, FOR_INT8):
        export(model)
        print(quantized(model), flush=True)


if __name__ == "__main__":
    main()
