"""Classifiers in INT8 on classic TensorRT: python -m benchmarks.int8 --host HOST [NAME...]

Beside precfix stand plain FP16, TensorRT's entropy calibration and ModelOpt's quantization. All get
the same samples. ModelOpt needs no GPU: `python -m benchmarks.converters.quantize` runs it first.
"""

from benchmarks.classic import Bench, Record, Step, arguments, measure
from benchmarks.converters.quantize import quantized
from benchmarks.registry import FOR_INT8, INT8_RESULTS
from precfix.workflow.session import Session

_LOADER = """
import glob, numpy
def load_data():
    return (dict(numpy.load(path)) for path in sorted(glob.glob({!r})))
"""


def _contenders(bench: Bench, session: Session) -> tuple[dict[str, Step], Record]:
    plain, loader = bench.legal(session, bench.model.onnx), bench.model.folder / "loader.py"
    loader.write_text(_LOADER.format(str(bench.model.inputs / "*.npz")))
    both = "--fp16", "--int8"
    steps = {
        "fp16": bench.builder(session, plain, "--fp16"),
        "entropy": bench.builder(session, plain, *both, "--data-loader-script", loader),
        "modelopt": bench.builder(session, bench.legal(session, quantized(bench.model)), *both),
    }
    return steps, {}


def main() -> None:
    measure(arguments(__doc__, FOR_INT8), FOR_INT8, "int8", _contenders, INT8_RESULTS)


if __name__ == "__main__":
    main()
