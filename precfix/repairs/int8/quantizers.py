"""Write a plan's INT8 layers into a converted model, as Q/DQ or as the ranges of its tensors.

The Q/DQ has the form that every TensorRT release can parse: FP32 scales, an explicit zero point of
0, float weights that pass through both Q and DQ, a float bias, and `kernel_shape` on each Conv.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from precfix.model.graph.model import Model, Names, Node, Value, make_node
from precfix.model.graph.weights import FLOAT, Array, Weight
from precfix.model.precision.fusion import boundary, fused_groups
from precfix.plan import Plan
from precfix.repairs.int8.bounds import without_needless_bounds
from precfix.repairs.int8.groups import channel_steps, weight_axis
from precfix.repairs.scaling import Reads
from precfix.targets.formats import INT8_STEPS


def stored_ranges(original: Model, typed: Model, plan: Plan, reads: Reads) -> dict[str, float]:
    """Return the range of each INT8 layer's tensors, under their names and scales in `typed`."""
    found = {}
    for name in (name for name in original.nodes if name in plan.int8):
        before, after = original.nodes[name], typed.nodes[name]
        exponents = [reads.get((name, slot), 0) for slot in range(len(before.inputs))]
        exponents += [plan.exponents.get(tensor, 0) for tensor in before.outputs]
        tensors = zip(before.inputs + before.outputs, after.inputs + after.outputs, strict=True)
        for (tensor, held), exponent in zip(tensors, exponents, strict=True):
            if tensor in plan.int8_ranges:
                found[held] = math.ldexp(plan.int8_ranges[tensor], -exponent)
    return found


def with_quantizers(original: Model, typed: Model, plan: Plan, reads: Reads) -> Model:
    """Insert Q/DQ around the INT8 layers. In `typed`, the INT8 layers are FP32."""
    if not plan.int8:
        return typed
    groups = fused_groups(original, plan.int8, on_dla=bool(plan.platform.dla))
    entries = {(node.name, slot) for group in groups for node, slot in boundary(original, group)}
    exits = {group[-1].name for group in groups if plan.int8_outputs}
    writer = _Writer(typed, stored_ranges(original, typed, plan, reads))

    def rule(node: Node) -> Iterator[Node]:
        if node.name not in plan.int8:
            yield node
            return
        inputs = list(node.inputs)
        for slot in (slot for slot in range(len(inputs)) if (node.name, slot) in entries):
            yield from writer.activation(inputs[slot])
            inputs[slot] = writer.quantized[inputs[slot]]
        if (axis := weight_axis(typed, node)) is not None:
            kernel, inputs[1] = typed.weights[inputs[1]], writer.fresh(inputs[1], "int8")
            yield from writer.pair(
                node.inputs[1], inputs[1], channel_steps(kernel.array(), axis), axis
            )
            if node.op.startswith("Conv"):
                node = node.with_attributes(kernel_shape=kernel.shape[2:])
        if node.name not in exits:
            yield replace(node, inputs=tuple(inputs))
            return
        result, exact = node.outputs[0], writer.fresh(node.outputs[0], "exact")
        yield replace(node, inputs=tuple(inputs), outputs=(exact, *node.outputs[1:]))
        yield from writer.pair(exact, result, writer.step(result))
        writer.quantized[result] = result

    graph = typed.graph.expand(rule)
    written = replace(typed, graph=graph, weights=writer.weights, values=writer.values)
    return written if plan.platform.dla else without_needless_bounds(written, plan.int8)


class _Writer:
    """Writes Q/DQ pairs.

    `quantized` maps each tensor that has a pair to the DQ's output, which all its readers share.
    """

    def __init__(self, model: Model, ranges: dict[str, float]) -> None:
        self.weights, self.values = dict(model.weights), dict(model.values)
        self.quantized: dict[str, str] = {}
        self._names, self._ranges = Names.beside(model), ranges

    def fresh(self, tensor: str, role: str, dtype: int = FLOAT) -> str:
        self.values[name := self._names.fresh(f"{tensor}/{role}")] = Value(dtype)
        return name

    def step(self, tensor: str) -> Array:
        return np.array(self._ranges[tensor] / INT8_STEPS, np.float32)

    def activation(self, tensor: str) -> Iterator[Node]:
        if tensor not in self.quantized:
            self.quantized[tensor] = self.fresh(tensor, "int8")
            yield from self.pair(tensor, self.quantized[tensor], self.step(tensor))

    def pair(self, source: str, result: str, steps: Array, axis: int | None = None) -> list[Node]:
        scale, zero = (self._names.fresh(f"{result}/{role}") for role in ("scale", "zero"))
        self.weights[scale] = Weight.of(steps)
        self.weights[zero] = Weight.of(np.zeros(steps.shape, np.int8))
        whole, along = (
            self.fresh(result, "Q", TensorProto.INT8),
            {} if axis is None else {"axis": axis},
        )
        label = self._names.fresh(f"{result}/DQ")
        return [
            make_node("QuantizeLinear", [source, scale, zero], whole, whole, **along),
            make_node("DequantizeLinear", [whole, scale, zero], result, label, **along),
        ]
