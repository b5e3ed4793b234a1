"""Count what a candidate adds to plain conversion, and estimate what that costs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from precfix.analysis.ranges import Ranges
from precfix.backends.base import Candidate
from precfix.graph.model import SHAPE_READERS, Model, Node
from precfix.graph.rules import CONVS, MOVEMENT
from precfix.graph.weights import NARROW
from precfix.plan import Plan
from precfix.repairs.solver import HEAVY

# Rough properties of a GPU, in the time that it takes to move one narrow element.
_MULTIPLY_ADDS_PER_ELEMENT = 200.0
_FP32_ARITHMETIC = 6.0
_FUSED_SHARE = 0.25  # most light nodes fuse into a neighbour


@dataclass(frozen=True)
class Cost:
    """`estimate` has no unit and is no latency; only its ratio between candidates means much."""

    heavy_fp32: int
    fp32_nodes: int
    inserted: int
    estimate: float
    by_node: Mapping[str, float]
    multiply_adds: float


def cost_of(candidate: Candidate, ranges: Ranges, forms: Plan) -> Cost:
    """The products that `forms` splits or narrows are plain in the candidate, and priced here."""
    split, narrow = frozenset(forms.split_products), frozenset(forms.narrow_products)
    original, model = candidate.structure.model, candidate.model
    sizes = {name: weight.size for name, weight in model.weights.items()}
    sizes |= {name: seen.size for name, seen in ranges.items()}
    heavy = wide_nodes = inserted = 0
    by_node: dict[str, float] = {}
    arithmetic = 0.0
    for node in model.nodes.values():
        source = original.nodes.get(node.name)
        floats = [name for name in (*node.inputs, *node.outputs) if model.is_float(name)]
        if not floats or node.kind in SHAPE_READERS:
            continue
        size = sizes.get(source.outputs[0] if source else node.inputs[0], 1)
        sizes.setdefault(node.outputs[0], size)
        wide = not any(model.dtype(name) in NARROW for name in floats)
        if source:
            wide_nodes += node.name in candidate.plan.pinned
            heavy += node.name in candidate.plan.pinned and node.kind in HEAVY
        elif node.op not in ("Cast", "Identity"):
            inserted += 1
            wide_nodes += wide and not model.interface.keys() & {*node.inputs, *node.outputs}
        traffic = sum(sizes.get(name, 1) for name in floats) * (2 if wide else 1)
        if node.kind in HEAVY:
            arithmetic += (count := _multiply_adds(model, node, sizes))
            work = count / _MULTIPLY_ADDS_PER_ELEMENT
            slowness, terms = (1, 2) if node.name in narrow else (_FP32_ARITHMETIC, 3)
            once = max(traffic, work * (slowness if wide else 1))
            by_node[node.name] = once * (terms if node.name in split else 1)
        else:
            by_node[node.name] = _FUSED_SHARE * (
                size * (2 if wide else 1) if node.kind in MOVEMENT else traffic
            )
    return Cost(heavy, wide_nodes, inserted, sum(by_node.values()), by_node, arithmetic)


def _multiply_adds(model: Model, node: Node, sizes: dict[str, int]) -> float:
    out = sizes[node.outputs[0]]
    kernel = model.weights.get(node.inputs[-1 if len(node.inputs) < 2 else 1])
    if kernel and node.kind in CONVS:
        moved = out if node.kind == "Conv" else sizes.get(node.inputs[0], 1)
        return moved * kernel.size / max(1, kernel.shape[0])
    return math.sqrt(out * math.prod(sizes.get(name, 1) for name in node.inputs[:2]))
