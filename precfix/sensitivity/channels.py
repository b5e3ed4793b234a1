"""Measure each input channel of Conv and GEMM layers: its magnitude and its effect on the error."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from precfix.model.graph.model import Model, Node, Sample
from precfix.model.graph.plugins import without_plugins
from precfix.model.graph.weights import Array
from precfix.model.runtime.session import as_input
from precfix.model.runtime.trace import Tracer
from precfix.repairs.int8.exponents import ChannelUse
from precfix.sensitivity.backward import Backward
from precfix.sensitivity.error_model import WeightedSample
from precfix.sensitivity.tape import Tape


def channel_uses(
    model: Model,
    layers: Collection[str],
    samples: Iterable[Sample],
    weighted: Iterable[WeightedSample],
    outputs: Collection[str],
) -> dict[str, ChannelUse]:
    """Measure magnitudes on all `samples`, and gradients of the `outputs` on the `weighted` ones.

    A layer is left out if the samples do not reach it, or if its statistics are not finite.
    """
    with np.errstate(all="ignore"):
        sizes = _sizes(model, layers, samples)
        gains = _gains(model, layers, weighted, outputs)
    found = {name: (*sizes[name], *gains[name]) for name in sizes if name in gains}
    return {k: ChannelUse(*v) for k, v in found.items() if np.isfinite(np.hstack(v)).all()}


def _by_channel(node: Node, values: Array) -> Array:
    """Reshape a layer's input or output to three axes, with the channels on the second."""
    if node.op.startswith("Conv"):
        return values.reshape(*values.shape[:2], -1)
    return values.reshape(-1, values.shape[-1], 1)


def _squares(node: Node, values: Array) -> Array:
    values = _by_channel(node, values)
    sums: Array = np.einsum("ncp,ncp->c", values, values, dtype=float)
    return sums


def _sizes(
    model: Model, layers: Collection[str], samples: Iterable[Sample]
) -> dict[str, tuple[Array, Array, Array]]:
    """Measure each channel's two largest sample peaks, and its largest mean square."""
    found: dict[str, tuple[Array, Array, Array]] = {}

    def observe(node: Node | None, _names: tuple[str, ...], values: Mapping[str, Any]) -> None:
        if node and node.name in layers and (x := values[node.inputs[0]]).size:
            peaks = np.abs(_by_channel(node, x)).max(axis=(0, 2))
            powers = _squares(node, x) * (len(peaks) / x.size)
            second, first, most = found.get(node.name, (0 * peaks,) * 3)
            _, second, first = np.sort([second, first, peaks], axis=0)
            found[node.name] = second, first, np.maximum(most, powers)

    tracer = Tracer(without_plugins(model))
    for sample in samples:
        tracer.run(sample, observe)
    return found


def _gains(
    model: Model,
    layers: Collection[str],
    samples: Iterable[WeightedSample],
    outputs: Collection[str],
) -> dict[str, tuple[Array, Array]]:
    """Measure the mean squared gradient of each input channel and each output channel.

    Zeros have no rounding error, so their gradients do not count.
    """
    tape, graph = Tape(model), replace(model.graph, outputs=tuple(outputs)).pruned()
    found = defaultdict[str, list[tuple[Array, Array]]](list)
    for seed, (sample, weights) in enumerate(samples):
        inputs = {name: as_input(model, name, sample[name]) for name in model.graph.inputs}
        for visit in Backward(tape, 1, seed, weights).visits(graph, {**sample, **inputs}):
            node = visit.call.node
            if node.name in layers and 0 in visit.operands and visit.results:
                read, made = visit.operands[0][0], visit.results[node.outputs[0]][0]
                squares = _squares(node, read * (visit.call.x != 0)), _squares(node, made)
                found[node.name].append(squares)
    return {
        name: (np.mean([read for read, _ in each], 0), np.mean([made for _, made in each], 0))
        for name, each in found.items()
    }
