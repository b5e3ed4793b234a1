"""Find the layers that the parser made of each ONNX node.

Names alone will not do. Helper layers are unnamed, such as Gemm's bias before TensorRT 10, and
clashes get suffixes that no one can predict. ONNX tensor names do survive, so a node's layers are
those that lie between its outputs and the nearest named tensors before them.
"""

import re
from typing import Any, Dict, Iterable, List, Sequence, Set

from .trt import WorkerError

_NODE_IN_METADATA = re.compile(r"\[ONNX Layer: (.*?)(?: \| [^\x1e\x1f]*)?\](?=$|[\x1e\x1f])")


def nodes_in(metadata: str) -> List[str]:
    """The nodes that a layer's metadata names, from TensorRT 8.6."""
    return _NODE_IN_METADATA.findall(metadata)


def inputs_of(layer: Any) -> List[Any]:
    tensors = (layer.get_input(i) for i in range(layer.num_inputs))
    return [tensor for tensor in tensors if tensor is not None]


def outputs_of(layer: Any) -> List[Any]:
    return [layer.get_output(i) for i in range(layer.num_outputs)]


class LayerMap:
    """The layers of each ONNX node.

    Layers go by their index. `nodes` has the names of the tensors that each node defines.
    """

    def __init__(self, network: Any, nodes: Dict[str, Sequence[str]]) -> None:
        self.layers = [network.get_layer(i) for i in range(network.num_layers)]
        self.names = [layer.name for layer in self.layers]
        makers = {t.name: i for i, layer in enumerate(self.layers) for t in outputs_of(layer)}
        reads = [[tensor.name for tensor in inputs_of(layer)] for layer in self.layers]
        named = {name for results in nodes.values() for name in results}
        self._sources = [[makers[name] for name in names if name in makers] for names in reads]
        self._readers: List[List[int]] = [[] for _ in self.layers]
        for index, sources in enumerate(self._sources):
            for source in sources:
                self._readers[source].append(index)
        given = {network.get_input(i).name for i in range(network.num_inputs)}
        first = [i for i, names in enumerate(reads) if given.intersection(names)]
        self.varying = _reach(first, self._readers)  # the others compute constants

        ends = {n: [makers[t] for t in results if t in makers] for n, results in nodes.items()}
        renamed = self._by_name({node for node, found in ends.items() if not found})
        inner = [
            [
                makers[t]
                for t in names
                if t in makers and t not in named and makers[t] not in renamed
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
        """A node that only hands its input on may rename that tensor, and so hide its maker."""
        found = {}
        for index, layer in enumerate(self.layers):
            node = (nodes_in(getattr(layer, "metadata", "")) or [layer.name])[0]
            if node in nodes:
                found[index] = node
        return found

    def require(self, nodes: Iterable[str]) -> None:
        missing = [node for node in nodes if node not in self.of_node]
        if missing:
            others = f" and {len(missing) - 1} more" if missing[1:] else ""
            raise WorkerError(
                f"the plan places the node '{missing[0]}'{others}, but TensorRT's parser made no "
                "layer of it, so that would have no effect. Remove it from the plan"
            )

    def select(self, nodes: Iterable[str]) -> List[int]:
        """The nodes' layers, without the constants that other nodes read too."""
        chosen = set(nodes)
        return [
            index
            for index, owners in enumerate(self.owners)
            if chosen.intersection(owners) and (index in self.varying or chosen.issuperset(owners))
        ]

    def between(self, first: int, last: int) -> Set[int]:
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
