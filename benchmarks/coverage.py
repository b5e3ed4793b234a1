"""How often a pass fails on new inputs, and at what cost in FP32: python -m benchmarks.coverage

Needs no GPU. Each model's tolerance lies near the error of rounding alone, where passes are narrow.
"""

import argparse
import json
import math
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path

import numpy as np
import onnx

import precfix
from benchmarks.registry import RESULTS
from benchmarks.small_models import KINDS, Sample
from tests.oracle import error_of, fp32_nodes, runner, with_rounding

SAMPLES, SEEDS, NEW_INPUTS = (1, 8, 64), 12, 500
# Tolerances lie between these multiples of the median error that FP16's digits alone cause.
_TOLERANCES = (0.7, 5.0)
_LOOSE = 0.5


@dataclass(frozen=True)
class Run:
    """The shares are those of the model's nodes, and of its multiply-adds, that are in FP32."""

    kind: str
    seed: int
    samples: int
    tolerance: float
    verdict: str
    failed: int
    failed_with_scales: int  # with scales alone, from 32 other samples
    tried: int
    fp32_nodes: float
    fp32_work: float


def measure(kind: str, seed: int, count: int) -> Run:
    """Repair one model from `count` samples, and judge it without any of precfix's code."""
    rng = np.random.default_rng([seed, *kind.encode()])
    model = KINDS[kind](rng)
    original, pilot, factor = (
        model.proto(),
        model.samples(rng, 32),
        rng.uniform(*np.log(_TOLERANCES)),
    )
    new, samples = model.samples(rng, NEW_INPUTS), model.samples(rng, count)
    _, scaled = _repair(original, pilot, tolerance=_LOOSE, strategies="scale,constants")
    tolerance = float(f"{np.median(_errors(original, scaled, pilot)) * math.exp(factor):.2g}")
    result, repaired = _repair(original, samples, tolerance=tolerance)
    failed = int((_errors(original, repaired, new) > tolerance).sum())
    scales = int((_errors(original, scaled, new) > tolerance).sum())
    verdict = result.verification.verdict
    shares = (round(share, 3) for share in _fp32_shares(repaired))
    return Run(kind, seed, count, tolerance, verdict, failed, scales, len(new), *shares)


def _repair(
    model: onnx.ModelProto, samples: list[Sample], **options: object
) -> tuple[precfix.Result, onnx.ModelProto]:
    with tempfile.TemporaryDirectory() as folder:
        places = {"output": Path(folder) / "out", "cache": folder}
        result = precfix.repair(
            model, samples, backend="emulator", no_engine=True, **places, **options
        )
        return result, onnx.load(result.files[0])


def _errors(original: onnx.ModelProto, repaired: onnx.ModelProto, new: list[Sample]) -> np.ndarray:
    exact, rounded = runner(original), runner(with_rounding(repaired))
    return np.array([error_of(exact(sample), rounded(sample)) for sample in new])


def _fp32_shares(model: onnx.ModelProto) -> tuple[float, float]:
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {weight.name: list(weight.dims) for weight in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]

    def multiply_adds(node: onnx.NodeProto) -> int:
        right = shapes[node.input[1]] if node.op_type in ("Conv", "MatMul") else [0, 0]
        terms = math.prod(right[1:]) if node.op_type == "Conv" else right[-2]
        return math.prod(shapes[node.output[0]]) * terms

    every = [node for node in graph.node if node.op_type != "Cast"]
    wide = [node for node in fp32_nodes(model) if node.op_type != "Cast"]
    return len(wide) / len(every), sum(map(multiply_adds, wide)) / sum(map(multiply_adds, every))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0, help="to try other models")
    parser.add_argument("--output", type=Path, default=RESULTS / "cpu" / "coverage.json")
    arguments = parser.parse_args()
    os.environ["PRECFIX_THREADS"] = "1"
    cases = product(KINDS, range(arguments.first_seed, arguments.first_seed + SEEDS), SAMPLES)
    with ProcessPoolExecutor() as pool:
        runs = list(pool.map(measure, *zip(*cases, strict=True)))
    lines = ",\n".join(json.dumps(asdict(run)) for run in runs)
    arguments.output.write_text(f"[\n{lines}\n]\n")
    print("python -m benchmarks.tables writes the results into the docs")


if __name__ == "__main__":
    main()
