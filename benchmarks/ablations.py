"""Models that differ from another in one respect, to show what that respect is worth."""

from collections.abc import Iterator
from dataclasses import replace

from precfix.backends.base import Candidate, FixedModel
from precfix.model.graph.model import Model, Node, make_node
from precfix.model.graph.weights import FLOAT
from precfix.model.precision.structure import Structure
from precfix.plan import Plan
from precfix.repairs.rewrites import REWRITES, applicable
from precfix.targets.formats import BF16
from precfix.targets.platforms import Platform


def single_rewrites(original: Structure, platform: Platform) -> dict[str, Candidate]:
    """Plain conversion after each rewrite that applies. Only their latencies mean something."""
    found = {}
    for name in REWRITES:
        made, model = applicable(original.model, [name], platform)
        if made:
            found[f"rewrite:{name}"] = Candidate(Structure(model, original.target), Plan())
    return found


def with_bf16_islands(model: Model) -> FixedModel:
    """A repaired model that has no float input, with BF16 in place of all its inner FP32."""

    def rule(node: Node) -> Iterator[Node]:
        if node.op == "Cast" and node.attribute("to") == FLOAT:
            node = node.with_attributes(to=BF16.onnx_type)
        if (result := node.outputs[0]) in model.interface:
            yield replace(node, outputs=(f"{result}/bf16",))
            node = make_node("Cast", [f"{result}/bf16"], result, f"{result}/fp32", to=FLOAT)
        yield node

    weights = {
        name: weight.cast(BF16.onnx_type) if weight.dtype == FLOAT else weight
        for name, weight in model.weights.items()
    }
    return FixedModel(replace(model, graph=model.graph.expand(rule), weights=weights))
