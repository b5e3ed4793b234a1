"""Convert a model as it was read to the form that the plans for a target refer to."""

import hashlib
from dataclasses import replace

from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.legalize.quantizers import QUANTIZERS
from precfix.model.normalize.fold import fold
from precfix.model.normalize.infer import infer
from precfix.model.normalize.load import normalized
from precfix.model.normalize.opset import upgrade
from precfix.options import Options
from precfix.repairs.rewrites import rewritten
from precfix.repairs.rewrites.dequantize import is_quantized
from precfix.samples.shapes import Profile, show
from precfix.targets.formats import INT8_TARGETS

# The first opsets that allow BF16 in Conv and pooling, and per-channel quantization scales.
_OPSETS = {"bf16": (22, "BF16"), **dict.fromkeys(INT8_TARGETS, (13, "INT8"))}


def at_needed_opset(model: Model, options: Options) -> Model:
    """Upgrade a normalized model to the opset that the target needs."""
    needs = _OPSETS.get(options.target)
    return normalized(upgrade(model, *needs)) if needs else model


def dropped_quantizers(model: Model, options: Options) -> frozenset[str]:
    """Return the Q and DQ nodes that an INT8 repair removes before it inserts its own."""
    if options.target not in INT8_TARGETS or not is_quantized(model):
        return frozenset()
    before, after = (
        {name for name, node in each.nodes.items() if node.kind in QUANTIZERS}
        for each in (model, rewritten(model, "drop-quantizers"))
    )
    return frozenset(before - after)


def graph_hash(stored: Model) -> str:
    """Return a hash of the graph that does not depend on the values of the weights."""
    nodes = [(node.name, node.kind, node.inputs, node.outputs) for node in stored.nodes.values()]
    weights = sorted((name, weight.shape) for name, weight in stored.weights.items())
    return hashlib.sha256(repr((nodes, weights)).encode()).hexdigest()


def at_fixed_shapes(model: Model, profile: Profile) -> Model:
    """Return the model with static shapes, which DLA needs."""
    fixed = {}
    for name, bounds in profile.items():
        least, _, largest = bounds.shapes
        if least != largest:
            raise InputError(
                f"DLA takes one fixed shape, and '{name}' ranges from {show(least)} to "
                f"{show(largest)}. Give samples of one shape, and no --min-shapes or --max-shapes."
            )
        if model.interface[name].static_shape is None:
            fixed[name] = largest
    values, interface = (
        {**known, **{name: replace(known[name], shape=shape) for name, shape in fixed.items()}}
        for known in (model.values, model.interface)
    )
    return fold(infer(replace(model, values=values, interface=interface))) if fixed else model
