"""Measure how much outputs may differ because of near-ties and random operators.

The reference is run again with noise, well within the tolerance, on the floats that are compared or
ranked. Any change that this noise causes does not count as an error of a candidate.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from precfix.calibration.ranges import Ranges
from precfix.checks.comparison import TieTolerance
from precfix.checks.decisions import COUNTING, NMS, deciding_nodes, random_outputs, selectors
from precfix.checks.measures import Spread, Tied, as_numbers, is_exact, norm
from precfix.checks.ratios import WIDEST_TIE
from precfix.checks.rows import Outputs, RowSet
from precfix.model.graph.model import Model, Names, Node, Sample, make_node
from precfix.model.graph.weights import FLOAT, Array
from precfix.model.runtime.session import CpuSession, RuntimeFailure

_RUNS = 8
# If noise changes more than this share of an output, the ties are exact ones, as in a mask, and
# nothing is excused.
_MOST_EXCUSED = 0.5
# With fewer values than this, a few runs do not give a reliable spread.
_ENOUGH_FOR_SPREAD = 64
_ENOUGH_FOR_OFFSET = 4
_GATHER_ELEMENTS_OPSET = 11


class TieFinder:
    """Runs the reference with noise to find the near-ties in each sample's outputs."""

    def __init__(
        self, model: Model, ranges: Ranges, subsamples: Mapping[str, Array], tolerance: float
    ) -> None:
        self._model, self._tolerance = model, min(tolerance, WIDEST_TIE)
        self._random, self._selectors = random_outputs(model), selectors(model)
        tensors = [name for name in model.graph.outputs if model.dtype(name)]
        exact = [name for name in tensors if not model.is_float(name)]
        picked = [n for nodes in self._selectors.values() for node in nodes for n in node.outputs]
        deciding = {node.name for node in deciding_nodes(model, [*exact, *picked])}
        varying = {*(exact if deciding else ()), *self._selectors, *self._random}
        self._outputs = tuple(name for name in tensors if name in varying)
        self._session = None
        if self._outputs:
            noise = _Noise(model, ranges, subsamples, self._tolerance)
            graph = model.graph.expand(lambda n: noise.around(n) if n.name in deciding else [n])
            noisy = replace(model, graph=replace(graph, outputs=self._outputs))
            self._session = CpuSession(noisy.pruned())

    @property
    def needed(self) -> bool:
        """Whether any output depends on a near-tie or on a random operator."""
        return self._session is not None

    def ties(self, sample: Sample, reference: Mapping[str, Any]) -> dict[str, TieTolerance]:
        """Return the differences that are allowed in each output on this sample."""
        runs = list(self._noisy_runs(sample))
        tables = self._tables(reference, runs)
        found = {}
        for name in self._outputs:
            want = reference[name]
            alike = [run[name] for run in runs if run[name].shape == want.shape]
            if name in self._random:
                found[name] = TieTolerance(spread=_spread(want, alike))
            else:
                found[name] = TieTolerance(_tied(want, alike), tables.get(name))
        return found

    def _noisy_runs(self, sample: Sample) -> Iterator[Outputs]:
        for _ in range(_RUNS):
            try:
                if self._session:
                    yield self._session.run(sample)
            except RuntimeFailure:  # later nodes may not accept a different number of rows
                continue

    def _tables(self, reference: Outputs, runs: Sequence[Outputs]) -> dict[str, RowSet]:
        """Group the outputs that have the same number of rows, selected by the same nodes."""
        groups: dict[tuple[tuple[Node, ...], bool, tuple[int, ...]], dict[str, int]] = {}
        for name in self._outputs:
            nodes, want = self._selectors.get(name), reference[name]
            if not nodes or name in self._random or want.dtype.kind not in "biuf":
                continue
            if layout := self._layout(name, want.shape, [run[name].shape for run in runs]):
                axis, batched = layout
                lengths = want.shape[0 if batched else axis : axis + 1]
                lengths = tuple(length for length in lengths if length != 1)
                groups.setdefault((tuple(nodes), batched, lengths), {})[name] = axis
        tables: dict[str, RowSet] = {}
        for (pickers, batched, _), axes in groups.items():
            # TensorRT's NMS need not return rows in ONNX Runtime's order.
            unordered = any(n.kind == NMS or not n.attribute("sorted", 1) for n in pickers)
            table = RowSet(axes, batched, self._tolerance, math.inf if unordered else 0)
            tables |= dict.fromkeys(axes, table.widened(reference, runs))
        return tables

    def _layout(
        self, name: str, shape: tuple[int, ...], noisy: Sequence[tuple[int, ...]]
    ) -> tuple[int, bool] | None:
        """Return the row axis, and whether the axes before it are batch axes.

        A wrong guess hides no error, since only the changes that noise causes are allowed.
        """
        model, nodes, axes = self._model, self._selectors[name], range(len(shape))
        if varied := [a for a in axes if any(s[a : a + 1] != shape[a : a + 1] for s in noisy)]:
            return varied[0], False
        counted = any(node.kind in COUNTING for node in nodes)
        given = {d for each in model.graph.inputs for d in model.interface[each].shape or ()}
        inferred = model.value(name).shape or (None,) * len(shape)
        open_axes = [
            axis
            for axis, size in zip(axes, inferred, strict=False)
            if size is None or (isinstance(size, str) and size not in given)
        ]
        if counted and open_axes:
            return next((a for a in open_axes if shape[a] != 1), open_axes[0]), False
        ks = {
            node.attribute("k") or model.scalar(node.inputs[1])
            for node in nodes
            if node.kind == "TopK"
        }
        fixed = [axis for axis in axes if shape[axis] in ks]
        fixed = [axis for axis in fixed if axis] or fixed
        if not fixed and (counted or None in ks):
            fixed = [axis for axis in open_axes or axes if shape[axis] > 1]
        return (fixed[0], True) if fixed else None


class _Noise:
    """Builds the nodes that add noise to the inputs of a comparison or ranking."""

    def __init__(
        self, model: Model, ranges: Ranges, subsamples: Mapping[str, Array], tolerance: float
    ) -> None:
        self._model, self._ranges, self._subsamples, self._tolerance = (
            model,
            ranges,
            subsamples,
            tolerance,
        )
        self._names, self._seeds = Names.beside(model), count(1.0)

    def around(self, node: Node) -> Iterator[Node]:
        """Yield the nodes that replace one decision, with noise on its operands.

        The noise affects only the decision. The values that it selects are unchanged.
        """
        floats = [n for n in node.inputs if n in self._ranges and self._model.dtype(n) == FLOAT]
        noisy = {}
        for name in floats[: 2 if node.kind == NMS else 1]:
            typical, level = self._ranges[name].typical, self._level(name)
            # Boxes may be offset by class, so their magnitude says nothing about their noise.
            additive = math.isfinite(typical) and not (node.kind == NMS and name == node.inputs[0])
            scaled, noisy[name] = self._names.fresh("scaled"), self._names.fresh("noisy")
            yield from self._apply("Mul", name, scaled, 1.0, level / 4)
            size = level / 2 * typical if additive else 0.0
            yield from self._apply("Add", scaled, noisy[name], 0.0, size)
        changed = replace(node, inputs=tuple(noisy.get(name, name) for name in node.inputs))
        if node.kind != "TopK" or self._model.opset < _GATHER_ELEMENTS_OPSET or not node.outputs[0]:
            yield changed
            return
        values, indices = node.outputs[0], node.outputs[1] or self._names.fresh("indices")
        yield replace(changed, outputs=(self._names.fresh("unused"), indices))
        axis, name = node.attribute("axis", -1), self._names.fresh("picked")
        yield make_node("GatherElements", [node.inputs[0], indices], values, name, axis=axis)

    def _level(self, name: str) -> float:
        """Return the relative size of the noise, which is smaller if the values share an offset.

        A shared offset does not bring any two values closer to a tie.
        """
        values = self._subsamples.get(name, np.zeros(0)).astype(np.float64)
        values = values[np.isfinite(values)]
        if values.size < _ENOUGH_FOR_OFFSET or not values.any():
            return self._tolerance
        return self._tolerance * min(1.0, 4 * float(values.std() / np.abs(values).mean()))

    def _apply(self, op: str, data: str, result: str, centre: float, size: float) -> Iterator[Node]:
        noise, low, high = self._names.fresh("noise"), centre - size, centre + size
        seed = next(self._seeds) * 7919
        yield make_node("RandomUniformLike", [data], noise, low=low, high=high, seed=seed)
        yield make_node(op, [data, noise], result)


def _tied(want: Array, runs: Sequence[Array]) -> Tied | None:
    if not is_exact(want) or not runs:
        return None
    positions = np.flatnonzero(np.any([run != want for run in runs], axis=0))
    if not 0 < positions.size <= max(2, _MOST_EXCUSED * want.size):
        return None
    return Tied(positions, np.unique([np.ravel(run)[positions] for run in (want, *runs)]))


def _spread(want: Array, runs: Sequence[Array]) -> Spread | None:
    if want.size < _ENOUGH_FOR_SPREAD or want.dtype.kind not in "biuf" or len(runs) < _RUNS:
        return None
    pairs = [as_numbers(want, run) for run in (want, *runs)]
    norms = [norm(drawn) for _, drawn in pairs]
    farthest = max(norm(drawn - first) for first, drawn in pairs)
    return Spread(farthest, min(norms), max(norms)) if np.isfinite(norms).all() else None
