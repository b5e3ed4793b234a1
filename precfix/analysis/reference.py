"""Run the full-precision model once over the samples, and keep its outputs and ranges."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from precfix.analysis.checks import Checks
from precfix.analysis.demands import Demands, find_demands
from precfix.analysis.metrics import Expected
from precfix.analysis.ranges import RangeRecorder, Ranges, keep_probes
from precfix.analysis.sentinels import Sentinels
from precfix.analysis.ties import TieFinder
from precfix.analysis.trace import Tracer
from precfix.errors import InputError
from precfix.graph.model import Model
from precfix.graph.plugins import without_plugins
from precfix.graph.runtime import RuntimeFailure
from precfix.graph.structure import Structure
from precfix.graph.weights import Array
from precfix.progress import Progress
from precfix.samples.saved_outputs import SavedReference
from precfix.samples.store import SampleSet, Shelf


@dataclass(frozen=True)
class Observations:
    """A model's structure together with what the samples did to it.

    `probes` has some values of every numeric tensor, on the first sample.
    """

    structure: Structure
    ranges: Ranges
    sentinels: Sentinels = field(default_factory=Sentinels)
    probes: Mapping[str, Array] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return self.structure.model

    @cached_property
    def demands(self) -> Demands:
        return find_demands(self.model, self.ranges, self.sentinels)

    @cached_property
    def unreached(self) -> tuple[str, ...]:
        """Float nodes in bodies that no sample entered."""
        return tuple(
            node.name
            for node in self.model.nodes.values()
            if any(self.model.is_float(name) and name not in self.ranges for name in node.outputs)
        )


class Reference:
    """The right answer for each sample, kept on disk so that memory stays flat."""

    def __init__(self, samples: SampleSet, checks: Checks, folder: Path) -> None:
        self.samples, self.checks = samples, checks
        self.outputs, self.ties = Shelf(folder / "outputs"), Shelf(folder / "ties")

    def always_empty(self) -> list[str]:
        """Outputs that hold no value on any sample, such as the boxes where nothing is detected."""
        empty = [*self.outputs.get(0)]
        for index in range(len(self.outputs)):
            outputs = self.outputs.get(index) if empty else {}
            empty = [name for name in empty if getattr(outputs[name], "size", 1) == 0]
        return empty

    def expected(self, index: int) -> Expected:
        return Expected(self.outputs.get(index), self.ties.get(index) if len(self.ties) else {})


def observe(
    structure: Structure,
    sentinels: Sentinels,
    samples: SampleSet,
    progress: Progress,
    keep: Callable[[int, Mapping[str, Any]], None] | None = None,
    known: Ranges | None = None,
) -> Observations:
    """Stream every tensor's range. `keep`, if given, receives each sample's index and outputs.

    Where all ranges are `known`, one sample is enough to measure the sums inside the kernels.
    """
    model = structure.model
    tracer = Tracer(without_plugins(model))
    recorder = RangeRecorder(model, sentinels, structure.target, known or {})
    is_new = not known or any(model.is_float(n) and n not in known for n in model.producers)
    labels = samples.labels if is_new else samples.labels[:1]
    probes: dict[str, Array] = {}
    observers = recorder, partial(keep_probes, probes)
    for index, label in enumerate(labels):
        progress(f"Running the FP32 reference: sample {index + 1} of {len(labels)}")
        try:
            results = tracer.run(samples.get(index), *observers[: 1 if index else 2])
        except RuntimeFailure as error:
            raise InputError(
                f"ONNX Runtime cannot run the FP32 model on sample {label}: {error}. "
                "Check that the sample suits the model, and that the model runs in ONNX Runtime."
            ) from error
        _refuse_nan(model, results, recorder.ranges, label, samples.random)
        if keep:
            keep(index, results)
    return Observations(structure, recorder.ranges, sentinels, probes)


def record_reference(
    structure: Structure,
    sentinels: Sentinels,
    samples: SampleSet,
    checks: Checks,
    folder: Path,
    progress: Progress,
    saved: SavedReference | None = None,
) -> tuple[Reference, Observations]:
    """`saved` outputs, one for each sample, replace the model's own as the right answers."""
    reference = Reference(samples, checks, folder)

    def keep(index: int, own: Mapping[str, Any]) -> None:
        reference.outputs.append(saved.outputs(index, own) if saved else own)

    seen = observe(structure, sentinels, samples, progress, keep)
    finder = TieFinder(without_plugins(structure.model), seen.ranges, checks.tolerance)
    for index in range(len(samples)) if finder.needed else ():
        progress(f"Looking for near-ties: sample {index + 1} of {len(samples)}")
        reference.ties.append(finder.ties(samples.get(index), reference.outputs.get(index)))
    return reference, seen


def _refuse_nan(
    model: Model, outputs: Mapping[str, Any], ranges: Ranges, sample: str, random: bool
) -> None:
    for name, values in outputs.items():
        if model.is_float(name) and values.size and math.isnan(np.max(values)):
            first = next((tensor for tensor, seen in ranges.items() if seen.non_finite), name)
            node = model.producers.get(first)
            where = f"node '{node.name}' ({node.op})" if node else f"the input '{first}'"
            remedy = (
                "Give real samples with --inputs, or a suitable --input-range."
                if random
                else "Check the sample and its preprocessing."
            )
            raise InputError(
                f"Output '{name}' holds NaN in FP32 on sample {sample}, so the model or the "
                f"inputs are at fault, not the precision. Values stop being finite at {where}. "
                f"{remedy}"
            )
