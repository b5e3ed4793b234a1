"""Run a graph forward, and then yield its nodes in reverse order with their tensors."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from precfix.model.graph.model import Graph, Model, Node
from precfix.model.graph.plugins import is_plugin, recorded_results
from precfix.model.graph.weights import Array, Weight
from precfix.model.runtime.session import CpuSession, fragment

T = TypeVar("T")
Tensors = Mapping[str, Any]
_NODES_A_STEP = 12
# Beyond this, tensors are dropped on the way forward, and computed again on the way back.
_BYTES_A_SEGMENT = 2**27
_BYTES_OF_VARIANTS = 2**28


class _Recent:
    """Keeps the most recently used values, up to `_BYTES_OF_VARIANTS`. It is thread-safe."""

    def __init__(self) -> None:
        self._entries = OrderedDict[object, tuple[Any, int]]()
        self._bytes, self._lock = 0, threading.Lock()

    def get(self, key: object, size: int, make: Callable[[], T]) -> T:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return cast(T, self._entries[key][0])
        value = make()
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, size
                self._bytes += size
            while self._bytes > _BYTES_OF_VARIANTS and len(self._entries) > 1:
                self._bytes -= self._entries.popitem(last=False)[1][1]
        return value


class Tape:
    """Keeps the sessions for parts of one model. Several threads may use it at once.

    The error model also runs each node with variants of its weights, such as rounded ones. Together
    they are several times the size of the model, so only the recent ones are kept.
    """

    def __init__(self, model: Model) -> None:
        self.model, self._own = model, frozenset(model.weights.values())
        self._sessions: dict[object, CpuSession] = {}
        self._arrays: dict[Weight, Array] = {}
        self._variants = _Recent()

    def array(self, weight: Weight) -> Array:
        if weight not in self._own:
            return self._variants.get(weight, weight.nbytes, weight.array)
        if weight not in self._arrays:
            self._arrays[weight] = weight.array()
        return self._arrays[weight]

    def value(self, name: str, tensors: Tensors) -> Any:
        return tensors[name] if name in tensors else self.array(self.model.weights[name])

    def run(
        self,
        key: object,
        nodes: Sequence[Node],
        tensors: Tensors,
        weights: Mapping[str, Weight] | None = None,
        only: tuple[str, ...] | None = None,
    ) -> dict[str, Any]:
        """Compute the nodes' outputs, or `only` some. `weights` replace or add to the model's.

        The session is cached by `key`, so later calls with that key reuse the first nodes and
        weights.
        """

        def open_session() -> CpuSession:
            model = self.model
            if weights:
                model = replace(model, weights={**model.weights, **weights})
            part = fragment(model, tuple(nodes), tensors)
            part = replace(part, graph=replace(part.graph, outputs=only or part.graph.outputs))
            return CpuSession(part, threads=1, lean=True, materialize=self.array)

        if size := sum(each.nbytes for each in (weights or {}).values() if each not in self._own):
            return self._variants.get(key, size, open_session).run(tensors)
        if key not in self._sessions:
            self._sessions[key] = open_session()
        return self._sessions[key].run(tensors)

    def backward(self, graph: Graph, given: Tensors) -> Iterator[tuple[Node, Tensors]]:
        """Yield each node from the last to the first, with the tensors that it reads and makes."""
        starts = range(0, len(graph.nodes), _NODES_A_STEP)
        last_use = {name: i for i, node in enumerate(graph.nodes) for name in node.needs}
        last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
        tensors, size = dict(given), 0
        segments: list[tuple[Tensors, list[int]]] = [(given, [])]
        for start in starts:
            if size > _BYTES_A_SEGMENT:
                live = {k: v for k, v in tensors.items() if last_use.get(k, -1) >= start}
                tensors, size = {**given, **live}, 0
                segments.append((dict(tensors), []))
            size += self._step(graph, start, tensors)
            segments[-1][1].append(start)
        while segments:
            first, steps = segments.pop()
            if not tensors:
                tensors.update(first)
                for start in steps:
                    self._step(graph, start, tensors)
            for start in reversed(steps):
                for node in reversed(graph.nodes[start : start + _NODES_A_STEP]):
                    yield node, tensors
            tensors.clear()

    def _step(self, graph: Graph, start: int, tensors: dict[str, Any]) -> int:
        """Add a few nodes' outputs to `tensors`, and return their bytes."""
        step = graph.nodes[start : start + _NODES_A_STEP]
        for plugin in filter(is_plugin, step):
            tensors |= {name: tensors[key] for name, key in recorded_results(plugin).items()}
        nodes = [node for node in step if not is_plugin(node)]
        made = self.run(step[0].name, nodes, tensors) if nodes else {}
        tensors |= made
        return sum(getattr(values, "nbytes", 0) for values in made.values())
