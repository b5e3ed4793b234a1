"""Which layers a start has in INT8, and which of those an engine shows to be no faster."""

from precfix.graph.model import Node
from precfix.plan import Layer
from precfix.repairs.int8.groups import (
    ALSO_ON_DLA,
    QUANTIZABLE,
    fused_groups,
    gains_on_gpu,
    weight_axis,
)
from precfix.repairs.int8.ranges import of_mixed_scales
from precfix.search.evaluator import EngineEvaluator
from precfix.search.named_nodes import matching
from precfix.search.problem import NO_FASTER, Proposal

# Layers that are slower in INT8 are worth another build if they cost this share of the time.
_WORTH_A_BUILD = 0.03


def int8_groups(fp16: Proposal) -> list[list[Node]]:
    stats, plan, given = fp16.planner.stats, fp16.plan, fp16.problem.quantized
    model, on_dla = stats.model, bool(fp16.placer)
    barred = plan.listed_on_gpu | matching(model, fp16.problem.options.keep_fp16)
    barred |= fp16.placer.refused if fp16.placer else set()
    mixed = of_mixed_scales(stats)
    barred |= {n.name for n in model.graph.nodes if mixed.intersection(n.inputs + n.outputs)}

    def is_free(node: Node) -> bool:
        """Tell whether a node may be INT8.

        No scale may meet a Clip on DLA, which takes few bounds.
        """
        scaled = on_dla and node.op == "Clip" and node.outputs[0] in plan.exponents
        known = node.name in stats.structure.rules and node.outputs[0] in stats.ranges
        return known and node.name not in barred and not scaled and not any(node.outputs[1:])

    def gains(head: Node) -> bool:
        if head.kind not in QUANTIZABLE:
            return on_dla and head.kind in ALSO_ON_DLA
        if weight_axis(model, head) is None:
            return False
        if given:
            return head.name in given.products
        return on_dla or gains_on_gpu(model, head, stats.ranges[head.outputs[0]].size)

    free = {node.name for node in model.graph.nodes if is_free(node)}
    free -= {
        name
        for name in free
        if model.nodes[name].kind in QUANTIZABLE and not gains(model.nodes[name])
    }
    return [group for group in fused_groups(model, free, on_dla=on_dla) if gains(group[0])]


def no_faster_in_int8(proposal: Proposal, engines: EngineEvaluator) -> list[Layer]:
    """The groups that the engines' profiles show to be slower in INT8 than in FP16."""
    assert proposal.planner.int8
    ours, theirs = engines.layer_times(proposal), engines.layer_times(proposal.without_int8)
    timed = ours.keys() & theirs.keys()
    lost = {
        names: sum(ours[name] - theirs[name] for name in names)
        for names in proposal.planner.int8.groups
        if names[0] in proposal.plan.int8 and timed.issuperset(names)
    }
    slower = [names for names, time in lost.items() if time > 0]
    worth = sum(map(lost.__getitem__, slower)) > _WORTH_A_BUILD * sum(ours.values())
    default, device = proposal.plan.default, proposal.planner.base.device
    return [Layer(name, NO_FASTER, default, device) for names in slower if worth for name in names]
