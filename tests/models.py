"""Small models in ONNX text, and a way to judge a repaired one that shares no code with precfix."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

NARROW = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def as_stored(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def parse(text, opset=17, **weights):
    """`text` begins at the signature: `(float[2] x) => (float[2] y) { y = Relu(x) }`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> test {text}')
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(as_stored(value), name))
    return model


def matrix(*shape, gain=1.0, seed=0):
    """Weights that multiply the size of their input by about `gain`."""
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return np.random.default_rng([seed, *shape]).normal(size=shape) * gain / np.sqrt(fan_in)


@dataclass(frozen=True)
class Example:
    text: str
    draw: Callable
    weights: dict = field(default_factory=dict)
    opset: int = 17

    def model(self):
        return parse(self.text, self.opset, **self.weights)

    def samples(self, count=8, seed=1):
        rng = np.random.default_rng(seed)
        return [{k: as_stored(v) for k, v in self.draw(rng).items()} for _ in range(count)]

    def save(self, folder):
        """Write model.onnx and inputs/, and return their paths."""
        (folder / "inputs").mkdir(parents=True)
        onnx.save(self.model(), folder / "model.onnx")
        for index, sample in enumerate(self.samples()):
            np.savez(folder / "inputs" / f"{index}.npz", **sample)
        return folder / "model.onnx", folder / "inputs"


def run(model, sample):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, sample)


def with_rounding(model):
    """The model in FP32, with a round trip through the narrow type after each narrow tensor."""
    model = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    _add_rounding(model.graph)
    return model


def _add_rounding(graph):
    values = [*graph.input, *graph.output, *graph.value_info]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    nodes = []
    for original in graph.node:
        nodes.append(node := onnx.NodeProto.FromString(original.SerializeToString()))
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _add_rounding(attribute.g)
            elif attribute.name == "to" and attribute.i in NARROW:
                attribute.i = TensorProto.FLOAT
        for index, name in enumerate(original.output):
            if types.get(name) in NARROW:
                node.output[index] = f"{name}.a"
                nodes.append(helper.make_node("Cast", [f"{name}.a"], [f"{name}.b"], to=types[name]))
                nodes.append(helper.make_node("Cast", [f"{name}.b"], [name], to=TensorProto.FLOAT))
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in NARROW:
            value.type.tensor_type.elem_type = TensorProto.FLOAT
    for weight in graph.initializer:
        if weight.data_type in NARROW:
            wide = numpy_helper.to_array(weight).astype(np.float32)
            weight.CopyFrom(numpy_helper.from_array(wide, weight.name))


def worst_error(original, repaired, samples):
    """The largest relative L2 error over samples and outputs. NaN counts as infinite."""
    rounded, errors = with_rounding(repaired), []
    for sample in samples:
        for want, got in zip(run(original, sample), run(rounded, sample), strict=True):
            want, got = np.asarray(want, np.float64), np.asarray(got, np.float64)
            errors.append(np.linalg.norm(got - want) / (np.linalg.norm(want) or 1))
    return float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf)))
