"""Divide a model between DLA and the GPU."""

from collections.abc import Collection, Mapping

from precfix.graph.model import SHAPE_READERS, Model
from precfix.repairs.dla_limits import computes
from precfix.results import Segment


def segments(model: Model, on_gpu: Collection[str], work: Mapping[str, float]) -> list[Segment]:
    """The fewest runs on one device, in order. Each DLA segment takes a loadable."""
    reached: dict[str, int] = {}  # the stage after which a tensor exists; odd ones are the GPU's
    stages: dict[int, list[str]] = {}
    for node in model.nodes.values():
        stage = max((reached.get(name, 0) for name in node.operands), default=0)
        if computes(model, node):
            stage += stage % 2 != (node.name in on_gpu)
            stages.setdefault(stage, []).append(node.name)
        reached |= dict.fromkeys(node.outputs, 0 if node.kind in SHAPE_READERS else stage)
    total = sum(work.get(name, 0.0) for names in stages.values() for name in names) or 1.0
    return [
        Segment(
            "gpu" if stage % 2 else "dla",
            tuple(names),
            sum(work.get(n, 0.0) for n in names) / total,
        )
        for stage, names in sorted(stages.items())
    ]


def over_limit(
    model: Model, on_gpu: Collection[str], work: Mapping[str, float], limit: int
) -> set[str]:
    """The nodes of the lightest DLA segments, as many as must go to stay within the limit."""
    on_dla = [part for part in segments(model, on_gpu, work) if part.device == "dla"]
    surplus = sorted(on_dla, key=lambda part: -part.share)[limit:]
    return {name for part in surplus for name in part.nodes}


def by_crossings(model: Model, on_gpu: Collection[str], work: Mapping[str, float]) -> list[str]:
    """The nodes on DLA, first those that can leave it without cutting a segment in two.

    The rest follow in order, so that moving any prefix of the list adds no crossing.
    """
    edges: list[str] = []
    inner: list[str] = []
    for part in segments(model, on_gpu, work):
        if part.device == "dla":
            edges += dict.fromkeys((part.nodes[0], part.nodes[-1]))
            inner += part.nodes[1:-1]
    return edges + inner
