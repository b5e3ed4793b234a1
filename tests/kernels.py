"""Emulate how kernels round and accumulate in a typed ONNX model, with none of precfix's code."""

import math

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.oracle import FLOAT, HALF, with_rounding


def as_on_engine(model: onnx.ModelProto, *, tf32: bool = False) -> onnx.ModelProto:
    """Round each FP16 tensor, and each FP16 accumulator after 16 terms or a kernel position."""
    model = onnx.shape_inference.infer_shapes(model)
    graph, nodes = model.graph, []
    values = {v.name: v.type.tensor_type for v in (*graph.input, *graph.value_info, *graph.output)}
    shapes = {name: [dim.dim_value for dim in value.shape.dim] for name, value in values.items()}
    shapes |= {weight.name: list(weight.dims) for weight in graph.initializer}

    def add(op, *inputs, like=None, **attributes):
        names = [
            each
            if isinstance(each, str)
            else add("Constant", value=numpy_helper.from_array(np.asarray(each)))
            for each in inputs
        ]
        nodes.append(helper.make_node(op, names, [f"step{len(nodes)}"], **attributes))
        nodes[-1].attribute.extend(like.attribute if like else ())
        return nodes[-1].output[0]

    def in_tf32(tensor):
        large = add("Mul", tensor, np.float32(2**13 + 1))
        return add("Sub", large, add("Sub", large, tensor))

    def in_steps(node):
        left, right = (add("Cast", name, to=FLOAT) for name in node.input[:2])
        total = None
        for mask in _masks(node, shapes[node.input[1]]):
            part = add(node.op_type, left, add("Mul", right, mask), like=node)
            part = add("Add", add("Cast", total, to=FLOAT), part) if total else part
            total = add("Cast", part, to=HALF)
        if node.input[2:]:
            spatial = [1] * (len(shapes[node.input[1]]) - 2)
            total = add("Add", total, add("Reshape", node.input[2], np.int64([-1, *spatial])))
        return helper.make_node("Identity", [total], node.output)

    for original in graph.node:
        node = onnx.NodeProto.FromString(original.SerializeToString())
        dtype = values[node.output[0]].elem_type if node.op_type in ("Conv", "MatMul") else None
        if dtype == FLOAT and tf32:
            node.input[:2] = [in_tf32(name) for name in node.input[:2]]
        nodes.append(in_steps(node) if dtype == HALF else node)
    del graph.node[:], graph.value_info[:]
    graph.node.extend(nodes)
    return with_rounding(model)


def _masks(node, shape):
    """Return a mask for each accumulation step, which selects its terms of the second operand."""
    if node.op_type == "MatMul":
        steps = np.arange(shape[-2])[:, None] // 16
    else:
        positions = np.arange(math.prod(shape[2:])).reshape(shape[2:]) * shape[1]
        steps = positions + np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2)) // 16
    return [np.float32(steps == step) for step in np.unique(steps)]
