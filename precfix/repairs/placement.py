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

# Besides the copying of its tensors, a segment costs about this share of the model's time in waits.
_WAIT = 0.002
OVER_LIMIT, TOO_SMALL, BY_BUILDER = "segments", "speed", "the builder moved it"


@dataclass(frozen=True)
class Placer:
    """Completes the plans for one model. `sizes` has the number of values that each node makes.

    `refused` are the nodes that DLA does not take: the `documented` ones, or as the builder found.
    With `lists_refused`, plans name those too, since no builder will move them. Where `prunes`,
    a segment stays only if it does more work than its transitions cost.
    """

    partition: Partition
    sizes: Mapping[str, int]
    documented: Mapping[str, Refusal]
    refused: frozenset[str]
    limit: int
    lists_refused: bool
    prunes: bool = True

    def as_built(self, plan: Plan, on_gpu: Collection[str] | None) -> "Placer":
        """Add the builder's refusals, given what the plan's engine runs on the GPU."""
        if on_gpu is None:
            return self
        return replace(self, refused=frozenset(on_gpu) - (plan.listed_on_gpu - self.refused))

    def tightened(self, plan: Plan, built: Sequence[Sequence[str]]) -> "Placer":
        """Make a placer for an engine that has too many segments.

        Unexplained cuts cost the lightest segments.
        """
        lost: list[Sequence[str]] = []
        if len(self.partition.on_dla(self._on_gpu(plan))) <= self.limit:
            lost = sorted(built, key=self._share)[: -self.limit]
        return replace(self, refused=self.refused.union(*lost), lists_refused=True)

    def placed(self, plan: Plan) -> Plan:
        """Move what the limit on segments asks for. A plan that empties DLA is one for the GPU."""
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
        """The work that a placed plan leaves to the GPU, and its transitions, as `Costs` counts."""
        parts = self.segments(plan)
        shares = (part.share if part.device == "gpu" else self._transitions(part) for part in parts)
        return self.partition.total * sum(shares)

    def losses(self, plan: Plan) -> dict[str, float]:
        """Give the work from each node to its segment's nearer end, which may leave DLA with it."""
        found: dict[str, float] = {}
        for part in self.partition.on_dla(self._on_gpu(plan)):
            shares = [self.partition.shares[name] for name in part.nodes]
            for name, own, upto in zip(part.nodes, shares, accumulate(shares), strict=True):
                found[name] = self.partition.total * min(upto, part.share - upto + own)
        return found

    def fallbacks(self, plan: Plan, reason: str) -> list[Layer]:
        """List a move to the GPU for each node on DLA. First come those that cut no segment in two.

        The rest follow in order, so that moving any prefix of the list adds no transition.
        """
        parts = [part for part in self.segments(plan) if part.device == "dla"]
        edges = [name for p in parts for name in dict.fromkeys((p.nodes[0], p.nodes[-1]))]
        inner = [name for part in parts for name in part.nodes[1:-1]]
        return [Layer(name, reason, Precision.FP16) for name in edges + inner]

    def _share(self, names: Iterable[str]) -> float:
        return sum(self.partition.shares.get(name, 0.0) for name in names)

    def _transitions(self, part: Segment) -> float:
        """A tensor that enters or leaves is read and written once more, in another layout."""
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
    """Add to `on_gpu` the inserted nodes that touch none on DLA, and so would start a segment."""
    sources = Partition(model, {}).sources
    on_dla = {name for name in sources if name in own and name not in on_gpu}
    for name in sources:
        if name not in own and sources[name] & on_dla:
            on_dla.add(name)
    for name in reversed(sources):
        if name in on_dla:
            on_dla.update(source for source in sources[name] if source not in own)
    return {*on_gpu, *(sources.keys() - on_dla)}
