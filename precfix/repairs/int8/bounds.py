"""Remove the Min that equalization leaves of a Clip, where the next QuantizeLinear saturates.

    Q(Min(x, b)) = Q(x), if Q saturates at or below each channel's bound b

TensorRT can then fuse the Conv, its Relu and the Q into one kernel, as it did with the Clip.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from precfix.model.graph.model import Model, Node
from precfix.model.precision.fusion import least_bound
from precfix.targets.formats import INT8_STEPS

# A range has a margin over what the samples need. It is narrowed by at most this factor to make a
# Min redundant.
_MOST_NARROWED = 1.5
_ROUNDING = 1.001  # allows for the rounding of a stored range, and is much less than one step


def within_bounds(model: Model, ranges: Mapping[str, float]) -> dict[str, float]:
    """Narrow each range that is slightly above the bound of the Min that produces its tensor."""
    bounds = {name: least_bound(model, model.producers.get(name)) for name in ranges}
    near = {k: b for k, b in bounds.items() if b and b < ranges[k] <= _MOST_NARROWED * b}
    return {**ranges, **near}


def without_needless_bounds(model: Model, names: Collection[str]) -> Model:
    """Drop each named Min whose readers are all Q nodes that saturate within its bounds."""

    def is_needless(node: Node) -> bool:
        if not (bound := least_bound(model, node)) or node.outputs[0] in model.interface:
            return False
        readers = (reader for reader, _ in model.uses(node.outputs[0]))
        steps = (q.kind == "QuantizeLinear" and model.scalar(q.inputs[1]) for q in readers)
        return all(step and step * INT8_STEPS <= _ROUNDING * bound for step in steps)

    needless = filter(is_needless, map(model.nodes.__getitem__, names))
    sources = {node.outputs[0]: node.inputs[0] for node in needless}

    def rule(node: Node) -> Iterator[Node]:
        yield replace(node, inputs=tuple(sources.get(name, name) for name in node.inputs))

    return replace(model, graph=model.graph.expand(rule)).pruned() if sources else model
