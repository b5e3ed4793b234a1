"""Even out a tensor's channels, which in INT8 share one range, through the weights around it.

    g(x W / s) (s V) = g(x W) V, where s has a power of two for each channel

That moves the unevenness into V, whose input channels share a range too. So the two split it, as in
SmoothQuant, in the way that gives the least error.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from precfix.errors import InputError
from precfix.graph.model import SHAPE_READERS, Model, Node, Sample
from precfix.graph.plugins import without_plugins
from precfix.graph.weights import Array
from precfix.repairs.int8.groups import weight_axis
from precfix.rewrites.channels import Operand, Rescaling
from precfix.rewrites.matching import Editor
from precfix.runtime.trace import Tracer

_POINTWISE = frozenset({"Relu", "LeakyRelu", "Identity"})
_SPATIAL = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "Resize"})
# A channel that the samples leave quiet may wake on other inputs, so it gains at most this much.
_MOST_GAIN_BITS, _MOST_LOSS_BITS = 2, 8
_SHARES = (0.25, 0.5, 0.75, 1)  # of the unevenness that the weights take
_CLEARLY = 4  # a lesser gain in the error's power does not carry over to other inputs


@dataclass
class _Region:
    """Tensors that share their channels, with the constants that make them and that read them."""

    axis: int
    channels: int
    tensors: list[str]
    makers: list[Operand] = field(default_factory=list)
    readers: list[Operand] = field(default_factory=list)


def channel_exponents(model: Model, samples: Iterable[Sample]) -> dict[str, tuple[int, ...]]:
    """Choose the exponents for each region that is uneven, by the first product that reads it."""
    regions = dict(_regions(model))
    axes = {each.node.inputs[0]: r.axis for r in regions.values() for each in r.readers}
    peaks, powers = dict[str, Array](), dict[str, Array]()

    def observe(_node: Node | None, names: tuple[str, ...], values: Mapping[str, Any]) -> None:
        for name in (name for name in axes.keys() & names if values[name].size):
            rows = np.moveaxis(values[name], axes[name], -1)
            rows = rows.reshape(-1, rows.shape[-1])
            peaks[name] = np.maximum(peaks.get(name, 0), np.abs(rows).max(axis=0))
            powers[name] = np.maximum(powers.get(name, 0), np.square(rows, dtype=float).mean(0))

    tracer = Tracer(without_plugins(model))
    for sample in samples if regions else ():
        tracer.run(sample, observe)
    found = {name: _exponents(model, region, peaks, powers) for name, region in regions.items()}
    return {name: tuple(map(int, each)) for name, each in found.items() if each.any()}


def _exponents(
    model: Model, region: _Region, peaks: Mapping[str, Array], powers: Mapping[str, Array]
) -> Array:
    """Pick the split of the unevenness that has the least error, if it clearly pays."""
    names = [each.node.inputs[0] for each in region.readers]
    if not all(name in peaks and 0 < peaks[name].max() < np.inf for name in names):
        return np.zeros(1)

    def noise(exponents: Array) -> float:
        pairs = zip(region.readers, names, strict=True)
        return sum(_noise(model, r, peaks[n], powers[n], np.exp2(exponents)) for r, n in pairs)

    most = np.max([peaks[name] / peaks[name].max() for name in names], axis=0)
    bits = np.log2(np.where(most > 0, most / np.median(most[most > 0]), 1))
    splits = (np.rint(bits * share).clip(-_MOST_GAIN_BITS, _MOST_LOSS_BITS) for share in _SHARES)
    best = min(splits, key=noise)
    return best if noise(best) * _CLEARLY < noise(0 * best) else np.zeros(1)


def _noise(model: Model, reader: Operand, peaks: Array, powers: Array, factors: Array) -> float:
    """The power of a product's rounding errors, up to a constant."""
    kernel = np.moveaxis(model.weights[reader.node.inputs[1]].array(), reader.axis, 0)
    squares = np.square(kernel.reshape(*kernel.shape[:2], -1) * factors[:, None, None])
    from_input = np.square(peaks / factors).max() * squares.sum()
    if reader.node.attribute("group", 1) > 1:  # its weights have a step for each channel
        return float(from_input)
    steps = squares.max(axis=(0, 2)).sum() * squares.shape[2]
    return float(from_input + steps * (powers / factors**2).sum())


def equalized(model: Model, exponents: Mapping[str, Sequence[int]]) -> Model:
    regions, rescaling = dict(_regions(model)), Rescaling(Editor(model), "equalized")
    for name, shifts in exponents.items():
        if (region := regions.get(name)) is None or len(shifts) != region.channels:
            raise InputError(
                f"The plan's `channel_exponents` do not fit the node '{name}'. Undo the change to "
                "them or to `rewrites`, or run `precfix repair` again."
            )
        rescaling.shift(region.makers, region.readers, region.tensors, np.array(shifts, np.int32))
    return rescaling.finish()


def _regions(model: Model) -> Iterator[tuple[str, _Region]]:
    done: set[str] = set()
    for node in model.graph.nodes:
        axis = 1 if node.kind == "Conv" else -1
        if (reader := _reader(model, node, axis)) and node.inputs[0] not in done:
            channels = model.weights[node.inputs[1]].shape[reader.axis]
            region = _Region(axis, channels, [node.inputs[0]])
            if all(_takes_in(model, region, tensor) for tensor in region.tensors):  # as it grows
                yield node.name, region
            done.update(region.tensors)


def _reader(model: Model, node: Node, axis: int) -> Operand | None:
    if (made := weight_axis(model, node)) is None or node.attribute("transA"):
        return None
    if node.op == "ConvTranspose" or (node.op == "Conv") != (axis == 1):
        return None
    if (groups := node.attribute("group", 1)) == 1:
        return Operand(node, 1, 1 - made)
    return Operand(node, 1, 0) if model.weights[node.inputs[1]].shape[:2] == (groups, 1) else None


def _takes_in(model: Model, region: _Region, tensor: str) -> bool:
    """Add what makes and reads a tensor. False if any of that would notice a factor."""
    if tensor in model.interface or not (maker := model.producers.get(tensor)):
        return False
    passed, constants = _passed(model, maker, region.axis), _constants(model, maker, region)
    if constants is None or not (passed or constants):
        return False
    region.makers += constants
    for node, slot in model.uses(tensor):
        if not slot and (reader := _reader(model, node, region.axis)):
            region.readers.append(reader)
        elif tensor in _passed(model, node, region.axis):
            passed.append(node.outputs[0])
        elif node.kind not in SHAPE_READERS:
            return False
    region.tensors += [name for name in dict.fromkeys(passed) if name not in region.tensors]
    return _has_channels(model, region, tensor)


def _has_channels(model: Model, region: _Region, tensor: str) -> bool:
    shape = model.value(tensor).shape or ()
    return len(shape) > 1 and shape[region.axis] == region.channels


def _passed(model: Model, node: Node, axis: int) -> list[str]:
    """The operands whose factors for each channel come out of the node as they went in."""
    computed = model.computed_inputs(node)
    if node.kind == "Add":
        return computed
    if node.kind == "Mul":
        makers = (model.producers.get(name) for name in computed)
        gates = {m.outputs[0] for m in makers if m and m.kind in ("Sigmoid", "HardSigmoid")}
        return [name for name in computed if name not in gates] if len(gates) == 1 else []
    over_space = node.kind == "ReduceMean" and min(node.attribute("axes", [0])) > 1
    keeps = node.kind in _POINTWISE or (axis == 1 and (node.kind in _SPATIAL or over_space))
    return computed[:1] if keeps and not any(node.outputs[1:]) else []


def _constants(model: Model, node: Node, region: _Region) -> list[Operand] | None:
    """The constants that set the size of a node's channels. None if one is not by channel."""
    slots, found = [i for i, name in enumerate(node.inputs) if name], []
    if (axis := weight_axis(model, node)) is not None:
        if node.op.startswith("Conv") != (region.axis == 1):
            return None
        slots, found = slots[2:], [Operand(node, 1, axis)]
    elif node.kind == "LayerNormalization" and region.axis == -1:
        slots = slots[1:]
    elif node.kind in ("Add", "Mul"):
        slots = [slot for slot in slots if node.inputs[slot] in model.weights]
        if slots and (region.axis == 1 or (node.op == "Mul" and _passed(model, node, -1))):
            return None
    else:
        return []
    given = (model.weights.get(node.inputs[slot]) for slot in slots)
    fits = all(weight and weight.shape == (region.channels,) for weight in given)
    return found + [Operand(node, slot, 0) for slot in slots] if fits else None
