"""Awkward but real models are repaired, and keep their interface."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import precfix
from precfix.model.normalize.load import read_model
from precfix.model.normalize.opset import upgrade
from precfix.model.runtime import session as runtime
from precfix.plan import Plan
from tests.graphs import converted, operators, structure_of, written
from tests.models import Example, emulated_error, matrix, parse
from tests.oracle import error_of, run, tensorrt_refusal, with_rounding
from tests.zoo import normal

WEIGHTS = {"w": matrix(8, 8, gain=1e5), "v": matrix(8, 8, gain=1e-5, seed=1)}
CORE = "[up] h = MatMul(x, w)  [act] r = Relu(h)  [down] y = MatMul(r, v)"
HOT = Example(f"(float[4,8] x) => (float[4,8] y) {{ {CORE} }}", normal(4, 8), WEIGHTS)


@pytest.fixture
def repair_proto(repair):
    """Repair a proto that has been edited, on an example's samples."""

    def call(proto, example=HOT, **options):
        class Edited(Example):
            def model(self):
                return proto

        return repair(Edited("", example.draw), **options)

    return call


def scaled_only(result, original=None, example=HOT):
    proto = written(result)
    assert result.plan.scales
    assert result.plan.fp32_nodes == ()
    assert emulated_error(original or example.model(), proto, example.samples(2, seed=9)) < 1e-2
    return proto


def shape_of(value):
    return [size.dim_param or size.dim_value for size in value.type.tensor_type.shape.dim]


@pytest.mark.parametrize("opset", [6, 7, 9, 11, 13, 18, 21, 23, onnx.defs.onnx_opset_version()])
def test_every_opset_is_repaired(opset, repair):
    result = repair(replace(HOT, opset=opset))
    proto = written(result)
    assert result.plan.scales
    assert proto.opset_import[0].version == (opset if opset > 6 else 11)


@pytest.mark.parametrize("names", [("", "", ""), ("same",) * 3, ("卷积/1", "é ü", "a: #b\n")])
def test_any_node_names_give_a_plan_that_applies_again(names, repair_proto, tmp_path):
    proto = HOT.model()
    for node, name in zip(proto.graph.node, names, strict=True):
        node.name = name
    result = repair_proto(proto, strategies="pin")
    first = written(result)
    assert len(result.plan.pinned) == 3
    again = precfix.apply(
        proto, tmp_path / "out/plan.yaml", output=tmp_path / "b", backend="emulator", no_engine=True
    )
    assert onnx.load(again.files[0]) == first


def test_unsorted_nodes_are_sorted(repair_proto):
    proto = HOT.model()
    proto.graph.node.reverse()
    scaled_only(repair_proto(proto))


def test_weights_may_be_inputs_constants_or_sparse(repair_proto):
    proto = HOT.model()
    w, v = (numpy_helper.to_array(weight) for weight in proto.graph.initializer)
    proto.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [8, 8]))
    assert [value.name for value in scaled_only(repair_proto(proto)).graph.input] == ["x"]
    del proto.graph.initializer[:], proto.graph.input[1:]
    proto.graph.node.append(
        helper.make_node("Constant", [], ["w"], value=numpy_helper.from_array(w))
    )
    for indices in (np.arange(64), np.argwhere(v)):
        parts = numpy_helper.from_array(v.ravel(), "v"), numpy_helper.from_array(indices)
        del proto.graph.sparse_initializer[:]
        proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, v.shape))
        scaled_only(repair_proto(proto))


def test_a_shared_weight_is_split_where_its_uses_differ(repair):
    example = Example(
        """(float[4,8] x) => (float[4,8] y, float[4,8] z) { h = MatMul(x, w)  y = MatMul(h, v)
        t = Transpose(w)  small = Mul(x, tiny)  a = MatMul(small, w)  z = MatMul(a, t) }""",
        normal(4, 8),
        WEIGHTS | {"tiny": 1e-9},
    )
    scaled_only(repair(example), example=example)


def test_outputs_may_repeat_feed_nodes_or_be_weights_and_inputs(repair):
    outputs = "float[4,8] y, float[4,8] h, float[4,8] y, float[8,8] w, float[4,8] x"
    example = replace(HOT, text=f"(float[4,8] x) => ({outputs}) {{ {CORE} }}")
    proto = scaled_only(repair(example), example=example)
    assert [value.name for value in proto.graph.output] == ["y", "h", "y", "w", "x"]
    assert [value.name for value in proto.graph.input] == ["x"]


@pytest.mark.parametrize(
    ("signature", "shape"),
    [
        ("(float[4,8] x) => (float[1,8] y)", [4, 8]),
        ("(float[4,8] x) => (float[32] y)", [4, 8]),
        ("(float[N,8] x) => (float[1,8] y)", ["N", 8]),
        ("(float[4,8] x) => (int64[4,8] y)", [4, 8]),
    ],
)
def test_a_stale_output_declaration_is_corrected(signature, shape, repair):
    example = replace(HOT, text=f"{signature} {{ {CORE} }}")
    (output,) = scaled_only(repair(example)).graph.output
    assert (shape_of(output), output.type.tensor_type.elem_type) == (shape, TensorProto.FLOAT)
    (warning,) = read_model(example.model()).warnings
    assert "'y' is declared as" in warning


def test_stale_inner_declarations_are_ignored(repair_proto):
    proto = HOT.model()
    proto.graph.value_info.append(helper.make_tensor_value_info("h", TensorProto.FLOAT16, [1, 2]))
    scaled_only(repair_proto(proto))


def test_an_output_with_no_declared_shape_gets_one(repair):
    example = replace(HOT, text=f"(float[N,8] x) => (float[] y) {{ {CORE} }}")
    assert shape_of(scaled_only(repair(example)).graph.output[0]) == ["N", 8]
    assert read_model(example.model()).warnings == ()


def test_zero_size_tensors_pass_through(repair):
    example = Example(
        """(float[4,8] x, float[P,8] past) => (float[M,8] y, float[P,8] none) {
        all = Concat<axis=0>(past, nothing, x)  h = MatMul(all, w)  y = MatMul(h, v)
        none = MatMul(past, w) }""",
        lambda rng: {"x": rng.normal(size=(4, 8)), "past": np.zeros((0, 8))},
        WEIGHTS | {"nothing": np.zeros((0, 8))},
    )
    assert emulated_error(example.model(), written(repair(example)), example.samples(2)) < 1e-2


def test_fp64_stays_at_the_interface_alone(repair, tmp_path):
    """ONNX Runtime has no FP64 Conv, and the sizes for Reshape are computed in FP64."""
    example = Example(
        """(double[N,2,4] x) => (double[M] y) { w = Cast<to=11>(kernel)  c = Conv(x, w)
        n = Size(c)  d = Cast<to=11>(n)  f = Floor(d)  i = Cast<to=7>(f)  s = Unsqueeze(i, first)
        y = Reshape(c, s) }""",
        normal(3, 2, 4),
        {"kernel": matrix(2, 2, 1), "first": np.array([0])},
    )
    proto = onnx.shape_inference.infer_shapes(written(repair(example)))
    assert {v.type.tensor_type.elem_type for v in (*proto.graph.input, *proto.graph.output)} == {11}
    assert TensorProto.DOUBLE not in {v.type.tensor_type.elem_type for v in proto.graph.value_info}
    assert "FP64" in read_model(example.model()).warnings[0]


def test_a_model_that_needs_fp64_fails(repair):
    example = Example(
        """(float[8] x) => (float[8] y) { d = Cast<to=11>(x)  k = Cast<to=11>(huge)
        a = Add(d, k)  b = Sub(a, k)  y = Cast<to=1>(b) }""",
        normal(8),
        {"huge": 1e9},
    )
    assert not repair(example).passed


def test_a_sequence_inside_stays_fp32_between_scaled_nodes(repair):
    example = Example(
        """(float[4,8] x) => (float[1,8] y) { h = MatMul(x, w)  [split] s = SplitToSequence(h)
        [at] r = SequenceAt(s, index)  y = MatMul(r, v) }""",
        normal(4, 8),
        WEIGHTS | {"index": np.int64(2)},
    )
    result = repair(example)
    assert result.fixed_nodes == {"split": "operator", "at": "operator"}
    assert emulated_error(example.model(), written(result), example.samples(2)) < 1e-2


def recurrent(op, lengths=None):
    gates = {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    weights = {"w": matrix(2, 4 * gates, 8), "r": matrix(2, 4 * gates, 4)}
    text = f"""(float[5,N,8] x) => (float[2,N,4] y) {{ [cell] all, y = {op}
        <hidden_size=4, direction="bidirectional">(x, w, r{", , n" if lengths else ""}) }}"""
    example = Example(text, normal(5, 2, 8), weights | {"n": np.array(lengths or [], np.int32)})
    proto = example.model()
    proto.graph.node[0].output[0] = ""
    return example, proto


@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize(("lengths", "narrow"), [(None, True), ([5, 5], True), ([5, 3], False)])
def test_recurrent_nodes_are_fp16_unless_their_lengths_vary(op, lengths, narrow, repair_proto):
    example, proto = recurrent(op, lengths)
    result = repair_proto(proto, example)
    assert result.fixed_nodes == ({} if narrow else {"cell": "TensorRT's parser"})
    assert result.plan.fp32_nodes == ()
    assert emulated_error(proto, written(result), example.samples(2)) < 1e-2


@pytest.mark.builds
@pytest.mark.parametrize("target", ["fp16", "bf16"])
@pytest.mark.parametrize("op", ["RNN", "GRU", "LSTM"])
@pytest.mark.parametrize("lengths", [None, [5, 5], [5, 3]])
def test_tensorrt_parses_recurrent_nodes(op, lengths, target):
    pytest.importorskip("tensorrt_rtx")
    proto = recurrent(op, lengths)[1]
    proto.opset_import[0].version = 22
    assert tensorrt_refusal(converted(structure_of(proto, target), Plan(target))) is None


@pytest.mark.builds
@pytest.mark.parametrize("target", ["fp16", "bf16"])
@pytest.mark.parametrize(
    "node",
    [
        "Celu(x)",
        "HardSwish(x)",
        "Mish(x)",
        "LpNormalization(x)",
        "GlobalLpPool(x)",
        "LpPool<kernel_shape=[2,2]>(x)",
        "MeanVarianceNormalization<axes=[0,2,3]>(x)",
        "Gemm<alpha=0.5>(m, m)",
        "Gemm<beta=0.5>(m, m, m)",
    ],
)
def test_tensorrt_parses_operators_that_it_lacks_in_16_bits(node, target):
    pytest.importorskip("tensorrt_rtx")
    proto = parse(f"(float[1,2,4,4] x, float[4,4] m) => (float[A,B,C,D] y) {{ y = {node} }}", 22)
    assert tensorrt_refusal(converted(structure_of(proto, target), Plan(target))) is None


def test_the_factors_of_a_gemm_fold_into_its_weights(repair):
    text = """(float[4,8] x) => (float[4,8] y) {
        h = Gemm<alpha=0.3, beta=2e4, transB=1>(x, w, b)  y = Gemm<beta=0.0>(h, v) }"""
    example = Example(text, normal(4, 8), WEIGHTS | {"b": np.linspace(-1, 1, 8)})
    result = repair(example)
    assert operators(scaled_only(result, example=example)) == ["Cast", "Gemm", "Gemm", "Cast"]
    assert result.fixed_nodes == {}


def test_a_keras_export_with_nhwc_transposes_and_erfc_is_repaired(repair):
    text = """(float[unk__6,6,6,3] x) => (float[unk__7,4,4,4] y) {
        t = Transpose<perm=[0,3,1,2]>(x)  c = Conv(t, k)  u = Transpose<perm=[0,2,3,1]>(c)
        g = MatMul(u, d)  n = Mul(g, factor)  GATE  y = Mul(g, e) }"""
    weights = {"k": matrix(8, 3, 3, 3, gain=1e5), "d": matrix(8, 4, gain=1e-5), "factor": -0.7071}
    example = Example(text.replace("GATE", "e = Erfc(n)"), normal(2, 6, 6, 3), weights, 15)
    spelled = text.replace("GATE", "f = Erf(n)  e = Sub(one, f)")
    scaled_only(repair(example), parse(spelled, 15, **weights, one=1.0), example)


def test_range_limits_of_one_element_become_scalars(repair):
    example = Example(
        """(float[N] x) => (float[N] y) { n = Shape(x)  r = Range(zero, n, one)
        f = Cast<to=1>(r)  y = Add(x, f) }""",
        normal(6),
        {"zero": np.int64(0), "one": np.int64(1)},
    )
    sample = example.samples(1)[0]
    actual = run(with_rounding(written(repair(example))), sample)
    assert error_of([sample["x"] + np.arange(6)], actual) < 1e-3


def test_a_bitcast_keeps_its_types(repair):
    text = "(float[8] x) => (int32[8] y) { [bits] y = BitCast<to=6>(x) }"
    if runtime._newest_opset() < 26:
        pytest.skip("this ONNX Runtime has no BitCast")
    result = repair(Example(text, normal(8), opset=26))
    assert operators(written(result)) == ["BitCast"]


def test_a_comparison_with_infinity_is_preserved(repair):
    example = Example(
        """(float[8] x) => (float[8] y) { p = Greater(x, zero)  m = Where(p, x, lowest)
        hidden = Equal(m, lowest)  y = Where(hidden, zero, x) }""",
        normal(8),
        {"zero": 0.0, "lowest": -np.inf},
    )
    result = repair(example)
    assert result.passed
    assert result.plan.constants == result.plan.fp32_nodes == ()


def test_the_runtimes_own_operators_get_their_true_types(repair_proto):
    example = Example(
        """(float[4,8] x) => (float[4,8] y) { q = com.microsoft.QuantizeLinear(x, step, zero)
        d = com.microsoft.DequantizeLinear(q, step, zero)  g = com.microsoft.Gelu(d)
        a = Relu(g)  h = MatMul(a, w)  y = MatMul(h, v) }""",
        normal(4, 8),
        WEIGHTS | {"step": 0.05, "zero": np.int8(0)},
    )
    proto = example.model()
    proto.opset_import.add(domain="com.microsoft", version=1)
    assert read_model(proto).model.dtype("q") == TensorProto.INT8
    assert written(repair_proto(proto, example)).opset_import[1].domain == "com.microsoft"


@pytest.mark.parametrize("opset", [9, 11, 13])
def test_bf16_upgrades_an_old_model_to_the_opset_that_has_it(opset, repair):
    example = Example(
        """(float[1,3,6,6] x) => (float[1,4,2,2] y) { [conv] c = Conv(x, k)  r = Clip(c)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)  y = Softmax(p) }""",
        normal(1, 3, 6, 6),
        {"k": matrix(4, 3, 3, 3)},
        opset,
    )
    result = repair(example, target="bf16", tolerance=3e-2)
    proto = written(result)
    assert proto.opset_import[0].version == 22
    assert result.fixed_nodes == {}
    assert "conv" in [node.name for node in proto.graph.node]


def test_an_upgrade_leaves_plugins_as_they_are():
    proto = parse("(float[2] x) => (float[2] y) { p = Plugin_TRT<size=3>(x)  y = Relu(p) }", 11)
    model = upgrade(read_model(proto).model, 22, "BF16")
    assert [node.kind for node in model.graph.nodes] == ["Plugin_TRT", "Relu"]
    assert [opset.domain for opset in model.header.opset_import] == [""]
