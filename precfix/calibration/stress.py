"""Measure the tensors' ranges on stress inputs: larger inputs, and tokens that no sample has."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from precfix.calibration.ranges import Range, Ranges, peak_of, without_masks
from precfix.calibration.special_constants import SpecialConstants
from precfix.model.graph.edit import Edit, Steps
from precfix.model.graph.model import Model, Node, Sample
from precfix.model.graph.plugins import without_plugins
from precfix.model.graph.weights import numpy_type
from precfix.model.runtime.session import RuntimeFailure
from precfix.model.runtime.trace import Tracer

# The safety factor on a stress run's peaks, since similar inputs may give larger values.
_MARGIN = 1.5


class Peaks:
    """An observer for `Tracer` that records only each float tensor's largest magnitude."""

    def __init__(self, model: Model, specials: SpecialConstants) -> None:
        self.model, self.specials = model, specials
        self.found: dict[str, float] = {}

    def __call__(
        self, node: Node | None, names: tuple[str, ...], tensors: Mapping[str, Any]
    ) -> None:
        for name in filter(self.model.is_float, names):
            window = self.specials.windows.get(name)
            values = without_masks(tensors[name], window) if window else tensors[name]
            self.found[name] = max(self.found.get(name, 0.0), peak_of(values))

    def on(self, tracer: Tracer, samples: Iterable[Sample]) -> dict[str, float] | None:
        """Return the peaks on other samples, or None if the FP32 model fails or gives NaN."""
        peaks = Peaks(self.model, self.specials)
        try:
            for sample in samples:
                outputs = tracer.run(sample, peaks)
                if any(np.isnan(v).any() for k, v in outputs.items() if self.model.is_float(k)):
                    return None
        except RuntimeFailure:
            return None
        return peaks.found


def with_growth(
    tracer: Tracer, ranges: Ranges, peaks: Peaks, sample: Sample, gain: float
) -> Ranges:
    """Return the ranges with each tensor's `growth` when the inputs are `gain` times larger.

    `peaks` were measured on the unscaled `sample`. Float inputs that are masks are not scaled.
    """
    model = peaks.model
    signals = {
        name: sample[name].astype(np.float32) * np.float32(gain)
        for name in filter(model.is_float, model.graph.inputs)
        if not np.isin(sample[name], (0, 1)).all()
    }
    larger = peaks.on(tracer, [{**sample, **signals}]) if signals and gain > 1 else None

    def grown(name: str, stats: Range) -> Range:
        before, after = peaks.found.get(name), (larger or {}).get(name)
        if not before or not after:
            return stats
        # A value that this sample leaves near 0 can grow by any factor and still be small.
        steepest = max(gain**2, after / stats.peak if stats.peak else 0.0)
        return replace(stats, growth=min(after / before, steepest))

    return {name: grown(name, stats) for name, stats in ranges.items()}


def at_gain(ranges: Ranges, share: float) -> Ranges:
    """Return ranges that cover inputs `headroom**share` times larger."""
    grown = {name: stats.peak * stats.growth**share for name, stats in ranges.items()}
    return reaching(ranges, {k: v for k, v in grown.items() if ranges[k].growth > 1}, _MARGIN)


def reaching(ranges: Ranges, peaks: Mapping[str, float], margin: float) -> Ranges:
    """Return ranges that also cover `margin` times these peaks."""
    return {
        name: replace(stats, reach=max(stats.reach, margin * peaks.get(name, 0.0)))
        for name, stats in ranges.items()
    }


def overflow_gain(stats: Range, limit: float, headroom: float) -> float:
    """Estimate by a power law how much the inputs must grow for a tensor to reach `limit`."""
    if stats.growth <= 1 or not stats.peak:
        return math.inf
    steps = math.log(limit / stats.peak) / math.log(stats.growth)
    return float(headroom ** min(steps, 12))


def with_table_extremes(
    model: Model, specials: SpecialConstants, ranges: Ranges, sample: Sample
) -> Ranges:
    """Return ranges that cover the largest row of each lookup table, such as an embedding.

    The model is run with that row in place of the rows that the sample selects.
    """
    edit, data = Edit(model), model.downstream(model.graph.inputs)

    def replacement(node: Node) -> list[Node] | None:
        if node.kind != "Gather" or node.inputs[1] not in data:
            return None
        table, stats = model.weights.get(node.inputs[0]), ranges.get(node.outputs[0])
        if table is None or stats is None:
            return None
        values = np.moveaxis(table.array(), node.attribute("axis", 0), 0)
        if peak_of(values) <= stats.raw_peak:
            return None
        rows = values.reshape(len(values), -1)
        row = np.maximum(rows.max(axis=1), -rows.min(axis=1)).argmax()
        steps, index = Steps(edit, node), node.inputs[1]
        largest = steps.constant("row", np.array(row, numpy_type(model.dtype(index))))
        index = steps.add("Add", steps.add("Sub", index, index), largest)
        return [*steps.nodes, replace(node, inputs=(node.inputs[0], index))]

    if (stressed := edit.finish(replacement)) is model:
        return ranges
    peaks = Peaks(model, specials).on(Tracer(without_plugins(stressed)), [sample])
    return reaching(ranges, peaks or {}, _MARGIN)
