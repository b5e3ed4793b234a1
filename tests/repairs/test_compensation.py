"""Compensated rounding of weights, and the file that keeps them."""

import shutil
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import precfix
from precfix.model.graph.weights import FLOAT
from precfix.model.onnx_io.export import to_proto
from precfix.output.report.summary import summary
from precfix.plan import Plan
from precfix.progress import silent
from precfix.repairs.compensation import compensated_weights
from precfix.repairs.convert import convert
from tests.graphs import structure_of, written
from tests.models import Example, as_stored, emulated_error, matrix, parse


def smooth(rng, shape):
    """Neighbours along every axis are alike, as in images."""
    return as_stored(rng.normal() + 2 + 0.05 * rng.normal(size=shape))


def centred(*shape):
    """Make weights with zero mean, so that their rounding dominates the error on smooth inputs."""
    values = matrix(*shape)
    return values - values.mean(axis=tuple(range(1, len(shape))), keepdims=True)


OFFSET = Example(
    "(float[1,8,16,16] x) => (float[1,8,14,14] y) { [conv] y = Conv(x, w) }",
    lambda rng: {"x": 1024 + rng.integers(-12, 12, (1, 8, 16, 16)).astype(float)},
    {"w": centred(8, 8, 3, 3)},
)


def with_exact_activations(structure, plan):
    """The model in FP32, with the weights that the plan gives it."""
    typed = convert(structure, plan)
    weights = {name: weight.cast(FLOAT) for name, weight in typed.weights.items()}
    return to_proto(replace(structure.model, weights=weights))


@pytest.mark.parametrize("target", ["fp16", "bf16"])
@pytest.mark.parametrize(
    ("product", "shape", "weight"),
    [
        ("Conv<pads=[1,0,1,2], strides=[2,1]>(x, w, b)", (2, 6, 12, 12), centred(8, 6, 3, 3)),
        ("Conv<group=8, dilations=[2,2]>(x, w, b)", (1, 8, 20, 20), centred(8, 1, 5, 5)),
        ('Conv<group=2, auto_pad="SAME_UPPER">(x, w)', (1, 8, 200), centred(8, 4, 5)),
        ("Gemm<transB=1>(x, w, b)", (40, 300), centred(8, 300)),
        ("Gemm<transA=1>(x, w, b)", (32, 40), centred(8, 32).T),
        ("MatMul(x, w)", (3, 20, 32), centred(8, 32).T),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_weights_error_shrinks_on_new_inputs(product, shape, weight, target):
    text = f"(float{list(shape)} x) => (y) {{ y = {product} }}"
    proto, rng = parse(text, 22, w=weight, b=np.linspace(0, 0.1, 8)), np.random.default_rng(0)
    samples, new = ([{"x": smooth(rng, shape)} for _ in range(6)] for _ in range(2))
    structure = structure_of(proto, target)
    rounded = compensated_weights(structure, {}, samples, len(samples), silent)
    nearest, compensated = (
        emulated_error(proto, with_exact_activations(structure, plan), new)
        for plan in (Plan(target), Plan(target, rounded_weights=rounded))
    )
    assert compensated < 0.6 * nearest


def rounded_for(weight, samples):
    rows, columns = weight.shape
    proto = parse(f"(float[N,{rows}] x) => (float[N,{columns}] y) {{ y = MatMul(x, w) }}", w=weight)
    given = [{"x": as_stored(sample)} for sample in samples]
    return compensated_weights(structure_of(proto), {}, given, len(given), silent)[0].values


def test_weights_stay_near_and_zeros_stay_zero_even_on_dead_inputs():
    rng = np.random.default_rng(0)
    weight = matrix(64, 32) * (rng.random((64, 32)) < 0.5)
    found = rounded_for(weight, [smooth(rng, (500, 64)) * np.geomspace(1e-9, 1, 64)])
    assert ((found == 0) == (weight == 0)).all()
    assert np.abs(found - weight).max() < 2.0**-8 * np.abs(weight).max()


def test_memory_grows_with_a_layers_width_and_not_with_its_square():
    tracemalloc.start()
    rounded_for(matrix(16384, 2), [smooth(np.random.default_rng(0), (16, 16384))])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 16384**2 * 4 / 8


def test_rounded_weights_take_the_place_of_fp32(repair):
    """DLA's accumulator is wider than FP32, so there the weights cause all of this error."""
    assert repair(OFFSET, strategies="scale,pin", target="dla").plan.pinned == {"conv"}
    result = repair(OFFSET, target="dla")
    assert not result.plan.pinned and "rounding of weights" in dict(summary(result))["Cause"]
    assert emulated_error(OFFSET.model(), written(result), OFFSET.samples(50, seed=9)) < 1e-2


@pytest.fixture
def apply(tmp_path):
    def call(example=OFFSET, **options):
        given = {"output": tmp_path / "again", "backend": "emulator", "no_engine": True} | options
        return precfix.apply(example.model(), tmp_path / "out/plan.yaml", **given)

    return call


def test_apply_reproduces_them_without_the_samples(repair, apply, tmp_path):
    result = repair(OFFSET)
    model = result.files[0].read_bytes()
    for output in ("again", "out", "out"):
        again = apply(output=tmp_path / output)
        assert again.plan == result.plan and again.files[0].read_bytes() == model


def test_new_weights_are_rounded_again(repair, apply):
    repair(OFFSET)
    retrained = replace(OFFSET, weights={"w": OFFSET.weights["w"][::-1] * 1.1})
    result = apply(retrained, new_weights=True, inputs=OFFSET.samples())
    assert emulated_error(retrained.model(), written(result), OFFSET.samples(8, seed=9)) < 1e-2


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, other: path.unlink(), "missing"),
        (lambda path, other: path.write_bytes(b""), "damaged"),
        (lambda path, other: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path, other: shutil.copy(other, path), "other weights"),
    ],
)
def test_a_lost_or_foreign_file_of_weights_is_refused(damage, message, repair, apply, tmp_path):
    repair(OFFSET)
    other = Example(OFFSET.text, OFFSET.draw, {"w": 0.9 * OFFSET.weights["w"]})
    repair(other, output=tmp_path / "other")
    damage(tmp_path / "out/plan.weights.npz", tmp_path / "other/plan.weights.npz")
    with pytest.raises(precfix.InputError, match=message):
        apply()
