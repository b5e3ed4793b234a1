"""Make a strongly typed builder keep a plan's FP32 layers and FP32 accumulators.

`model/precision/rtx_builder.py` describes how TensorRT-RTX would lose them, or fail to load them.
Every guard is an FP32 Add of a value too small to change the result, because the builder cannot
remove such a node.
"""

from dataclasses import replace

import numpy as np

from precfix.model.graph.edit import Edit, Steps
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import FLOAT, Array
from precfix.model.precision.rtx_builder import (
    computed_operand,
    demoted_layers,
    layers_fused_with_casts,
    may_be_merged,
    may_lose_epilogue,
)
from precfix.plan import Plan
from precfix.targets.formats import FP16
from precfix.targets.kernels import kernels_of
from precfix.targets.precision import Precision

_TINY = 2.0**-60  # far below FP16's smallest number


class _Guards(Edit):
    def declare(self, node: Node) -> None:
        """Record the shape too, because the emulator reads it from the guarded model."""
        value = self._values.get(node.inputs[0]) or self.model.value(node.inputs[0])
        shape = value.shape
        if shape is not None and node.op in ("Squeeze", "Unsqueeze"):
            shape = shape[1:] if node.op == "Squeeze" else (1, *shape)
        dtype = node.attribute("to", value.dtype)
        self._values[node.outputs[0]] = replace(value, dtype=dtype, shape=shape)

    def with_fp32_operand(self, node: Node) -> list[Node]:
        """Give an FP32 layer an input that is more than a Cast."""
        steps, inputs, slot = Steps(self, node), [*node.inputs], computed_operand(self.model, node)
        inputs[slot] = steps.add("Add", inputs[slot], _TINY)
        return [*steps.nodes, replace(node, inputs=tuple(inputs))]

    def in_its_own_kernel(self, node: Node) -> list[Node]:
        """Keep the nodes after an FP32 layer out of its kernel.

        The builder fuses no Atan with a layer, and `x + tiny * atan(x)` is exactly x in FP32.
        """
        steps = Steps(self, node)
        steps.nodes.append(replace(node, outputs=(total := steps.fresh("sum"),)))
        self._values[total] = self.model.value(node.outputs[0])
        steps.add("Add", total, steps.add("Mul", steps.add("Atan", total), _TINY))
        return [*steps.nodes[:-1], replace(steps.nodes[-1], outputs=node.outputs)]

    def with_fp32_epilogue(self, node: Node, number: int) -> list[Node]:
        """Follow an FP16 GEMM with an FP32 bias, and keep the two in one kernel.

        `number` makes the guard on its input differ from the others, so that they are not merged.
        """
        model, steps = self.model, Steps(self, node)
        operand, total = steps.x, steps.fresh("sum")
        if may_be_merged(model, node):
            operand = _through_fp32(steps, operand, np.array(_TINY * number))
        steps.nodes.append(replace(node, inputs=(operand, *node.inputs[1:]), outputs=(total,)))
        self._values[total] = model.value(node.outputs[0])
        columns = model.weights[node.inputs[1]].shape[-1 - node.attribute("transB", 0)]
        result = _through_fp32(steps, total, np.full(columns, _TINY))
        if may_lose_epilogue(model, node):
            apart = _through_fp32(steps, steps.along("Unsqueeze", result, 0), np.array(_TINY))
            steps.along("Squeeze", apart, 0)
        return [*steps.nodes[:-1], replace(steps.nodes[-1], outputs=node.outputs)]


def _through_fp32(steps: Steps, tensor: str, tiny: Array) -> str:
    added = steps.add("Add", steps.add("Cast", tensor, to=FLOAT), tiny.astype(np.float32))
    return steps.add("Cast", added, to=FP16.onnx_type)


def _with_casts_unfused(typed: Model) -> Model:
    if not (fused := layers_fused_with_casts(typed)):
        return typed
    guards = _Guards(typed)
    return guards.finish(lambda n: guards.in_its_own_kernel(n) if n.name in fused else None)


def with_guards(typed: Model, plan: Plan) -> Model:
    """Guard the FP32 layers that would be demoted, and the GEMMs that must accumulate in FP32.

    Classic TensorRT also fuses the Casts around an FP32 layer into an FP16 kernel, which is its
    documented way to accumulate in FP32. So such a layer is guarded on every release with strong
    typing, unless that kernel is what the plan asks for.

    If the model may be built by TensorRT-RTX, no FP32 layer shares its kernel with a Cast.
    """
    if "strong" not in plan.platform.typings:
        return typed
    if not plan.platform.is_classic and plan.device != "dla":
        typed = _with_casts_unfused(typed)
    demoted, summed = demoted_layers(typed), plan.nodes_in(Precision.FP16_FP32_SUM)
    if not demoted and not summed:
        return typed
    if not kernels_of(plan.platform).drops_casts:
        demoted -= summed
    guards = _Guards(typed)
    numbers = {name: index + 1 for index, name in enumerate(sorted(summed))}

    def replacement(node: Node) -> list[Node] | None:
        if node.name in numbers and typed.dtype(node.outputs[0]) != FLOAT:
            return guards.with_fp32_epilogue(node, numbers[node.name])
        return guards.with_fp32_operand(node) if node.name in demoted else None

    return guards.finish(replacement)
