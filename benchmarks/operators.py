"""Put the ONNX project's operator test models through `precfix.repair`, and judge each result.

    python -m benchmarks.operators [--sample N] [--match TEXT] [--parser]

The judge shares no code with precfix. It runs the written file in ONNX Runtime with every FP16
tensor rounded, so its figures are emulated, and compares with the original model's outputs.
"""

from __future__ import annotations

import argparse
import functools
import math
import multiprocessing
import random
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import precfix
from tests.oracle import error_of, fp32_nodes, peak_in, run, tensorrt_refusal, with_rounding

TOLERANCE, ROOM = 1e-2, 65504 / 4
REQUIRED_SHARE = 0.98
_SECONDS_A_CASE = 120

PASSED, REFUSED, FAILED = "within tolerance", "refused, exit 2", "not within tolerance, exit 1"
SKIPPED = "not run by ONNX Runtime"
TRACEBACK, INVALID, WRONG = "traceback", "invalid file", "wrong exit 0"
NEEDLESS, UNPARSED = "needless FP32 node", "lost TensorRT's parser"
DEFECTS = (TRACEBACK, INVALID, WRONG, NEEDLESS, UNPARSED)


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    sample: dict[str, Any]


@dataclass(frozen=True)
class Judgement:
    """`fp32` has the operators that the file leaves in FP32, `parsed` what TensorRT made of it."""

    outcome: str
    detail: str = ""
    fp32: frozenset[str] = frozenset()
    parsed: bool = False


@functools.cache
def cases() -> list[Case]:
    """Every operator test with an FP32 input, by name."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = sorted(collect_testcases(None), key=lambda test: test.name)
    found = []
    for test in tests:
        inputs = test.model.graph.input
        if any(_holds_fp32(value.type) for value in inputs):
            values = map(_plain, test.data_sets[0][0])
            sample = dict(zip((value.name for value in inputs), values, strict=True))
            found.append(Case(test.name, test.model, sample))
    return found


def sample_of(count: int, seed: int = 0) -> list[Case]:
    return random.Random(seed).sample(cases(), count)


def _holds_fp32(proto: onnx.TypeProto) -> bool:
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return _holds_fp32(getattr(proto, kind).elem_type)
    return proto.tensor_type.elem_type == TensorProto.FLOAT


def _plain(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if value is None else np.asarray(value)


def judge(case: Case, parser: bool = False) -> Judgement:
    try:
        expected = run(case.model, case.sample)
    except Exception as error:
        return Judgement(SKIPPED, str(error)[:200])
    with tempfile.TemporaryDirectory() as folder:
        options = {"output": Path(folder, "out"), "cache": Path(folder, "cache")}
        try:
            result = precfix.repair(
                case.model, [case.sample], backend="emulator", no_engine=True, **options
            )
        except precfix.InputError as error:
            return Judgement(REFUSED, str(error))
        except Exception:
            return Judgement(TRACEBACK, traceback.format_exc(limit=-3))
        repaired = onnx.load(Path(folder, "out", "model.onnx"))
    try:
        _check_file(case.model, repaired)
        actual = run(with_rounding(repaired), case.sample)
    except Exception as error:
        return Judgement(INVALID, str(error)[:400])
    if not result.passed:
        return Judgement(FAILED, str(result.verification.accuracy.failure))
    if (error := error_of(expected, actual, shapes_only=_is_random(case.model))) > TOLERANCE:
        return Judgement(WRONG, f"error {error:.3g}")
    sampled = [layer for layer in result.plan.fp32_nodes if layer.reason != "exactness"]
    if sampled and _plain_fp16_suffices(case, expected):
        return Judgement(NEEDLESS, str(result.plan.fp32_nodes))
    parsed = parser and tensorrt_refusal(case.model) is None
    if parsed and (refusal := tensorrt_refusal(repaired)):
        return Judgement(UNPARSED, refusal)
    wide = fp32_nodes(repaired)
    unplanned = frozenset(node.op_type for node in wide if node.name not in result.plan.pinned)
    return Judgement(PASSED, fp32=unplanned, parsed=parsed)


def _check_file(original: onnx.ModelProto, repaired: onnx.ModelProto) -> None:
    onnx.checker.check_model(repaired, full_check=True)
    for side in ("input", "output"):
        before, after = (
            [(value.name, _kind(value.type)) for value in getattr(model.graph, side)]
            for model in (original, repaired)
        )
        if before != after:
            raise ValueError(f"the {side}s changed from {before} to {after}")


def _kind(proto: onnx.TypeProto) -> str:
    kind = proto.WhichOneof("value")
    if kind in ("sequence_type", "optional_type"):
        return f"{kind}({_kind(getattr(proto, kind).elem_type)})"
    return helper.tensor_dtype_to_string(proto.tensor_type.elem_type)


def _is_random(model: onnx.ModelProto) -> bool:
    return any(
        node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
        and all(attribute.name != "seed" for attribute in node.attribute)
        for node in model.graph.node
    )


def _plain_fp16_suffices(case: Case, expected: list[Any]) -> bool:
    try:
        actual = run(with_rounding(case.model, [TensorProto.FLOAT]), case.sample)
    except Exception:  # a rounded size or index stopped it
        return False
    # One sample calls for a wide margin, and an output of one value for the widest.
    close = error_of(expected, actual) <= TOLERANCE / 32
    varies = error_of(_variation(expected), _variation(actual)) <= TOLERANCE / 3
    return close and varies and peak_in(case.model, case.sample) <= ROOM


def _variation(outputs: list[Any]) -> list[Any]:
    """What is left of each float output without its mean along each axis."""
    floats = [x for x in outputs if isinstance(x, np.ndarray) and x.dtype.kind == "f" and x.size]
    with np.errstate(invalid="ignore"):
        return [x - x.mean(axis, keepdims=True) for x in floats for axis in range(x.ndim)]


def judge_apart(chosen: list[Case], parser: bool) -> Iterator[tuple[Case, Judgement]]:
    """Each case runs in a child process, so that a crash or a hang costs that case alone."""
    context = multiprocessing.get_context("fork")
    for case in chosen:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_send, args=(theirs, case, parser))
        child.start()
        theirs.close()
        try:
            found = ours.recv() if ours.poll(_SECONDS_A_CASE) else Judgement(TRACEBACK, "hung")
        except EOFError:
            found = Judgement(TRACEBACK, "crashed")
        child.kill()
        child.join()
        yield case, found


def _send(pipe: Any, case: Case, parser: bool) -> None:
    pipe.send(judge(case, parser))


def main() -> int:
    flags = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    flags.add_argument("--sample", type=int, help="judge a seeded sample of this many cases")
    flags.add_argument("--match", nargs="+", default=[""], help="only names that hold one of these")
    flags.add_argument("--parser", action="store_true", help="also ask TensorRT-RTX's parser")
    given = flags.parse_args()
    chosen = sample_of(given.sample) if given.sample else cases()
    chosen = [case for case in chosen if any(text in case.name for text in given.match)]
    judge(cases()[0], given.parser)  # so that no child imports anything
    counts, wide, parsed = Counter[str](), Counter[str](), 0
    for case, found in judge_apart(chosen, given.parser):
        counts[found.outcome] += 1
        wide.update(found.fp32)
        parsed += found.parsed
        if found.outcome not in (PASSED, SKIPPED):
            print(f"{case.name}: {found.outcome}: {found.detail}", flush=True)
    judged = counts.total() - counts[SKIPPED]
    print(f"\n{len(chosen)} cases take FP32; ONNX Runtime runs {judged}.")
    for outcome in (PASSED, REFUSED, FAILED, *DEFECTS):
        print(f"{counts[outcome]:6} {outcome}")
    if given.parser:
        print(f"TensorRT's parser takes both the original and the result of {parsed}.")
    print("Left in FP32 by rule:", ", ".join(f"{op} {n}" for op, n in sorted(wide.items())))
    enough = counts[PASSED] >= math.ceil(REQUIRED_SHARE * judged)
    return 0 if enough and not any(counts[defect] for defect in DEFECTS) else 1


if __name__ == "__main__":
    sys.exit(main())
