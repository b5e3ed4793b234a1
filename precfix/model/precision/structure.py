"""The facts about a model's precisions that need neither samples nor a plan."""

from collections.abc import Mapping
from functools import cached_property

from precfix.model.graph.model import Model, Node
from precfix.model.precision.scaling_rules import ScalingRule, rule_for
from precfix.model.precision.slots import Precisions, precisions, quantized_region
from precfix.targets.formats import Format


class Structure:
    """A normalised model, with the precisions and scaling rules of its nodes for one format."""

    def __init__(self, model: Model, target: Format) -> None:
        self.model = model
        self.target = target

    @cached_property
    def precisions(self) -> Precisions:
        return precisions(self.model, self.target)

    @cached_property
    def rules(self) -> Mapping[str, ScalingRule]:
        """The scaling rule of each node whose precision a plan can set.

        No scale passes through any other node, nor through a quantized one.
        """
        model = self.model
        quantized = quantized_region(model) if model.reduced_nodes else set()
        return {
            name: rule_for(model, model.nodes[name], scalable=name not in quantized)
            for name in self.precisions.free
        }

    def typed_slots(self, node: Node) -> list[int]:
        """List the slots that are in reduced precision unless the node is kept in FP32."""
        free = self.precisions.free.get(node.name)
        return [*sorted(free.operands), *(~i for i in sorted(free.results))] if free else []
