"""Compare the error model's predictions with the errors of models that are run step by step."""

import tracemalloc

import numpy as np
import pytest

from benchmarks.small_models import KINDS
from precfix.plan import Layer, Plan
from precfix.progress import silent
from precfix.sensitivity.error_model import take_shares
from precfix.targets.precision import Precision
from tests import zoo
from tests.graphs import converted, structure_of
from tests.kernels import as_on_engine
from tests.models import Example, matrix
from tests.oracle import error_of, runner


def shares_of(structure, samples):
    loaders = [lambda sample=sample: (sample, {}) for sample in samples]
    plan = Plan(structure.target.name)
    return take_shares(structure, plan, (), structure.model.graph.outputs, loaders, 1, silent)


@pytest.mark.parametrize("kind", ["chain", "attention", "variance"])
@pytest.mark.parametrize("wide", [None, Precision.TF32, Precision.FP32])
def test_the_predicted_error_of_a_plan_is_near_the_true_one(kind, wide):
    rng = np.random.default_rng(0)
    model = KINDS[kind](rng)
    structure, samples = structure_of(model.proto()), model.samples(rng, 16)
    nodes = [structure.model.nodes[name] for name in structure.rules]
    first = nodes[: len(nodes) * 2 // 3] if wide else ()
    layers = (Layer(n.name, "", wide if n.op == "MatMul" else Precision.FP32) for n in first)
    plan = Plan(layers=tuple(layers))
    exact = runner(model.proto())
    rounded = runner(as_on_engine(converted(structure, plan), tf32=wide is Precision.TF32))
    true = np.sqrt(np.mean([error_of(exact(s), rounded(s)) ** 2 for s in samples]))
    assert 0.65 < shares_of(structure, samples).error(plan.precision) / true < 1.5


def test_a_region_with_no_gradient_is_measured_node_by_node(repair):
    example = Example(
        """(float[4,16] x) => (float[4,16] y) { y = Loop(trips, going, x) <
        body = b (int64 i, bool on, float[4,16] state) => (bool go, float[4,16] next) {
            go = Identity(on)  t = Tanh(state)  [up] u = Add(t, big)  [down] d = Sub(u, big)
            next = MatMul(d, w) }> }""",
        zoo.normal(4, 16),
        {"trips": np.int64(3), "going": True, "big": 256.0, "w": matrix(16, 16)},
    )
    result = repair(example)
    assert result.verification.verdict == "passed" and result.plan.pinned == {"up", "down"}


def test_the_tensors_before_a_decision_count_as_outputs():
    example = Example(
        "(float[8,16] x) => (int64[8,1] y) { [scores] s = MatMul(x, w)  y = ArgMax<axis=1>(s) }",
        zoo.normal(8, 16),
        {"w": matrix(16, 16)},
    )
    shares = shares_of(structure_of(example.model()), example.samples())
    assert 2e-4 < shares.error(Plan().precision) < 6e-4


def test_dropping_variants_of_the_weights_changes_no_share(monkeypatch):
    rng = np.random.default_rng(0)
    model = KINDS["attention"](rng)
    structure, samples = structure_of(model.proto()), model.samples(rng, 4)
    kept = shares_of(structure, samples)
    monkeypatch.setattr("precfix.sensitivity.tape._BYTES_OF_VARIANTS", 0)
    assert shares_of(structure, samples).values == kept.values


def test_memory_does_not_grow_with_the_samples():
    example = Example(
        "(float[256,256] x) => (float[256,256] y) { h = MatMul(x, w)  y = Tanh(h) }",
        zoo.normal(256, 256),
        {"w": matrix(256, 256)},
    )
    structure, (sample,), peaks = structure_of(example.model()), example.samples(1), []
    for count in (4, 400):
        tracemalloc.start()
        shares_of(structure, [sample] * count)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]
