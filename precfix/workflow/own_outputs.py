"""Compute the outputs of the model as the user gave it, and check that they fit INT32 bindings."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import repeat
from typing import Any

from precfix.backends.build_config import int32_bindings
from precfix.calibration.run import Answers
from precfix.checks.reference import Reference
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.plugins import without_plugins
from precfix.model.legalize import with_definitions
from precfix.model.legalize.types import exceeds_int32
from precfix.model.runtime.session import CpuSession, RuntimeFailure
from precfix.samples.store import SampleSet
from precfix.targets.platforms import Platform

_AT_A_TIME = 8


def outputs_of(given: Model, samples: SampleSet) -> Answers:
    """Return a function that computes a sample's outputs with the model before legalization."""

    @cache
    def session() -> CpuSession:
        try:
            return CpuSession(without_plugins(given), lean=True)
        except RuntimeFailure:  # the runtime lags behind ONNX's newest operators
            return CpuSession(with_definitions(without_plugins(given)), lean=True)

    def answers(index: int, _legalized: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            return session().run(samples.get(index))
        except RuntimeFailure as error:
            raise InputError(
                f"ONNX Runtime cannot run the original model on sample {samples.labels[index]}, so "
                f"the rewritten model cannot be checked against it: {error}. Save your framework's "
                "outputs, and give them with --reference."
            ) from error

    return answers


def outputs_on_cpu(
    given: Model, samples: SampleSet, indices: Sequence[int]
) -> Iterator[Mapping[str, Any]]:
    """Run the given model on some samples. Two threads overlap reading with inference."""
    answers = outputs_of(given, samples)
    yield answers(indices[0], {})  # this creates the session that the threads share
    with ThreadPoolExecutor(2) as pool:
        for start in range(1, len(indices), _AT_A_TIME):
            yield from pool.map(answers, indices[start : start + _AT_A_TIME], repeat({}))


def check_int32(model: Model, platform: Platform, reference: Reference) -> None:
    """Refuse INT64 inputs and outputs that overflow on a release that binds them as INT32."""
    names = int32_bindings(model, platform)
    for index, label in enumerate(reference.samples.labels if names else ()):
        tensors = {**reference.samples.get(index), **reference.outputs.get(index)}
        if large := [name for name in names if exceeds_int32(tensors[name])]:
            raise InputError(
                f"{platform} computes int64 as int32, and '{large[0]}' does not fit in int32 on "
                f"sample {label}. Subtract an offset in your program, or use TensorRT 10.0."
            )
