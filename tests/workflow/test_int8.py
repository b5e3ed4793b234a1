"""Repairs for INT8, on the emulator and on stand-ins for engines."""

import json
import re
import runpy
import struct
from dataclasses import replace

import numpy as np
import onnx
import pytest
import yaml
from onnx import numpy_helper
from onnxruntime import quantization

import precfix
from precfix.errors import InputError
from precfix.output.report.summary import summary
from tests import zoo
from tests.doubles import FakeEngines
from tests.fake_tensorrt import FakeTensorRT
from tests.models import Example, matrix
from tests.oracle import error_of, runner, with_rounding
from tests.output.deployment.test_files import script, trtexec

ALL_INT8 = "with every eligible layer in INT8"
SHAPE = (1, 16, 8, 8)
KERNELS = {name: matrix(16, 16, 3, 3, seed=seed) for seed, name in enumerate("uvw")}
RESIDUAL = Example(
    """(float[1,16,8,8] x) => (float[1,16,8,8] y) {
    [first] a = Conv<pads=[1,1,1,1]>(x, u, bias)  [relu] b = Relu(a)
    [second] c = Conv<pads=[1,1,1,1]>(b, v, bias)  [sum] d = Add(c, b)  [relu2] e = Relu(d)
    [third] y = Conv<pads=[1,1,1,1]>(e, w) }""",
    zoo.normal(*SHAPE),
    KERNELS | {"bias": np.linspace(-0.1, 0.1, 16)},
)
# `fragile` reads a large offset with weights that cancel it, so its input needs many digits.
FRAGILE = Example(
    """(float[1,16,8,8] x) => (float[1,16,6,6] y) {
    [first] a = Conv<pads=[1,1,1,1]>(x, u)  t = Tanh(a)  o = Add(t, offset)  b = Relu(o)
    [fragile] c = Conv(b, v)  d = Tanh(c)  [third] y = Conv<pads=[1,1,1,1]>(d, w) }""",
    lambda rng: {"x": rng.uniform(-1, 1, SHAPE)},
    KERNELS | {"offset": 12.0, "v": KERNELS["v"] - KERNELS["v"].mean((2, 3), keepdims=True)},
)
_GAINS = 2.0 ** (np.arange(16) // 2)
UNEVEN = Example(
    """(float[1,16,8,8] x) => (float[1,16,8,8] y) {
    [first] a = Conv<pads=[1,1,1,1]>(x, u)  b = Relu(a)
    [depthwise] c = Conv<group=16, pads=[1,1,1,1]>(b, v)  d = Relu(c)
    [third] y = Conv<pads=[1,1,1,1]>(d, w) }""",
    zoo.normal(*SHAPE),
    KERNELS
    | {
        "u": KERNELS["u"] * _GAINS[:, None, None, None],
        "v": matrix(16, 1, 3, 3) / _GAINS[:, None, None, None],
    },
)
JOINED = Example(
    """(float[1,16,8,8] x) => (float[1,16,4,4] y) {
    [left] a = Conv<pads=[1,1,1,1]>(x, u)  [right] b = Conv<pads=[1,1,1,1]>(x, v)
    c = Concat<axis=1>(a, b)  d = MaxPool<kernel_shape=[2,2], strides=[2,2]>(c)
    [last] y = Conv(d, w) }""",
    zoo.normal(*SHAPE),
    {"u": KERNELS["u"], "v": 1.5 * KERNELS["v"], "w": matrix(16, 32, 1, 1)},
)
HOT = Example(
    RESIDUAL.text,
    RESIDUAL.draw,
    KERNELS | {"u": KERNELS["u"] * 1e5, "w": KERNELS["w"] / 1e5, "bias": np.zeros(16)},
)
# Large enough for INT8 to be the fastest on a real GPU.
LARGE = Example(
    RESIDUAL.text.replace("1,16,8,8", "8,128,56,56"),
    zoo.normal(8, 128, 56, 56),
    {name: matrix(128, 128, 3, 3, seed=seed) for seed, name in enumerate("uvw")}
    | {"bias": np.linspace(-0.1, 0.1, 128)},
)
SILU = Example(
    """(float[8,64,56,56] x) => (float[8,64,56,56] y) {
    [depthwise] k = Conv<group=64, pads=[1,1,1,1]>(x, u)  a = Add(k, bias)
    g = Sigmoid(a)  b = Mul(a, g)
    [narrow] n = Conv(b, t)  h = Sigmoid(n)  m = Mul(n, h)
    c = Conv(m, v)  d = Relu(c)  [last] y = Conv<pads=[1,1,1,1]>(d, w) }""",
    zoo.normal(8, 64, 56, 56),
    {"u": matrix(64, 1, 3, 3), "t": matrix(6, 64, 1, 1), "v": matrix(64, 6, 1, 1)}
    | {"w": matrix(64, 64, 3, 3), "bias": np.linspace(-0.1, 0.1, 64).reshape(64, 1, 1)},
)
# A feature pyramid's step. `a` is upsampled for one Concat, and a Conv reads it too.
PYRAMID = Example(
    """(float[8,128,13,13] x, float[8,128,26,26] z)
    => (float[8,128,26,26] y, float[8,128,13,13] s) {
    [first] a = Conv<pads=[1,1,1,1]>(x, u)  [side] s = Conv<pads=[1,1,1,1]>(a, v)
    [up] r = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(a, "", twice)
    [join] c = Concat<axis=1>(r, z)  [last] y = Conv<pads=[1,1,1,1]>(c, w) }""",
    lambda rng: {"x": rng.normal(size=(8, 128, 13, 13)), "z": rng.normal(size=(8, 128, 26, 26))},
    {"u": matrix(128, 128, 3, 3), "v": matrix(128, 128, 3, 3, seed=1), "w": matrix(128, 256, 3, 3)}
    | {"twice": np.float32([1, 1, 2, 2])},
)


def errors(example, folder, count=300):
    """Return the errors on new inputs, with ONNX Runtime's own Q/DQ and FP16 tensors rounded."""
    ours = runner(with_rounding(onnx.load(folder / "model.onnx")))
    theirs = runner(example.model())
    return np.array([error_of(theirs(s), ours(s)) for s in example.samples(count, seed=9)])


def passes_on_new_inputs(example, folder):
    return np.mean(errors(example, folder) > 5e-2) <= 0.01


def int8_convs(result):
    return {"first", "second", "third", "fragile", "depthwise"} & result.plan.int8


def lines(result):
    return dict(summary(result))


@pytest.mark.parametrize("example", [RESIDUAL, UNEVEN, HOT], ids=["residual", "uneven", "hot"])
def test_zero_overhead_fixes_keep_every_conv_in_int8(example, repair, tmp_path):
    result = repair(example, target="int8")
    assert result.verification.verdict == "passed" and result.verification.tolerance == 5e-2
    assert len(int8_convs(result)) == 3 and result.int8.share == 1 and not result.plan.fp32_nodes
    assert (
        passes_on_new_inputs(example, tmp_path / "out")
        and errors(example, tmp_path / "out", 5).min() > 2e-3
    )


def test_uneven_channels_need_their_equalization(repair):
    assert "depthwise" not in repair(UNEVEN, target="int8", strategies="scale,round").plan.int8


def test_only_the_layer_that_causes_the_error_returns_to_fp16(repair, tmp_path):
    result = repair(FRAGILE, target="int8")
    assert result.verification.verdict == "passed" and int8_convs(result) == {"first", "third"}
    assert passes_on_new_inputs(FRAGILE, tmp_path / "out")
    assert not result.int8.all_int8.passed and result.int8.sensitivity[0].nodes == ("fragile",)
    assert "2 of 3 Conv or GEMM" in lines(result)["INT8"] and "fragile" in lines(result)["Cause"]
    assert "fragile" in (tmp_path / "out/report.html").read_text().partition('id="int8"')[2]


def test_a_layer_can_be_kept_out_of_int8(repair):
    assert int8_convs(repair(RESIDUAL, target="int8", keep_fp16="third")) == {"first", "second"}


def test_where_no_layer_tolerates_int8_fp16_is_delivered(repair):
    result = repair(RESIDUAL, target="int8", tolerance=3e-3)
    assert result.verification.verdict == "passed" and not result.plan.int8
    assert "no INT8 plan passes with margin" in lines(result)["INT8"]
    assert re.fullmatch(
        rf"INT8 rounding, most at \w+: {ALL_INT8}, the check fails \(emulated\)",
        lines(result)["Cause"],
    )


def test_the_cause_says_that_int8_passes_and_names_fp16_only_if_that_has_a_fault(repair):
    result, passes = repair(RESIDUAL, target="int8"), f"{ALL_INT8}, the check passes (emulated)"
    assert lines(result)["Cause"] == f"none found; {passes}"
    failed = replace(result.verification, verdict="failed")
    assert "passed during the search" in lines(replace(result, verification=failed))["Cause"]
    cause = lines(repair(HOT, target="int8"))["Cause"]
    assert cause.startswith("overflow at ")
    assert cause.endswith(f"plain FP16 gives NaN or Inf (emulated); after the fix, {passes}")


def test_a_spent_budget_gives_the_best_rung_so_far_and_not_the_safest(repair):
    result = repair(FRAGILE, target="int8", time_budget=1e-3)
    assert result.verification.verdict == "passed" and not result.plan.pinned
    assert int8_convs(result) and "fragile" not in int8_convs(result)


def test_rounding_to_cancel_lowers_the_error(repair, tmp_path):
    def smooth(rng):
        return {"x": rng.normal(size=(1, 2, 1, 1)).repeat(8, 1) + rng.normal(size=SHAPE) / 20 + 3}

    coarse = KERNELS["u"] / 20
    coarse[:, 0, 0, 0] = 1  # which sets the step
    example = Example(
        "(float[1,16,8,8] x) => (float[1,16,6,6] y) { [first] y = Conv(x, u) }",
        smooth,
        {"u": coarse},
    )
    found = []
    for strategies in ("scale", "scale,round"):
        assert repair(example, target="int8", check="finite", strategies=strategies).plan.int8
        found.append(np.median(errors(example, tmp_path / "out", 20)))
    assert found[1] < found[0] / 2


def test_q_and_dq_have_the_portable_form_and_fuse(repair, tmp_path):
    repair(RESIDUAL, target="int8")
    model = onnx.load(tmp_path / "out/model.onnx")
    onnx.checker.check_model(model, full_check=True)
    weights = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer}
    makers = {node.output[0]: node for node in model.graph.node}
    nodes = {node.name: node for node in model.graph.node}
    for node in (node for node in model.graph.node if node.op_type.endswith("uantizeLinear")):
        scale, zero = (weights[name] for name in node.input[1:])
        assert scale.dtype == np.float32 and zero.dtype == np.int8 and not zero.any()
    for name in ("first", "second", "third"):
        data, kernel = (makers[tensor] for tensor in nodes[name].input[:2])
        assert data.op_type == kernel.op_type == "DequantizeLinear"
        assert weights[data.input[1]].shape == () and weights[kernel.input[1]].shape == (16,)
        assert "kernel_shape" in [each.name for each in nodes[name].attribute]
    assert list(nodes["sum"].input) == [nodes["second"].output[0], nodes["second"].input[0]]
    assert list(nodes["relu2"].input) == list(nodes["sum"].output)


def test_the_branches_of_a_concat_share_a_range(repair):
    ranges = repair(JOINED, target="int8", jetpack="5.1").plan.int8_ranges
    assert ranges["a"] == ranges["b"] == ranges["d"]


def test_layers_too_small_to_gain_stay_in_fp16(repair):
    result = repair(zoo.CONV_OVERFLOW, target="int8")
    assert result.passed and not result.plan.int8 and "no layer has a size" in lines(result)["INT8"]


def test_synthetic_inputs_are_refused(repair):
    with pytest.raises(InputError, match="--inputs"):
        repair(RESIDUAL, target="int8", inputs=None)


@pytest.mark.parametrize("example", [FRAGILE, UNEVEN], ids=["fragile", "uneven"])
def test_apply_gives_the_same_model_without_samples(example, repair, tmp_path):
    repair(example, target="int8")
    again = {"output": tmp_path / "again", "backend": "emulator", "no_engine": True}
    precfix.apply(example.model(), tmp_path / "out/plan.yaml", **again)
    first, second = (onnx.load(tmp_path / name / "model.onnx") for name in ("out", "again"))
    assert first.graph == second.graph


def test_a_layer_can_be_taken_out_of_int8_by_hand(repair, tmp_path):
    before = repair(RESIDUAL, target="int8").verification.accuracy.error
    plan = yaml.safe_load((path := tmp_path / "out/plan.yaml").read_text())
    plan["layers"][0]["nodes"].remove("third")
    path.write_text(yaml.safe_dump(plan))
    again = {"output": tmp_path / "again", "backend": "emulator", "no_engine": True}
    result = precfix.apply(RESIDUAL.model(), path, RESIDUAL.samples(), **again)
    assert int8_convs(result) == {"first", "second"} and result.verification.accuracy.error < before
    del plan["int8_ranges"]["b"]
    path.write_text(yaml.safe_dump(plan))
    with pytest.raises(InputError, match="int8_ranges"):
        precfix.apply(RESIDUAL.model(), path, **again)


def test_new_weights_get_new_ranges(repair, tmp_path):
    repair(RESIDUAL, target="int8")
    louder = Example(RESIDUAL.text, RESIDUAL.draw, RESIDUAL.weights | {"u": 5 * KERNELS["w"]})
    again = {"output": tmp_path / "again", "backend": "emulator", "no_engine": True}
    given = louder.model(), tmp_path / "out/plan.yaml", louder.samples()
    result = precfix.apply(*given, new_weights=True, **again)
    assert result.passed and len(int8_convs(result)) == 3
    assert passes_on_new_inputs(louder, tmp_path / "again")


def test_a_batch_job_can_be_for_int8(cli, tmp_path):
    RESIDUAL.save(tmp_path / "m")
    job = {"model": "m/model.onnx", "inputs": "m/inputs", "target": "int8", "no_engine": True}
    (tmp_path / "jobs.yaml").write_text(yaml.safe_dump({"jobs": [job | {"backend": "emulator"}]}))
    assert cli("batch", "jobs.yaml").returncode == 0
    (report,) = tmp_path.rglob("report.json")
    assert json.loads(report.read_text())["int8"]["layers"] == 3


def engines(monkeypatch, tmp_path, **behaviour):
    FakeEngines(tmp_path, **behaviour).install(monkeypatch)
    return {"target": "int8", "backend": "tensorrt", "no_engine": False}


@pytest.mark.parametrize("in_int8", [1.0, 3.0], ids=["level", "slower than FP32"])
def test_an_engine_that_is_no_faster_is_replaced_by_fp16(in_int8, repair, monkeypatch, tmp_path):
    def milliseconds(plan):
        return in_int8 if plan.int8 else 2.0 if plan.pinned else 1.0

    result = repair(RESIDUAL, **engines(monkeypatch, tmp_path, milliseconds=milliseconds))
    assert result.verification.proven and not result.plan.int8 and not result.plan.pinned
    assert "no faster than FP16" in lines(result)["INT8"]


def test_a_layer_that_the_profile_shows_slower_leaves_int8(repair, monkeypatch, tmp_path):
    in_int8 = {"first": 0.5, "relu": 0, "second": 0.5, "sum": 0, "relu2": 0, "third": 1.5}

    def times(plan):
        return {k: v if k in plan.int8 else float(v > 0) for k, v in in_int8.items()}

    behaviour = {"milliseconds": lambda p: sum(times(p).values())}
    behaviour["layer_times"] = lambda candidate: times(candidate.plan)
    result = repair(RESIDUAL, **engines(monkeypatch, tmp_path, **behaviour))
    assert int8_convs(result) == {"first", "second"}
    assert result.verification.latency.median_ms == 2


def test_a_fault_that_only_the_engine_shows_is_found(repair, monkeypatch, tmp_path):
    behaviour = {"broken": lambda plan: 0.3 * ("second" in plan.int8)}
    behaviour["milliseconds"] = lambda plan: 9.0 - len(plan.int8)
    result = repair(RESIDUAL, tolerance=0.1, **engines(monkeypatch, tmp_path, **behaviour))
    assert result.verification.proven and int8_convs(result) == {"first", "third"}


def test_weak_typing_gets_ranges_and_precisions(repair, monkeypatch, tmp_path):
    machine = FakeTensorRT(tmp_path, "8.5.2.2").install(monkeypatch)
    given = {"inputs": FRAGILE.samples(16), "backend": "tensorrt", "no_engine": False}
    result = repair(FRAGILE, target="int8", **given)
    assert result.verification.proven and int8_convs(result) == {"first", "third"}
    assert result.verification.backend == "tensorrt" and result.builds <= 3
    ranges = pytest.approx(dict(result.plan.int8_ranges))
    out = tmp_path / "out"
    assert script(out, str(tmp_path / "again.engine")).returncode == 0
    build = machine.events("build")[-1]
    assert build["ranges"] == ranges and {"INT8", "FP16"} <= set(build["flags"])
    header, *rows = (out / "calibration.cache").read_text().splitlines()
    assert header.startswith("TRT-85") and header.endswith("-EntropyCalibration2")
    steps = dict(row.rsplit(": ", 1) for row in rows)
    assert {k: 127 * struct.unpack(">f", bytes.fromhex(v))[0] for k, v in steps.items()} == ranges
    config = (out / "deepstream.txt").read_text().split()
    assert {"network-mode=1", "int8-calib-file=calibration.cache"} <= set(config)
    given = FRAGILE.model(), out / "model.engine", FRAGILE.samples(seed=3)
    assert precfix.verify(*given, tolerance=0.05).passed
    (out / "model.engine").unlink()
    assert {"--int8", "--calib=calibration.cache"} <= set(trtexec(out, 8502).stdout.split())


def test_on_dla_the_layers_between_the_convs_are_int8_too(repair, tmp_path):
    result = repair(RESIDUAL, target="dla-int8", jetpack="5.1")
    assert result.verification.verdict == "passed" and result.dla.loadables == 1
    assert result.plan.int8 == {"first", "relu", "second", "sum", "relu2", "third"}
    assert "Quantize" not in str(onnx.load(tmp_path / "out/model.fp32.onnx").graph.node)
    flags = set(trtexec(tmp_path / "out", 8502).stdout.split())
    assert {"--int8", "--calib=calibration.cache", "--useDLACore=0"} <= flags
    assert passes_on_new_inputs(RESIDUAL, tmp_path / "out")


def test_under_strong_typing_the_last_layer_on_dla_gives_int8_too(repair, tmp_path):
    assert "third" in repair(RESIDUAL, target="dla-int8", jetpack="7.2.2").plan.int8
    nodes = onnx.load(tmp_path / "out/model.onnx").graph.node
    (result,) = next(node.output for node in nodes if node.name == "third")
    assert [node.op_type for node in nodes if result in node.input] == ["QuantizeLinear"]
    assert passes_on_new_inputs(RESIDUAL, tmp_path / "out")


@pytest.mark.builds
def test_tensorrt_builds_the_quantized_model(repair):
    result = repair(FRAGILE, target="int8", no_engine=False)
    assert result.plan.int8 and result.verification.engine


@pytest.fixture
def quantized(tmp_path):
    """FRAGILE as ONNX Runtime's quantizer writes it, beside its original."""

    class Reader(quantization.CalibrationDataReader):
        samples = iter(FRAGILE.samples())

        def get_next(self):
            return next(self.samples, None)

    onnx.save(FRAGILE.model(), original := tmp_path / "original.onnx")
    symmetric = {"ActivationSymmetric": True, "QuantizeBias": False}
    settings = {"per_channel": True, "op_types_to_quantize": ["Conv"], "extra_options": symmetric}
    quantization.quantize_static(original, path := tmp_path / "qdq.onnx", Reader(), **settings)
    return path, original


def test_a_quantized_model_is_compared_with_its_original(quantized, tmp_path):
    model, original = quantized
    given = {"backend": "emulator", "no_engine": True, "output": tmp_path / "out"}
    result = precfix.repair(model, FRAGILE.samples(), reference=original, **given)
    assert result.verification.verdict == "passed" and int8_convs(result) == {"first", "third"}
    assert lines(result)["Against"] == "original.onnx"
    assert passes_on_new_inputs(FRAGILE, tmp_path / "out")


def test_a_quantized_model_with_no_original_says_what_it_was_compared_with(quantized, tmp_path):
    given = {"backend": "emulator", "no_engine": True, "output": tmp_path / "out"}
    result = precfix.repair(quantized[0], FRAGILE.samples(), **given)
    assert "the quantized model itself" in lines(result)["Against"]
    assert lines(result)["Verdict"].startswith("UNPROVEN") and "own ref" in lines(result)["Verdict"]
    check = precfix.verify(quantized[0], quantized[0], FRAGILE.samples(), backend="emulator")
    assert check.verification.verdict == "unproven"
    with pytest.raises(InputError, match="--reference"):
        precfix.repair(quantized[0], FRAGILE.samples(), target="int8", **given)


@pytest.mark.parametrize("activation", ["Relu({})", "Clip({}, zero, six)", "Clip({}, low, one)"])
def test_a_layer_that_returns_to_fp16_has_its_own_activation_again(activation, tmp_path):
    example = Example(
        f"""(float[1,16,8,8] x) => (float[1,16,4,4] y) {{
        [first] a = Conv(x, u)  [one] b = {activation.format("a")}
        [second] c = Conv(b, v)  [two] y = {activation.format("c")} }}""",
        zoo.normal(*SHAPE),
        {"u": KERNELS["u"], "v": KERNELS["v"], "zero": 0.0, "six": 6.0, "low": -1.0, "one": 1.0},
    )

    class Reader(quantization.CalibrationDataReader):
        samples = iter(example.samples())

        def get_next(self):
            return next(self.samples, None)

    onnx.save(example.model(), original := tmp_path / "original.onnx")
    quantization.quantize_static(original, model := tmp_path / "qdq.onnx", Reader())
    given = {"backend": "emulator", "no_engine": True, "output": tmp_path / "out"}
    result = precfix.repair(model, example.samples(), reference=original, tolerance=4e-3, **given)
    assert result.verification.verdict == "passed" and not result.plan.int8
    precfix.apply(model, tmp_path / "out/plan.yaml", **given | {"output": tmp_path / "again"})
    louder = replace(example, draw=lambda rng: {"x": 4 * rng.normal(size=SHAPE)})
    assert errors(louder, tmp_path / "again", 10).max() < 1e-2


@pytest.mark.parametrize(("kept", "gates"), [("depthwise", ["g"]), ("narrow", ["h"]), ((), [])])
def test_a_conv_and_its_silu_can_fuse_only_in_int8(kept, gates, repair, tmp_path):
    example = replace(
        SILU, text=SILU.text.replace("8,64,56,56", "1,64,8,8"), draw=zoo.normal(1, 64, 8, 8)
    )
    given = {"keep_fp16": kept, "strategies": "scale", "tolerance": 0.3}
    result = repair(example, target="int8", jetpack="5.1", **given)
    written, (sample,) = onnx.load(tmp_path / "out/model.fp32.onnx"), example.samples(1)
    assert "last" in result.plan.int8
    assert [node.output[0] for node in written.graph.node if node.op_type == "Relu"] == [
        *gates,
        "d",
    ]
    assert error_of(runner(example.model())(sample), runner(written)(sample)) < 1e-6


@pytest.mark.parametrize(
    ("kept", "constrained"),
    [(["up", "join"], {"up"}), (["up"], {"up"}), (["first", "side"], set()), ([], set())],
)
def test_an_fp16_resize_beside_int8_is_constrained(kept, constrained, repair, tmp_path):
    given = {"keep_fp16": kept, "strategies": "scale", "tolerance": 0.3}
    plan = repair(PYRAMID, target="int8", jetpack="5.1", **given).plan
    assert plan.int8_outputs and "last" in plan.int8
    build, *_ = runpy.run_path(tmp_path / "out/build_engine.py")["BUILDS"]
    assert set(build["precisions"]["float16"]) == constrained
