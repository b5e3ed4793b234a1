"""Run the full-precision model over the samples, and keep its outputs and ranges."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from precfix.calibration.ranges import RangeRecorder, Ranges, keep_subsamples
from precfix.calibration.special_constants import SpecialConstants
from precfix.calibration.statistics import Statistics
from precfix.calibration.stress import Peaks, with_growth, with_table_extremes
from precfix.calibration.ties import TieFinder
from precfix.checks.reference import Reference
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.plugins import without_plugins
from precfix.model.graph.weights import Array
from precfix.model.precision.structure import Structure
from precfix.model.runtime.memory import release_memory
from precfix.model.runtime.session import CpuSession, RuntimeFailure
from precfix.model.runtime.trace import Tracer
from precfix.progress import Progress, Step
from precfix.samples.store import SampleSet
from precfix.samples.synthetic import usual_ranges

# Returns the reference outputs, given a sample's index and the model's own outputs.
Answers = Callable[[int, Mapping[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Calibration:
    """The settings of a calibration run.

    The ranges are measured on the samples at `indices`. If there is a `seed`, synthetic inputs in
    common input ranges are run too.
    """

    samples: SampleSet
    indices: Sequence[int]
    headroom: float
    seed: int | None
    progress: Progress

    def observe(
        self,
        structure: Structure,
        specials: SpecialConstants,
        keep: Callable[[int, Mapping[str, Any]], None] | None = None,
        known: Ranges | None = None,
    ) -> Statistics:
        """Record every tensor's range. `keep`, if given, receives each sample's index and outputs.

        If all ranges are already `known`, one sample is enough to measure the accumulators.
        """
        model, samples, indices = structure.model, self.samples, self.indices
        tracer, first = Tracer(without_plugins(model)), samples.get(indices[0])
        recorder = RangeRecorder(model, specials, structure.target, known or {})
        is_new = not known or any(model.is_float(n) and n not in known for n in model.producers)
        subsamples, peaks = dict[str, Array](), Peaks(model, specials)
        for done, index in enumerate(indices if is_new else indices[:1]):
            self.progress(Step("Running the FP32 reference", done, len(indices)))
            observers = (
                (recorder,) if done else (recorder, partial(keep_subsamples, subsamples), peaks)
            )
            with _running(samples.labels[index]):
                results = tracer.run(samples.get(index), *observers)
            _refuse_nan(model, results, recorder.ranges, samples.labels[index], samples.random)
            if keep:
                keep(index, results)
        ranges: Ranges = recorder.ranges
        self.progress("Running stress inputs")
        if is_new:
            ranges = with_growth(tracer, ranges, peaks, first, self.headroom)
            ranges = with_table_extremes(model, specials, ranges, first)
        usual = {} if self.seed is None else usual_ranges(model, first, self.seed)
        reached = {label: found for label in usual if (found := peaks.on(tracer, usual[label]))}
        release_memory()
        flags = _flags(samples, indices)
        return Statistics(structure, ranges, specials, subsamples, first, flags, reached)

    def record(
        self,
        structure: Structure,
        specials: SpecialConstants,
        reference: Reference,
        saved: Answers | None = None,
    ) -> Statistics:
        """Record the ranges, and store the outputs of all samples in `reference`.

        `saved` outputs, one set for each sample, replace the model's own outputs as the reference.
        """
        samples, model = self.samples, without_plugins(structure.model)

        def keep(index: int, own: Mapping[str, Any]) -> None:
            reference.outputs.put(index, saved(index, own) if saved else own)

        stats, session = self.observe(structure, specials, keep), None
        for index in sorted(set(range(len(samples))).difference(self.indices)):
            with _running(samples.labels[index]):
                session = session or CpuSession(model)
                results = session.run(samples.get(index))
            if _output_with_nan(model, results):  # trace it, to report where the NaN starts
                replace(self, indices=[index]).observe(structure, specials)
            keep(index, results)
        finder = TieFinder(model, stats.ranges, stats.subsamples, reference.checks.tolerance)
        for index in range(len(samples)) if finder.needed else ():
            self.progress(Step("Looking for near-ties", index, len(samples)))
            reference.ties.put(index, finder.ties(samples.get(index), reference.outputs.get(index)))
        return stats


@contextmanager
def _running(label: str) -> Iterator[None]:
    try:
        yield
    except RuntimeFailure as error:
        raise InputError(
            f"ONNX Runtime cannot run the FP32 model on sample {label}: {error}. "
            "Check that the sample suits the model, and that the model runs in ONNX Runtime."
        ) from error


def _flags(samples: SampleSet, indices: Sequence[int]) -> frozenset[str]:
    """Return the integer inputs that contain only 0 and 1.

    Synthetic samples say nothing about an input's real values, so they give no flags.
    """
    first = samples.get(indices[0])
    found = {name for name, values in first.items() if _is_integer(values)}
    for index in indices if found and not samples.random else ():
        sample = samples.get(index)
        found = {name for name in found if np.isin(sample[name], (0, 1)).all()}
    return frozenset(() if samples.random else found)


def _is_integer(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "iu"


def _output_with_nan(model: Model, outputs: Mapping[str, Any]) -> str | None:
    """Return the name of the first output that contains NaN, if any."""
    floats = (name for name, values in outputs.items() if model.is_float(name) and values.size)
    return next((name for name in floats if math.isnan(np.max(outputs[name]))), None)


def _refuse_nan(
    model: Model, outputs: Mapping[str, Any], ranges: Ranges, sample: str, random: bool
) -> None:
    if name := _output_with_nan(model, outputs):
        first = next((tensor for tensor, stats in ranges.items() if stats.non_finite), name)
        node = model.producers.get(first)
        where = f"layer '{node.name}' ({node.op})" if node else f"the input '{first}'"
        remedy = (
            "Give real samples with --inputs, or a suitable --input-range."
            if random
            else "Check the sample and its preprocessing."
        )
        raise InputError(
            f"Output '{name}' contains NaN in FP32 on sample {sample}, so the cause is the model "
            f"or its inputs, not reduced precision. The first NaN or Inf appears at {where}. "
            f"{remedy}"
        )
