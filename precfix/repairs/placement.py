"""Divide a plan's nodes between DLA and the GPU."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain

from precfix.model.graph.model import Model
from precfix.model.legalize.refusals import Refusal
from precfix.plan import Layer, Plan, grouped
from precfix.repairs.partition import Partition
from precfix.results import Segment
from precfix.targets.formats import DLA_TARGETS
from precfix.targets.precision import Precision

# Besides copying its tensors, each segment waits for about this fraction of the model's time.
_WAIT = 0.002
OVER_LIMIT, TOO_SMALL, BY_BUILDER = "segments", "speed", "the builder moved it"


@dataclass(frozen=True)
class Placer:
    """Completes a model's plans with the nodes that must run on the GPU instead of DLA.

    `sizes` has the number of values in each node's output. `refused` has the nodes that DLA does
    not support, according to either the `documented` limits or the builder. With `lists_refused`,
    plans list those nodes too, because no builder will move them to the GPU. With `prunes`, a
    segment stays on DLA only if its work outweighs the cost of its transitions.
    """

    partition: Partition
    sizes: Mapping[str, int]
    documented: Mapping[str, Refusal]
    refused: frozenset[str]
    limit: int
    lists_refused: bool
    prunes: bool = True

    def as_built(self, plan: Plan, on_gpu: Collection[str] | None) -> "Placer":
        """Return a placer whose refused nodes are those that the builder moved to the GPU."""
        if on_gpu is None:
            return self
        return replace(self, refused=frozenset(on_gpu) - (plan.listed_on_gpu - self.refused))

    def tightened(self, plan: Plan, built: Sequence[Sequence[str]]) -> "Placer":
        """Return a stricter placer, after an engine was built with too many DLA segments.

        If the known refusals do not explain the extra segments, those with the least work leave
        DLA.
        """
        lost: list[Sequence[str]] = []
        if len(self.partition.on_dla(self._on_gpu(plan))) <= self.limit:
            lost = sorted(built, key=self._share)[: -self.limit]
        return replace(self, refused=self.refused.union(*lost), lists_refused=True)

    def placed(self, plan: Plan) -> Plan:
        """Add the nodes that must move to the GPU to meet the limit on segments.

        A plan that leaves nothing on DLA becomes a plan for the GPU.
        """
        taken, on_gpu = plan.listed_on_gpu, self._on_gpu(plan)
        if plan.gpu_nodes and not self.partition.on_dla(on_gpu):
            return replace(plan, target=DLA_TARGETS[plan.target], layers=plan.fp32_nodes)
        surplus = self.partition.surplus(on_gpu, self.limit)
        others = self.partition.on_dla(on_gpu | surplus)[1:] if self.prunes else ()
        small = (part for part in others if part.share < self._transitions(part))
        reasons = {name: self.why_refused(name) for name in self.refused if self.lists_refused}
        reasons |= dict.fromkeys(surplus, f"{OVER_LIMIT}: the limit is {self.limit}")
        reasons |= {name: TOO_SMALL for part in small for name in part.nodes}
        moved = (name for name in self.partition.sources if name in reasons and name not in taken)
        kept = (x for x in plan.layers if x.name in taken or x.name not in reasons)
        groups = grouped([*kept, *(Layer(name, reasons[name], Precision.FP16) for name in moved)])
        layers = tuple(chain.from_iterable(groups.values()))
        return replace(plan, layers=layers, max_dla_segments=self.limit)

    def why_refused(self, name: str) -> str:
        known = self.documented.get(name)
        return f"unsupported: {known.what}" if known else BY_BUILDER

    def segments(self, plan: Plan) -> list[Segment]:
        return self.partition.segments(self._on_gpu(plan))

    def price(self, plan: Plan) -> float:
        """Estimate a placed plan's GPU work and transitions, in the units of `Costs`."""
        parts = self.segments(plan)
        shares = (part.share if part.device == "gpu" else self._transitions(part) for part in parts)
        return self.partition.total * sum(shares)

    def losses(self, plan: Plan) -> dict[str, float]:
        """Estimate, for each node on DLA, the work that DLA loses if the node moves to the GPU.

        That is the work from the node to the nearer end of its segment, which may have to move too.
        """
        found: dict[str, float] = {}
        for part in self.partition.on_dla(self._on_gpu(plan)):
            shares = [self.partition.shares[name] for name in part.nodes]
            for name, own, upto in zip(part.nodes, shares, accumulate(shares), strict=True):
                found[name] = self.partition.total * min(upto, part.share - upto + own)
        return found

    def fallbacks(self, plan: Plan, reason: str) -> list[Layer]:
        """List a GPU fallback for each node on DLA, starting with those at the ends of segments.

        The rest follow in graph order, so that applying any prefix of the list adds no transition.
        """
        parts = [part for part in self.segments(plan) if part.device == "dla"]
        edges = [name for p in parts for name in dict.fromkeys((p.nodes[0], p.nodes[-1]))]
        inner = [name for part in parts for name in part.nodes[1:-1]]
        return [Layer(name, reason, Precision.FP16) for name in edges + inner]

    def _share(self, names: Iterable[str]) -> float:
        return sum(self.partition.shares.get(name, 0.0) for name in names)

    def _transitions(self, part: Segment) -> float:
        """Estimate the cost of entering and leaving a segment, as a share of the model's time.

        Each tensor that enters or leaves is read and written once more, to change its layout.
        """
        inside, sources = set(part.nodes), self.partition.sources
        transition = {u for v in sources for u in sources[v] if (u in inside) != (v in inside)}
        return (
            _WAIT + 2 * sum(self.sizes.get(name, 0) for name in transition) / self.partition.total
        )

    def _on_gpu(self, plan: Plan) -> frozenset[str]:
        if plan.device != "dla":
            return frozenset(self.partition.sources)
        return self.refused | plan.listed_on_gpu


def with_inserted(model: Model, own: Collection[str], on_gpu: Collection[str]) -> set[str]:
    """Extend `on_gpu` by the inserted nodes that would otherwise start a DLA segment.

    `own` has the nodes of the original model. An inserted node stays on DLA only if it is connected
    to one of those that runs there.
    """
    sources = Partition(model, {}).sources
    on_dla = {name for name in sources if name in own and name not in on_gpu}
    for name in sources:
        if name not in own and sources[name] & on_dla:
            on_dla.add(name)
    for name in reversed(sources):
        if name in on_dla:
            on_dla.update(source for source in sources[name] if source not in own)
    return {*on_gpu, *(sources.keys() - on_dla)}
