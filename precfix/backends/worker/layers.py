"""Find the TensorRT layers that the parser created for each ONNX node.

Layer names are not enough. Helper layers have no name, such as Gemm's bias before TensorRT 10, and
duplicate names get unpredictable suffixes. ONNX tensor names are preserved, so a node's layers are
those between its outputs and the nearest named tensors before them.
"""

import re
from typing import Any, Dict, Iterable, List, Sequence, Set

from .trt import WorkerError

_NODE_IN_METADATA = re.compile(r"\[ONNX Layer: (.*?)(?: \| [^\x1e\x1f]*)?\](?=$|[\x1e\x1f])")


def nodes_in(metadata: str) -> List[str]:
    """Return the ONNX nodes named in a layer's metadata, which exists from TensorRT 8.6."""
    return _NODE_IN_METADATA.findall(metadata)


def inputs_of(layer: Any) -> List[Any]:
    tensors = (layer.get_input(i) for i in range(layer.num_inputs))
    return [tensor for tensor in tensors if tensor is not None]


def outputs_of(layer: Any) -> List[Any]:
    return [layer.get_output(i) for i in range(layer.num_outputs)]


class LayerMap:
    """The mapping between ONNX nodes and network layers, which are identified by index.

    `nodes` gives the names of each node's output tensors. `of_node` lists each node's layers, and
    `owners` each layer's nodes. `varying` is the set of layers that depend on a network input.
    """

    def __init__(self, network: Any, nodes: Dict[str, Sequence[str]]) -> None:
        self.layers = [network.get_layer(i) for i in range(network.num_layers)]
        self.names = [layer.name for layer in self.layers]
        producers = {t.name: i for i, layer in enumerate(self.layers) for t in outputs_of(layer)}
        reads = [[tensor.name for tensor in inputs_of(layer)] for layer in self.layers]
        named = {name for results in nodes.values() for name in results}
        self._sources = [
            [producers[name] for name in names if name in producers] for names in reads
        ]
        self._readers: List[List[int]] = [[] for _ in self.layers]
        for index, sources in enumerate(self._sources):
            for source in sources:
                self._readers[source].append(index)
        given = {network.get_input(i).name for i in range(network.num_inputs)}
        first = [i for i, names in enumerate(reads) if given.intersection(names)]
        self.varying = _reach(first, self._readers)  # the others compute constants

        ends = {
            n: [producers[t] for t in results if t in producers] for n, results in nodes.items()
        }
        renamed = self._by_name({node for node, found in ends.items() if not found})
        inner = [
            [
                producers[t]
                for t in names
                if t in producers and t not in named and producers[t] not in renamed
            ]
            for names in reads
        ]
        starts = {n: [i for i in found if i not in renamed] for n, found in ends.items() if found}
        for index, node in renamed.items():
            starts.setdefault(node, []).append(index)
        self.of_node = {node: sorted(_reach(found, inner)) for node, found in starts.items()}
        self.owners: List[List[str]] = [[] for _ in self.layers]
        for node, indices in self.of_node.items():
            for index in indices:
                self.owners[index].append(node)

    def _by_name(self, nodes: Set[str]) -> Dict[int, str]:
        """Find the layers of these nodes by name or metadata instead of by output tensor.

        A pass-through node such as Identity may rename its input tensor, which hides the producer.
        """
        found = {}
        for index, layer in enumerate(self.layers):
            node = (nodes_in(getattr(layer, "metadata", "")) or [layer.name])[0]
            if node in nodes:
                found[index] = node
        return found

    def require(self, nodes: Iterable[str]) -> None:
        """Raise WorkerError if any of these nodes has no layer."""
        missing = [node for node in nodes if node not in self.of_node]
        if missing:
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise WorkerError(
                f"the plan sets the precision or device of '{missing[0]}'{others}, but TensorRT's "
                "parser made no layer for it, so that would have no effect. Remove it from the plan"
            )

    def select(self, nodes: Iterable[str]) -> List[int]:
        """Return the layers of these nodes, except constants that other nodes also read."""
        chosen = set(nodes)
        return [
            index
            for index, owners in enumerate(self.owners)
            if chosen.intersection(owners) and (index in self.varying or chosen.issuperset(owners))
        ]

    def between(self, first: int, last: int) -> Set[int]:
        """Return the layers on any path from `first` to `last`, including both."""
        return (_reach([first], self._readers) & _reach([last], self._sources)) | {first, last}


def _reach(starts: Iterable[int], edges: List[List[int]]) -> Set[int]:
    reached: Set[int] = set()
    pending = list(starts)
    while pending:
        index = pending.pop()
        if index not in reached:
            reached.add(index)
            pending.extend(edges[index])
    return reached
