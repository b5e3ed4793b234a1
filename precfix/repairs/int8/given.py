"""What a model that came with Q/DQ says of its layers and ranges."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from precfix.graph.model import Model, Node
from precfix.graph.weights import Array
from precfix.plan import RoundedWeight
from precfix.repairs.int8.groups import QUANTIZABLE, channel_steps
from precfix.rewrites.dequantize import quantizer_before, quantizer_limits
from precfix.storage.weights_file import rounded_weight
from precfix.targets.formats import INT8_STEPS


@dataclass(frozen=True)
class Quantized:
    """The products that a model had in INT8, and the symmetric ranges that it gave."""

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


def unrounded_weights(model: Model, original: Model) -> Iterator[RoundedWeight]:
    """The original's weights, for each product that has them to within INT8's rounding."""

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
