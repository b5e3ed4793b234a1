"""The start and the moves that INT8 adds to the search."""

from dataclasses import replace

from precfix.graph.model import Node
from precfix.repairs.int8.groups import (
    ALSO_ON_DLA,
    QUANTIZABLE,
    fused_groups,
    gains_on_gpu,
    weight_axis,
)
from precfix.repairs.int8.ranges import activation_ranges
from precfix.repairs.planner import Quantization
from precfix.search.evaluator import EngineEvaluator, Evaluator
from precfix.search.named_nodes import matching
from precfix.search.problem import NO_FASTER, Move, Proposal, to_fp16
from precfix.search.starts import may_round, rounded_weights

# Layers that are slower in INT8 are worth another build if they cost this share of the time.
_WORTH_A_BUILD = 0.03


def in_int8(fp16: Proposal, emulator: Evaluator, indices: list[int], *, weak: bool) -> Proposal:
    """The plan with every layer in INT8 that can gain by it. Its FP32 layers stay."""
    model, given, on_dla = fp16.planner.stats.model, fp16.problem.quantized, bool(fp16.placer)
    if not (groups := _groups(fp16)):
        return fp16
    names = tuple(tuple(node.name for node in group) for group in groups)
    layers = [name for group in names for name in group]
    emulator.progress("Choosing the ranges for INT8")
    samples = map(emulator.comparator.reference.samples.get, indices)
    ranges = activation_ranges(model, layers, samples, on_dla=on_dla)
    ranges |= given.ranges if given else {}
    rounds = may_round(fp16, emulator, indices)
    weights = rounded_weights(fp16, emulator, indices, set(layers)) if rounds else ()
    as_cache = weak and bool(on_dla or fp16.plan.platform.is_classic)
    int8 = Quantization(names, ranges, as_cache, weights)
    requires = (*fp16.requires, *(layer for move in fp16.moves for layer in move))
    planner = replace(fp16.planner, int8=int8)
    return replace(fp16, planner=planner, requires=requires, moves=(), minimal_on=None)


def _groups(fp16: Proposal) -> list[list[Node]]:
    stats, plan, given = fp16.planner.stats, fp16.plan, fp16.problem.quantized
    model, on_dla = stats.model, bool(fp16.placer)
    barred = plan.listed_on_gpu | matching(model, fp16.problem.options.keep_fp16)
    barred |= fp16.placer.refused if fp16.placer else set()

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


def no_faster_in_int8(proposal: Proposal, engines: EngineEvaluator) -> list[Move]:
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
    return [to_fp16(proposal, names, NO_FASTER) for names in slower if worth]
