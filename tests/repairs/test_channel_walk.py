"""`balance-channels` shares equalization's walk, but matches only what its releases matched."""

from dataclasses import replace

import pytest

from precfix.repairs.int8.regions import channel_regions
from precfix.repairs.rewrites.channels import balance_channels
from precfix.repairs.rewrites.matching import Editor
from tests.graphs import structure_of
from tests.models import matrix, parse


def with_outlier_channel(between):
    text = f"(float[2,4] x) => (y) {{ [first] a = MatMul(x, u)  {between}  y = MatMul(b, v) }}"
    weights = {"u": matrix(4, 4) * [2.0**20, 1, 1, 1], "v": matrix(4, 4), "row": [1.0, 2, 3, 4]}
    return structure_of(parse(text, **weights)).model


def test_balancing_needs_no_shapes():
    model = with_outlier_channel("s = Add(row, a)  b = Relu(s)")
    values = {name: replace(value, shape=None) for name, value in model.values.items()}
    balanced = balance_channels(Editor(replace(model, values=values)))
    assert {"a/balanced", "s/balanced", "b/balanced"} <= balanced.producers.keys()


@pytest.mark.parametrize(
    "between",
    ["b = HardSwish(a)", "b = Sub(a, row)", "b = Mul(a, row)", "r = Relu(a)  b = Add(a, r)"],
)
def test_balancing_stops_where_only_equalization_passes(between):
    model = with_outlier_channel(between)
    assert channel_regions(Editor(model))
    assert balance_channels(Editor(model)) is model
