"""The exponents that equalize channels leave room for inputs that the samples did not show."""

import numpy as np

from precfix.repairs.int8.exponents import ChannelUse, equalization_options
from precfix.repairs.int8.regions import channel_regions
from precfix.repairs.rewrites.matching import Editor
from tests.loading import loaded

TEXT = """(float[1,8,4,4] x) => (float[1,8,4,4] y) {
    a = Conv(x, u)  b = Relu(a)  [depthwise] y = Conv<group=8>(b, v) }"""


def part_of_the_range(peaks, runners_up):
    """Return the part of the range that a value of 1 takes in each channel after equalization."""
    model, ones = loaded(TEXT, u=np.ones((8, 8, 1, 1)), v=np.ones((8, 1, 1, 1))), np.ones(8)
    peaks, runners_up = np.array(peaks, float), np.array(runners_up, float)
    use = ChannelUse(runners_up, peaks, peaks**2 / 9, np.where(peaks > 99, 1e-6, 1), 1e-9 * ones)
    (way,) = equalization_options(
        model, channel_regions(Editor(model))["depthwise"], {"depthwise": use}, set()
    )
    factors = np.exp2(way.exponents)
    return 1 / factors / (peaks / factors).max()


def test_steady_channels_get_the_whole_range():
    peaks = [1024] + [1] * 7
    assert (part_of_the_range(peaks, peaks)[1:] == 1).all()


def test_where_one_sample_stands_out_every_channel_keeps_room_for_another():
    found = part_of_the_range([1024, 16] + [1] * 6, [1024] + [1] * 7)
    assert 1 / 16 <= found[2:].min() <= found[2:].max() <= 1 / 4


def test_a_small_or_dead_channel_keeps_room_for_larger_values():
    peaks = [1024, 1e-4, 0] + [1] * 5
    quiet, dead, usual = part_of_the_range(peaks, peaks)[1:4]
    assert quiet <= 8 * usual and dead <= usual
