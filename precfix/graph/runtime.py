"""Run a model on the CPU with ONNX Runtime, exactly as written."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnxruntime as ort

from precfix.errors import first_line
from precfix.graph.export import is_large, skeleton
from precfix.graph.model import Graph, Model, Node, Value
from precfix.graph.weights import Array, Weight, numpy_type, onnx_type

# ONNX Runtime lags behind the IR versions that exporters stamp on files which need none of it.
_NEWEST_IR = 10
_FATAL_ONLY = 4


class RuntimeFailure(Exception):
    """ONNX Runtime refused a model or its inputs."""


def cpu_count() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


class Session:
    """Large weights are fed as inputs, so a session copies none of them and has no size limit."""

    def __init__(
        self,
        model: Model,
        *,
        threads: int | None = None,
        lean: bool = False,
        materialize: Callable[[Weight], Array] = Weight.array,
    ) -> None:
        """`lean` keeps no memory and no busy thread between runs, for when sessions are many."""
        options = ort.SessionOptions()
        # Optimisation would drop the Cast pairs that the emulator rounds with.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or cpu_count()
        options.enable_cpu_mem_arena = not lean
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0" if lean else "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        proto = skeleton(model)
        proto.ir_version = min(proto.ir_version, _NEWEST_IR)
        self._outputs = list(dict.fromkeys(model.graph.outputs))
        self._model = model
        self._weights = {k: materialize(w) for k, w in model.weights.items() if is_large(w)}
        try:
            self._session = ort.InferenceSession(
                proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
            )
        except Exception as error:  # its exceptions share no base class
            raise RuntimeFailure(first_line(error)) from error

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        feed = {
            name: as_input(self._model, name, inputs[name]) for name in self._model.graph.inputs
        }
        try:
            values = self._session.run(self._outputs, self._weights | feed)
        except Exception as error:
            raise RuntimeFailure(first_line(error)) from error
        return dict(zip(self._outputs, values, strict=True))


def as_input(model: Model, name: str, value: Any) -> Any:
    """Samples have the types that the file declares, which may be narrower than the model's."""
    if model.is_float(name):
        return np.asarray(value, numpy_type(model.dtype(name)))
    return value


def fragment(model: Model, nodes: tuple[Node, ...], known: Mapping[str, Any]) -> Model:
    """Make a model of `nodes` alone that returns all they compute from the tensors in `known`."""
    outputs = tuple(name for node in nodes for name in node.outputs if name)
    graph = Graph("fragment", (), outputs, nodes)
    weights = {name: model.weights[name] for name in graph.captures if name in model.weights}
    inputs = tuple(name for name in graph.captures if name not in weights)
    inner = (name for node in graph.walk() for name in node.results)
    values = {name: replace(model.value(name), shape=None) for name in (*inputs, *inner)}
    for name in inputs:
        if isinstance(known[name], np.ndarray) and values[name].container is None:
            values[name] = Value(onnx_type(known[name]))
    return Model(replace(graph, inputs=inputs), weights, values, {}, model.header)
