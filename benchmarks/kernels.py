"""Measure the error of each accumulating operator as an engine: python -m benchmarks.kernels

Inputs and weights are exact in FP16, and the bindings are FP16. So an operator that adds up in FP32
has only the error of rounding its result once, and any excess comes from inside its kernel.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnx.parser

from benchmarks.metrics import relative_l2
from benchmarks.registry import RESULTS
from precfix.backends.base import Candidate
from precfix.errors import CandidateError
from precfix.options.config import gather_options
from precfix.plan import Layer, Plan
from precfix.progress import silent
from precfix.targets.precision import Precision
from precfix.workflow.session import open_session

KERNEL_RESULTS = RESULTS / "kernels"


@dataclass(frozen=True)
class Kernel:
    """`body` computes y from x. `weights` has their shapes. The node `it` gets the `precision`."""

    body: str
    shape: tuple[int, ...]
    weights: dict[str, tuple[int, ...]] = field(default_factory=dict)
    mean: float = 0.0  # of the input
    precision: Precision = Precision.FP16

    def model(self) -> onnx.ModelProto:
        signature = f"(float{list(self.shape)} x) => (y) {{ {self.body} }}"
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature}')
        rng = np.random.default_rng(0)
        for name, shape in self.weights.items():
            values = _exact_in_fp16(rng.normal(size=shape) / 8)
            model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
        return onnx.shape_inference.infer_shapes(model)

    def sample(self) -> dict[str, np.ndarray]:
        return {"x": _exact_in_fp16(np.random.default_rng(1).normal(self.mean, 1, self.shape))}


def _exact_in_fp16(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float16).astype(np.float32)


def _conv(op: str, attributes: str, x: tuple[int, ...], w: tuple[int, ...]) -> Kernel:
    return Kernel(f"[it] y = {op}<{attributes}>(x, w)", x, {"w": w})


_MAPS, _ROWS = (8, 128, 56, 56), (16, 128, 1024)
_MATMUL = partial(Kernel, "[it] y = MatMul(x, w)", _ROWS, {"w": (1024, 512)})
_TWO = "k = Constant<value=float {2}>()"
KERNELS = {
    "Conv, 3 x 3": _conv("Conv", "pads=[1,1,1,1]", _MAPS, (128, 128, 3, 3)),
    "Conv, 1 x 1": _conv("Conv", "group=1", (8, 512, 28, 28), (256, 512, 1, 1)),
    "Conv, 14 x 14 patches": _conv("Conv", "strides=[14,14]", (1, 3, 224, 224), (384, 3, 14, 14)),
    "Conv, 3 channels": _conv("Conv", "strides=[2,2]", (8, 3, 224, 224), (32, 3, 3, 3)),
    "Conv, one axis": _conv("Conv", "strides=[2]", (1, 384, 3000), (384, 384, 3)),
    "Conv, depthwise 3 x 3": _conv("Conv", "group=128", _MAPS, (128, 1, 3, 3)),
    "Conv, depthwise 5 x 5": _conv("Conv", "group=128", _MAPS, (128, 1, 5, 5)),
    "ConvTranspose": _conv("ConvTranspose", "strides=[2,2]", _MAPS, (128, 64, 4, 4)),
    "MatMul": _MATMUL(),
    "MatMul with FP32 accumulation": _MATMUL(precision=Precision.FP16_FP32_SUM),
    "MatMul, one row": Kernel("[it] y = MatMul(x, w)", (1, 1024), {"w": (1024, 4096)}),
    "MatMul of two tensors": Kernel("t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t)", _ROWS),
    "Gemm": Kernel("y = Gemm<transB=1>(x, w)", (32, 1280), {"w": (1000, 1280)}),
    "AveragePool": Kernel("y = AveragePool<kernel_shape=[7,7], strides=[7,7]>(x)", _MAPS, mean=1),
    "GlobalAveragePool": Kernel("y = GlobalAveragePool(x)", _MAPS, mean=1),
    "ReduceMean over maps": Kernel("y = ReduceMean<axes=[2,3]>(x)", _MAPS, mean=1),
    "ReduceMean over rows": Kernel("y = ReduceMean<axes=[-1]>(x)", _ROWS, mean=1),
    "ReduceSum": Kernel("a = Constant<value=int64[1] {2}>()  y = ReduceSum(x, a)", _ROWS, mean=1),
    "ReduceL2": Kernel("y = ReduceL2<axes=[-1]>(x)", _ROWS),
    "LayerNormalization": Kernel("y = LayerNormalization(x, w)", _ROWS, {"w": (1024,)}, mean=1),
    "InstanceNormalization": Kernel(
        "y = InstanceNormalization(x, w, b)", _MAPS, {"w": (128,), "b": (128,)}, mean=1
    ),
    "RMS norm, decomposed": Kernel(
        f"{_TWO}  q = Pow(x, k)  m = ReduceMean<axes=[-1]>(q)  r = Sqrt(m)  y = Div(x, r)", _ROWS
    ),
    "Softmax": Kernel("y = Softmax(x)", _ROWS),
    "Attention, decomposed": Kernel(
        "s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, v)",
        (1, 6, 1500, 64),
        {"k": (1, 6, 64, 1500), "v": (1, 6, 1500, 64)},
    ),
}


def errors(kernel: Kernel, *, on_engine: bool, **options: Any) -> dict[str, Any]:
    """The kernel's relative L2 error, and that of rounding its exact result once."""
    given = gather_options(
        "repair", None, {"inputs": kernel.sample(), "io_dtype": "fp16"} | options
    )
    with open_session(kernel.model(), given, silent) as session:
        layers = () if kernel.precision is Precision.FP16 else (Layer("it", "", kernel.precision),)
        plan = Plan(io_dtype="fp16", layers=layers, platform=session.platform)
        backend = session.tensorrt(session.profile()) if on_engine else session.emulator
        exact = session.reference.outputs.get(0)["y"]
        try:
            (found,) = backend.outputs(Candidate(session.structure, plan), session.samples, [0])
        except CandidateError as error:
            return {"failure": str(error)}
        results = {"error": found["y"].astype(np.float32), "rounded_once": _exact_in_fp16(exact)}
        return {key: float(f"{relative_l2(exact, y):.3g}") for key, y in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the results' file, such as 8.5 or rtx")
    parser.add_argument("--host")
    parser.add_argument("--host-python")
    parser.add_argument("--jobs", type=int, default=1, help="builds at once")
    given = parser.parse_args()
    where = {key: vars(given)[key] for key in ("host", "host_python") if vars(given)[key]}
    with ThreadPoolExecutor(given.jobs) as pool:
        found = pool.map(partial(errors, on_engine=True, **where), KERNELS.values())
        results = dict(zip(KERNELS, found, strict=True))
    KERNEL_RESULTS.mkdir(exist_ok=True)
    (KERNEL_RESULTS / f"{given.name}.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
