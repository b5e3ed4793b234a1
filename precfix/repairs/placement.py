"""Divide a model between DLA and the GPU."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from itertools import chain

from precfix.graph.model import SHAPE_READERS, Model
from precfix.plan import Layer, Plan, grouped
from precfix.repairs.dla_limits import Chip, computes
from precfix.results import DlaUse, Segment

# A DLA segment with less of the work than this may cost more in crossings than it saves.
_SMALL_SEGMENT = 0.002


def segments(model: Model, on_gpu: Collection[str], work: Mapping[str, float]) -> list[Segment]:
    """The fewest runs on one device, in order. Each DLA segment takes a loadable."""
    reached: dict[str, int] = {}  # the stage after which a tensor exists; odd ones are the GPU's
    stages: dict[int, list[str]] = {}
    for node in model.nodes.values():
        stage = max((reached.get(name, 0) for name in node.operands), default=0)
        if computes(model, node):
            stage += stage % 2 != (node.name in on_gpu)
            stages.setdefault(stage, []).append(node.name)
        reached |= dict.fromkeys(node.outputs, 0 if node.kind in SHAPE_READERS else stage)
    total = sum(work.get(name, 0.0) for names in stages.values() for name in names) or 1.0
    return [
        Segment(
            "gpu" if stage % 2 else "dla",
            tuple(names),
            sum(work.get(n, 0.0) for n in names) / total,
        )
        for stage, names in sorted(stages.items())
    ]


@dataclass(frozen=True)
class Placer:
    """Completes the plans for one model on one chip. `work` is each node's share of the time.

    `refused` are the nodes that DLA does not take: as documented, or as the builder found. With
    `lists_refused`, plans name those too, since no builder will move them.
    """

    model: Model
    chip: Chip
    work: Mapping[str, float]
    refused: frozenset[str]
    lists_refused: bool

    def as_built(self, plan: Plan, on_gpu: Collection[str] | None) -> "Placer":
        """With the builder's refusals, given what the plan's engine runs on the GPU."""
        if on_gpu is None:
            return self
        asked = {layer.name for layer in plan.layers}
        return replace(self, refused=frozenset(on_gpu) - (asked - self.refused))

    def placed(self, plan: Plan) -> Plan:
        """Move what the limit on loadables asks for. A plan that empties DLA is one for the GPU."""
        taken = {layer.name for layer in plan.layers}
        if plan.gpu_nodes and not any(part.device == "dla" for part in self._segments(plan)):
            return replace(plan, target="fp16", layers=plan.fp32_nodes)
        parts = sorted(
            (p for p in self._segments(plan) if p.device == "dla"), key=lambda p: -p.share
        )
        surplus = (name for part in parts[self.chip.loadables :] for name in part.nodes)
        reasons = dict(self.chip.unsupported if self.lists_refused else {})
        reasons |= dict.fromkeys(surplus, f"loadables: a DLA core holds {self.chip.loadables}")
        moved = (Layer(name, why, "fp16") for name, why in reasons.items() if name not in taken)
        groups = grouped([*plan.layers, *moved])
        return replace(plan, layers=tuple(chain.from_iterable(groups.values())))

    def fallbacks(self, plan: Plan, reason: str) -> list[tuple[Layer, ...]]:
        """A move to the GPU for each node on DLA. First come those that cut no segment in two.

        The rest follow in order, so that moving any prefix of the list adds no crossing.
        """
        chosen = [layer for layer in plan.layers if not layer.reason.startswith("loadables")]
        parts = [
            p for p in self._segments(replace(plan, layers=tuple(chosen))) if p.device == "dla"
        ]
        edges = [name for p in parts for name in dict.fromkeys((p.nodes[0], p.nodes[-1]))]
        inner = [name for part in parts for name in part.nodes[1:-1]]
        return [(Layer(name, reason, "fp16"),) for name in edges + inner]

    def islands(self, plan: Plan) -> tuple[Layer, ...]:
        """One move that takes the small inner segments off DLA."""
        parts = self._segments(plan)[1:-1] if plan.target == "dla" else ()
        small = (part for part in parts if part.device == "dla" and part.share < _SMALL_SEGMENT)
        return tuple(Layer(name, "speed", "fp16") for part in small for name in part.nodes)

    def use(self, plan: Plan, *, confirmed: bool) -> DlaUse:
        parts = self._segments(plan)
        reasons = dict(self.chip.unsupported)
        reasons |= {layer.name: layer.reason for layer in plan.gpu_nodes}
        reasons |= {x.name: f"FP32, which DLA lacks ({x.reason})" for x in plan.fp32_nodes}
        other = "the builder moved it" if plan.target == "dla" else "wrong on DLA"
        on_gpu = (name for part in parts if part.device == "gpu" for name in part.nodes)
        share = sum(part.share for part in parts if part.device == "dla")
        return DlaUse(share, tuple(parts), confirmed, {n: reasons.get(n, other) for n in on_gpu})

    def _segments(self, plan: Plan) -> list[Segment]:
        on_gpu = self.refused.union(layer.name for layer in plan.layers if layer.device == "gpu")
        return segments(self.model, on_gpu if plan.target == "dla" else self.model.nodes, self.work)
