"""Convert a typed model to an FP32 model that rounds wherever its engine would.

A tensor core rounds its accumulator after every 16 terms. Doing that on the CPU would be slow, so
`model/precision/sums.py` approximates it. DLA's accumulators are wider than FP32, and are not
rounded.
"""

import math
from collections.abc import Collection
from dataclasses import replace

from precfix.model.graph.model import Model, Names, Node
from precfix.model.graph.operators import COMPUTE_BOUND, EXACT
from precfix.model.graph.weights import FLOAT, REDUCED
from precfix.model.normalize.types import retype
from precfix.model.precision.rtx_builder import (
    demoted_layers,
    may_be_merged,
    may_lose_epilogue,
    takes_epilogue,
)
from precfix.model.precision.sums import Writer, in_tf32, may_sum_in_fp16, write_fp16_sum
from precfix.targets.formats import FP16
from precfix.targets.kernels import Kernels

# Veltkamp's split by this factor leaves the leading 11 of FP32's 24 bits.
_TO_11_BITS = 2.0**13 + 1
# Multiplying a value by this factor gives it a new, independent rounding error.
_OFF_GRID = 0.7


def with_rounding(model: Model, kernels: Kernels, on_dla: Collection[str], *, tf32: bool) -> Model:
    """Return an FP32 model that rounds each reduced-precision tensor and each FP16 accumulator.

    With `tf32`, the operands of FP32 Conv and GEMM nodes are rounded too. The nodes in `on_dla`
    have wide accumulators, which are not rounded.
    """
    writer = Writer(Names.beside(model))
    narrow_sums = _with_fp16_accumulators(model, kernels).difference(on_dla)

    def rule(node: Node) -> list[Node]:
        reduced = [name for name in node.outputs if model.dtype(name) in REDUCED]
        exact = {n: writer.names.fresh(f"{n}/exact") for n in reduced if node.kind not in EXACT}
        outputs = tuple(exact.get(name, name) for name in node.outputs)
        original = model.nodes[node.name]
        if tf32 and _takes_tf32(model, original):
            operands = (_in_tf32(model, name, writer) for name in node.inputs[:2])
            node = replace(node, inputs=(*operands, *node.inputs[2:]))
        if node.name in narrow_sums:
            write_fp16_sum(model, replace(node, inputs=original.inputs), writer, outputs[0])
        else:
            writer.nodes.append(replace(node, outputs=outputs))
        for name, unrounded in exact.items():
            if (excess := kernels.excess.get(node.kind)) and model.dtype(name) == FP16.onnx_type:
                other = writer.add("Mul", unrounded, _OFF_GRID)
                noise = writer.rounding_error(other, math.sqrt(excess**2 - 1) / _OFF_GRID)
                # Add no noise to a result that is exact in FP16, such as a Softmax of one value.
                inexact = writer.add(
                    "Sign", writer.add("Abs", writer.rounding_error(unrounded, 1.0))
                )
                unrounded = writer.add("Add", unrounded, writer.add("Mul", noise, inexact))
            writer.rounded(unrounded, model.dtype(name), name)
        return writer.take()

    widened = retype(replace(model, weights={}), REDUCED, FLOAT)
    graph = widened.graph.expand(rule)
    weights = {k: w.cast(FLOAT) if w.dtype in REDUCED else w for k, w in model.weights.items()}
    weights |= writer.weights
    return replace(
        widened, graph=graph, weights={k: weights[k] for k in graph.captures if k in weights}
    )


def _with_fp16_accumulators(model: Model, kernels: Kernels) -> set[str]:
    """Find the nodes whose kernels are assumed to accumulate in FP16.

    TensorRT 8.5 may choose such a kernel for any FP16 Conv or GEMM layer, and chooses again in each
    build. The emulator assumes the worst case, so an engine often has a smaller error.

    TensorRT-RTX (`drops_casts`) also does so in the FP32 layers that it demotes, but not in a GEMM
    that it fuses with an FP32 bias.
    """
    demoted = demoted_layers(model) if kernels.drops_casts else set()

    def is_narrow(node: Node) -> bool:
        if model.dtype(node.outputs[0]) != FP16.onnx_type:
            return node.name in demoted
        return not (kernels.drops_casts and _gets_fp32_bias(model, node))

    nodes = model.nodes.values()
    return {n.name for n in nodes if may_sum_in_fp16(model, n, kernels) and is_narrow(n)}


def _gets_fp32_bias(model: Model, layer: Node) -> bool:
    node = layer
    for kind in ("Cast", "Add"):
        readers = [reader for reader, _ in model.uses(node.outputs[0])]
        if [reader.kind for reader in readers] != [kind]:
            return False
        node = readers[0]
    is_bias = model.dtype(node.outputs[0]) == FLOAT and len(model.computed_inputs(node)) == 1
    is_fused = is_bias and takes_epilogue(model, layer)
    return is_fused and not may_be_merged(model, layer) and not may_lose_epilogue(model, layer)


def _takes_tf32(model: Model, node: Node) -> bool:
    """Whether the node is an FP32 Conv or GEMM node that TF32 affects.

    A node with dequantized operands runs in INT8, although its type is FP32.
    """
    if node.kind not in COMPUTE_BOUND or model.dtype(node.outputs[0]) != FLOAT:
        return False
    producers = (model.producers.get(name) for name in node.inputs[:2])
    return not any(producer and producer.kind == "DequantizeLinear" for producer in producers)


def _in_tf32(model: Model, tensor: str, writer: Writer) -> str:
    if weight := model.weights.get(tensor):
        name = writer.names.fresh(f"{tensor}/tf32")
        writer.weights[name] = in_tf32(weight)
        return name
    large = writer.add("Mul", tensor, _TO_11_BITS)
    return writer.add("Sub", large, writer.add("Sub", large, tensor))
