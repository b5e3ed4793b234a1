"""Compare the emulator with measured kernels, and with accumulators rounded at every step."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

import precfix
from benchmarks.kernels import KERNEL_RESULTS, KERNELS, errors
from tests import zoo
from tests.kernels import as_on_engine
from tests.models import Example, matrix
from tests.oracle import error_of, runner

MEASURED = {path.stem: json.loads(path.read_text()) for path in KERNEL_RESULTS.glob("*.json")}
EMULATED = {"backend": "emulator", "no_engine": True}


@pytest.mark.parametrize("release", sorted(MEASURED))
@pytest.mark.parametrize("name", KERNELS)
def test_no_measured_kernel_has_a_much_larger_error_than_its_emulation(name, release):
    if not (measured := MEASURED[release].get(name, {}).get("error")):
        pytest.skip("it was not measured")
    kernel = KERNELS[name]
    smaller = replace(kernel, shape=(min(kernel.shape[0], 2), *kernel.shape[1:]))
    assert errors(smaller, on_engine=False, tensorrt=release, **EMULATED)["error"] > 0.7 * measured


@pytest.mark.parametrize(
    ("body", "shape", "offset"),
    [
        ("y = MatMul(x, m)", "8,256", 0),
        ("y = MatMul(x, m)", "8,256", 5),
        ("t = Transpose(x)  y = MatMul(x, t)", "8,256", 0),
        ("y = Conv<pads=[1,1,1,1]>(x, w, b)", "1,32,8,8", 0),
        ("y = Conv(x, w, b)", "1,32,8,8", 5),
    ],
)
def test_an_accumulator_has_the_error_of_rounding_at_every_step(body, shape, offset, repair):
    example = Example(
        f"(float[{shape}] x) => (y) {{ {body} }}",
        lambda rng: {"x": offset + rng.normal(size=json.loads(f"[{shape}]"))},
        {"m": matrix(256, 64), "w": matrix(32, 32, 3, 3), "b": np.ones(32)},
    )
    result = repair(example, tolerance=0.5)
    exact, stepped = runner(example.model()), runner(as_on_engine(onnx.load(result.files[0])))
    true = np.median([error_of(exact(each), stepped(each)) for each in example.samples()])
    assert result.verification.accuracy.outputs["y"].median == pytest.approx(true, rel=0.3)


def test_a_softmax_of_one_value_adds_no_error(repair):
    def median(body):
        example = Example(f"(float[64,1] x) => (y) {{ {body} }}", zoo.normal(64, 1))
        return repair(example).verification.accuracy.outputs["y"].median

    assert median("s = Softmax<axis=1>(x)  y = Mul(s, x)") == pytest.approx(median("y = Neg(x)"))


def test_a_sum_of_dynamic_length_has_the_same_error(repair):
    def median(length):
        text = f"(float[8,{length}] x) => (y) {{ t = Transpose(x)  s = Sin(t)  y = MatMul(x, s) }}"
        return repair(Example(text, zoo.normal(8, 1024))).verification.accuracy.outputs["y"].median

    assert median("N") == pytest.approx(median(1024), rel=0.3)


LONG_SUM = Example(
    "(float[32,4096] x) => (float[32,32] y) { [long] h = MatMul(x, w)  y = Tanh(h) }",
    zoo.normal(32, 4096),
    {"w": matrix(4096, 32)},
)


@pytest.mark.parametrize(
    ("release", "precision"), [("rtx", "fp16-fp32-sum"), ("10.3", "fp16-fp32-sum"), ("8.5", "tf32")]
)
def test_a_long_sum_gets_the_cheapest_precision_that_the_release_has(release, precision, repair):
    result = repair(LONG_SUM, tensorrt=release, tolerance=1.5e-3)
    assert result.verification.verdict == "passed" and result.plan.precision("long") == precision
    onnx.checker.check_model(result.files[0], full_check=True)
    checked = precfix.verify(
        LONG_SUM.model(), result.files[0], LONG_SUM.samples(), tensorrt=release, backend="emulator"
    )
    assert checked.verification.accuracy.error < 1e-3
