"""A plan's FP32 accumulators and FP32 layers are in the kernels that real TensorRT-RTX builds."""

import json
import re
from dataclasses import replace
from itertools import compress

import numpy as np
import onnx
import pytest
import yaml

import precfix
from precfix.model.onnx_io.export import to_proto
from precfix.plan import Plan
from precfix.repairs.convert import convert
from precfix.targets.platforms import Platform
from tests import zoo
from tests.graphs import pins, structure_of
from tests.models import Example, matrix
from tests.oracle import run, tensorrt_kernels

HEADS = "q = Sin(x)  c = Cos(x)  k = Transpose<perm={}>(c)  s = MatMul(q, k)  {}  o = MatMul(p, x)"
HEADS += "  y = Transpose(o)"
SOFTMAX, ROWS = "p = Softmax(s)", "1,64,128"
NORM = "LayerNormalization"
# Each form has its input shape, its nodes, and whether FP16 kernels can accumulate it in FP32.
FORMS = {
    "alone": (ROWS, "y = MatMul(x, w)", True),
    "two axes": ("64,128", "y = Gemm<transB=1>(x, w, b)", True),
    "batch": ("4,64,128", "h = MatMul(x, w)  y = Tanh(h)", True),
    "gelu": (ROWS, "h = MatMul(x, w)  e = Erf(h)  g = Mul(h, e)  y = MatMul(g, v)", True),
    "norm beside a residual": (
        ROWS,
        f"h = MatMul(x, w)  r = Add(h, x)  n = {NORM}(r, b)  m = MatMul(n, v)  y = Add(m, r)",
        True,
    ),
    "attention": ("1,2,64,32", HEADS.format([0, 1, 3, 2], SOFTMAX), True),
    "masked attention": (
        "1,2,64,32",
        HEADS.format([0, 1, 3, 2], "m = Add(s, mask)  p = Softmax(m)"),
        True,
    ),
    "shared input": (ROWS, "q = MatMul(x, w)  k = MatMul(x, v)  y = Mul(q, k)", True),
    "norm after a residual": (ROWS, f"h = MatMul(x, w)  r = Add(h, x)  y = {NORM}(r, b)", True),
    "decomposed norm": (
        ROWS,
        "h = MatMul(x, w)  s = Mul(h, h)  m = ReduceMean<axes=[2]>(s)  y = Div(h, m)",
        True,
    ),
    "softmax": (ROWS, "h = MatMul(x, w)  y = Softmax(h)", True),
    "four axes": ("4,8,8,128", "y = MatMul(x, w)", False),
    "dynamic batch": ("N,64,128", f"h = MatMul(x, w)  y = {NORM}(h, b)", False),
    "joined rows": ("N,64,128", "r = Flatten<axis=2>(x)  y = MatMul(r, w)", False),
    "weights first": ("128,64", "y = MatMul(w, x)", False),
    "einsum": (ROWS, 'y = Einsum<equation="bik,kj->bij">(x, w)', False),
    "two activations": (ROWS, "t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t)", False),
    "attention on three axes": ("2,64,32", HEADS.format([0, 2, 1], SOFTMAX), False),
    "attention before a Relu": (
        "1,2,64,32",
        HEADS.format([0, 1, 3, 2], SOFTMAX).replace("Transpose(o)", "Relu(o)"),
        False,
    ),
    "attention with wide heads": ("1,1,64,512", HEADS.format([0, 1, 3, 2], SOFTMAX), False),
    "attention with capped scores": (
        "1,2,64,32",
        HEADS.format([0, 1, 3, 2], "t = Tanh(s)  p = Softmax(t)"),
        False,
    ),
}
WEIGHTS = {"w": matrix(128, 128), "v": matrix(128, 128, seed=1), "b": np.ones(128)}
WEIGHTS |= {"mask": matrix(64, 64), "kernel": matrix(128, 128, 1, 1)}


def example(shape, body):
    """Put FP16 layers on both sides of the nodes, and name each Conv and GEMM layer `it...`."""
    body = re.sub(r"(\w+) = (MatMul|Gemm|Einsum|Conv|ConvTranspose)\b", r"[it_\1] \1 = \2", body)
    text = f"(float[{shape}] given) => (out) {{ x = Atan(given)  {body}  out = Relu(y) }}"
    used = {name: value for name, value in WEIGHTS.items() if re.search(rf"\b{name}\b", body)}
    sizes = json.loads(f"[{shape}]".replace("N", "2"))
    return Example(text, lambda rng: {"given": rng.normal(size=sizes)}, used)


def applied(form, dtype, repair, folder, release="rtx"):
    """Give all Conv and GEMM layers one precision, and return the result of applying that plan."""
    repair(form, tensorrt=release, tolerance=0.5, strategies="pin")
    plan = yaml.safe_load((path := folder / "out/plan.yaml").read_text())
    names = [node.name for node in form.model().graph.node if node.name.startswith("it_")]
    plan["layers"] = [{"dtype": dtype, "device": "gpu", "reason": "rounding", "nodes": names}]
    path.write_text(yaml.safe_dump(plan))
    emulated = {"backend": "emulator", "no_engine": True, "output": folder / "again"}
    return precfix.apply(form.model(), path, form.samples(), **emulated)


def kernels(result):
    return [k for k in tensorrt_kernels(onnx.load(result.files[0])) if k.multiplies]


@pytest.mark.builds
@pytest.mark.parametrize("name", FORMS)
def test_fp32_accumulation_is_in_the_engine(name, repair, tmp_path):
    shape, body, in_fp16_kernels = FORMS[name]
    result = applied(example(shape, body), "fp16-fp32-sum", repair, tmp_path)
    assert result.verification.accuracy.error < 0.01
    onnx.checker.check_model(result.files[0], full_check=True)
    built = kernels(result)
    assert built and all(kernel.accumulates_in_fp32 for kernel in built), built
    assert all(kernel.reads_fp16 == in_fp16_kernels for kernel in built), built
    assert not any(kernel.casts_in_fp32_layer for kernel in built), built


@pytest.mark.builds
@pytest.mark.parametrize(("dtype", "release"), [("tf32", "rtx"), ("fp32", "rtx"), ("fp32", None)])
@pytest.mark.parametrize(
    "form",
    [
        *(FORMS[name][:2] for name in ("alone", "weights first", "einsum", "two activations")),
        ("1,128,8,8", "y = Conv(x, kernel, b)"),
        ("1,128,8,8", "y = ConvTranspose(x, kernel)"),
    ],
)
def test_a_single_fp32_layer_is_not_demoted(form, dtype, release, repair, tmp_path):
    built = kernels(applied(example(*form), dtype, repair, tmp_path, release))
    assert built and not any(k.reads_fp16 or k.casts_in_fp32_layer for k in built), built


TRANSFORMER = f"""n = {NORM}(x, b)  q0 = MatMul(n, w)  q1 = Add(q0, b)  k0 = MatMul(n, v)
    heads = Constant<value_ints=[0, 64, 4, 32]>()  rows = Constant<value_ints=[0, 64, 128]>()
    q2 = Reshape(q1, heads)  q = Transpose<perm=[0,2,1,3]>(q2)  k1 = Reshape(k0, heads)
    k = Transpose<perm=[0,2,3,1]>(k1)  values = Transpose<perm=[0,2,1,3]>(k1)
    s = MatMul(q, k)  m = Add(s, mask)  p = Softmax(m)  o0 = MatMul(p, values)
    o1 = Transpose<perm=[0,2,1,3]>(o0)  o = Reshape(o1, rows)  a = MatMul(o, w)  r = Add(a, x)
    h = MatMul(r, v)  e = Erf(h)  g = Mul(h, e)  f = MatMul(g, w)  y = Add(f, r)"""
CONVS = """a = Conv(x, kernel, b)  s = Sigmoid(a)  m = Mul(a, s)  c = Conv(m, kernel)  r = Add(c, x)
    u = ConvTranspose(r, kernel)  h = HardSwish(u)  p = GlobalAveragePool(h)  f = Flatten(p)
    g = Gemm(f, w, b)  y = Tanh(g)"""
MIXED_FORMS = ("1,64,128", TRANSFORMER), ("N,64,128", TRANSFORMER), ("2,128,8,8", CONVS)


def mixed_at_random(seed):
    """Return a model, and its conversion with random runs of layers in FP32."""
    form, rng = example(*MIXED_FORMS[seed % len(MIXED_FORMS)]), np.random.default_rng(seed)
    structure = structure_of(form.model())
    is_wide = np.cumsum(rng.random(len(structure.model.nodes)) < 0.3) % 2
    plan = Plan(layers=pins(compress(structure.model.nodes, is_wide)), platform=Platform("rtx"))
    return form, to_proto(convert(structure, plan))


@pytest.mark.builds
@pytest.mark.parametrize("seed", range(9))
def test_no_fp32_layer_shares_its_kernel_with_a_cast(seed):
    """Release 1.4 builds such a kernel, but cannot load it."""
    built = tensorrt_kernels(mixed_at_random(seed)[1])
    assert any(kernel.multiplies for kernel in built)
    assert not any(kernel.casts_in_fp32_layer for kernel in built), built


@pytest.mark.parametrize(
    ("wide", "stored"), [(["it"], np.float16), (["it", "add"], np.float32)], ids=["cast", "operand"]
)
def test_the_guards_against_fused_casts_change_no_value(wide, stored):
    values = np.float32([[0, 1e-30, -1e-20, 1e-6, 0.3, -3e4, 1e20, np.inf, np.nan]]).T
    text = """(float[9,1] x, float[9,1] z) => (float[9,1] y) {
    r = Relu(z)  [it] h = MatMul(x, w)  [add] y = Add(h, r) }"""
    structure = structure_of(Example(text, None, {"w": np.ones((1, 1))}).model())
    plan = Plan(layers=pins(wide))
    guarded, bare = (convert(structure, plan, guarded=each) for each in (True, False))
    assert len(guarded.nodes) > len(bare.nodes)
    (found,) = run(to_proto(guarded), {"x": values, "z": np.zeros_like(values)})
    with np.errstate(over="ignore"):  # ONNX Runtime computes the FP16 nodes in FP32
        np.testing.assert_array_equal(found.astype(stored), values.astype(stored))


def test_the_model_for_weak_typing_has_no_guards(repair, tmp_path):
    form = Example("(float[1,128,8,8] x) => (y) { y = Conv(x, kernel) }", zoo.normal(1, 128, 8, 8))
    repair(replace(form, weights={"kernel": WEIGHTS["kernel"]}), io_dtype="fp16")
    nodes = onnx.load(tmp_path / "out/model.fp32.onnx").graph.node
    assert {node.op_type for node in nodes} <= {"Cast", "Conv"}


@pytest.mark.parametrize(
    ("second", "accumulates_in_fp32"), [("Sin(x)", True), ("MatMul(x, v)", False)]
)
def test_an_fp32_bias_helps_on_the_emulator_only_where_it_is_fused(second, accumulates_in_fp32):
    def in_type(name, dtype, nodes):
        text = f"({name}[64,4096] x) => (float[64,64] y, {name}[64,N] z) {{ {nodes} z = {second} }}"
        weights = {each: dtype(matrix(4096, 64, seed=ord(each))) for each in "wv"}
        return Example(text, zoo.normal(64, 4096), weights | {"b": np.ones(64)})

    original = in_type("float", np.float32, "h = MatMul(x, w)  y = Add(h, b)")
    typed = in_type("float16", np.float16, "h = MatMul(x, w)  c = Cast<to=1>(h)  y = Add(c, b)")
    given = {"tensorrt": "rtx", "backend": "emulator"}
    checked = precfix.verify(original.model(), typed.model(), original.samples(), **given)
    assert (checked.verification.accuracy.by_output["y"] < 1e-3) == accumulates_in_fp32
