"""The levels and counts in a tensor's range."""

import numpy as np
import pytest

from precfix.calibration.ranges import RangeRecorder
from precfix.calibration.special_constants import SpecialConstants
from precfix.targets.formats import FP16
from tests.graphs import structure_of
from tests.models import parse


def range_of(values):
    model = structure_of(parse("(float[N,M] x) => (float[N,M] y) { y = Neg(x) }")).model
    recorder = RangeRecorder(model, SpecialConstants(), FP16, {})
    recorder(None, ("x",), {"x": np.float32(values)})
    return recorder.ranges["x"]


@pytest.mark.parametrize(
    ("levels", "median"), [([3], 3), ([8, 2], 5), ([9, 0, 1, 4], 4), ([7, 1, 9, 3, 100, 5], 6)]
)
def test_the_typical_level_is_the_median_of_the_rows_that_are_not_zero(levels, median):
    assert range_of(np.outer(levels, [1, -1])).typical == median


def test_subnormals_are_counted_in_all_of_a_large_tensor():
    rows = np.tile([[1e-6, -1e-7, 0], [1, FP16.smallest_normal, 6e-5]], (30_001, 1))
    assert range_of(rows).subnormal == 3 * 30_001
