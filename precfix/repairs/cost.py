"""Count what a candidate adds to plain conversion, and estimate what that costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from precfix.calibration.statistics import Statistics
from precfix.graph.model import SHAPE_READERS, Model, Node
from precfix.graph.operators import COMPUTE_BOUND, CONVS, MOVEMENT
from precfix.graph.weights import REDUCED
from precfix.plan import Plan

# Rough properties of a GPU, in the time that it takes to move one FP16 element.
_MULTIPLY_ADDS_PER_ELEMENT = 200.0
_FP32_ARITHMETIC = 6.0
INT8_TIME = 0.55  # of a layer's time in FP16
_FUSED_SHARE = 0.25  # most elementwise nodes fuse into a neighbour


@dataclass(frozen=True)
class Cost:
    """A candidate's estimated time.

    Times have no unit and are no latencies; only their ratios between candidates mean much.
    `fp32_work` is the part of the `estimate` that FP32 layers take, Casts aside.
    """

    estimate: float
    fp32_work: float
    inserted: int
    by_node: Mapping[str, float]


def cost_of(model: Model, stats: Statistics, plan: Plan) -> Cost:
    """Estimate a plan's time.

    `model` is the plan's, but with no split product and no INT8. Those are priced here.
    """
    sizes = {name: weight.size for name, weight in model.weights.items()}
    sizes |= {name: found.size for name, found in stats.ranges.items()}
    inserted, fp32_work, split = 0, 0.0, frozenset(plan.split_products)
    by_node: dict[str, float] = {}
    for node in model.nodes.values():
        source = stats.model.nodes.get(node.name)
        floats = [name for name in (*node.inputs, *node.outputs) if model.is_float(name)]
        if not floats or node.kind in SHAPE_READERS:
            continue
        size = sizes.get(source.outputs[0] if source else node.inputs[0], 1)
        sizes.setdefault(node.outputs[0], size)
        in_fp32 = not any(model.dtype(name) in REDUCED for name in floats)
        traffic = sum(sizes.get(name, 1) for name in floats) * (2 if in_fp32 else 1)
        if node.kind in COMPUTE_BOUND:
            work = _multiply_adds(model, node, sizes) / _MULTIPLY_ADDS_PER_ELEMENT
            once = max(traffic, work * (_FP32_ARITHMETIC if in_fp32 else 1))
            time = once * (3 if node.name in split else 1)
        else:
            time = _FUSED_SHARE * (
                size * (2 if in_fp32 else 1) if node.kind in MOVEMENT else traffic
            )
        time *= INT8_TIME if node.name in plan.int8 else 1
        adds_node = not source and node.op not in ("Cast", "Identity")
        at_binding = not model.interface.keys().isdisjoint((*node.inputs, *node.outputs))
        by_node[node.name] = 0.0 if adds_node and at_binding else time  # it fuses with the Cast
        inserted += adds_node
        if node.name in plan.pinned or (adds_node and in_fp32 and not at_binding):
            fp32_work += max(1.0, time)
    return Cost(sum(by_node.values()), fp32_work, inserted, by_node)


def _multiply_adds(model: Model, node: Node, sizes: dict[str, int]) -> float:
    out = sizes[node.outputs[0]]
    kernel = model.weights.get(node.inputs[-1 if len(node.inputs) < 2 else 1])
    if kernel and node.kind in CONVS:
        moved = out if node.kind == "Conv" else sizes.get(node.inputs[0], 1)
        return moved * kernel.size / max(1, kernel.shape[0])
    return math.sqrt(out * math.prod(sizes.get(name, 1) for name in node.inputs[:2]))
