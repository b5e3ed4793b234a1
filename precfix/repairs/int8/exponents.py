"""Choose the exponents that equalize a region's channels.

Equalizing an activation moves its imbalance into the weights that read it, whose input channels
also share a range. So, as in SmoothQuant, the imbalance is split between the two in the way that
gives the least error.

A channel that is scaled up to the top of the range would clip on the first input that excites it
more than the samples did, so each channel keeps a margin. The margin comes from the largest factor
by which one sample exceeds all the others in any channel. That factor is small in a model's first
layers, and large in its last ones, where each image excites different channels. The margin is its
square root, because slightly clipping a rare peak costs less than coarser steps in every channel.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.repairs.rewrites.channel_walk import Operand, Region
from precfix.targets.formats import INT8_STEPS

# A channel that is small on the samples may be large on other inputs. So it is assumed to reach at
# least some multiple of its layer's median channel. Each of these multiples is tried.
_FLOORS = (0.125, 0.25, 0.5, 1, 2, 4)
_SHARES = (0.25, 0.5, 0.75, 1)  # the fractions of the imbalance that may move into the weights
_MOST_BITS = 12  # so that each factor and its inverse fit FP16
_CLEARLY = 1.5  # a smaller reduction of the squared error does not carry over to other inputs


@dataclass(frozen=True)
class ChannelUse:
    """Statistics of the channels of one Conv or GEMM layer.

    For each input channel, `peaks` and `runners_up` are the largest and second largest of the
    samples' peaks, and `powers` is the mean square. `read_gains` and `made_gains` convert a
    variance in an input or output channel into the squared error of the model's outputs.
    """

    runners_up: Array
    peaks: Array
    powers: Array
    read_gains: Array
    made_gains: Array


@dataclass(frozen=True, eq=False)
class EqualizationOption:
    """One way to equalize a region, with the squared error that it leaves in each layer.

    It adds a node next to each of the nodes in `beside`.
    """

    exponents: Array
    errors: Mapping[str, float]
    beside: tuple[Node, ...]

    @property
    def error(self) -> float:
        return sum(self.errors.values())


def equalization_options(
    model: Model, region: Region, uses: Mapping[str, ChannelUse], named: set[str]
) -> list[EqualizationOption]:
    """List the ways to equalize a region for the layers in `uses`.

    The first way costs no latency, and changes the region only if that is clearly better. The
    others add nodes, and are listed only if they are clearly better than the first. They add none
    next to a node in `named`.
    """
    layers = [
        _LayerError(model, reader, region.channels[tensor], uses[reader.node.name])
        for tensor, reader in region.readers
        if reader.node.name in uses
    ]

    def option(exponents: Array) -> EqualizationOption:
        moved = (n for t, n in region.growing.items() if exponents[region.channels[t]].any())
        return EqualizationOption(
            exponents, {p.name: p.error(exponents) for p in layers}, tuple(moved)
        )

    found, reaches = [option(np.zeros(len(region.fixed), int))], _reaches(region, layers)
    for movable in _movable(region, reaches[0] > 0, named):
        tried = (exponents for each in reaches for exponents in _candidates(each, movable))
        best = min(map(option, tried), key=lambda each: each.error)
        if best.error * _CLEARLY < found[0].error:
            found = [*found, best] if best.beside else [best]
    return found


class _LayerError:
    """Predicts the squared error from quantizing one layer's input and weights to INT8."""

    def __init__(self, model: Model, reader: Operand, channels: Array, use: ChannelUse) -> None:
        self.name, self.channels, self.use = reader.node.name, channels, use
        kernel = model.weights[reader.node.inputs[1]].array().swapaxes(1, reader.axis)
        kernel = np.abs(kernel).reshape(reader.groups, -1, kernel.shape[1], kernel[0, 0].size)
        self._largest, self._taps = kernel.max(axis=3), kernel.shape[3]  # by group, result and term

    def error(self, exponents: Array) -> float:
        use, factors = self.use, np.exp2(exponents[self.channels], dtype=np.float32)
        of_input = (use.peaks / factors).max().item() ** 2 * (use.read_gains @ factors**2)
        by_group = len(self._largest), 1, -1
        steps = (self._largest * factors.reshape(by_group)).max(axis=2).astype(float)
        powers = self._taps * (use.powers / factors**2).reshape(by_group).sum(axis=2)
        of_weights = (steps**2 * powers).reshape(-1) @ use.made_gains
        return float(of_input + of_weights) / (12 * INT8_STEPS**2)


def _reaches(region: Region, layers: list[_LayerError]) -> list[Array]:
    """Estimate how large each channel may get, for each of `_FLOORS`. Unread channels get 0."""
    runners_up, peaks, usual, is_read = np.zeros((4, len(region.fixed)))
    for layer in layers:
        np.maximum.at(runners_up, layer.channels, layer.use.runners_up)
        np.maximum.at(peaks, layer.channels, layer.use.peaks)
        is_read[layer.channels] = 1
    # The narrowest tensor comes last, since a whole branch of a Concat may really be small.
    for channels in sorted(region.channels.values(), key=len, reverse=True):
        if (alive := peaks[channels][peaks[channels] > 0]).size:
            usual[channels] = np.median(alive)

    def reach(floor: float) -> Array:
        seen, known = np.maximum(peaks, floor * usual), np.maximum(runners_up, floor * usual)
        surprise = (seen[known > 0] / known[known > 0]).max(initial=1)
        expected = np.sqrt(surprise) * np.where(peaks > 0, seen, max(1, floor) * usual)
        return np.where(is_read, expected.clip(max=peaks.max()), 0)

    return [reach(floor) for floor in _FLOORS]


def _movable(region: Region, is_read: Array, named: set[str]) -> Iterator[Array]:
    """Yield masks of the channels that can be rescaled, for each choice of nodes to add.

    The choices are to add no node, to add each possible node alone, and to add all of them.
    """
    growing = region.growing
    free = [tensor for tensor, node in growing.items() if node.name not in named]
    for allowed in dict.fromkeys(((), *((tensor,) for tensor in free), tuple(free))):
        movable = is_read & ~region.fixed
        for tensor in growing.keys() - allowed:
            movable[region.channels[tensor]] = False
        if movable.any():
            yield movable


def _candidates(peaks: Array, movable: Array) -> Iterator[Array]:
    """Yield exponents that move the movable channels towards the largest fixed channel.

    If no channel is fixed, they move towards the largest of all. No channel ends above that level,
    so the range stays within the bound of a Clip that is not rescaled.
    """
    others = peaks[~movable].max(initial=0)
    bits = np.log2(np.where(movable, peaks / (others or peaks.max()), 1))
    for share in _SHARES:
        exponents = np.ceil(bits * share).astype(int)
        if not others:  # a common factor changes no error, so the median channel keeps its size
            exponents[movable] -= int(np.median(exponents[movable]))
        yield exponents.clip(-_MOST_BITS, _MOST_BITS)
