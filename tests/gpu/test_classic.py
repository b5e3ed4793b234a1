"""Real engines of classic TensorRT, in the Python that PRECFIX_TEST_CLASSIC_PYTHON names."""

import subprocess

import numpy as np
import pytest
from onnx import TensorProto, helper

import precfix
from precfix.output.report.summary import summary
from tests import zoo
from tests.backends.test_typing import NON_ZERO
from tests.gpu.conftest import PYTHON
from tests.models import Example, matrix
from tests.oracle import run
from tests.output.deployment.test_files import script
from tests.workflow.test_int8 import LARGE, PYRAMID, SILU

pytestmark = pytest.mark.skipif(not PYTHON, reason="PRECFIX_TEST_CLASSIC_PYTHON is not set")

MODERN_CNN = Example(
    """(float[1,8,12,12] x) => (float[1,8,1,1] y) {
    a = Conv<kernel_shape=[3,3]>(x, w)  g = Gelu(a)  b = Conv<kernel_shape=[3,3]>(g, v)
    m = Mish(b)  p = ReduceMean(m, axes)  y = Conv<kernel_shape=[1,1]>(p, u) }""",
    zoo.normal(1, 8, 12, 12),
    {
        "w": matrix(8, 8, 3, 3, gain=100),
        "v": matrix(8, 8, 3, 3, gain=2000, seed=1),
        "u": matrix(8, 8, 1, 1, gain=1e-4),
        "axes": [2, 3],
    },
    opset=20,
)
TOKENS = Example(
    """(int64[N] x) => (float[N,16] y) {
    [lookup] e = Gather(table, x)  [mix] h = MatMul(e, w)  [softmax] y = Softmax(h) }""",
    lambda rng: {"x": rng.integers(0, 50, rng.integers(2, 9))},
    {"table": matrix(50, 16, gain=7), "w": matrix(16, 16)},
)


def test_recent_operators_build_through_the_host(on_host):
    result = on_host(MODERN_CNN)
    assert result.verification.proven and result.builds <= 3


def test_recent_operators_build_with_the_script(repair, host, tmp_path):
    repair(MODERN_CNN, jetpack="5.1")
    done = script(tmp_path / "out", python=PYTHON)
    assert done.returncode == 0, done.stderr
    given = MODERN_CNN.model(), tmp_path / "out/model.engine", MODERN_CNN.samples(seed=2)
    assert precfix.verify(*given, **host).verification.proven


def test_a_scaled_skip_connection_is_not_scrambled(on_host):
    result = on_host(zoo.SCALED_SKIP, max_builds=1)
    assert result.verification.proven and not result.plan.pinned


def test_a_precision_constraint_is_kept_and_a_rebuild_uses_the_timing_cache(
    on_host, host, tmp_path
):
    example = zoo.CONV_OVERFLOW
    result = on_host(example, keep_fp32="hot", max_builds=1)
    assert result.verification.proven and "hot" in result.engine_types.fp32
    assert (tmp_path / "out/timing.cache").stat().st_size
    engine = str(tmp_path / "rebuilt.engine")
    assert script(tmp_path / "out", engine, python=PYTHON).returncode == 0
    again = precfix.verify(example.model(), engine, example.samples(), **host).verification
    assert again.accuracy.error == result.verification.accuracy.error


def test_dynamic_shapes_with_a_softmax_and_integer_bindings(repair, host, tmp_path):
    repair(TOKENS, keep_fp32="softmax")
    given = TOKENS.model(), tmp_path / "out/plan.yaml", TOKENS.samples()
    result = precfix.apply(*given, output=tmp_path / "again", **host)
    print(*summary(result), sep="\n")
    assert result.verification.proven
    assert result.inputs[0].type == ("int32" if result.platform.release < (10, 0) else "int64")


def test_an_output_can_depend_on_the_data_in_shape(on_host):
    assert on_host(NON_ZERO, max_builds=1).verification.proven


def test_an_fp32_buffer_that_is_read_as_fp16_is_named(on_host, host, tmp_path):
    example = zoo.CONV_OVERFLOW
    result, (sample,) = on_host(example, io_dtype="fp16", max_builds=1), example.samples(1)
    assert result.verification.proven
    misread = sample["x"].ravel().view(np.float16)[: sample["x"].size].reshape(sample["x"].shape)
    np.save(tmp_path / "seen.npy", run(example.model(), {"x": misread.astype("f4")})[0])
    given = example.model(), tmp_path / "out/model.engine", [sample]
    check = precfix.verify(*given, observed=tmp_path / "seen.npy", **host)
    assert not check.passed and "float16" in " ".join(check.findings).replace("FP16", "float16")


def test_a_plugin_of_tensorrt_itself_runs(host, tmp_path):
    model = Example(
        "(float[1,20,4] x, float[1,20,3] z) => (float[1,20,3] s) { s = Sigmoid(z) }", None
    ).model()
    results = {"count": (1, 1), "boxes": (1, 5, 4), "scores": (1, 5), "classes": (1, 5)}
    settings = {"background_class": -1, "box_coding": 0, "score_activation": 0}
    settings |= {"iou_threshold": 0.5, "score_threshold": 0.1, "max_output_boxes": 5}
    model.graph.node.append(helper.make_node("EfficientNMS_TRT", "xs", results, "nms", **settings))
    del model.graph.output[:]
    for name, shape in results.items():
        kind = TensorProto.INT32 if name in ("count", "classes") else TensorProto.FLOAT
        model.graph.output.append(helper.make_tensor_value_info(name, kind, shape))
    rng = np.random.default_rng(0)
    corners = np.arange(20, dtype="f4")[None, :, None] * 16 + np.float32([0, 0, 8, 8])
    scores = (rng.permutation(60).reshape(1, 20, 3).astype("f4") / 16 - 3 for _ in range(8))
    samples = [{"x": corners, "z": each} for each in scores]
    result = precfix.repair(model, samples, output=tmp_path / "out", max_builds=1, **host)
    assert result.verification.proven


def test_int8_is_faster_and_has_the_emulated_error_with_ranges_and_with_the_cache(
    on_host, host, tmp_path
):
    result, out = on_host(LARGE, target="int8"), tmp_path / "out"
    assert result.verification.proven and result.int8.share == 1
    emulated = pytest.approx(result.int8.all_int8.error, rel=0.2)
    print(result.int8.all_int8.error, result.verification.accuracy.error)
    assert result.verification.accuracy.error == emulated
    tool = [PYTHON, "-c", "import polygraphy.tools; polygraphy.tools.main()", "convert"]
    flags = "--fp16 --int8 --calibration-cache calibration.cache --load-timing-cache timing.cache"
    subprocess.run(
        [*tool, "model.fp32.onnx", *flags.split(), "-o", "c.engine"], cwd=out, check=True
    )
    check = precfix.verify(LARGE.model(), out / "c.engine", LARGE.samples(), tolerance=0.05, **host)
    print(check.verification.accuracy.error)
    assert check.verification.accuracy.error == emulated


def test_convs_with_a_silu_in_fp16_build_beside_int8(repair, host, tmp_path):
    repair(SILU, target="int8", jetpack="5.1", keep_fp16=["depthwise", "narrow"], tolerance=0.3)
    done = script(tmp_path / "out", python=PYTHON)
    assert done.returncode == 0, done.stderr
    given = SILU.model(), tmp_path / "out/model.engine", SILU.samples(seed=2)
    assert precfix.verify(*given, tolerance=0.3, **host).verification.proven


def test_a_resize_in_fp16_builds_before_a_concat_with_an_int8_range(repair, host, tmp_path):
    given = {"keep_fp16": ["up", "join"], "strategies": "scale", "tolerance": 0.3}
    emulated = repair(PYRAMID, target="int8", jetpack="5.1", **given)
    assert emulated.plan.int8_outputs and emulated.plan.int8 == {"first", "side", "last"}
    given = PYRAMID.model(), tmp_path / "out/plan.yaml", PYRAMID.samples()
    result = precfix.apply(*given, output=tmp_path / "again", **host)
    assert result.builds == 1 and result.verification.proven
    assert result.verification.accuracy.error < 1.2 * emulated.verification.accuracy.error


def test_q_and_dq_have_the_emulated_error(repair, host, tmp_path):
    emulated = repair(LARGE, target="int8").verification.accuracy.error
    plan, again = tmp_path / "out/plan.yaml", tmp_path / "again"
    precfix.apply(LARGE.model(), plan, output=again, backend="emulator", **host)
    given = LARGE.model(), again / "model.engine", LARGE.samples()
    int8 = precfix.verify(*given, tolerance=0.05, **host).verification
    print(emulated, int8.accuracy.error, int8.latency)
    assert int8.proven and not (again / "calibration.cache").exists()
    assert int8.accuracy.error == pytest.approx(emulated, rel=0.2)

    faster = precfix.apply(LARGE.model(), plan, LARGE.samples(), output=tmp_path / "timed", **host)
    print(*summary(faster), *faster.warnings, sep="\n")
    assert faster.verification.proven
    assert faster.verification.latency.median_ms < 1.1 * int8.latency.median_ms
