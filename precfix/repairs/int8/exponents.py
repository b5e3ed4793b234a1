"""Choose the exponents that even out a region's channels.

Evening out an activation moves its unevenness into the weights that read it, whose input channels
share a range too. So the two split it, as in SmoothQuant, in the way that gives the least error.

A channel that is raised to the top of the range is clipped on the first input that excites it more
than the samples did. So it stops short of the top. The margin comes from the largest factor by
which one sample exceeds all others in a channel. That is small in a model's first layers, and large
in its last, where each picture has channels of its own. Its square root is taken, since to clip a
rare peak a little costs less than the steps that every channel would lose.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array
from precfix.repairs.rewrites.channel_walk import Operand, Region
from precfix.targets.formats import INT8_STEPS

# A channel that the samples leave quiet may wake on other inputs. So it is taken to reach one of
# these multiples of what its layer's usual channel does.
_FLOORS = (0.125, 0.25, 0.5, 1, 2, 4)
_SHARES = (0.25, 0.5, 0.75, 1)  # of the unevenness that the weights take
_MOST_BITS = 12  # so that FP16 holds each factor and its inverse
_CLEARLY = 1.5  # a lesser gain in the error's power does not carry over to other inputs


@dataclass(frozen=True)
class ChannelUse:
    """For each channel that a product reads: the two largest of the samples' peaks, and its power.

    The gains turn a variance in a channel that is `read` or `made` into the outputs' squared error.
    """

    runners_up: Array
    peaks: Array
    powers: Array
    read_gains: Array
    made_gains: Array


@dataclass(frozen=True, eq=False)
class Evening:
    """One way to even out a region, with the squared error that it leaves in each product.

    It adds a node beside each of `beside`.
    """

    exponents: Array
    errors: Mapping[str, float]
    beside: tuple[Node, ...]

    @property
    def error(self) -> float:
        return sum(self.errors.values())


def evenings(
    model: Model, region: Region, uses: Mapping[str, ChannelUse], named: set[str]
) -> list[Evening]:
    """List the ways to even out a region for the products in `uses`.

    The first costs no time, and changes the region only if that is clearly better. The others add
    nodes, beside none of those that are `named`, and are clearly better than the first.
    """
    products = [
        _Product(model, reader, region.channels[tensor], uses[reader.node.name])
        for tensor, reader in region.readers
        if reader.node.name in uses
    ]

    def evening(exponents: Array) -> Evening:
        moved = (n for t, n in region.growing.items() if exponents[region.channels[t]].any())
        return Evening(exponents, {p.name: p.error(exponents) for p in products}, tuple(moved))

    found, reaches = [evening(np.zeros(len(region.fixed), int))], _reaches(region, products)
    for movable in _movable(region, reaches[0] > 0, named):
        tried = (exponents for each in reaches for exponents in _candidates(each, movable))
        best = min(map(evening, tried), key=lambda each: each.error)
        if best.error * _CLEARLY < found[0].error:
            found = [*found, best] if best.beside else [best]
    return found


class _Product:
    """Predicts the squared error from rounding one product's two operands to INT8."""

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


def _reaches(region: Region, products: list[_Product]) -> list[Array]:
    """Estimate, for each floor, how large each channel may get. It is 0 if no product reads it."""
    runners_up, peaks, usual, is_read = np.zeros((4, len(region.fixed)))
    for product in products:
        np.maximum.at(runners_up, product.channels, product.use.runners_up)
        np.maximum.at(peaks, product.channels, product.use.peaks)
        is_read[product.channels] = 1
    # The narrowest tensor comes last, since a whole branch of a Concat may rightly be small.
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
    """The channels that can move with no added node, with each one alone, and with all of them."""
    growing = region.growing
    free = [tensor for tensor, node in growing.items() if node.name not in named]
    for allowed in dict.fromkeys(((), *((tensor,) for tensor in free), tuple(free))):
        movable = is_read & ~region.fixed
        for tensor in growing.keys() - allowed:
            movable[region.channels[tensor]] = False
        if movable.any():
            yield movable


def _candidates(peaks: Array, movable: Array) -> Iterator[Array]:
    """Bring the movable channels up or down to the largest of the others, or to their own largest.

    None ends above that level. So the range stays within the bound of a Clip that is not moved.
    """
    others = peaks[~movable].max(initial=0)
    bits = np.log2(np.where(movable, peaks / (others or peaks.max()), 1))
    for share in _SHARES:
        exponents = np.ceil(bits * share).astype(int)
        if not others:  # a common factor changes no error, so the usual channel keeps its size
            exponents[movable] -= int(np.median(exponents[movable]))
        yield exponents.clip(-_MOST_BITS, _MOST_BITS)
