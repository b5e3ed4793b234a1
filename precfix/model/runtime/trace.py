"""Run a model a few nodes at a time, and pass every tensor, also inside bodies, to observers.

Only the tensors that later nodes need stay in memory. Observers run in a separate thread, in graph
order and one step behind the model.
"""

import itertools
from collections import ChainMap
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from precfix.model.graph.model import Graph, Model, Node, Sample
from precfix.model.graph.weights import Array, Weight
from precfix.model.runtime.session import CpuSession, as_input, cpu_count, fragment

Tensors = ChainMap[str, Any]
# Called with a node and the tensors around it. The node is None for a graph's inputs.
Observer = Callable[[Node | None, tuple[str, ...], Mapping[str, Any]], None]

_NODES_PER_STEP = 12
_THREAD_BUDGET = 512


class _Background:
    """Runs one job at a time in a thread, while the caller prepares the next."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self._last: Future[None] | None = None

    def start(self, job: Callable[[], None]) -> None:
        self.wait()
        self._last = self._pool.submit(job)

    def wait(self) -> None:
        if self._last:
            self._last.result()


class Tracer:
    """Runs a model in steps of a few nodes, so that observers can see each tensor."""

    def __init__(self, model: Model, materialize: Callable[[Weight], Array] = Weight.array) -> None:
        self._model, self._materialize = model, materialize
        self._sessions: dict[str, CpuSession] = {}
        steps = len(model.nodes) // _NODES_PER_STEP + 1
        self._threads = max(1, min(cpu_count(), 8, _THREAD_BUDGET // steps))

    def run(self, sample: Sample, *observers: Observer) -> dict[str, Any]:
        """Run one sample, call the observers for each node, and return the model's outputs."""
        model = self._model

        def observe(node: Node | None, names: tuple[str, ...], tensors: Mapping[str, Any]) -> None:
            for observer in observers:
                observer(node, names, tensors)

        inputs = [as_input(model, name, sample[name]) for name in model.graph.inputs]
        with ThreadPoolExecutor(1) as pool:
            outputs = self._graph(model.graph, inputs, ChainMap(), observe, _Background(pool))
        return dict(zip(model.graph.outputs, outputs, strict=True))

    def _value(self, name: str, tensors: Tensors) -> Any:
        return tensors[name] if name in tensors else self._model.weights[name].array()

    def _graph(
        self,
        graph: Graph,
        inputs: list[Any],
        outer: Tensors,
        observe: Observer,
        background: _Background | None = None,
    ) -> list[Any]:
        own = dict(zip(graph.inputs, inputs, strict=True))
        tensors = outer.new_child(own)
        observe(None, graph.inputs, tensors)
        last_use = {name: i for i, node in enumerate(graph.nodes) for name in node.needs}
        last_use |= dict.fromkeys(graph.outputs, len(graph.nodes))
        for start in range(0, len(graph.nodes), _NODES_PER_STEP):
            step = graph.nodes[start : start + _NODES_PER_STEP]
            own.update(self._session(step, tensors).run(tensors))
            if background:
                background.start(partial(self._observe_step, step, tensors.copy(), observe))
            else:
                self._observe_step(step, tensors, observe)
            for name in [name for name in own if last_use.get(name, -1) < start + len(step)]:
                del own[name]
        if background:
            background.wait()
        return [self._value(name, tensors) for name in graph.outputs]

    def _observe_step(self, step: tuple[Node, ...], tensors: Tensors, observe: Observer) -> None:
        for node in step:
            observe(node, node.outputs, tensors)
            if node.bodies:
                self._bodies(node, tensors, observe)

    def _session(self, step: tuple[Node, ...], tensors: Tensors) -> CpuSession:
        if (key := step[0].name) not in self._sessions:
            part = fragment(self._model, step, tensors)
            self._sessions[key] = CpuSession(
                part, threads=self._threads, lean=True, materialize=self._materialize
            )
        return self._sessions[key]

    def _bodies(self, node: Node, tensors: Tensors, observe: Observer) -> None:
        """Run the bodies again, only to observe them: the node's outputs are already known."""
        given = [self._value(name, tensors) if name else None for name in node.inputs]
        if node.kind == "If":
            branch = "then_branch" if np.asarray(given[0]).item() else "else_branch"
            self._graph(node.bodies[branch], [], tensors, observe)
        elif node.kind == "Loop":
            self._loop(node.bodies["body"], given, tensors, observe)
        elif node.kind == "Scan" and self._model.opset >= 9:
            self._scan(node, given, tensors, observe)
        elif node.kind == "SequenceMap":
            for index in range(len(given[0] or ())):
                items = [value[index] if isinstance(value, list) else value for value in given]
                self._graph(node.bodies["body"], items, tensors, observe)

    def _loop(self, body: Graph, given: list[Any], tensors: Tensors, observe: Observer) -> None:
        trips, condition, *carried = [*given, None, None][: max(2, len(given))]
        going = np.array(True) if condition is None else condition
        for trip in itertools.count() if trips is None else range(trips.item()):
            if not going.item():
                break
            results = self._graph(body, [np.array(trip), going, *carried], tensors, observe)
            going, carried = np.asarray(results[0]), results[1 : 1 + len(carried)]

    def _scan(self, node: Node, given: list[Any], tensors: Tensors, observe: Observer) -> None:
        count = node.attribute("num_scan_inputs")
        state, scanned = given[:-count], given[-count:]
        axes = node.attribute("scan_input_axes", [0] * count)
        backward = node.attribute("scan_input_directions", [0] * count)
        streams = [
            np.moveaxis(values, axis, 0)[:: -1 if reverse else 1]
            for values, axis, reverse in zip(scanned, axes, backward, strict=True)
        ]
        for items in zip(*streams, strict=False):
            inputs = [*state, *map(np.array, items)]
            state = self._graph(node.bodies["body"], inputs, tensors, observe)[: len(state)]
