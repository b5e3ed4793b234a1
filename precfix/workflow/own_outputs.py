"""The outputs of a model as its user gave it, and what a release must hold to reproduce them."""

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
    """Answer each sample with the given model's outputs, in place of its legalized form's."""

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
                f"ONNX Runtime cannot run the model as it is given on sample "
                f"{samples.labels[index]}, so nothing shows that its rewritten form is right: "
                f"{error}. Save your framework's outputs, and give them with --reference."
            ) from error

    return answers


def outputs_on_cpu(
    given: Model, samples: SampleSet, indices: Sequence[int]
) -> Iterator[Mapping[str, Any]]:
    """Run the given model on some samples, with the next one being read meanwhile."""
    answers = outputs_of(given, samples)
    yield answers(indices[0], {})  # which makes the session that the threads share
    with ThreadPoolExecutor(2) as pool:
        for start in range(1, len(indices), _AT_A_TIME):
            yield from pool.map(answers, indices[start : start + _AT_A_TIME], repeat({}))


def check_int32(model: Model, platform: Platform, reference: Reference) -> None:
    """Refuse inputs and outputs that do not fit the INT32 bindings which a release gives INT64."""
    names = int32_bindings(model, platform)
    for index, label in enumerate(reference.samples.labels if names else ()):
        tensors = {**reference.samples.get(index), **reference.outputs.get(index)}
        if large := [name for name in names if exceeds_int32(tensors[name])]:
            raise InputError(
                f"{platform} computes int64 as int32, which cannot hold '{large[0]}' on sample "
                f"{label}. Subtract an offset in your program, or use TensorRT 10.0."
            )
