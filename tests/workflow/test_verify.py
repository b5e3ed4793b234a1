"""`verify`, I/O types, and the mix-ups of buffers that users' programs make."""

import numpy as np
import onnx
import pytest

import precfix
from tests import zoo
from tests.models import Example, emulated_error, matrix, parse
from tests.oracle import run

SCORER = Example(
    "(float[1,32] x) => (float[1,16] y) { h = MatMul(x, w)  s = Sigmoid(h)  y = Identity(s) }",
    zoo.normal(1, 32),
    {"w": matrix(32, 16, gain=2)},
)
SAMPLE = SCORER.samples(1)[0]
(RIGHT,) = run(SCORER.model(), SAMPLE)


def misfed(dtype):
    """Return what the model gives when its FP32 binding is filled with bytes of another type."""
    buffer = np.zeros(32 * 4, np.uint8)
    data = SAMPLE["x"].astype(dtype).view(np.uint8).reshape(-1)[: buffer.size]
    buffer[: data.size] = data
    return run(SCORER.model(), {"x": buffer.view(np.float32).reshape(1, 32)})[0]


def misread(values):
    return values.reshape(-1).view(np.float16)[: values.size].reshape(values.shape)


@pytest.fixture
def observe(tmp_path):
    def call(values, name="seen.npy", candidate=None):
        path = tmp_path / name
        np.save(path, values) if name.endswith(".npy") else values.tofile(path)
        model = SCORER.model()
        return precfix.verify(
            model, candidate or model, [SAMPLE], observed=path, backend="emulator"
        )

    return call


def test_a_repaired_file_passes_and_a_plainly_converted_one_fails(repair):
    example = Example(
        "(float[4,8] x) => (float[4,8] y) { q = Mul(x, x)  y = Sqrt(q) }",
        zoo.normal(4, 8, scale=300),
    )
    for strategies, passes in (("scale,constants", True), ("fallback", False)):
        written = repair(example, strategies=strategies).files[0]
        check = precfix.verify(example.model(), written, example.samples(3, 7), backend="emulator")
        assert check.passed == passes
        expected = emulated_error(example.model(), onnx.load(written), example.samples(3, 7))
        assert check.verification.accuracy.error == pytest.approx(expected, rel=1e-3)


def test_a_candidate_of_another_model_is_refused():
    other = parse("(float[1,32] image) => (float[1,32] y) { y = Relu(image) }")
    with pytest.raises(precfix.InputError, match=r"maps \(image\) to \(y\)"):
        precfix.verify(SCORER.model(), other, backend="emulator")


def test_an_engine_that_cannot_be_run_here_says_so(tmp_path):
    (tmp_path / "model.engine").write_bytes(b"ftrt....")
    with pytest.raises(precfix.BackendError, match="is an engine, which cannot be run here"):
        precfix.verify(SCORER.model(), tmp_path / "model.engine", backend="emulator")


@pytest.mark.parametrize("name", ["seen.npy", "seen.raw"])
def test_correct_outputs_pass(name, observe):
    check = observe(RIGHT, name)
    assert check.passed and check.findings == ()


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_bytes_of_the_wrong_type_in_an_input_are_named(dtype, observe):
    check = observe(misfed(dtype))
    assert check.verification.passed and not check.passed
    assert len(check.findings) == 1
    assert f"writes {dtype} bytes into the input 'x', whose binding is float32" in check.findings[0]


@pytest.mark.parametrize(
    ("saved_as", "name"),
    [("float16", "seen.npy"), ("float32", "seen.npy"), ("float16", "seen.raw")],
)
def test_an_output_read_as_the_wrong_type_is_named(saved_as, name, observe):
    findings = observe(misread(RIGHT).astype(saved_as), name).findings
    assert "reads the output 'y' as float16, but its binding is float32" in findings[0]
    assert "Sigmoid, cannot produce" in findings[1]


def test_a_program_that_takes_both_bindings_for_fp16(observe):
    findings = " ".join(observe(misread(misfed("float16"))).findings)
    assert "writes float16 bytes into the input 'x'" in findings
    assert "reads the output 'y' as float16" in findings


def test_fp32_bytes_in_an_fp16_binding_are_named(observe, repair):
    narrow = repair(SCORER, io_dtype="fp16").files[0]
    fed = SAMPLE["x"].reshape(-1).view(np.float16)[:32].astype(np.float32).reshape(1, 32)
    got = run(SCORER.model(), {"x": fed})[0].astype(np.float16)
    assert (
        "float32 bytes into the input 'x', whose binding is float16"
        in observe(got, candidate=narrow).findings[0]
    )


def test_no_cause_is_invented_for_other_mistakes(observe):
    (finding,) = observe(RIGHT[:, ::-1].copy()).findings
    assert finding.startswith("No mix-up of buffer types")
    assert "contains 500" in observe(RIGHT * 0 + 500).findings[0]


def test_io_dtype_changes_the_bindings_and_apply_keeps_it(repair, tmp_path):
    result = repair(zoo.CONV_OVERFLOW, io_dtype="fp16")
    assert [(b.type, b.bytes) for b in (*result.inputs, *result.outputs)] == [
        ("float16", 864),
        ("float16", 10),
    ]
    written = onnx.load(result.files[0])
    onnx.checker.check_model(written, full_check=True)
    assert "Cast" not in {node.op_type for node in written.graph.node}
    again = precfix.apply(
        zoo.CONV_OVERFLOW.model(),
        tmp_path / "out/plan.yaml",
        output=tmp_path / "again",
        backend="emulator",
        no_engine=True,
    )
    assert again.files[0].read_bytes() == result.files[0].read_bytes()


def test_io_dtype_refuses_a_binding_that_does_not_fit(repair):
    with pytest.raises(precfix.InputError, match="--io-dtype fp16 cannot be used for 'x'"):
        repair(zoo.LARGE_INPUT_AND_OUTPUT, io_dtype="fp16")
