"""The ONNX parser, with its ways of naming layers."""

import numpy as np

from . import onnx_file
from .kernels import OPERATORS, plugin
from .names import _INDEX, _NUMPY, DataType
from .network import FLOATS
from .release import Strict, within

_FIRST_VERSION = {"NonZero": (8, 5), "LayerNormalization": (8, 6)}
_INDEXING = ("Shape", "NonZero")


class _Refused(Exception):
    pass


def _data_type(dtype):
    """Before TensorRT 10, INT64 becomes INT32."""
    name = next(name for name, code in _NUMPY.items() if np.dtype(code) == np.dtype(dtype))
    return _INDEX if name == "INT64" else DataType[name]


class OnnxParser(Strict):
    def __init__(self, network, logger):
        self._network, self._errors, self._tensors, self._weights = network, [], {}, {}

    num_errors = property(lambda self: len(self._errors))

    def get_error(self, index):
        return self._errors[index]

    def supports_operator(self, op_name):
        return op_name in (*OPERATORS, "Gemm") and within(_FIRST_VERSION.get(op_name, (0, 0)))

    def parse_from_file(self, model):
        inputs, self._weights, nodes, outputs = onnx_file.read(model)
        for value in inputs:
            dtype = _data_type(onnx_file.TYPES[value.code])
            self._tensors[value.name] = self._network.add_input(value.name, dtype, value.shape)
        try:
            for node in nodes:
                self._node(node)
        except _Refused as error:
            self._errors.append(f"In node {node.name} ({node.op}): {error}")
            return False
        for value in outputs:
            tensor = self._tensor(value.name)
            tensor._offer(shape=value.shape, dtype=_data_type(onnx_file.TYPES[value.code]))
            self._network.mark_output(tensor)
        for layer in reversed(self._network._layers):
            computes_shape = layer._output.is_shape_tensor and layer._op != "Shape"
            for tensor in layer._inputs[0 if computes_shape else 1 :]:
                if computes_shape or layer._op == "Reshape":
                    tensor._offer(is_shape_tensor=True)
        return True

    def _tensor(self, name):
        if name not in self._tensors:
            layer = self._constant(self._weights[name])
            layer.name, self._tensors[name] = name, layer._output
        return self._tensors[name]

    def _constant(self, value):
        return self._network._add("Constant", [], _data_type(value.dtype), value=value)

    def _node(self, node):
        if not self.supports_operator(node.op) and not plugin(node.op):
            raise _Refused("Plugin not found, are the plugin name, version, and namespace correct?")
        inputs = [self._tensor(name) for name in node.inputs if name]
        if node.op.startswith("Reduce") and node.op != "ReduceSum" and not within((10, 0)):
            del inputs[1:]  # these parsers never look at the axes of opset 18
        floats = [tensor.dtype for tensor in inputs if tensor.dtype in FLOATS]
        if self._network._strong and len(set(floats)) > 1:
            raise _Refused("the inputs must have the same type")
        dtype = floats[0] if floats else inputs[-1].dtype
        if node.op == "Cast":
            dtype = _data_type(onnx_file.TYPES[node.attributes["to"]])
        dtype = _INDEX if node.op in _INDEXING else DataType.BOOL if node.op == "Greater" else dtype
        if node.op == "Gemm":
            main, last = self._gemm(node, inputs, dtype)
        else:
            main = last = self._network._add(node.op, inputs, dtype, **node.attributes)
        main.name = node.name
        if within((8, 6)):
            main.metadata = f"[ONNX Layer: {node.name}]"
        last._output.name = node.outputs[0]
        self._tensors[node.outputs[0]] = last._output

    def _gemm(self, node, inputs, dtype):
        """Add a Gemm's layers. Only the matrix multiplication gets the node's name."""
        assert not node.attributes, "the stand-in's Gemm has no attributes"
        add = self._network._add
        product = add("MatMul", inputs[:2], dtype)
        if len(inputs) == 2:
            return product, product
        return product, add(
            "Add", [product._output, add("Broadcast", inputs[2:], dtype)._output], dtype
        )
