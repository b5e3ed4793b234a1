"""Choose each tensor's INT8 range to minimise its quantization error, from streamed histograms."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import Model, Node, Sample
from precfix.model.graph.plugins import without_plugins
from precfix.model.graph.weights import Array
from precfix.model.runtime.trace import Tracer
from precfix.repairs.int8.bounds import within_bounds
from precfix.targets.formats import INT8_STEPS

# A magnitude's bin is given by its leading FP32 bits. That makes 16 bins for each power of two, and
# the tensor's range need not be known in advance.
_SHIFT = 19
_BINS = 0x7F800000 >> _SHIFT
_EDGES = (np.arange(_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_MOST_CLIPPED = 6 * 16  # bins below the peak that are tried as the range
# The range that is best for the samples would clip a larger input, and no sample would reveal that.
# So the range lies this many standard deviations above the mean of the samples' best ranges. A task
# metric depends on the average image, not the worst, so it gains more from finer steps.
_DEVIATIONS, _DEVIATIONS_FOR_A_SCORE = 3, 2
# These operators pass values on unchanged. With the same range on both sides they need no
# conversion.
_PASSING = frozenset({"Concat", "MaxPool", "Resize", "Slice", "Split", "Reshape", "Transpose"})
_PASSING_ON_DLA = _PASSING | {"AveragePool"}
# A tensor whose peak is this many times smaller than another's would get only 4 steps of a range
# that they share.
_UNLIKE = 32


def of_mixed_scales(stats: Statistics) -> frozenset[str]:
    """Find the tensors that join values of very different scales, such as boxes and scores.

    No INT8 range can serve them, nor the tensors that would share a range with them.
    """
    mixed = set[str]()
    for node in (n for n in stats.model.nodes.values() if n.kind in _PASSING_ON_DLA):
        data = _data_inputs(node)
        peaks = [stats.ranges[name].peak for name in data if name in stats.ranges]
        least = min(filter(None, peaks), default=math.inf)
        if max(peaks, default=0) >= _UNLIKE * least or not mixed.isdisjoint(data):
            mixed.update(node.outputs)
    return frozenset(mixed)


def _data_inputs(node: Node) -> tuple[str, ...]:
    return node.inputs if node.op == "Concat" else node.inputs[:1]


def activation_ranges(
    model: Model, layers: Iterable[str], samples: Iterable[Sample], *, on_dla: bool, for_score: bool
) -> dict[str, float]:
    """Return the magnitude that 127 represents in each activation of the `layers`.

    Memory does not grow with the number of samples.
    """
    nodes = map(model.nodes.__getitem__, layers)
    touched = dict.fromkeys(name for node in nodes for name in node.inputs + node.outputs)
    tensors = [name for name in touched if model.is_float(name) and name not in model.weights]
    ties = list(_ties(model, tensors, _PASSING_ON_DLA if on_dla else _PASSING))
    places = {name: place for place, tied in enumerate(ties) for name in tied}
    counts, sums = np.zeros((len(ties), _BINS)), np.zeros((3, len(ties)))

    def observe(_node: Node | None, names: tuple[str, ...], values: Mapping[str, Any]) -> None:
        for name in places.keys() & names:
            bits = np.abs(values[name], dtype=np.float32).reshape(-1).view(np.uint32) >> _SHIFT
            counts[places[name]] += np.bincount(bits, minlength=_BINS)[:_BINS]

    tracer = Tracer(without_plugins(model))
    for sample in samples:
        tracer.run(sample, observe)
        best = np.array([_best_range(row) for row in counts])
        sums += best > 0, best, best**2
        counts[:] = 0
    mean, square = sums[1:] / sums[0].clip(1)
    deviations = _DEVIATIONS_FOR_A_SCORE if for_score else _DEVIATIONS
    deviations *= 1 + 2 / sums[0].clip(1)  # few samples understate the spread
    ranges = mean + deviations * np.sqrt((square - mean**2).clip(0))
    found = {name: float(f"{ranges[places[name]] or 1:.4g}") for name in tensors}
    return found if on_dla else within_bounds(model, found)


def _ties(model: Model, tensors: Collection[str], ops: Collection[str]) -> Iterable[set[str]]:
    """Group the tensors that share a range, because `ops` pass them on to an INT8 layer."""
    joined = DisjointSet(tensors)
    for node in reversed([node for node in model.nodes.values() if node.kind in ops]):
        if any(name in joined for name in node.outputs):
            for name in (*node.outputs, *_data_inputs(node)):
                joined.add(name)
                joined.merge(name, node.outputs[0])
    return filter(None, (subset.intersection(tensors) for subset in joined.subsets()))


def _best_range(counts: Array) -> float:
    """Return the range with the least squared rounding and clipping error, or 0 for all zeros."""
    if not (filled := np.flatnonzero(counts[1:-1]) + 1).size:
        return 0.0
    sizes = (_EDGES[filled] + _EDGES[filled + 1]) / 2
    ranges = _EDGES[max(1, filled[-1] - _MOST_CLIPPED) : filled[-1] + 2, None]
    step = ranges / INT8_STEPS
    errors = np.where(sizes < step / 2, sizes**2, step**2 / 12 + np.maximum(sizes - ranges, 0) ** 2)
    return float(ranges[(errors @ counts[filled]).argmin(), 0])
