"""Build the ladder: plans from the fastest to the most accurate, ordered by the error model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from precfix.model.graph.model import Node
from precfix.model.graph.operators import WITH_TF32
from precfix.model.graph.weights import fits_fp16
from precfix.plan import Layer
from precfix.repairs.products import sum_in
from precfix.search.cuts import ALWAYS, NEVER, Terms, nested_choices
from precfix.search.int8 import with_float_results
from precfix.search.problem import INACCURATE, Proposal
from precfix.sensitivity.shares import Shares
from precfix.targets.precision import Precision

# A rung has at most this fraction of the error of the one below it.
_BETTER = 0.95
# Each layer that is promoted counts as this fraction of an average layer's time. Among equally
# fast plans, the one with the fewest promoted layers then wins.
_TIE_BREAK = 0.02


@dataclass(frozen=True)
class Rung:
    """A plan, with the relative L2 error that the error model predicts for it."""

    proposal: Proposal
    error: float


@dataclass(frozen=True)
class Ladder:
    """The `rungs` grow slower and more accurate. The `shares` were taken for the first."""

    rungs: tuple[Rung, ...]
    shares: Shares

    def error_of(self, proposal: Proposal) -> float:
        return self.shares_of(proposal).error(self.like(proposal).precision)

    def shares_of(self, proposal: Proposal) -> Shares:
        reads_only = proposal.planner.int8 and not proposal.stores_int8
        return self.shares.for_unquantized_results if reads_only else self.shares

    def like(self, proposal: Proposal) -> Proposal:
        """Return the proposal, or for the FP32 baseline its equivalent in this ladder's model."""
        return self.rungs[0].proposal.problem.fp32 if proposal.is_baseline else proposal


def build_ladder(start: Proposal, shares: Shares) -> Ladder:
    """Build the rungs for each engine-wide setting, and merge them into one ladder.

    TF32 is one switch for the whole engine. So is the choice of whether INT8 layers store their
    results in INT8, as they do with a calibration cache.
    """
    found: list[Rung] = []
    if start.stores_int8 and not start.placer:
        other, own = with_float_results(start), shares.for_unquantized_results
        for layers in _Choices(other, own, Precision.TF32, split=False).promotions():
            proposal = replace(other, promoted=layers)
            if Precision.INT8 in map(proposal.precision, other.planner.int8_groups):
                found.append(Rung(proposal, own.error(proposal.precision)))
    # In a model that came quantized, exact layers would go back to their INT8 weights.
    families = (Precision.TF32, Precision.FP32)[: 1 if start.problem.base.rounded_weights else 2]
    for wide in families:
        split = wide is Precision.FP32 and start.problem.platform.forces_tf32
        for layers in _Choices(start, shares, wide, split=split).promotions():
            proposal = replace(start, promoted=layers, split=split)
            found.append(Rung(proposal, shares.error(proposal.precision)))
    rungs = [Rung(start, shares.error(start.precision))]
    # The plan with no INT8 is always a rung, however small the error of the last INT8 layers is.
    default, device = start.plan.default, start.planner.base.device
    none = tuple(Layer(name, INACCURATE, default, device) for name in start.planner.int8_groups)
    plain = replace(start, promoted=none)
    forced = [Rung(plain, shares.error(plain.precision))] if none else []
    for rung in sorted(forced + found, key=lambda r: (r.proposal.time, len(r.proposal.promoted))):
        if rung.error < _BETTER * rungs[-1].error or (
            rung in forced and rung.error < rungs[-1].error
        ):
            rungs.append(rung)
    # Whatever the error model has missed, the last rung leaves nothing in reduced precision.
    last = found[-1]
    if last.proposal.layers != rungs[-1].proposal.layers:
        rungs.append(last)
    return Ladder(tuple(rungs), shares)


class _Choices:
    """The precisions that each node may have, with a vertex for each but the lowest."""

    def __init__(self, start: Proposal, shares: Shares, wide: Precision, *, split: bool) -> None:
        self._start, self._shares, self._wide, self._split = start, shares, wide, split
        self._model, groups = start.planner.stats.model, start.planner.int8_groups
        self._vertices: dict[str, dict[Precision, int]] = {}
        self._count = 2
        for name in start.planner.stats.structure.rules:
            lowest, *others = self._precisions(self._model.nodes[name])
            vertices = self._vertices[name] = {lowest: ALWAYS}
            for precision in others:
                head = self._vertices[groups.get(name, (name,))[0]]
                fused = lowest is Precision.INT8 and precision is others[0] and head is not vertices
                vertices[precision] = head[precision] if fused else self._count
                self._count += not fused

    def _precisions(self, node: Node) -> Iterator[Precision]:
        problem, plan = self._start.problem, self._start.plan
        yield (lowest := self._start.precision(node.name))
        if lowest is Precision.INT8:
            yield plan.default
        if node.name in problem.unpinnable or lowest is Precision.FP32:
            return
        if not lowest.stores_fp32 and problem.can_sum_in_fp32(node):
            yield Precision.FP16_FP32_SUM
        wide = problem.in_fp32(node.name, "").dtype if self._wide is Precision.TF32 else self._wide
        if wide is Precision.TF32 and node.name in problem.fused and not self._has_room(node):
            return  # FP32 constants would make the whole transformer run in FP32
        if self._split and node.kind in WITH_TF32 and not sum_in(self._model, node):
            wide = Precision.TF32
        if wide is not lowest:
            yield wide

    def _has_room(self, node: Node) -> bool:
        """Whether FP16 can hold the node's constants at the start's scales."""
        model, reads = self._model, self._start.planner.reads
        return all(
            fits_fp16(model.weights[name].scaled(reads.get((node.name, slot), 0)))
            for slot, name in enumerate(node.inputs)
            if name in model.weights and model.is_float(name)
        )

    def _at_least(self, name: str, precision: Precision) -> int:
        enough = (v for p, v in self._vertices[name].items() if p.rank >= precision.rank)
        return next(enough, NEVER)

    def promotions(self) -> Iterator[tuple[Layer, ...]]:
        error, implied, device = Terms(), Terms(), self._start.planner.base.device
        for each, share in self._shares.values.items():
            fresh = self._at_least(each.source, each.source_from) if each.source else ALWAYS
            error.add(fresh, self._at_least(each.node, each.ends_at), share)
        for vertices in self._vertices.values():
            for lower, higher in pairwise(vertices.values()):
                implied.add(higher, lower, 1.0)
        # TensorRT-RTX 1.4 cannot load an engine whose fused attention accumulates in FP32 only in
        # its second MatMul. The other three combinations load.
        for second, first in self._start.problem.attention.items():
            if second in self._vertices and self._start.problem.has_fp32_sums:
                needs_first = self._at_least(second, Precision.FP16_FP32_SUM)
                is_free = first in self._vertices
                wide = self._at_least(first, Precision.FP16_FP32_SUM) if is_free else NEVER
                if needs_first not in (ALWAYS, NEVER):
                    implied.add(needs_first, wide, 1.0)
        for chosen in nested_choices(self._count, self._time(), error, implied):
            layers = []
            for name, vertices in self._vertices.items():
                precision = [p for p, vertex in vertices.items() if chosen[vertex]][-1]
                if precision is self._start.plan.default and vertices[precision] != ALWAYS:
                    layers.append(Layer(name, INACCURATE, precision, device))
                elif vertices[precision] != ALWAYS:
                    layers.append(Layer(name, "rounding", precision))
            yield tuple(layers)

    def _time(self) -> Terms:
        start, costs, time = self._start, self._start.planner.costs, Terms()
        lost: Mapping[str, float] = start.placer.losses(start.plan) if start.placer else {}
        tie_break = _TIE_BREAK * (sum(costs.in_fp16.values()) or 1.0) / max(1, len(self._vertices))
        for name, vertices in self._vertices.items():
            for lower, higher in pairwise(vertices):
                split = self._split and higher is Precision.FP32
                added = costs.node(name, higher, split=split) - costs.node(name, lower)
                added += lost.get(name, 0.0) * higher.stores_fp32
                time.add(vertices[higher], NEVER, max(0.0, added) + tie_break)
        conversions = costs.conversions(stores_int8=start.stores_int8)
        for precision, changes in (
            (Precision.TF32, costs.casts),
            (start.plan.default, conversions),
        ):
            for maker, reader, narrowing, widening in changes:
                ends = self._at_least(maker, precision), self._at_least(reader, precision)
                time.add(ends[0], ends[1], narrowing)
                time.add(ends[1], ends[0], widening)
        return time
