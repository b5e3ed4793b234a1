"""The search around plugin nodes, against a back end that computes one as Tanh."""

from dataclasses import replace

import onnx
import pytest

import precfix
from precfix.backends.base import FixedModel
from precfix.backends.emulator import Emulator
from precfix.results import EngineTypes
from tests import zoo
from tests.doubles import FakeEngines
from tests.models import Example, matrix

WITH_PLUGIN = Example(
    """(float[4,16] x) => (float[4,16] y) {
    [hot] h = MatMul(x, up)  [cool] c = MatMul(h, down)  [custom] p = Squash(c)
    [after] a = MatMul(p, up)  y = MatMul(a, down) }""",
    zoo.normal(4, 16),
    {"up": matrix(16, 16, gain=2e5), "down": matrix(16, 16, gain=1e-5, seed=1)},
)


class WithSquash(FakeEngines):
    def compute(self, candidate, samples, indices):
        graph = candidate.model.graph.expand(
            lambda node: [replace(node, op="Tanh") if node.op == "Squash" else node]
        )
        return Emulator().outputs(
            FixedModel(replace(candidate.model, graph=graph)), samples, indices
        )

    def outputs(self, candidate, samples, indices):
        if hasattr(candidate, "plan"):
            return super().outputs(candidate, samples, indices)
        return self.compute(candidate, samples, indices)


@pytest.fixture
def with_plugin(tmp_path, monkeypatch):
    def call(mishandles_fp16):
        broken = (lambda plan: "custom" not in plan.pinned) if mishandles_fp16 else None
        WithSquash(tmp_path, broken=broken).install(monkeypatch)
        return precfix.repair(WITH_PLUGIN.model(), WITH_PLUGIN.samples(), output=tmp_path / "out")

    return call


def test_a_plugin_that_mishandles_fp16_stays_in_fp32_between_casts(with_plugin):
    result = with_plugin(mishandles_fp16=True)
    assert result.verification.proven
    assert [(pin.name, pin.reason) for pin in result.plan.fp32_nodes] == [("custom", "plugin")]
    assert {"h", "a"} <= result.plan.exponents.keys()  # ranges are known on both sides of it
    assert "p" not in result.plan.exponents
    assert ("custom", "plugin") in [(fault.node, fault.cause) for fault in result.diagnosis.faults]
    ops = [node.op_type for node in onnx.load(result.files[0]).graph.node]
    assert ops[ops.index("Squash") - 1 :][:3] == ["Cast", "Squash", "Cast"]


def test_a_plugin_moves_to_fp16_once_the_engine_passes_so(with_plugin):
    result = with_plugin(mishandles_fp16=False)
    assert result.verification.proven and result.plan.fp32_nodes == ()


@pytest.mark.parametrize("types", [EngineTypes(("custom",), ()), EngineTypes((), ("custom",))])
def test_a_plugin_that_the_builder_happened_to_run_in_fp32_stays_pinned(
    types, with_plugin, monkeypatch
):
    def built(self, candidate):
        return (found := FakeEngines.built(self, candidate)) and replace(found, types=types)

    monkeypatch.setattr(WithSquash, "built", built)
    result = with_plugin(mishandles_fp16=False)
    assert result.verification.proven and result.plan.pinned == {"custom"}


def test_without_an_engine_a_plugin_node_gets_a_clear_error(repair):
    with pytest.raises(precfix.BackendError, match=r"'custom' \(Squash\) is not an ONNX operator"):
        repair(WITH_PLUGIN)
