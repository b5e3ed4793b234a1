"""The tracer's large tensors, and its observers' thread."""

import time
from dataclasses import replace

import numpy as np
import pytest

from precfix.model.graph.model import Value
from precfix.model.graph.weights import FLOAT
from precfix.model.runtime.session import RuntimeFailure
from precfix.model.runtime.trace import Tracer
from tests.graphs import structure_of
from tests.models import parse

TEXT = """(float[1024,1024] x, int64[1] i) => (float[1,1024] y, bool[1024,1024] positive) {
    n = Neg(x)  same = Identity(n)  positive = Greater(same, zero)  y = Gather(same, i) }"""
X = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32)


def traced(model, sample):
    seen = {}
    Tracer(model).run(sample, lambda _, names, tensors: seen.update({n: tensors[n] for n in names}))
    return seen


@pytest.fixture
def model():
    return structure_of(parse(TEXT, zero=0.0)).model


@pytest.mark.parametrize("x", [X, X.T], ids=["in order", "transposed"])
def test_large_and_small_tensors_have_their_values(x, model):
    seen = traced(model, {"x": x, "i": np.array([3])})
    np.testing.assert_array_equal(seen["n"], -x)
    np.testing.assert_array_equal(seen["positive"], x < 0)
    np.testing.assert_array_equal(seen["y"], -x[3:4])


@pytest.mark.parametrize("claimed", [(2048, 1024), (512, 2048), (2**40, 2**10)])
def test_a_wrong_shape_does_no_harm(claimed, model):
    wrong = replace(model, values={**model.values, "n": Value(FLOAT, claimed)})
    np.testing.assert_array_equal(traced(wrong, {"x": X, "i": np.array([3])})["n"], -X)


def test_an_error_caused_by_the_sample_is_still_reported(model):
    with pytest.raises(RuntimeFailure, match="out of data bounds"):
        traced(model, {"x": X, "i": np.array([5000])})


def chain(length):
    body = " ".join(f"t{i + 1} = Add(t{i}, t0)" for i in range(length))
    return structure_of(parse(f"(float[1] t0) => (float[1] t{length}) {{ {body} }}")).model


def test_a_slow_observer_sees_every_node_in_order_with_its_inputs():
    seen = []

    def observe(node, names, tensors):
        time.sleep(0.002)
        if node:
            seen.append((tensors[node.inputs[0]].item(), tensors[names[0]].item()))

    Tracer(chain(40)).run({"t0": np.ones(1, np.float32)}, observe)
    assert seen == [(i + 1, i + 2) for i in range(40)]


@pytest.mark.parametrize("at", ["t2", "t40"])
def test_an_observers_error_reaches_the_caller(at):
    def observe(node, names, tensors):
        if at in names:
            raise MemoryError

    with pytest.raises(MemoryError):
        Tracer(chain(40)).run({"t0": np.ones(1, np.float32)}, observe)
