"""Real engines on a real GPU."""

import importlib.util
import json

import numpy as np
import pytest

import precfix
from precfix.model.onnx_io.export import save
from precfix.plan import Plan
from precfix.repairs.convert import convert
from precfix.targets.precision import Precision
from tests import zoo
from tests.graphs import pins, structure_of
from tests.model.precision import test_rtx_builder as guarded
from tests.models import Example, matrix
from tests.repairs.rewrites.test_heads import PACKED, positioned
from tests.repairs.rewrites.test_long_sums import DEEP_CONV, FEED_FORWARD
from tests.repairs.rewrites.test_pooled_stems import POOLED_STEM
from tests.repairs.rewrites.test_stems import STEM
from tests.repairs.test_compensation import centred
from tests.repairs.test_headroom import through
from tests.repairs.test_split_products import PHASES
from tests.workflow.test_int8 import LARGE

pytestmark = pytest.mark.gpu
BRIGHT = np.full((1, 3, 12, 12), 60_000, np.float32)


@pytest.fixture
def repair_on_gpu(tmp_path):
    def call(example, **options):
        given = {"inputs": example.samples(), "backend": "tensorrt", "output": tmp_path / "out"}
        return precfix.repair(example.model(), **given | options)

    return call


def engines(result):
    return {trial.label: trial for trial in result.candidates if trial.backend == "tensorrt"}


@pytest.mark.parametrize(("library", "module"), [("pycuda", "pycuda"), ("cuda-bindings", "cuda")])
def test_finalists_are_measured_beside_both_baselines(
    library, module, repair_on_gpu, monkeypatch, tmp_path
):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{library} is not installed")
    monkeypatch.setenv("PRECFIX_CUDA", library)
    result = repair_on_gpu(zoo.CONV_OVERFLOW, strict=True)
    assert result.environment.cuda_library == library
    assert result.passed and result.verification.engine == "measured"
    measured = engines(result)
    assert measured["FP32"].accuracy.passed
    assert not measured["plain FP16"].accuracy.passed
    assert all(0 < trial.latency.median_ms < 5 for trial in measured.values())
    assert result.builds <= 6
    written = (tmp_path / "out/model.engine").read_bytes()
    assert written in [path.read_bytes() for path in (tmp_path / "cache").rglob("*.engine")]
    assert json.loads((tmp_path / "out/report.json").read_text())["verification"]["latency"]


@pytest.mark.parametrize(
    "name",
    "CONV_SILU LAYER_NORM RMS_NORM FUSED_NORM ATTENTION TWO_MASKS BATCH_NORM EPSILON BRANCH "  # noqa: SIM905
    "TINY_VALUES LARGE_INPUT_AND_OUTPUT HEALTHY".split(),
)
def test_repairs_pass_on_the_engine_with_no_fp32_node(name, repair_on_gpu):
    result = repair_on_gpu(getattr(zoo, name), strategies="scale,constants")
    assert result.verification.proven
    assert result.plan.fp32_nodes == ()


@pytest.mark.parametrize("name", ["LOG_SUM_EXP", "ANGLES"])
def test_precision_constraints_and_rewrites_pass_on_the_engine(name, repair_on_gpu):
    result = repair_on_gpu(getattr(zoo, name))
    assert result.verification.proven
    assert any(t.accuracy.holds for k, t in engines(result).items() if k != "FP32")


@pytest.mark.parametrize(
    "name", ["CANCELLING_MATMUL", "CANCELLING_CONV", "REDUCE_L2", "WIDE_SOFTMAX"]
)
def test_faults_inside_kernels_are_repaired(name, repair_on_gpu):
    result = repair_on_gpu(getattr(zoo, name))
    assert "accumulator" in {fault.cause for fault in result.diagnosis.faults}
    measured = engines(result)
    if result.environment.module == "tensorrt_rtx":  # other releases have other kernels
        assert not measured["plain FP16"].accuracy.passed
    assert result.verification.proven
    if name != "CANCELLING_CONV":  # its FP16 accumulator also loses precision, so it needs FP32
        assert any(
            t.accuracy.passed for k, t in measured.items() if k not in ("FP32", "plain FP16")
        )


def test_split_products_keep_the_digits_that_tf32_loses(repair_on_gpu):
    result = repair_on_gpu(PHASES)
    assert result.verification.proven
    assert bool(result.plan.split_products) != engines(result)["FP32"].accuracy.passed


# The first block of a ResNet's last stage. Its kernels are small enough to overlap on the GPU.
SHORTCUT = Example(
    """(float[1,1024,30,40] x) => (float[1,2048,15,20] y) {
    [down] a = Conv<strides=[2,2]>(x, narrow)  [first] r = Relu(a)  [up] b = Conv(r, wide)
    [skip] c = Conv<strides=[2,2]>(x, short)  [join] s = Add(b, c)  [last] y = Relu(s) }""",
    zoo.normal(1, 1024, 30, 40),
    {
        "narrow": matrix(512, 1024, 1, 1),
        "wide": matrix(2048, 512, 1, 1),
        "short": matrix(2048, 1024, 1, 1),
    },
)


def test_the_sum_of_two_split_convs_is_the_same_in_every_run(tmp_path):
    convs, path = ("down", "up", "skip"), tmp_path / "split.onnx"
    plan = Plan(layers=pins([*convs, "first", "join", "last"]), split_products=convs)
    save(convert(structure_of(SHORTCUT.model()), plan), path)
    options = {"backend": "tensorrt", "tolerance": 1e-4}
    assert precfix.verify(SHORTCUT.model(), path, SHORTCUT.samples(2), **options).passed


@pytest.mark.parametrize("op", ["HardSwish", "HardSigmoid", "Gelu", "Mish", "Elu", "Softplus"])
def test_a_scale_passes_through_an_activation_on_the_engine(op, repair_on_gpu):
    result = repair_on_gpu(through(op), strategies="scale")
    assert result.verification.proven and not engines(result)["plain FP16"].accuracy.passed


# Its sums are so short that no kernel rounds its accumulator.
SHORT_OFFSET = Example(
    "(float[64,16] x) => (float[64,64] y) { y = MatMul(x, w) }",
    lambda rng: {"x": 1024 + rng.integers(-20, 20, (64, 16)).astype(float)},
    {"w": centred(64, 16).T},
)


def test_rounded_weights_pass_on_the_engine(repair_on_gpu):
    result = repair_on_gpu(SHORT_OFFSET, strategies="round")
    assert result.verification.proven and result.plan.rounded_weights


@pytest.mark.parametrize(
    ("rewrite", "example"),
    [
        ("pool-stems", POOLED_STEM),
        ("transpose-stems", STEM),
        ("transpose-deep-convs", DEEP_CONV),
        ("divide-sums", FEED_FORWARD),
        ("pack-positions", positioned((5, 8))),
    ],
)
def test_a_rewrite_for_speed_is_right_on_the_engine(rewrite, example, repair_on_gpu):
    measured = engines(repair_on_gpu(example))
    assert [t.accuracy.passed for label, t in measured.items() if rewrite in label] == [True]


@pytest.mark.parametrize("form", ["biases and a factor", "sizes gathered", "one product, split"])
def test_packed_heads_are_right_on_the_engine(form, repair_on_gpu):
    measured = engines(repair_on_gpu(PACKED[form]))
    assert [t.accuracy.passed for label, t in measured.items() if "pack-heads" in label] == [True]


def test_a_second_run_builds_nothing(repair_on_gpu):
    first, second = (repair_on_gpu(zoo.ATTENTION) for _ in range(2))
    assert first.builds > 0 and second.builds == 0
    assert second.plan == first.plan


def test_verify_runs_an_engine_file_and_reads_its_bindings(repair_on_gpu, tmp_path):
    example = zoo.CONV_OVERFLOW
    repair_on_gpu(example, io_dtype="fp16", strategies="scale")
    check = precfix.verify(example.model(), tmp_path / "out/model.engine", example.samples(8, 9))
    assert check.verification.proven and check.verification.latency
    assert [(b.type, b.bytes) for b in check.inputs] == [("float16", 864)]
    assert not precfix.verify(
        example.model(), tmp_path / "out/model.engine", [{"x": BRIGHT}]
    ).passed


def test_apply_checks_and_times_its_engine(repair, tmp_path):
    example = zoo.RMS_NORM
    repair(example)
    plan, output = tmp_path / "out/plan.yaml", tmp_path / "again"
    result = precfix.apply(example.model(), plan, example.samples(), output=output, strict=True)
    assert result.passed and result.verification.engine == "measured"


def test_bf16_runs(repair_on_gpu):
    example = Example(
        "(float[64,64] x) => (float[64,64] y) { h = MatMul(x, w)  y = Relu(h) }",
        zoo.normal(64, 64),
        {"w": matrix(64, 64, gain=1e6)},
    )
    result = repair_on_gpu(example, target="bf16", strategies="constants")
    assert result.verification.proven
    assert 1e-4 < result.verification.accuracy.error < 1e-2
    assert np.isfinite(result.verification.latency.median_ms)


def test_an_emulated_int8_plan_gets_an_engine_that_passes(repair_on_gpu, tmp_path):
    """Before TensorRT-RTX 1.7, its Convs have to fall back to FP16."""
    assert repair_on_gpu(LARGE, target="int8", backend="emulator", no_engine=True).plan.int8
    given = LARGE.model(), tmp_path / "out/plan.yaml", LARGE.samples(seed=2)
    result = precfix.apply(*given, output=tmp_path / "board", backend="tensorrt")
    assert result.passed and result.verification.engine == "measured"


def test_int8_is_kept_only_where_its_engine_is_faster(repair_on_gpu):
    result = repair_on_gpu(LARGE, target="int8")
    assert result.verification.proven and bool(result.plan.int8) != bool(result.int8.dropped)
    fp16 = engines(result)["plain FP16"].latency
    assert result.verification.latency.median_ms <= fp16.median_ms


@pytest.mark.parametrize(
    "body",
    [
        "q = MatMul(x, w)  k = MatMul(x, v)  y = Add(q, k)",
        "h = MatMul(x, w)  y = LayerNormalization(h, gain)",
    ],
)
def test_fp32_accumulation_has_the_emulated_error(body, repair, tmp_path):
    weights = {"w": matrix(4096, 64), "v": matrix(4096, 64, seed=1), "gain": np.ones(64)}
    example = Example(f"(float[1,64,4096] x) => (y) {{ {body} }}", zoo.normal(1, 64, 4096), weights)
    emulated = repair(example, tensorrt="rtx", tolerance=1.5e-3)
    assert emulated.plan.nodes_in(Precision.FP16_FP32_SUM)
    plan, output = tmp_path / "out/plan.yaml", tmp_path / "again"
    measured = precfix.apply(example.model(), plan, example.samples(), output=output).verification
    assert measured.proven and measured.accuracy.error < 1.4 * emulated.verification.accuracy.error


@pytest.mark.parametrize("name", guarded.FORMS)
def test_every_guarded_form_runs(name, repair, tmp_path):
    form = guarded.example(*guarded.FORMS[name][:2])
    emulated = guarded.applied(form, "fp16-fp32-sum", repair, tmp_path).verification
    plan, output = tmp_path / "out/plan.yaml", tmp_path / "engine"
    measured = precfix.apply(form.model(), plan, form.samples(), output=output).verification
    assert measured.proven and measured.accuracy.error < 2 * emulated.accuracy.error


@pytest.mark.parametrize("seed", range(9))
def test_any_mix_of_fp16_and_fp32_layers_runs(seed):
    form, converted = guarded.mixed_at_random(seed)
    options = {"backend": "tensorrt", "tolerance": 0.05}
    assert precfix.verify(form.model(), converted, form.samples(), **options).passed
