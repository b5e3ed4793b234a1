"""Choose the layers that a start has in INT8, and find those that an engine shows are slower."""

from dataclasses import replace

from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import CONVS
from precfix.model.precision.fusion import fused_groups
from precfix.plan import Layer, Plan
from precfix.repairs.int8.given import Quantized
from precfix.repairs.int8.groups import (
    ALSO_ON_DLA,
    QUANTIZABLE,
    gains_on_gpu,
    is_depthwise,
    weight_axis,
)
from precfix.repairs.int8.ranges import of_mixed_scales
from precfix.repairs.planner import Planner
from precfix.search.evaluator import EngineEvaluator
from precfix.search.named_nodes import matching
from precfix.search.problem import NO_FASTER, Proposal

# Layers that are slower in INT8 are worth another build if they cost this share of the time.
_WORTH_A_BUILD = 0.03
# These operators have INT8 kernels on the GPU too. The first set can take Q/DQ nodes. The second
# runs in INT8 only between layers that store their results in INT8.
_WITH_QUANTIZERS = frozenset({"Add", "Concat", "MaxPool", "AveragePool", "Resize"})
_BETWEEN_CONVS = _WITH_QUANTIZERS | {"GlobalAveragePool", "Mul", "Slice", "BatchNormalization"}
_BETWEEN_CONVS |= {"Relu", "LeakyRelu", "Clip", "Sigmoid", "Tanh", "HardSigmoid", "HardSwish"}


def int8_groups(fp16: Proposal) -> list[list[Node]]:
    stats, plan = fp16.planner.stats, fp16.plan
    barred = plan.listed_on_gpu | matching(stats.model, fp16.problem.options.keep_fp16)
    barred |= fp16.placer.refused if fp16.placer else set()
    return eligible_groups(stats, plan, barred, fp16.problem.quantized)


def eligible_groups(
    stats: Statistics, plan: Plan, barred: frozenset[str], given: Quantized | None
) -> list[list[Node]]:
    """List the fused layers that can gain from INT8, under a plan's scales and on its device."""
    model, on_dla = stats.model, plan.device == "dla"
    mixed = of_mixed_scales(stats)
    barred |= {n.name for n in model.graph.nodes if mixed.intersection(n.inputs + n.outputs)}

    def may_be_int8(node: Node) -> bool:
        """Whether a node may be INT8.

        A scaled Clip may not on DLA, which supports only a few bounds.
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

    free = {node.name for node in model.graph.nodes if may_be_int8(node)}
    free -= {
        name
        for name in free
        if model.nodes[name].kind in QUANTIZABLE and not gains(model.nodes[name])
    }
    groups = fused_groups(model, free, on_dla=on_dla)
    products = [group for group in groups if gains(group[0])]
    between = set() if on_dla or given else _between_convs(model, groups, products)
    return [group for group in groups if gains(group[0]) or group[0].name in between]


def _between_convs(model: Model, groups: list[list[Node]], products: list[list[Node]]) -> set[str]:
    """Find the layers between two INT8 Convs. Running them in INT8 saves two conversions."""
    convs = [group for group in products if group[0].kind in CONVS]
    candidates = [node for node, *_ in groups if node.kind in _BETWEEN_CONVS]
    made = {name for group in convs for name in group[-1].outputs}
    read = {name for group in convs for node in group for name in node.inputs}
    for node in candidates:
        made.update(node.outputs if made.intersection(node.inputs) else ())
    for node in reversed(candidates):
        read.update(node.inputs if read.intersection(node.outputs) else ())
    return {node.name for node in candidates if node.outputs[0] in made & read}


def in_fastest_form(start: Proposal) -> Proposal:
    """Choose the fastest of three forms: INT8 results, Q/DQ with float results, or no INT8.

    The INT8 layers of `start` store their results in INT8. DLA supports only that form, and on the
    GPU it needs a calibration cache.
    """
    if start.placer:
        return start
    other = with_float_results(start)
    best = start if start.problem.takes_cache and start.time < other.time else other
    return best if best.time < start.without_int8.time else start.without_int8


def with_float_results(start: Proposal) -> Proposal:
    """Return the start with Q/DQ only before its INT8 layers.

    The builder fuses a Q into the activation before it, so no activation is INT8 by itself. In
    classic TensorRT, a depthwise Conv has no INT8 kernel with a float result.
    """
    assert start.planner.int8
    model, groups = start.planner.stats.model, start.planner.int8.groups

    def takes_quantizers(head: Node) -> bool:
        has_constant = head.kind == "Add" and len(model.computed_inputs(head)) < 2
        return head.kind in QUANTIZABLE or (head.kind in _WITH_QUANTIZERS and not has_constant)

    groups = tuple(group for group in groups if takes_quantizers(model.nodes[group[0]]))
    quantized = {name for group in groups for name in group}

    def ends_in_int8(group: tuple[str, ...]) -> bool:
        readers = [node for node, _ in model.uses(model.nodes[group[-1]].outputs[0])]
        return quantized.issuperset(node.name for node in readers)

    if start.problem.on_classic_gpu:
        groups = tuple(
            g for g in groups if ends_in_int8(g) or not is_depthwise(model, model.nodes[g[0]])
        )

    def converted(planner: Planner) -> Planner:
        assert planner.int8
        return replace(planner, int8=replace(planner.int8, groups=groups, outputs=False))

    return replace(
        start, planner=converted(start.planner), twin=start.twin and converted(start.twin)
    )


def no_faster_in_int8(proposal: Proposal, engines: EngineEvaluator) -> list[Layer]:
    """Return the layers that the engines' profiles show to be slower in INT8 than in FP16."""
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
