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
from precfix.model.onnx_io.export import to_proto
from precfix.options.config import gather_options
from precfix.progress import silent
from precfix.search.budget import Budget
from precfix.workflow.repair import run_search
from precfix.workflow.session import open_session
from tests.kernels import as_on_engine
from tests.oracle import error_of, fp32_nodes, runner

SAMPLES, SEEDS, NEW_INPUTS = (1, 8, 64), 12, 500
# Tolerances lie between these multiples of the median error that FP16's rounding alone causes.
_TOLERANCES = (0.7, 5.0)
_LOOSE = 0.5
_EMULATED = {"backend": "emulator", "no_engine": True}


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
    cost: float  # over that of the cheapest rung that truly passes


def measure(kind: str, seed: int, count: int) -> Run:
    """Repair one model from `count` samples, and judge it without any of precfix's code."""
    rng = np.random.default_rng([seed, *kind.encode()])
    model = KINDS[kind](rng)
    original, pilot = model.proto(), model.samples(rng, 32)
    factor = rng.uniform(*np.log(_TOLERANCES))
    new, samples = model.samples(rng, NEW_INPUTS), model.samples(rng, count)
    _, scaled, _ = _repair(original, pilot, tolerance=_LOOSE, strategies="scale,constants")
    tolerance = float(f"{np.median(_Judge(original, pilot).errors(scaled)) * math.exp(factor):.2g}")
    result, repaired, tf32 = _repair(original, samples, tolerance=tolerance)
    judge = _Judge(original, new, tolerance)
    failed = judge.failed(repaired, tf32=tf32), judge.failed(scaled)
    shares = (round(share, 3) for share in _fp32_shares(repaired))
    cost = _cost_over_cheapest(original, samples, judge)
    verdict = result.verification.verdict
    return Run(kind, seed, count, tolerance, verdict, *failed, len(new), *shares, cost)


def _repair(
    model: onnx.ModelProto, samples: list[Sample], **options: object
) -> tuple[precfix.Result, onnx.ModelProto, bool]:
    """Return the result, its model, and whether its engine may use TF32."""
    with tempfile.TemporaryDirectory() as folder:
        places = {"output": Path(folder) / "out", "cache": folder}
        result = precfix.repair(model, samples, **_EMULATED, **places, **options)
        tf32 = any(layer.dtype == "tf32" for layer in result.plan.layers)
        return result, onnx.load(result.files[0]), tf32


class _Judge:
    def __init__(self, original: onnx.ModelProto, new: list[Sample], tolerance: float = 0) -> None:
        self._new, self._exact, self.tolerance = new, list(map(runner(original), new)), tolerance

    def errors(self, typed: onnx.ModelProto, *, tf32: bool = False) -> np.ndarray:
        rounded = map(runner(as_on_engine(typed, tf32=tf32)), self._new)
        return np.array(list(map(error_of, self._exact, rounded)))

    def failed(self, typed: onnx.ModelProto, *, tf32: bool = False) -> int:
        return int((self.errors(typed, tf32=tf32) > self.tolerance).sum())


def _cost_over_cheapest(model: onnx.ModelProto, samples: list[Sample], judge: _Judge) -> float:
    """The chosen plan's estimated time, over that of the fastest rung that truly passes."""
    with tempfile.TemporaryDirectory() as folder:
        given = _EMULATED | {"inputs": samples, "tolerance": judge.tolerance, "cache": folder}
        with open_session(model, gather_options("repair", None, given), silent) as session:
            session.begin_search()
            outcome = run_search(session, Budget(), session.platform, None)
            faster = (
                r.proposal for r in outcome.ladder.rungs if r.proposal.time < outcome.best.time
            )
            for proposal in faster:
                typed, tf32 = (
                    to_proto(proposal.candidate.model),
                    proposal.candidate.allows_tf32("strong"),
                )
                if judge.failed(typed, tf32=tf32) <= NEW_INPUTS / 100:
                    return round(outcome.best.time / proposal.time, 3)
    return 1.0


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
