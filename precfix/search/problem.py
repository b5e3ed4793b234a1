"""The search's two main types: a form of the model to repair, and a proposed plan for it."""

from __future__ import annotations

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property

from precfix.backends.base import Candidate
from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import Node
from precfix.model.graph.operators import MATRIX_PRODUCTS, WITH_TF32
from precfix.model.graph.plugins import plugin_nodes
from precfix.model.precision.fusion import attention_pairs, in_attention
from precfix.model.precision.rtx_builder import in_flash_attention, takes_epilogue
from precfix.model.precision.sums import may_sum_in_fp16
from precfix.options import Options
from precfix.plan import Layer, Plan
from precfix.repairs.cost import CLASSIC, FUSED, Costs
from precfix.repairs.int8.given import Quantized
from precfix.repairs.placement import Placer
from precfix.repairs.planner import Planner
from precfix.repairs.products import sum_in
from precfix.repairs.solver import Solution
from precfix.search.named_nodes import matching
from precfix.targets.formats import FP16, FP32_LABEL, WITHOUT_INT8, plain_label
from precfix.targets.kernels import kernels_of
from precfix.targets.platforms import Platform
from precfix.targets.precision import Precision

# The reasons for which a layer is FP16 and not INT8.
INACCURATE, NO_FASTER = "quantization", "no faster in INT8"
_BASELINE = "baseline"
# Clearing TF32 also slows the layers that the builder itself keeps in FP32.
_WITHOUT_TF32 = 1.01


@dataclass(frozen=True, eq=False)
class Proposal:
    """A plan that the search considers, with its estimated time.

    Attributes:
        planner: Has the scales, the rounded weights and the INT8 ranges.
        requires: The precision constraints that a fault or the user requires.
        promoted: The layers that a rung runs in a higher precision to reduce rounding error.
        split: Whether FP32 Conv and GEMM layers use 3xTF32.
        placer: Assigns the layers to DLA or the GPU.
        twin: The planner fitted to the other half of the samples, for cross-validation.
    """

    label: str
    problem: Problem
    planner: Planner
    requires: tuple[Layer, ...] = ()
    promoted: tuple[Layer, ...] = ()
    split: bool = False
    placer: Placer | None = None
    twin: Planner | None = None

    @cached_property
    def layers(self) -> Mapping[str, Layer]:
        """The listed layers. If one is listed twice, the higher precision wins, and then GPU."""
        listed = (*self.promoted, *self.requires)
        ordered = sorted(listed, key=lambda layer: (layer.dtype.rank, layer.device == "gpu"))
        return {layer.name: layer for layer in ordered}

    def precision(self, node: str) -> Precision:
        """Return a node's precision before any DLA placement, without building the plan."""
        if layer := self.layers.get(node):
            return layer.dtype
        group = self.planner.int8_groups.get(node)
        in_int8 = group and self.layers.keys().isdisjoint(group)
        return Precision.INT8 if in_int8 else self.planner.base.default

    @cached_property
    def candidate(self) -> Candidate:
        stats, plan = self.planner.stats, self.planner.plan(self.layers)
        if self.placer:
            plan = self.placer.placed(plan)
        exact = (stats.model.nodes[x.name] for x in plan.layers if x.dtype is Precision.FP32)
        split = tuple(node.name for node in exact if self.split and sum_in(stats.model, node))
        return Candidate(stats.structure, replace(plan, split_products=split))

    @property
    def twin_candidate(self) -> Candidate | None:
        if not self.twin or not self.plan.fitted_to:
            return None
        return replace(self, planner=self.twin).candidate

    @property
    def plan(self) -> Plan:
        return self.candidate.plan

    @property
    def stores_int8(self) -> bool:
        """Whether its INT8 layers store their results in INT8 too."""
        return bool(self.planner.int8 and self.planner.int8.outputs)

    @property
    def is_baseline(self) -> bool:
        return self.label == FP32_LABEL

    @cached_property
    def time(self) -> float:
        """The estimated time, relative to plain conversion of the same form of the model.

        For DLA, the work on the GPU and the transitions count once more.
        """
        planner, problem = self.planner, self.problem
        exact = [name for name, layer in self.layers.items() if layer.dtype is Precision.FP32]
        widened = () if problem.fused_with_constants.isdisjoint(exact) else problem.fused

        def as_built(node: str) -> Precision:
            planned = self.precision(node)
            return Precision.TF32 if node in widened and not planned.stores_fp32 else planned

        total = planner.costs.of(
            as_built,
            self.split,
            planner.solution.exponents,
            planner.reads,
            stores_int8=self.stores_int8,
        )
        nodes = planner.stats.model.nodes
        total *= _WITHOUT_TF32 if any(nodes[name].kind in WITH_TF32 for name in exact) else 1
        total += self.placer.price(self.plan) if self.placer else 0.0
        return total / (sum(planner.costs.in_fp16.values()) or 1.0) or 1.0

    @cached_property
    def price(self) -> float:
        """The work in FP32, and for DLA also that on the GPU and in transitions."""
        work = self.planner.costs.fp32_work(self.plan)
        return work + (self.placer.price(self.plan) if self.placer else 0.0)

    @property
    def inserted_nodes(self) -> int:
        """How many nodes the scales add."""
        whole = replace(self, split=False, promoted=(), planner=replace(self.planner, int8=None))
        plain = self.plan.int8 or self.split or self.plan.nodes_in(Precision.FP16_FP32_SUM)
        own, nodes = (
            self.planner.stats.model.nodes,
            (whole if plain else self).candidate.model.nodes,
        )
        return sum(
            name not in own and n.op not in ("Cast", "Identity") for name, n in nodes.items()
        )

    @cached_property
    def without_int8(self) -> Proposal:
        default = self.planner.base.default
        return replace(
            self,
            label=WITHOUT_INT8,
            planner=replace(self.planner, int8=None),
            twin=self.twin and replace(self.twin, int8=None),
            requires=tuple(x for x in self.requires if x.reason != NO_FASTER),
            promoted=tuple(x for x in self.promoted if x.dtype is not default),
        )

    def __str__(self) -> str:
        """Name the plan in trials. The report looks up the baselines by their bare labels."""
        return self.label if self.label == WITHOUT_INT8 else self.description

    @property
    def description(self) -> str:
        plan, parts = self.plan, [self.label]
        summed = plan.nodes_in(Precision.FP16_FP32_SUM)
        parts += ["rounded weights"] if plan.weights_in_use else []
        parts += _layers(plan.int8, "in INT8") + _layers(summed, "with FP32 accumulation")
        parts += _layers(plan.fp32_nodes, "in FP32") + _layers(plan.split_products, "in 3xTF32")
        parts += ["no TF32"] if self.candidate.forbids_tf32 and not plan.split_products else []
        parts += _layers(plan.gpu_nodes, "moved to the GPU")
        return self.label if self.is_baseline else ", ".join(parts)


def _layers(layers: Sized, where: str) -> list[str]:
    return [f"{len(layers)} layer{'s' * (len(layers) > 1)} {where}"] if len(layers) else []


@dataclass(frozen=True, eq=False)
class Problem:
    """One form of the model, under the user's options. `rewrites` led to that form.

    All its plans start from `base`. `quantized` describes the Q/DQ nodes that the model came with.
    Under `weak` typing the builder may pick FP32 anywhere, so a pass proves no layer safe.
    """

    stats: Statistics
    options: Options
    platform: Platform = field(default_factory=Platform)
    rewrites: tuple[str, ...] = ()
    placer: Placer | None = None
    base: Plan = field(default_factory=Plan)
    quantized: Quantized | None = None
    weak: bool = False

    def allows(self, strategy: str) -> bool:
        return strategy in self.options.strategies

    @property
    def on_classic_gpu(self) -> bool:
        """Whether the plan is for the GPU, under a specific release of classic TensorRT."""
        return self.platform.is_classic and not self.platform.dla

    @property
    def takes_cache(self) -> bool:
        """Whether the GPU's INT8 layers can be built from a calibration cache.

        That needs weak typing, under which a transformer gets INT8 only from Q/DQ.
        """
        allowed = "weak" in self.platform.typings and self.options.typing != "strong"
        return allowed and self.on_classic_gpu and not self._has_attention

    @cached_property
    def _has_attention(self) -> bool:
        model = self.stats.model
        return any(in_attention(model, node) for node in model.nodes.values())

    @cached_property
    def named(self) -> set[str]:
        """The nodes that the user has given a type, which rewrites must leave unchanged."""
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

    @cached_property
    def costs(self) -> Costs:
        return Costs(self.stats, CLASSIC if self.on_classic_gpu else FUSED)

    @property
    def has_fp32_sums(self) -> bool:
        """Whether the platform has FP16 GEMMs with FP32 accumulation, which needs strong typing."""
        typed = bool(self.platform.tensorrt) and not self.weak
        return typed and self.stats.structure.target == FP16 and not self.placer

    def can_sum_in_fp32(self, node: Node) -> bool:
        """Whether an FP16 GEMM can be made to accumulate in FP32."""
        model, kernels = self.stats.model, kernels_of(self.platform)
        if not self.has_fp32_sums or node.kind not in MATRIX_PRODUCTS:
            return False
        kept = not kernels.drops_casts or node.name in self._flash or takes_epilogue(model, node)
        partners = (second for second, first in self.attention.items() if first == node.name)
        gaining = (model.nodes[name] for name in (node.name, *partners))
        return kept and any(may_sum_in_fp16(model, each, kernels) for each in gaining)

    @cached_property
    def _flash(self) -> set[str]:
        return in_flash_attention(self.stats.model)

    @cached_property
    def attention(self) -> Mapping[str, str]:
        """The first MatMul of each attention block, by the name of its second."""
        return attention_pairs(self.stats.model)

    @cached_property
    def fused(self) -> frozenset[str]:
        """Under weak typing, the nodes of a transformer, which is compiled as one layer."""
        if not self.weak or not self._has_attention:
            return frozenset()
        return frozenset(self.stats.structure.rules.keys() - self.costs.among_convs)

    @cached_property
    def fused_with_constants(self) -> frozenset[str]:
        """The `fused` nodes that read float constants.

        If one of them has its constants in FP32, the builder runs all `fused` nodes in FP32.
        """
        model = self.stats.model
        constants = {name for name in model.weights if model.is_float(name)}
        return frozenset(n for n in self.fused if constants.intersection(model.nodes[n].inputs))

    def in_fp32(self, name: str, reason: str) -> Layer:
        """Return a layer with FP32's range. It is TF32 where that is much faster."""
        quicker = self.stats.model.nodes[name].kind in WITH_TF32
        quicker = quicker or (name in self.fused_with_constants and reason != _BASELINE)
        return Layer(name, reason, Precision.TF32 if quicker else Precision.FP32)

    def planner(self, stats: Statistics, solution: Solution) -> Planner:
        target, io_dtype = self.options.target, self.options.io_dtype
        base = replace(self.base, target=target, rewrites=self.rewrites, io_dtype=io_dtype)
        base = replace(base, platform=self.platform)
        return Planner(stats, base, solution, self.options.headroom, self.costs)

    @cached_property
    def plain(self) -> Proposal:
        """Every node in the target's type, and nothing repaired."""
        bare = Statistics(self.stats.structure, self.stats.ranges)
        return Proposal(plain_label(self.options.target), self, self.planner(bare, Solution()))

    @cached_property
    def fp32(self) -> Proposal:
        """FP32 as trtexec builds it: on the GPU, with TF32 unless --keep-fp32 rules that out."""
        planner, structure = self.plain.planner, self.stats.structure
        planner = replace(planner, base=replace(planner.base, target=structure.target.name))
        kept = (Layer(name, why) for name, why in self.required.items() if why == "user")
        layers = (*(self.in_fp32(name, _BASELINE) for name in structure.rules), *kept)
        return Proposal(FP32_LABEL, self, planner, layers)
