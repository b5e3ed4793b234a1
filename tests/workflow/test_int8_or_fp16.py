"""`apply` delivers no INT8 engine that is slower than FP16 from a plan for no board."""

import onnx
import pytest

import precfix
from tests.doubles import FakeEngines
from tests.fake_tensorrt import FakeTensorRT
from tests.graphs import operators
from tests.workflow.test_equalization import OUTLIERS, two_layers, uneven
from tests.workflow.test_int8 import RESIDUAL, passes_on_new_inputs

INT8 = {"target": "int8", "tolerance": 0.3}


@pytest.fixture
def apply(repair, tmp_path, monkeypatch):
    """Apply an emulated plan on a GPU where FP16 takes 1 ms."""

    def call(in_int8, example=RESIDUAL, *, options=INT8, inputs=True, **faults):
        assert repair(example, **options).plan.int8
        engines = FakeEngines(tmp_path, milliseconds=lambda p: in_int8 if p.int8 else 1, **faults)
        engines.install(monkeypatch)
        samples = example.samples(seed=2) if inputs else None
        given = example.model(), tmp_path / "out/plan.yaml", samples
        return precfix.apply(*given, output=tmp_path / "board")

    return call


@pytest.mark.parametrize("inputs", [True, False], ids=["checked", "unchecked"])
def test_a_slower_int8_engine_is_replaced_by_fp16(inputs, apply, tmp_path):
    result, board = apply(1.3, inputs=inputs), tmp_path / "board"
    assert not result.plan.int8 and result.builds == 2
    assert result.verification.verdict == ("passed" if inputs else "unchecked")
    (warning,) = result.warnings
    assert "1.30 times as long as FP16" in warning and "precfix repair" in warning
    assert (board / "model.engine").read_text() == repr(result.plan)
    assert "QuantizeLinear" not in operators(onnx.load(board / "model.onnx"))
    assert "no faster in INT8" in (board / "plan.yaml").read_text()


@pytest.mark.parametrize("inputs", [True, False], ids=["checked", "unchecked"])
def test_fp16_loses_the_nodes_that_equalization_added(inputs, apply, tmp_path):
    result = apply(1.3, uneven("SiLU"), options={"target": "int8"}, inputs=inputs)
    assert result.verification.verdict == ("passed" if inputs else "unchecked")
    planned, written = (onnx.load(tmp_path / name / "model.onnx") for name in ("out", "board"))
    assert [list(operators(each)).count("Mul") for each in (planned, written)] == [2, 1]


def test_fp16_keeps_an_equalization_that_prevents_an_overflow(apply, tmp_path):
    example = two_layers("b = Relu(a)", OUTLIERS**3)
    result = apply(1.3, example, options={"target": "int8"}, inputs=False)
    assert not (result.plan.int8 or result.plan.scales or result.plan.pinned)
    assert passes_on_new_inputs(example, tmp_path / "board")


def test_fp16_keeps_a_layer_that_the_user_put_in_fp32(repair, tmp_path, monkeypatch):
    example, plan = uneven("SiLU"), tmp_path / "out/plan.yaml"
    repair(example, target="int8")
    plan.write_text(plan.read_text().replace("fp32_nodes: []", "fp32_nodes: [first]"))
    FakeEngines(tmp_path, milliseconds=lambda p: 2 if p.int8 else 1).install(monkeypatch)
    result = precfix.apply(example.model(), plan, output=tmp_path / "board")
    assert not result.plan.int8 and result.plan.pinned == {"first"}


@pytest.mark.parametrize("in_int8", [0.7, 1.001], ids=["faster", "within noise"])
def test_an_int8_engine_that_is_not_slower_stays(in_int8, apply):
    result = apply(in_int8)
    assert result.plan.int8 and not result.warnings
    assert result.verification.latency.median_ms == in_int8


@pytest.mark.parametrize("fault", ["broken", "unbuildable"])
def test_int8_stays_if_the_fp16_engine_is_of_no_use(fault, apply):
    result = apply(1.3, **{fault: lambda plan: not plan.int8})
    assert result.plan.int8 and result.verification.proven and not result.warnings


def test_a_plan_for_a_named_release_is_built_once_and_as_it_is(apply):
    result = apply(1.3, options=INT8 | {"tensorrt": "10.3"})
    assert result.plan.int8 and result.builds == 1


def test_the_worker_times_both_engines_without_samples(repair, tmp_path, monkeypatch):
    planned = repair(RESIDUAL, **INT8).plan
    FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    result = precfix.apply(RESIDUAL.model(), tmp_path / "out/plan.yaml", output=tmp_path / "board")
    assert result.builds == 2 and not result.warnings
    assert result.plan.int8 == planned.int8
