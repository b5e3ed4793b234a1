"""What is being searched for, and the form that answers take."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from precfix.backends.base import Candidate
from precfix.calibration.statistics import Statistics
from precfix.graph.plugins import plugin_nodes
from precfix.options import Options
from precfix.plan import Layer, Plan, RoundedWeight
from precfix.repairs.cost import Cost, cost_of
from precfix.repairs.int8.given import Quantized
from precfix.repairs.placement import Placer
from precfix.repairs.planner import Planner
from precfix.repairs.products import sum_in
from precfix.repairs.solver import Solution
from precfix.search.named_nodes import matching
from precfix.targets.formats import WITHOUT_INT8, plain_label
from precfix.targets.platforms import Platform

# The nodes of one fusion group, each with the type and device that the move gives it.
Move = tuple[Layer, ...]
# The reasons of moves from INT8 to FP16.
OUT_OF_INT8 = INACCURATE, NO_FASTER = "quantization", "no faster in INT8"


def to_fp32(names: Iterable[str], reason: str) -> Move:
    return tuple(Layer(name, reason) for name in names)


def to_fp16(proposal: Proposal, names: Iterable[str], reason: str) -> Move:
    return tuple(Layer(name, reason, "fp16", proposal.planner.base.device) for name in names)


@dataclass(frozen=True, eq=False)
class Proposal:
    """Scales and weights, the layers that analysis `requires`, and the `moves` that can be undone.

    `minimal_on` names the back end on which none could. `split` asks for 3xTF32 in FP32 products.
    """

    label: str
    problem: Problem
    planner: Planner
    requires: Move = ()
    moves: tuple[Move, ...] = ()
    split: bool = False
    placer: Placer | None = None
    minimal_on: str | None = None

    @cached_property
    def candidate(self) -> Candidate:
        stats, layers = self.planner.stats, [layer for move in self.moves for layer in move]
        layers = sorted([*layers, *self.requires], key=lambda layer: layer.dtype == "fp32")
        plan = self.planner.plan({layer.name: layer for layer in layers})
        if self.placer:
            plan = self.placer.placed(plan)
        pinned = (stats.model.nodes[layer.name] for layer in plan.fp32_nodes if self.split)
        split = tuple(node.name for node in pinned if sum_in(stats.model, node))
        return Candidate(stats.structure, replace(plan, split_products=split))

    @property
    def plan(self) -> Plan:
        return self.candidate.plan

    @cached_property
    def cost(self) -> Cost:
        whole = replace(self, split=False) if self.plan.split_products else self
        whole = whole.without_int8 if self.planner.int8 else whole
        return cost_of(whole.candidate.model, self.planner.stats, self.plan)

    @cached_property
    def price(self) -> float:
        """The work in FP32, and for DLA also that on the GPU and in transitions."""
        return self.cost.fp32_work + (self.placer.price(self.plan) if self.placer else 0.0)

    @cached_property
    def without_int8(self) -> Proposal:
        requires = tuple(layer for layer in self.requires if layer.reason not in OUT_OF_INT8)
        moves = tuple(move for move in self.moves if move[0].reason not in OUT_OF_INT8)
        planner = replace(self.planner, int8=None)
        return replace(self, label=WITHOUT_INT8, planner=planner, requires=requires, moves=moves)

    def making(self, moves: Iterable[Move]) -> Proposal:
        return replace(self, moves=tuple(moves), minimal_on=None)

    def with_weights(self, weights: tuple[RoundedWeight, ...]) -> Proposal:
        """With these rounded weights, or with none the model's own."""
        base = replace(self.planner.base, rounded_weights=weights)
        return replace(self, planner=replace(self.planner, base=base))

    def __str__(self) -> str:
        plan, parts = self.plan, [self.label]
        parts += ["rounded weights"] if plan.rounded_weights else []
        parts += [f"{len(plan.int8)} nodes in INT8"] if plan.int8 else []
        parts += [f"{len(plan.fp32_nodes)} in FP32"] if plan.fp32_nodes else []
        parts += [f"{len(plan.split_products)} split"] if plan.split_products else []
        parts += [f"{len(plan.gpu_nodes)} moved to the GPU"] if plan.gpu_nodes else []
        return self.label if self.label in ("FP32", WITHOUT_INT8) else ", ".join(parts)


@dataclass(frozen=True, eq=False)
class Problem:
    """One form of the model, under the user's options. `rewrites` led to that form.

    All its plans have what `base` has. `quantized` is how the model came, if it had Q/DQ.
    """

    stats: Statistics
    options: Options
    platform: Platform = field(default_factory=Platform)
    rewrites: tuple[str, ...] = ()
    placer: Placer | None = None
    base: Plan = field(default_factory=Plan)
    quantized: Quantized | None = None

    def allows(self, strategy: str) -> bool:
        return strategy in self.options.strategies

    @cached_property
    def named(self) -> set[str]:
        """The nodes that the user has given a type, which rewrites must leave."""
        return matching(self.stats.model, (*self.options.keep_fp32, *self.options.keep_fp16))

    @cached_property
    def unpinnable(self) -> frozenset[str]:
        free = self.stats.structure.rules.keys()
        kept = matching(self.stats.model, self.options.keep_fp16) if self.allows("pin") else free
        return frozenset(free & kept) - matching(self.stats.model, self.options.keep_fp32)

    @cached_property
    def required(self) -> dict[str, str]:
        """The FP32 layers at any scales. Plugins are among them until an engine shows otherwise."""
        model, free = self.stats.model, self.stats.structure.rules
        plugins = {node.name for node in plugin_nodes(model)}
        found = dict.fromkeys(self.stats.exact.keys() - self.unpinnable, "exactness")
        found |= dict.fromkeys(plugins - matching(model, self.options.keep_fp16), "plugin")
        found |= dict.fromkeys(matching(model, self.options.keep_fp32), "user")
        return {name: found[name] for name in free if name in found}

    def planner(self, stats: Statistics, solution: Solution) -> Planner:
        target, io_dtype = self.options.target, self.options.io_dtype
        base = replace(self.base, target=target, rewrites=self.rewrites, io_dtype=io_dtype)
        base = replace(base, platform=self.platform)
        return Planner(stats, base, solution, self.options.headroom)

    @cached_property
    def plain(self) -> Proposal:
        """Every node in the target's type, and nothing repaired."""
        bare = Statistics(self.stats.structure, self.stats.ranges)
        return Proposal(plain_label(self.options.target), self, self.planner(bare, Solution()))

    @cached_property
    def fp32(self) -> Proposal:
        """Every node in FP32, on the GPU."""
        planner, structure = self.plain.planner, self.stats.structure
        planner = replace(planner, base=replace(planner.base, target=structure.target.name))
        return Proposal("FP32", self, planner, to_fp32(structure.rules, "baseline"))
