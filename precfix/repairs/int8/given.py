"""Read the INT8 layers and ranges of a model that already has Q/DQ nodes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.plan import Bounds, RoundedWeight
from precfix.repairs.int8.groups import QUANTIZABLE, channel_steps
from precfix.repairs.rewrites.dequantize import quantizer_before, quantizer_limits, ranges_from_zero
from precfix.storage.weights_file import rounded_weight
from precfix.targets.formats import INT8_STEPS


@dataclass(frozen=True)
class Quantized:
    """The Conv and GEMM layers that a model ran in INT8, and its symmetric ranges."""

    products: frozenset[str]
    ranges: Mapping[str, float]


def quantization_of(model: Model) -> Quantized:
    ranges = {}
    for node in model.nodes.values():
        quantizer = quantizer_before(model, node)
        limits = quantizer and quantizer_limits(model, quantizer)
        if quantizer and limits and np.isclose(limits[1] / -(limits[0] or 1), INT8_STEPS / 128):
            ranges[quantizer.inputs[0]] = limits[1]
    read = {n.outputs[0] for n in model.nodes.values() if n.kind == "DequantizeLinear"}
    products = (
        n.name for n in model.nodes.values() if n.kind in QUANTIZABLE and n.inputs[0] in read
    )
    return Quantized(frozenset(products), ranges)


def merged_activations(model: Model, original: Model | None) -> dict[str, Bounds]:
    """Find the Relus and Clips that a quantization tool removed because a Q saturates anyway.

    Their bounds are taken from the original FP32 model. If that has no tensor of the same name, a
    range that starts at 0 is assumed to be a Relu.
    """
    found, one_sided = dict[str, Bounds](), ranges_from_zero(model)
    for node in model.nodes.values():
        if not (quantizer := quantizer_before(model, node)):
            continue
        tensor, ours = quantizer.inputs[0], model.producers.get(quantizer.inputs[0])
        names = [n for n in (tensor, node.outputs[0]) if original and n in original.producers]
        if not ours or ours.kind in ("Relu", "Clip"):
            continue
        if original and names:
            theirs = original.producers[names[0]]
            if theirs.kind == "Relu":
                found[tensor] = Bounds(min=0.0)
            elif theirs.kind == "Clip":
                low, high = (original.scalar(name) for name in (*theirs.inputs, "", "")[1:3])
                found[tensor] = Bounds(low, high)
        elif tensor in one_sided:
            found[tensor] = Bounds(min=0.0)
    return found


def unrounded_weights(model: Model, original: Model) -> Iterator[RoundedWeight]:
    """Yield the original's weights for each layer where they differ only by INT8 rounding."""

    def kernel(owner: Model, node: Node | None) -> Array | None:
        weight = owner.weights.get(node.inputs[1]) if node and node.kind in QUANTIZABLE else None
        return weight.array() if weight and weight.size else None

    for node in model.nodes.values():
        twin = original.nodes.get(node.name) or original.producers.get(node.outputs[0])
        ours, theirs = kernel(model, node), kernel(original, twin)
        if ours is not None and theirs is not None and ours.shape == theirs.shape:
            step = float(channel_steps(theirs[None], 0)[0])
            if 0 < np.abs(ours - theirs).max() <= step:
                exponent = int(np.log2(step))
                yield rounded_weight(
                    node.name, 1, exponent, np.ldexp(theirs, -exponent).astype("f2")
                )
