"""Record the range of each float tensor, one sample at a time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from precfix.calibration.special_constants import SpecialConstants, divisor_operand
from precfix.checks import measures
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array, Weight
from precfix.model.runtime.session import CpuSession, fragment
from precfix.targets.formats import FP32, Format

_SUBSAMPLE_SIZE, _BLOCK = 1024, 2**16
SUMMING = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "ReduceSum"})
# Bounding an accumulator costs as much as running the node, so it is repeated only after the inputs
# have grown by this factor.
_REMEASURE_GROWTH = 1.5


@dataclass
class Range:
    """The magnitudes of a tensor's finite values.

    Mask and epsilon values count only in `raw_peak` and `overflowing`.
    """

    peak: float = 0.0
    raw_peak: float = 0.0
    # The root mean square of the median row and of the weakest row, each minimized over the
    # samples.
    typical: float = math.inf
    weakest_row: float = math.inf
    least: float = math.inf  # the smallest value that is not 0; kept for divisors only
    # The largest accumulator value in the producer's kernel. For `SUMMING` nodes it is an upper
    # bound.
    accumulator: float = 0.0
    size: int = 0
    count: int = 0
    overflowing: int = 0
    subnormal: int = 0
    non_finite: bool = False
    negative: bool = False
    # The magnitude that must fit for inputs beyond the samples. No headroom is added to it.
    reach: float = 0.0
    growth: float = 1.0  # the factor on its peak when the float inputs grow by the headroom


Ranges = Mapping[str, Range]


def subsample(values: Array) -> Array:
    """Return a few of the values, from the same positions in any array of this shape."""
    flat = values.reshape(-1)
    if flat.size <= _SUBSAMPLE_SIZE:
        return flat.copy()
    # A stride based on the golden ratio does not alias with the length of any axis.
    return flat[(np.arange(_SUBSAMPLE_SIZE) * 0.6180339887498949 % 1 * flat.size).astype(np.int64)]


def keep_subsamples(
    found: dict[str, Array], node: Node | None, names: tuple[str, ...], tensors: Mapping[str, Any]
) -> None:
    """Keep a subsample of each tensor.

    With `found` bound, this is an observer for `Tracer`. In a loop's body, the last iteration is
    kept.
    """
    for name in filter(None, names):
        if isinstance(values := tensors[name], np.ndarray) and values.dtype.kind in "biuf":
            found[name] = subsample(values)


def peak_of(values: Array) -> float:
    """Return the largest finite magnitude."""
    if not values.size:
        return 0.0
    peak = measures.peak(values)
    return peak if math.isfinite(peak) else peak_of(values[np.isfinite(values)])


def without_masks(values: Array, window: tuple[float, float]) -> Array:
    """Return the magnitudes, with 0 for those outside the window."""
    sizes = np.abs(values)
    return np.where((sizes <= window[0]) | (sizes >= window[1]), 0, sizes)


def _median(values: Array) -> float:
    """Return the median. `np.median` partitions at three ranks, which is several times slower."""
    ranked = np.partition(values, middle := values.size // 2)
    return float((ranked[middle] + ranked[: values.size - middle].max()) / 2)


def _count_below(values: Array, bound: float) -> int:
    """Count the nonzero magnitudes below `bound`, in blocks that fit in the CPU cache."""
    flat = values.reshape(-1)
    blocks = (np.abs(flat[start : start + _BLOCK]) for start in range(0, flat.size, _BLOCK))
    return sum(int(np.count_nonzero(b < bound) - np.count_nonzero(b == 0)) for b in blocks)


class RangeRecorder:
    """An observer for `Tracer` that records the range of each float tensor.

    For the `known` tensors, only the accumulators are measured again.
    """

    def __init__(
        self, model: Model, specials: SpecialConstants, target: Format, known: Ranges
    ) -> None:
        self.ranges = {name: replace(stats, accumulator=0.0) for name, stats in known.items()}
        self._known = known
        self._model, self._windows, self._target = model, specials.windows, target
        self._divisors = {
            node.inputs[index]
            for node in model.nodes.values()
            if (index := divisor_operand(model, node)) is not None
        }
        self._summed_at: dict[str, float] = {}

    def __call__(
        self, node: Node | None, names: tuple[str, ...], tensors: Mapping[str, Any]
    ) -> None:
        with np.errstate(all="ignore"):
            for name in filter(self._model.is_float, names):
                if name not in self._known:
                    self._record(name, tensors[name])
            if node and names[0] in self.ranges and tensors[names[0]].size:
                found = self.ranges[names[0]]
                found.accumulator = max(found.accumulator, self._accumulator(node, tensors))

    def _record(self, name: str, values: Array) -> None:
        found = self.ranges.setdefault(name, Range())
        if not values.size:
            return
        rows = values.reshape(-1, values.shape[-1] if values.ndim else 1)
        peak = measures.peak(rows)
        if not math.isfinite(peak):
            found.non_finite = True
            rows = np.where(np.isfinite(rows), rows, 0)
            peak = peak_of(rows)
        found.size, found.count = max(found.size, values.size), found.count + values.size
        found.raw_peak = max(found.raw_peak, peak)
        found.negative = found.negative or bool(rows.min() < 0)
        if peak > self._target.largest:
            found.overflowing += int(np.count_nonzero(np.abs(rows) > self._target.largest))
        if window := self._windows.get(name):
            rows = without_masks(rows, window)
            peak = peak_of(rows)
        if peak:
            found.peak = max(found.peak, peak)
            self._record_small(name, rows, peak)

    def _record_small(self, name: str, rows: Array, peak: float) -> None:
        found, normal = self.ranges[name], self._target.smallest_normal
        wide = rows if 1e-9 < peak < 1e15 else rows.astype(np.float64)  # squares must fit
        power = np.einsum("ij,ij->i", wide, wide)
        levels = np.sqrt(power[power > 0] / rows.shape[1])
        weakest = float(levels.min(initial=peak))
        found.typical = min(found.typical, _median(levels) if levels.size else peak)
        found.weakest_row = min(found.weakest_row, weakest)
        if name in self._divisors:
            weakest = float(np.abs(rows).min(initial=peak, where=rows != 0))
            found.least = min(found.least, weakest)
        if weakest < normal:
            found.subnormal += _count_below(rows, normal)

    def _accumulator(self, node: Node, tensors: Mapping[str, Any]) -> float:
        result = tensors[node.outputs[0]]
        if node.kind == "ReduceL2":
            return peak_of(result) ** 2
        if node.kind in ("Softmax", "LogSoftmax"):
            return self._exponential_sum(node, result)
        if node.kind not in SUMMING:
            return 0.0
        level = math.prod(self.ranges[name].peak for name in node.inputs if name in self.ranges)
        if level <= _REMEASURE_GROWTH * self._summed_at.get(node.name, 0.0):
            return 0.0
        self._summed_at[node.name] = level
        # In any order, no partial sum exceeds the sum of the terms of one sign.
        peak = peak_of(result)
        bound = (self._sum_of_magnitudes(node, tensors) + peak) / 2
        # Only one sample is run for known ranges, so scale its bound up to the known peak.
        known = self._known.get(node.outputs[0])
        return bound * known.peak / peak if known and peak else bound

    def _exponential_sum(self, node: Node, result: Array) -> float:
        """Return the largest sum of exp(x - max x), which is 1 over a row's top probability."""
        axis = node.attribute("axis", -1 if self._model.opset >= 13 else 1) % result.ndim
        axes = (axis,) if self._model.opset >= 13 else tuple(range(axis, result.ndim))
        if math.prod(result.shape[i] for i in axes) * 64 < self._target.largest:
            return 0.0
        top = result.max(axis=axes)
        return peak_of(np.exp(-top) if node.op == "LogSoftmax" else 1 / top)

    def _sum_of_magnitudes(self, node: Node, tensors: Mapping[str, Any]) -> float:
        part = fragment(self._model, (node,), tensors)
        weights = {
            name: Weight.of(np.abs(weight.array())) if part.is_float(name) else weight
            for name, weight in part.weights.items()
        }
        feed = {
            n: np.abs(tensors[n]) if part.is_float(n) else tensors[n] for n in part.graph.inputs
        }
        sums = CpuSession(replace(part, weights=weights), lean=True).run(feed)[node.outputs[0]]
        return FP32.largest if np.isinf(sums).any() else peak_of(sums)
