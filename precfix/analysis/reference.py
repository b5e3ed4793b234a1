"""What the full-precision model does on the samples: its outputs, and its tensors' ranges."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from precfix.analysis.demands import Demands, find_demands
from precfix.analysis.exactness import exact_nodes
from precfix.analysis.floors import Floors, find_floors
from precfix.analysis.ranges import Ranges
from precfix.analysis.sentinels import Sentinels
from precfix.analysis.stress import at_gain, reaching
from precfix.checks.comparison import Comparison, Expected
from precfix.checks.criteria import Checks, examples_of
from precfix.graph.model import Model, Sample
from precfix.graph.structure import Structure
from precfix.graph.weights import Array
from precfix.samples.split import Split
from precfix.samples.store import SampleSet, Shelf


@dataclass(frozen=True)
class Observations:
    """A model's structure together with what the samples did to it.

    `probes` has some values of every numeric tensor, on the first `sample`. `flags` are the integer
    inputs that hold only 0 and 1. Where the samples say nothing of the inputs' range,
    `input_ranges` has each tensor's peak for the usual ones, from the narrowest on.
    """

    structure: Structure
    ranges: Ranges
    sentinels: Sentinels = field(default_factory=Sentinels)
    probes: Mapping[str, Array] = field(default_factory=dict)
    sample: Sample = field(default_factory=dict)
    flags: frozenset[str] = frozenset()
    input_ranges: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return self.structure.model

    @cached_property
    def demands(self) -> Demands:
        return find_demands(self.model, self.ranges, self.sentinels)

    def widened(self, headroom: float) -> Iterator["Observations"]:
        """Versions that allow for inputs beyond the samples, from the widest on."""
        levels, ranges = [], self.ranges
        for peaks in self.input_ranges.values():
            levels.append(ranges := reaching(ranges, peaks, headroom))
        if not levels and any(seen.growth > 1 for seen in ranges.values()):
            levels = [at_gain(ranges, share) for share in (0.5, 1.0)]
        return (replace(self, ranges=level) for level in reversed(levels))

    @cached_property
    def floors(self) -> Floors:
        return find_floors(self.model, self.ranges)

    @cached_property
    def exact(self) -> Mapping[str, str]:
        """The nodes that must stay in FP32 whatever the samples show, each with the reason."""
        return exact_nodes(self.structure, self.ranges, self.sentinels, self.flags)

    @cached_property
    def unreached(self) -> tuple[str, ...]:
        """Float nodes in bodies that no sample entered."""
        return tuple(
            node.name
            for node in self.model.nodes.values()
            if any(self.model.is_float(name) and name not in self.ranges for name in node.outputs)
        )


class Reference(Mapping[str, Mapping[str, Any]]):
    """The right outputs, by the sample's label. They are kept on disk, so memory stays flat."""

    def __init__(self, samples: SampleSet, split: Split, checks: Checks, folder: Path) -> None:
        self.samples, self.checks = samples, checks
        self.outputs, self.ties = Shelf(folder / "outputs"), Shelf(folder / "ties")
        self.units = {samples.labels[index]: unit for index, unit in split.counted.items()}
        self._indices = {label: index for index, label in enumerate(samples.labels)}

    def __getitem__(self, label: str) -> Mapping[str, Any]:
        return self.outputs.get(self._indices[label])

    def __iter__(self) -> Iterator[str]:
        return iter(self._indices)

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def examples(self) -> list[Mapping[str, Any]]:
        return examples_of(self)

    def under(self, checks: Checks) -> "Reference":
        other = copy.copy(self)
        other.checks = checks
        return other

    def comparison(self) -> Comparison:
        return self.checks.comparison(self.units)

    def always_empty(self) -> list[str]:
        """Outputs that hold no value on any sample, such as the boxes where nothing is detected."""
        empty = [*self.outputs.get(0)]
        for index in range(len(self.outputs)):
            outputs = self.outputs.get(index) if empty else {}
            empty = [name for name in empty if getattr(outputs[name], "size", 1) == 0]
        return empty

    def expected(self, index: int) -> Expected:
        return Expected(self.outputs.get(index), self.ties.get(index) if len(self.ties) else {})
