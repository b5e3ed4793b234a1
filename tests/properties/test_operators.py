"""A seeded sample of the ONNX project's operator tests. `benchmarks/operators.py` runs them all."""

import onnx
import pytest

from benchmarks import operators
from benchmarks.operators import Case, judge
from tests.models import Example
from tests.zoo import normal


def test_a_seeded_sample_is_repaired():
    judged = {case.name: judge(case) for case in operators.sample_of(100)}
    run = {name: found for name, found in judged.items() if found.outcome != operators.SKIPPED}
    others = {name: found for name, found in run.items() if found.outcome != operators.PASSED}
    assert len(run) > 50
    assert all("contains NaN in FP32" in found.detail for found in others.values()), others
    assert len(others) <= 0.05 * len(run)


@pytest.mark.parametrize(
    ("op", "outcome"),
    [("Relu", operators.PASSED), ("Neg", operators.WRONG), ("Not", operators.INVALID)],
)
def test_the_judge_sees_what_was_written(op, outcome, monkeypatch):
    example = Example("(float[4,8] x) => (float[4,8] y) { y = Relu(x) }", normal(4, 8))
    load = onnx.load

    def altered(path):
        proto = load(path)
        next(node for node in proto.graph.node if node.op_type == "Relu").op_type = op
        return proto

    monkeypatch.setattr(onnx, "load", altered)
    assert judge(Case("relu", example.model(), example.samples(1)[0])).outcome == outcome
