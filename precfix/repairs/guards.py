"""Make a strongly typed builder keep a plan's FP32 layers and FP32 accumulators.

`model/precision/rtx_builder.py` describes how TensorRT-RTX would lose them, or fail to load them.
Every guard leaves the result as it is, in a way that the builder cannot see and remove. Most are an
FP32 Add of a tiny value.
"""

from dataclasses import replace

import numpy as np
from onnx import TensorProto

from precfix.model.graph.edit import Edit, Steps
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import FLOAT, Array
from precfix.model.precision.rtx_builder import (
    computed_operand,
    demoted_layers,
    fused_casts,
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

    def unfused_cast(self, node: Node) -> list[Node]:
        """Multiply a Cast's result by 1 where its input is not 0, which changes no value.

        The builder fuses no Cast to bool with a layer, so the layer's kernel must end before both.
        """
        steps = Steps(self, node)
        result = self._renamed(steps, node, "unguarded")
        is_nonzero = steps.add("Cast", steps.x, to=TensorProto.BOOL)
        steps.add("Mul", result, steps.add("Cast", is_nonzero, to=node.attribute("to")))
        return _ending(steps)

    def in_its_own_kernel(self, node: Node) -> list[Node]:
        """Keep all nodes after an FP32 layer out of its kernel, since one of them reads a Cast.

        The builder fuses no Atan with a layer, and `x + tiny * atan(x)` is exactly x in FP32.
        """
        steps = Steps(self, node)
        result = self._renamed(steps, node, "unguarded")
        steps.add("Add", result, steps.add("Mul", steps.add("Atan", result), _TINY))
        return _ending(steps)

    def _renamed(self, steps: Steps, node: Node, role: str) -> str:
        """Write the guarded node with a new name for its output, and return that name."""
        steps.nodes.append(replace(node, outputs=(result := steps.fresh(role),)))
        self._values[result] = self.model.value(node.outputs[0])
        return result

    def with_fp32_epilogue(self, node: Node, number: int) -> list[Node]:
        """Follow an FP16 GEMM with an FP32 bias, and keep the two in one kernel.

        `number` makes the guard on its input differ from the others, so that they are not merged.
        """
        model, steps = self.model, Steps(self, node)
        operand = steps.x
        if may_be_merged(model, node):
            operand = _through_fp32(steps, operand, np.array(_TINY * number))
        total = self._renamed(steps, replace(node, inputs=(operand, *node.inputs[1:])), "sum")
        columns = model.weights[node.inputs[1]].shape[-1 - node.attribute("transB", 0)]
        result = _through_fp32(steps, total, np.full(columns, _TINY))
        if may_lose_epilogue(model, node):
            apart = _through_fp32(steps, steps.along("Unsqueeze", result, 0), np.array(_TINY))
            steps.along("Squeeze", apart, 0)
        return _ending(steps)


def _ending(steps: Steps) -> list[Node]:
    """Give the last step the outputs of the guarded node, which keeps its own name."""
    return [*steps.nodes[:-1], replace(steps.nodes[-1], outputs=steps.node.outputs)]


def _through_fp32(steps: Steps, tensor: str, tiny: Array) -> str:
    added = steps.add("Add", steps.add("Cast", tensor, to=FLOAT), tiny.astype(np.float32))
    return steps.add("Cast", added, to=FP16.onnx_type)


def _with_casts_unfused(typed: Model) -> Model:
    if not (fused := fused_casts(typed)):
        return typed
    guards, casts = _Guards(typed), {node.name for node in fused.values() if node.kind == "Cast"}

    def replacement(node: Node) -> list[Node] | None:
        if node.name in casts:
            return guards.unfused_cast(node)
        reads_cast = node.name in fused and fused[node.name].name not in casts
        return guards.in_its_own_kernel(node) if reads_cast else None

    return guards.finish(replacement)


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
