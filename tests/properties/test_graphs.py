"""Properties of any graph under any plan. The examples are the same on every run."""

import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import precfix
from precfix.options import Options
from precfix.storage.plan_file import dump_plan
from tests.graphs import converted, examples, operators, plans, structure_of, written
from tests.models import emulated_error
from tests.oracle import error_of, run, tensorrt_refusal, with_rounding

ROOM = 65504 / 4
EXTREME_GAINS = (1.0, 1e-4, 300.0, 3e4)


def seeded(count):
    quiet = list(HealthCheck)
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=quiet,
    )


def interface(proto):
    return [
        (v.name, v.type.tensor_type.elem_type) for v in (*proto.graph.input, *proto.graph.output)
    ]


@seeded(60)
@given(examples(), st.sampled_from(["fp16", "bf16"]), st.data())
def test_any_plan_gives_a_valid_model_with_the_same_interface(example, target, data):
    structure = structure_of(example.model(), target)
    proto = converted(structure, data.draw(plans(structure)))
    assert interface(proto) == interface(example.model())
    assert onnx.TensorProto.DOUBLE not in {weight.data_type for weight in proto.graph.initializer}


@pytest.mark.builds
@seeded(60)
@given(examples(), st.sampled_from(["fp16", "bf16"]), st.data())
def test_tensorrt_parses_the_result_of_any_plan(example, target, data):
    pytest.importorskip("tensorrt_rtx")
    structure = structure_of(example.model(), target)
    assert tensorrt_refusal(converted(structure, data.draw(plans(structure)))) is None


@seeded(80)
@given(examples(), st.data())
def test_scaling_preserves_the_function_in_fp32(example, data):
    original = example.model()
    structure = structure_of(original, "fp32")
    scaled = converted(structure, data.draw(plans(structure)))
    for sample in example.samples(3):
        assert error_of(run(original, sample), run(scaled, sample)) < 1e-5


@seeded(25)
@given(examples((1.0, 300.0), opset=20), st.sampled_from(["4.6", "5.1", "6.0"]))
def test_a_repaired_and_legalized_graph_is_valid_and_keeps_its_function(example, jetpack):
    original, samples = example.model(), example.samples(3)
    with tempfile.TemporaryDirectory() as folder:
        given = {"backend": "emulator", "no_engine": True, "cache": Path(folder, "cache")}
        given |= {"jetpack": jetpack, "strategies": "scale,pin,rewrite"}
        result = precfix.repair(original, samples, output=Path(folder, "out"), **given)
        typed, legal = written(result), onnx.load(Path(folder, "out/model.fp32.onnx"))
    onnx.checker.check_model(legal, full_check=True)
    assert {entry.version for entry in legal.opset_import if not entry.domain} == {17}
    assert not {"Gelu", "Mish"}.intersection(operators(legal))
    assert emulated_error(original, legal, samples) < 1e-3
    assert emulated_error(original, typed, samples) <= 1e-2


def largest_fp16_value(proto, samples):
    rounded = with_rounding(proto)
    exact = [name for node in rounded.graph.node for name in node.output if name.endswith(".exact")]
    del rounded.graph.output[:]
    rounded.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, exact))
    return max(np.abs(values).max() for sample in samples for values in run(rounded, sample))


@seeded(40)
@given(examples(EXTREME_GAINS, bodies=False), st.sampled_from(["pin", "scale,constants,pin"]))
def test_a_repair_is_accurate_and_needs_every_fp32_node(example, strategies):
    original, samples = example.model(), example.samples(3)
    with tempfile.TemporaryDirectory() as folder:
        common = {"backend": "emulator", "cache": Path(folder, "cache")}
        common |= {"no_engine": True, "output": Path(folder, "out")}
        result = precfix.repair(original, samples, strategies=strategies, **common)
        assert emulated_error(original, written(result), samples) <= 1e-2
        for pin in (layer for layer in result.plan.fp32_nodes if layer.reason != "exactness"):
            others = tuple(other for other in result.plan.fp32_nodes if other != pin)
            path = Path(folder, "fewer.yaml")
            edited = replace(result, plan=replace(result.plan, layers=others))
            path.write_text(dump_plan(edited, Options()))
            fewer = precfix.apply(original, path, samples, **common)
            roomy = largest_fp16_value(onnx.load(fewer.files[0]), samples) <= ROOM
            assert not (fewer.verification.verdict == "passed" and roomy), pin
