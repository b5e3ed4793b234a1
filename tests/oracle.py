"""Check an ONNX file without any of precfix's code: emulate it, compare it, and parse it."""

from __future__ import annotations

import functools
import math
import re
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

FLOAT, HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_NARROW = (HALF, TensorProto.BFLOAT16)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "precision")


def run(model: onnx.ModelProto, sample: Mapping[str, Any]) -> list[Any]:
    return runner(model)(sample)


def runner(model: onnx.ModelProto) -> Callable[[Mapping[str, Any]], list[Any]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=0)
    wide = {value.name for value in model.graph.input if _tensor(value.type).elem_type == FLOAT}
    return lambda sample: session.run(
        None, {k: _widened(v) if k in wide else v for k, v in sample.items()}
    )


def _widened(value: Any) -> Any:
    if isinstance(value, list):
        return [_widened(item) for item in value]
    return None if value is None else np.asarray(value, np.float32)


def _tensor(proto: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    kind = proto.WhichOneof("value")
    nested = kind in ("sequence_type", "optional_type")
    return _tensor(getattr(proto, kind).elem_type) if nested else proto.tensor_type


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)


def _types(model: onnx.ModelProto) -> dict[str, int]:
    """Return the element type of each plain tensor in a model whose shapes have been inferred."""
    types = {}
    for graph in _graphs(model.graph):
        values = (*graph.input, *graph.output, *graph.value_info)
        types |= {value.name: value.type.tensor_type.elem_type for value in values}
        types |= {weight.name: weight.data_type for weight in graph.initializer}
    return types


def with_rounding(model: onnx.ModelProto, rounded: Collection[int] = _NARROW) -> onnx.ModelProto:
    """Convert the model to FP32, and round each tensor of a `rounded` type through that type.

    If `rounded` includes FP32, those tensors are rounded through FP16.
    """
    model = onnx.shape_inference.infer_shapes(model)
    narrow = {n: HALF if t == FLOAT else t for n, t in _types(model).items() if t in rounded}

    def round_trip(name: str, source: str, result: str) -> list[onnx.NodeProto]:
        return [
            helper.make_node("Cast", [source], [f"{result}.narrow"], to=narrow[name]),
            helper.make_node("Cast", [f"{result}.narrow"], [result], to=FLOAT),
        ]

    for graph in reversed(list(_graphs(model.graph))):
        given = {value.name for value in (*graph.input, *graph.initializer)} & narrow.keys()
        nodes = [cast for n in sorted(given) for cast in round_trip(n, n, f"{n}.rounded")]
        for inner in _graphs(graph):
            for node in inner.node:
                node.input[:] = [f"{n}.rounded" if n in given else n for n in node.input]
        for original in graph.node:
            nodes.append(node := onnx.NodeProto.FromString(original.SerializeToString()))
            _widen_attributes(node)
            for index, name in enumerate(original.output):
                if name in narrow:
                    node.output[index] = f"{name}.exact"
                    nodes += round_trip(name, f"{name}.exact", name)
        del graph.node[:], graph.value_info[:]
        graph.node.extend(nodes)
        for value in (*graph.input, *graph.output):
            if _tensor(value.type).elem_type in _NARROW:
                _tensor(value.type).elem_type = FLOAT
        for weight in graph.initializer:
            _widen_tensor(weight)
    return model


def _widen_attributes(node: onnx.NodeProto) -> None:
    for attribute in node.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _NARROW:
            attribute.i = FLOAT
        elif attribute.HasField("t"):
            _widen_tensor(attribute.t)
        elif attribute.HasField("tp") and _tensor(attribute.tp).elem_type in _NARROW:
            _tensor(attribute.tp).elem_type = FLOAT


def _widen_tensor(tensor: TensorProto) -> None:
    if tensor.data_type in _NARROW:
        wide = numpy_helper.to_array(tensor).astype(np.float32)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))


def error_of(expected: Any, actual: Any, shapes_only: bool = False) -> float:
    """Return the worst relative L2 error, or for a non-float output the share of unequal values."""
    if isinstance(expected, list):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return math.inf
        pairs = zip(expected, actual, strict=True)
        return max((error_of(want, got, shapes_only) for want, got in pairs), default=0.0)
    want, got = np.asarray(expected), np.asarray(actual)
    if want.shape != got.shape:
        return math.inf
    if shapes_only or not want.size:
        return 0.0
    if want.dtype.kind != "f":
        return float(np.mean(want != got))
    finite = np.isfinite(want)
    if not np.array_equal(want[~finite], got[~finite], equal_nan=True):
        return math.inf
    want, got = want[finite].astype(np.float64), got[finite].astype(np.float64)
    error = float(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1.0))
    return math.inf if math.isnan(error) else error


def peak_in(model: onnx.ModelProto, sample: Mapping[str, Any]) -> float:
    """Return the largest finite magnitude in any FP32 tensor of the main graph."""
    model = onnx.shape_inference.infer_shapes(model)
    inner = [v for v in model.graph.value_info if v.type.tensor_type.elem_type == FLOAT]
    model.graph.output.extend(inner)
    values = (*sample.values(), *run(model, sample))
    floats = (v for v in values if isinstance(v, np.ndarray) and v.dtype == np.float32)
    return max((float(np.abs(v[np.isfinite(v)]).max(initial=0)) for v in floats), default=0.0)


def fp32_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    """List the nodes that compute in FP32 although ONNX defines them for FP16 too."""
    model = onnx.shape_inference.infer_shapes(model)
    types, opsets = _types(model), {o.domain: o.version for o in model.opset_import}
    found = []
    for node in (node for graph in _graphs(model.graph) for node in graph.node):
        used = {types.get(name) for name in (*node.input, *node.output)}
        if FLOAT in used and HALF not in used and node.op_type not in ("Identity", "Shape", "Size"):
            schema = onnx.defs.get_schema(node.op_type, opsets[node.domain], node.domain)
            if any("tensor(float16)" in c.allowed_type_strs for c in schema.type_constraints):
                found.append(node)
    return found


@functools.cache
def _tensorrt() -> tuple[Any, Any, Any]:
    import tensorrt_rtx

    logger = tensorrt_rtx.Logger(tensorrt_rtx.Logger.INTERNAL_ERROR)
    return tensorrt_rtx, logger, tensorrt_rtx.Builder(logger)


def tensorrt_refusal(model: onnx.ModelProto) -> str | None:
    """Return the errors of TensorRT-RTX's parser, or None if it accepts the model. Needs no GPU."""
    api, logger, builder = _tensorrt()
    network = builder.create_network(0)
    parser = api.OnnxParser(network, logger)
    if parser.parse(model.SerializeToString()):
        return None
    return " ".join(str(parser.get_error(i)) for i in range(parser.num_errors))[:600] or "refused"


class Kernel(NamedTuple):
    """One layer of an engine. `multiplies` means that it has a Conv or a GEMM.

    `casts_in_fp32_layer` means that it has both a Cast and a Conv or GEMM with FP32 operands.
    """

    name: str
    multiplies: bool
    reads_fp16: bool
    accumulates_in_fp32: bool
    casts_in_fp32_layer: bool


def tensorrt_kernels(model: onnx.ModelProto) -> list[Kernel]:
    """Build an engine with TensorRT-RTX, and describe its layers from the log. Needs no GPU.

    The accumulator of an attention kernel is in its source code, which the engine contains.
    """
    script = Path(__file__).with_name("build_with_log.py")
    log = subprocess.run(
        [sys.executable, script], input=model.SerializeToString(), capture_output=True, check=True
    ).stdout.decode("latin1")
    layer = r"Name: (\S+), LayerType: (\w+), Inputs: (.*?), (?:Constants|Outputs)(.*)"
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.output)}
    products = (n for n in graph.node if re.match("Conv|MatMul|Gemm|Einsum", n.op_type))
    in_fp32 = [f"Layer: {n.name}]" for n in products if types[n.output[0]] == TensorProto.FLOAT]
    found = []
    for name, kind, inputs, origins in re.findall(layer, log):
        narrow, attention = "Half" in inputs and "Float" not in inputs, "_mha_" in name
        wide = "hmma_fp16_traits" not in log if attention else not narrow or "Cast" in name
        multiplies = attention or kind in ("gemm", "correlation", "deconv", "runtime_fusion")
        mixed = "Cast" in name and "Float" in inputs and any(each in origins for each in in_fp32)
        found.append(Kernel(name, multiplies, narrow, wide, multiplies and mixed))
    return found
