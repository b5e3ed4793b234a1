"""The results of calibration for one model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from precfix.calibration.exactness import exact_nodes
from precfix.calibration.floors import Floors, find_floors
from precfix.calibration.ranges import Ranges
from precfix.calibration.requirements import Requirements, find_requirements
from precfix.calibration.special_constants import SpecialConstants
from precfix.calibration.stress import at_gain, reaching
from precfix.model.graph.model import Model, Sample
from precfix.model.graph.weights import Array
from precfix.model.precision.structure import Structure


@dataclass(frozen=True)
class Statistics:
    """A model's structure, together with the statistics of its tensors on the samples.

    `subsamples` has some values of every numeric tensor on the first `sample`. `flags` are the
    integer inputs that contain only 0 and 1. If the samples do not show the real input range,
    `input_ranges` has each tensor's peak for the common input ranges, the narrowest first.
    """

    structure: Structure
    ranges: Ranges
    specials: SpecialConstants = field(default_factory=SpecialConstants)
    subsamples: Mapping[str, Array] = field(default_factory=dict)
    sample: Sample = field(default_factory=dict)
    flags: frozenset[str] = frozenset()
    input_ranges: Mapping[str, Mapping[str, float]] = field(default_factory=dict)

    @property
    def model(self) -> Model:
        return self.structure.model

    @cached_property
    def requirements(self) -> Requirements:
        return find_requirements(self.model, self.ranges, self.specials)

    def beyond_samples(self, headroom: float) -> Iterator["Statistics"]:
        """Yield copies whose ranges also cover inputs beyond the samples, the widest first."""
        levels, ranges = [], self.ranges
        for peaks in self.input_ranges.values():
            levels.append(ranges := reaching(ranges, peaks, headroom))
        if not levels and any(stats.growth > 1 for stats in ranges.values()):
            levels = [at_gain(ranges, share) for share in (0.5, 1.0)]
        return (replace(self, ranges=level) for level in reversed(levels))

    @cached_property
    def floors(self) -> Floors:
        return find_floors(self.model, self.ranges)

    @cached_property
    def exact(self) -> Mapping[str, str]:
        """The nodes that must stay in FP32 whatever the samples show, each with the reason."""
        return exact_nodes(self.structure, self.ranges, self.specials, self.flags)

    @cached_property
    def unreached(self) -> tuple[str, ...]:
        """The float nodes in If, Loop or Scan bodies that no sample executed."""
        return tuple(
            node.name
            for node in self.model.nodes.values()
            if any(self.model.is_float(name) and name not in self.ranges for name in node.outputs)
        )
