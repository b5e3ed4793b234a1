"""Every command compares with the user's own model, and passes only what the board can parse."""

import numpy as np
import onnx
import pytest

import precfix
from precfix.errors import InputError
from precfix.model.onnx_io.export import to_proto
from tests import zoo
from tests.model.legalize.test_limits import REWRITTEN
from tests.model.legalize.test_parsers import legalized
from tests.models import Example, emulated_error, matrix
from tests.oracle import tensorrt_refusal

EMULATED = {"backend": "emulator", "no_engine": True}


def phase(low, high):
    text = "(float[64] x) => (float[64] y) { [wrap] y = Mod<fmod=1>(x, turn) }"
    return Example(text, lambda rng: {"x": rng.uniform(low, high, 64)}, {"turn": 2 * np.pi})


def test_an_inexact_rewrite_fails_in_every_command(repair, tmp_path):
    near, far = phase(-50, 50), phase(1e6, 1e7)
    assert repair(near, jetpack="4.6").passed
    plan, given = tmp_path / "out/plan.yaml", {"inputs": far.samples(), "backend": "emulator"}
    assert not precfix.apply(
        far.model(), plan, output=tmp_path / "again", no_engine=True, **given
    ).passed
    candidate = to_proto(legalized(far.model(), (8, 2)))
    assert not precfix.verify(far.model(), candidate, jetpack="4.6", **given).passed
    result = repair(far, jetpack="4.6", output=tmp_path / "far")
    assert not result.passed and result.verification.accuracy.error > 0.1
    assert any("Mod" in text and "Reduce x" in text for text in result.warnings)


def test_an_operator_that_the_runtime_lacks_is_judged_by_its_definition(repair):
    text = "(float[4,8] x) => (float[4,8] y) { y = Swish(x) }"
    example = Example(text, zoo.normal(4, 8), opset=24)
    assert repair(example, jetpack="5.1").verification.verdict == "passed"


@pytest.mark.builds
@pytest.mark.parametrize(
    "name",
    ["uint8 image", "uint8 result", "uint8 classes", "dilated maximum", "statistics", "any"],
)
@pytest.mark.parametrize("jetpack", ["5.1", "6.2"])
def test_what_passes_for_a_jetpack_parses(name, jetpack, tmp_path):
    proto, sample = REWRITTEN[name]
    rng = np.random.default_rng(0)
    samples = [{"x": rng.permuted(sample["x"])} for _ in range(8)]
    result = precfix.repair(proto, samples, jetpack=jetpack, output=tmp_path / "out", **EMULATED)
    written = onnx.load(result.files[0])
    assert result.passed and tensorrt_refusal(written) is None
    assert name == "uint8 classes" or emulated_error(proto, written, samples) < 1e-2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"s": 0.03, "z": np.uint8(120)}, "zero point of 0"),
        ({"s": np.linspace(0.03, 0.06, 16), "z": np.zeros(16, "i1")}, "only in weights"),
    ],
    ids=["asymmetric", "per channel"],
)
def test_activations_that_tensorrt_cannot_quantize_are_refused_and_the_remedy_works(
    settings, cause, tmp_path
):
    body = "(float[1,16,8,8] x) => (float[1,16,8,8] y) {{ {} [conv] y = Conv(d, k) }}"
    weights, draw = {"k": matrix(16, 16, 1, 1)}, zoo.normal(1, 16, 8, 8)
    original = Example(body.format("d = Identity(x)"), draw, weights)
    pair = "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)"
    model = Example(body.format(pair), draw, weights | settings).model()
    given = {"jetpack": "5.1", "output": tmp_path / "out", **EMULATED}
    for target in "fp16", "dla":
        with pytest.raises(InputError, match=rf"{cause}.*--target int8"):
            precfix.repair(model, original.samples(), target=target, **given)
    with pytest.raises(InputError, match=cause):
        precfix.verify(original.model(), model, original.samples(), jetpack="5.1")
    onnx.save(original.model(), path := tmp_path / "original.onnx")
    result = precfix.repair(model, original.samples(), target="int8", reference=path, **given)
    assert result.passed and "conv" in result.plan.int8
    stored = onnx.load(result.files[0]).graph.initializer
    assert onnx.TensorProto.UINT8 not in {weight.data_type for weight in stored}
    assert precfix.verify(
        path, result.files[0], original.samples(), tolerance=0.05, jetpack="6.2"
    ).passed


def test_integers_that_tensorrt_8_would_cut_off_are_refused(repair):
    text = "(int64[4] x) => (float[4] y) { m = Mod(x, day)  y = Cast<to=1>(m) }"
    example = Example(text, lambda rng: {"x": rng.integers(2**40, 2**41, 4)}, {"day": 1000})
    with pytest.raises(InputError, match="computes int64 as int32, and 'x' does not fit"):
        repair(example, jetpack="5.1")
    assert repair(example, jetpack="6.2").passed


def test_a_dilated_pool_keeps_its_padding_out_of_dla_convolutions(repair):
    text = """(float[1,16,16,16] x) => (float[1,16,6,6] y) { c = Conv<pads=[1,1,1,1]>(x, k)
    p = MaxPool<kernel_shape=[3,3], dilations=[2,2], pads=[2,2,2,2], strides=[2,2]>(c)
    y = Conv(p, k) }"""
    example = Example(text, zoo.normal(1, 16, 16, 16), {"k": matrix(16, 16, 3, 3)})
    assert repair(example, target="dla", jetpack="6.2").passed


def test_the_emulator_computes_mod_as_a_parser_that_has_it_does(repair):
    assert repair(phase(-50, 50), jetpack="6.2").passed
    result = repair(phase(1e6, 1e7), jetpack="6.2")
    assert not result.passed and any("Reduce x" in text for text in result.warnings)


def test_a_typing_that_the_parser_refuses_does_not_pass(repair):
    text = "(float[4] x) => (float[4] y) { r = Relu(x)  y = Mean(x, r) }"
    with pytest.raises(InputError, match=r"adds FP32 operations.*Remove --typing"):
        repair(Example(text, zoo.normal(4)), jetpack="6.1", typing="strong")
    assert repair(Example(text, zoo.normal(4)), jetpack="6.1").passed
