"""Cut a graph into segments for DLA and the GPU. Each DLA segment takes a loadable."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components, maximum_flow

from precfix.model.graph.model import SHAPE_READERS, Model
from precfix.model.graph.weights import Array
from precfix.model.legalize.dla.limits import computes
from precfix.results import Segment

# Shares of the work are scaled to integer capacities by the first number. Their sum must stay below
# the second, which is the capacity of an edge that must never be cut.
_WHOLE, _UNCUT = 2**22, 2**29


def total_share(shares: Iterable[float]) -> float:
    """Add up shares of the work, so that rounding errors cannot take the sum above 1."""
    return min(1.0, sum(shares))


class Partition:
    """Assigns a model's computing nodes to stages that alternate between the GPU and DLA.

    The stages with odd numbers run on DLA.
    """

    def __init__(self, model: Model, work: Mapping[str, float]) -> None:
        self.sources: dict[str, set[str]] = {}  # the nodes whose results each one reads
        makers: dict[str, set[str]] = {}
        for node in model.nodes.values():
            read = (makers.get(name, ()) for name in (*node.operands, *node.needs))
            found = set[str]() if node.kind in SHAPE_READERS else set[str]().union(*read)
            if computes(model, node):
                self.sources[node.name], found = found, {node.name}
            makers |= dict.fromkeys(node.outputs, found)
        self._names = list(self.sources)
        self.total = sum(work.get(name, 0.0) for name in self._names) or 1.0
        self.shares = {name: work.get(name, 0.0) / self.total for name in self._names}

    @cached_property
    def _edges(self) -> Array:
        """The graph's edges, with producers in the first row and their readers in the second."""
        index = {name: place for place, name in enumerate(self._names)}
        pairs = [(index[u], index[v]) for v, sources in self.sources.items() for u in sources]
        return np.array(sorted(pairs), int).reshape(-1, 2).T

    def segments(self, on_gpu: Collection[str]) -> list[Segment]:
        """List the segments in the order in which they run.

        Parts of a DLA stage that no tensor connects are separate segments.
        """
        stages: dict[str, int] = {}
        for name, sources in self.sources.items():
            stage = max((stages[source] for source in sources), default=0)
            stages[name] = stage + (stage % 2 == (name in on_gpu))
        levels, (sources, readers) = np.array([*stages.values()], int), self._edges
        parts = self._joined(levels)
        # A part of a DLA stage is postponed if it can then join the segment that reads it.
        for part in dict.fromkeys(parts[levels % 2 == 1][::-1]):
            later = levels[readers[(parts[sources] == part) & (parts[readers] != part)]]
            if later.size and later.min() % 2:
                levels[parts == part] = later.min()
        groups: dict[tuple[int, int], list[str]] = {}
        for name, level, part in zip(self._names, levels, self._joined(levels), strict=True):
            groups.setdefault((level, part * (level % 2)), []).append(name)
        return [
            Segment(
                "dla" if level % 2 else "gpu",
                tuple(names),
                total_share(map(self.shares.__getitem__, names)),
            )
            for (level, _), names in sorted(groups.items())
        ]

    def _joined(self, levels: Array) -> Array:
        ends = self._edges[:, levels[self._edges[0]] == levels[self._edges[1]]]
        links = sparse.coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(levels),) * 2)
        return np.asarray(connected_components(links, directed=False)[1])

    def on_dla(self, on_gpu: Collection[str]) -> list[Segment]:
        """List the DLA segments, starting with the one that has the most work."""
        found = (part for part in self.segments(on_gpu) if part.device == "dla")
        return sorted(found, key=lambda part: -part.share)

    def surplus(self, on_gpu: Collection[str], limit: int) -> set[str]:
        """Find the further nodes with the least work that must leave DLA to meet the `limit`."""
        barred = set(on_gpu)
        found = barred if len(self.on_dla(barred)) <= limit else self._best(barred, limit)
        while loose := self.on_dla(found)[limit:]:
            barred.update(name for part in loose for name in part.nodes)
            found = self._best(barred, limit)
        return found.difference(on_gpu)

    def _best(self, barred: Collection[str], limit: int) -> set[str]:
        """Find the nodes that run on the GPU when `limit` DLA stages get as much work as possible.

        Vertex (k, v) states that node v runs after stage k. That implies the same for v's readers,
        and for the stage before. The true statements form a maximum-weight closure, which a minimum
        cut finds.
        """
        count, off = len(self._names), np.array([name in barred for name in self._names])
        weights = 1 + np.rint(_WHOLE * np.array([*self.shares.values()]))[~off]
        vertices = np.arange(2 * limit * count).reshape(-1, count)
        entered, left, source, sink = (
            vertices[::2],
            vertices[1::2],
            vertices.size,
            vertices.size + 1,
        )
        arcs = (
            (vertices[:, self._edges[0]], vertices[:, self._edges[1]], _UNCUT),
            (vertices[1:], vertices[:-1], _UNCUT),
            (entered[:, off], left[:, off], _UNCUT),
            (source, entered[:, ~off], weights),
            (left[:, ~off], sink, weights),
        )
        tails, heads, sizes = np.hstack(
            [np.reshape(np.broadcast_arrays(*arc), (3, -1)) for arc in arcs]
        ).astype(np.int32)
        graph = sparse.csr_array((sizes, (tails, heads)), (sink + 1,) * 2)
        residual = graph - maximum_flow(graph, source, sink).flow
        reached = breadth_first_order(residual > 0, source, return_predecessors=False)
        stages = np.isin(vertices, reached).sum(axis=0)
        return {name for name, stage in zip(self._names, stages, strict=True) if stage % 2 == 0}
