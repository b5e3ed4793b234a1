"""3xTF32 keeps FP32 accuracy although the kernel rounds its inputs to TF32."""

import tracemalloc

import numpy as np
import onnx
import pytest

import precfix
from precfix.model.onnx_io.export import to_proto
from precfix.plan import Plan
from precfix.repairs.convert import convert
from tests import zoo
from tests.doubles import Tf32Engines, with_tf32
from tests.graphs import pins, structure_of
from tests.models import Example, matrix, parse
from tests.oracle import run

WEIGHTS = {"square": matrix(6, 6), "tall": matrix(4, 6), "kernel": matrix(4, 4, 3, 3)}
WEIGHTS |= {"vector": np.linspace(-1, 1, 6), "bias": np.linspace(0, 1, 4)}
LARGE = matrix(1024, 1024)


def product(expression, shape):
    text = f"(float[{','.join(map(str, shape))}] x) => (y) {{ [product] y = {expression} }}"
    proto = parse(text, **WEIGHTS)
    return onnx.shape_inference.infer_shapes(proto)


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        ("MatMul(x, square)", (2, 5, 6)),
        ("MatMul(x, vector)", (5, 6)),
        ("MatMul(x, x)", (3, 6, 6)),
        ("MatMul(tall, x)", (6, 9)),
        ("Gemm<transB=1>(x, tall, bias)", (5, 6)),
        ("Gemm<transA=1, alpha=0.5>(x, tall)", (4, 5)),
        ("Conv<pads=[1,1,1,1]>(x, kernel, bias)", (2, 4, 6, 6)),
        ("ConvTranspose(x, kernel)", (2, 4, 6, 6)),
    ],
)
def test_3xtf32_is_a_hundred_times_more_exact_than_tf32(expression, shape):
    proto, errors = product(expression, shape), []
    sample = {"x": np.random.default_rng(0).normal(size=shape).astype(np.float32)}
    (expected,) = run(proto, sample)
    for split in (), ("product",):
        plan = Plan(layers=pins(["product"]), split_products=split)
        model = convert(structure_of(proto), plan)
        onnx.checker.check_model(to_proto(model), full_check=True)
        (found,) = run(to_proto(with_tf32(model)), sample)
        errors.append(np.linalg.norm(found - expected) / np.linalg.norm(expected))
    assert errors[0] > 1e-4 and errors[1] < 1e-6


def adds_with(model):
    join = model.nodes["join"]
    return model.producers[join.inputs[0]].op if join.op == "Identity" else join.op


@pytest.mark.parametrize(("kernel", "adds"), [("kernel", "ReduceSum"), ("whole", "Add")])
def test_two_split_convs_are_added_apart_from_them_unless_one_is_broadcast(kernel, adds):
    text = f"""(float[2,4,6,6] x) => (float[2,4,4,4] y) {{
        [a] p = Conv(x, kernel)  [b] q = Conv(x, {kernel}, bias)  [join] y = Add(p, q) }}"""
    proto = parse(text, **WEIGHTS, whole=matrix(4, 4, 6, 6))
    plan = Plan(layers=pins(["a", "b", "join"]), split_products=("a", "b"))
    model = convert(structure_of(proto), plan)
    assert adds_with(model) == adds
    sample = {"x": np.random.default_rng(0).normal(size=(2, 4, 6, 6)).astype(np.float32)}
    np.testing.assert_allclose(run(to_proto(model), sample)[0], run(proto, sample)[0], atol=1e-5)


def test_split_transposed_convs_are_added_apart_too():
    text = """(float[2,4,6,6] x) => (float[2,4,8,8] y) {
        [a] p = ConvTranspose(x, kernel)  [b] q = Conv<pads=[2,2,2,2]>(x, kernel)
        [join] y = Add(p, q) }"""
    plan = Plan(layers=pins(["a", "b", "join"]), split_products=("a",))
    assert adds_with(convert(structure_of(parse(text, **WEIGHTS)), plan)) == "ReduceSum"


def test_a_layer_that_is_not_in_fp32_cannot_be_split():
    with pytest.raises(precfix.InputError, match="Remove it from `split_products`"):
        convert(structure_of(product("MatMul(x, x)", (6, 6))), Plan(split_products=("product",)))


# The angles are some hundred radians, so that 11 bits leave their sines wrong by a few percent.
PHASES = Example(
    """(float[64,64] x) => (float[64,64] y) {
    [angles] a = MatMul(x, w)  [sine] s = Sin(a)  [mix] y = MatMul(s, v) }""",
    zoo.normal(64, 64),
    {"w": matrix(64, 64, gain=100), "v": matrix(64, 64, seed=1)},
)


def test_a_model_that_fails_even_in_fp32_is_repaired_by_splitting(tmp_path, monkeypatch):
    Tf32Engines(tmp_path).install(monkeypatch)
    result = precfix.repair(PHASES.model(), PHASES.samples(), output=tmp_path / "out")
    assert result.verification.proven
    assert (result.plan.pinned, result.plan.split_products) == ({"angles", "sine"}, ("angles",))
    assert any("uses TF32 for FP32 Conv and GEMM" in warning for warning in result.warnings)
    again = precfix.apply(PHASES.model(), tmp_path / "out/plan.yaml", output=tmp_path / "again")
    assert again.plan == result.plan


def test_splitting_is_tried_however_far_off_an_unsteady_fp32_engine_is(tmp_path, monkeypatch):
    def spoilt(plan):
        return 0 if plan.split_products else 2.5

    Tf32Engines(tmp_path, noisy=spoilt, broken=lambda plan: spoilt(plan) / 5).install(monkeypatch)
    result = precfix.repair(PHASES.model(), PHASES.samples(), output=tmp_path / "out")
    assert result.passed and result.plan.split_products


def test_candidates_store_no_copies_of_the_weights_that_they_split():
    proto = parse("(float[1,1024] x) => (float[1,1024] y) { [p] y = MatMul(x, w) }", w=LARGE)
    structure, plan = structure_of(proto), Plan(layers=pins(["p"]), split_products=("p",))
    tracemalloc.start()
    candidates = [convert(structure, plan) for _ in range(5)]
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 4 * LARGE.size
    assert candidates[0].weights["p/kernel"].array().shape == (3072, 1024)
