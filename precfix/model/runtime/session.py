"""Run a model on the CPU with ONNX Runtime, exactly as written."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime as ort
from onnx import TensorProto, helper

from precfix.errors import first_line
from precfix.model.graph.model import Graph, Model, Node, Shape, Value, schema_of
from precfix.model.graph.weights import FLOATS, Array, Weight, numpy_type, onnx_type
from precfix.model.onnx_io.containers import element_type
from precfix.model.onnx_io.export import is_large, skeleton
from precfix.model.runtime.buffers import from_runtime, is_native, to_runtime, wrapped
from precfix.model.runtime.loops import trip_failure, with_trip_limit
from precfix.model.runtime.memory import use_shared_arena

# Exporters often declare a newer IR version than ONNX Runtime accepts, without using its features.
_NEWEST_IR = 10
# Every supported release of ONNX Runtime runs this opset.
_FALLBACK_OPSET = 21
_FATAL_ONLY = 4


class RuntimeFailure(Exception):
    """ONNX Runtime refused a model or its inputs."""


def cpu_count() -> int:
    """Return the number of cores to use. PRECFIX_THREADS sets it, for runs that share a machine."""
    if (given := os.environ.get("PRECFIX_THREADS", "")).isdecimal() and int(given):
        return int(given)
    return len(os.sched_getaffinity(0))


class CpuSession:
    """An ONNX Runtime session.

    Large weights are fed as inputs, so a session copies none of them and has no size limit.
    """

    def __init__(
        self,
        model: Model,
        *,
        threads: int | None = None,
        lean: bool = False,
        materialize: Callable[[Weight], Array] = Weight.array,
    ) -> None:
        """Open the session.

        A `lean` session has no spinning threads, which matters when many are open. `materialize`
        converts each large weight to the array that is fed.
        """
        options = ort.SessionOptions()
        # Optimisation would drop the Cast pairs that the emulator rounds with.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = threads or cpu_count()
        use_shared_arena(options)
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0" if lean else "1")
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self._outputs = list(dict.fromkeys(model.graph.outputs))
        self._model = model
        self._native = all(is_native(model.dtype(name)) for name in self._outputs)
        large = {name: weight for name, weight in model.weights.items() if is_large(weight)}
        try:
            self._session = _open(model, options)
            self._weights = {k: to_runtime(materialize(weight)) for k, weight in large.items()}
        except MemoryError:
            raise
        except Exception as error:  # its exceptions share no base class
            raise RuntimeFailure(first_line(error)) from error

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Run the model and return its outputs by name."""
        feed = {
            name: as_input(self._model, name, inputs[name]) for name in self._model.graph.inputs
        }
        try:
            feed = self._weights | {name: to_runtime(value) for name, value in feed.items()}
            if self._native:
                values = self._session.run(self._outputs, feed)
            else:
                feed = {name: wrapped(value) for name, value in feed.items()}
                values = map(from_runtime, self._session.run_with_ort_values(self._outputs, feed))
            return dict(zip(self._outputs, values, strict=True))
        except Exception as error:
            raise RuntimeFailure(trip_failure(error) or first_line(error)) from error

    def output_types(self) -> dict[str, int]:
        """Return each output's element type as the runtime infers it, or 0 for a non-tensor."""
        known = {f"tensor({name.lower()})": code for name, code in TensorProto.DataType.items()}
        return {output.name: known.get(output.type, 0) for output in self._session.get_outputs()}


def can_load(model: Model) -> bool:
    """Whether the runtime has a kernel for every node."""
    try:
        CpuSession(model, threads=1, lean=True)
    except RuntimeFailure:
        return False
    return True


def _open(model: Model, options: ort.SessionOptions) -> ort.InferenceSession:
    """Open a session, converting the model to an older opset if necessary.

    ONNX Runtime may not support ONNX's newest opset, and lacks some kernels in other recent ones.
    """
    try:
        return _start(_at_most(model, _newest_opset()), options)
    except Exception as error:
        if model.opset > _FALLBACK_OPSET and "NOT_IMPLEMENTED" in str(error):
            with suppress(Exception):
                return _start(_at_most(model, _FALLBACK_OPSET), options)
        raise


def _start(proto: onnx.ModelProto, options: ort.SessionOptions) -> ort.InferenceSession:
    proto.ir_version = min(proto.ir_version, _NEWEST_IR)
    return ort.InferenceSession(
        proto.SerializeToString(), options, ["CPUExecutionProvider"], enable_fallback=0
    )


def _at_most(model: Model, opset: int) -> onnx.ModelProto:
    proto = skeleton(with_trip_limit(model))
    if model.opset > opset:
        schemas = (schema_of(n.op, model.opset) for n in model.nodes.values() if not n.domain)
        if any(schema.since_version > opset for schema in schemas if schema):
            proto = onnx.version_converter.convert_version(proto, opset)
        for imported in proto.opset_import:
            imported.version = imported.version if imported.domain else opset
    return proto


@cache
def _newest_opset() -> int:
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = _FATAL_ONLY, 1
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, [1])] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Neg", ["x"], ["y"])], "probe", ends[0], ends[1])
    for opset in range(onnx.defs.onnx_opset_version(), _FALLBACK_OPSET, -1):
        with suppress(Exception):
            _start(
                helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)]), options
            )
            return opset
    return _FALLBACK_OPSET


def as_input(model: Model, name: str, value: Any) -> Any:
    """Cast a sample's value to the input's type.

    Samples have the types that the file declares, which may be less precise than the model's.
    """
    if value is None or (dtype := element_type(model.value(name))) not in FLOATS:
        return value
    if isinstance(value, list) and not model.is_float(name):
        return [np.asarray(item, numpy_type(dtype)) for item in value]
    return np.asarray(value, numpy_type(dtype))


def fragment(model: Model, nodes: tuple[Node, ...], known: Mapping[str, Any]) -> Model:
    """Build a model of only `nodes` that returns all their outputs.

    The tensors in `known` give the types and ranks of its inputs.
    """
    outputs = tuple(name for node in nodes for name in node.outputs if name)
    graph = Graph("fragment", (), outputs, nodes)
    weights = {name: model.weights[name] for name in graph.captures if name in model.weights}
    inputs = tuple(name for name in graph.captures if name not in weights)
    # The runtime needs the ranks of what bodies take and return, and some operators' input sizes.
    inner = (name for node in graph.walk() for name in node.results)
    values = {name: model.value(name).unsized() for name in (*inputs, *inner)}
    values |= {name: replace(values[name], shape=None) for name in outputs}
    for name in inputs:
        if isinstance(array := known[name], np.ndarray) and values[name].container is None:
            values[name] = Value(onnx_type(array), _confirmed(model.value(name).shape, array))
    return Model(replace(graph, inputs=inputs), weights, values, {}, model.header)


def _confirmed(shape: Shape | None, array: Array) -> Shape | None:
    """Return an inferred shape with only those static sizes that a real tensor confirms."""
    if shape is None or len(shape) != array.ndim:
        return None
    return tuple(a if a == b else None for a, b in zip(shape, array.shape, strict=True))
