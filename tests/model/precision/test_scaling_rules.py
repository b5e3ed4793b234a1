"""Each scaling rule keeps its operator's function. Everything here is computed in FP32."""

import itertools
import re

import numpy as np
import onnx
import pytest

from precfix.errors import InputError
from precfix.model.onnx_io.export import to_proto
from precfix.model.precision import scaling_rules as rules
from precfix.plan import Plan, Rescale
from precfix.repairs.convert import convert
from precfix.repairs.scaling import operand_exponents
from tests.graphs import pins, scales, structure_of
from tests.models import parse
from tests.oracle import error_of, run, with_rounding

_RNG = np.random.default_rng(0)
INPUTS = {
    "x": _RNG.normal(size=(1, 4, 4, 4)),
    "z": _RNG.normal(size=(1, 4, 4, 4)),
    "positive": _RNG.uniform(0.5, 2, size=(1, 4, 4, 4)),
    "m": _RNG.normal(size=(4, 4)),
    "n": _RNG.normal(size=(4, 4)),
    "columns": _RNG.normal(size=(1, 4, 9)),
    "grid": _RNG.uniform(-1, 1, size=(1, 2, 2, 2)),
}
WEIGHTS = {
    "kernel": _RNG.normal(size=(4, 4, 2, 2)),
    "gain": np.linspace(0.5, 2, 4),
    "bias": np.linspace(-1, 1, 4),
    "low": -0.5,
    "high": 0.7,
    "two": 2.0,
    "zoom": np.array([1, 1, 2, 2.0]),
    "roi": np.array([0, 0, -0.5, -0.5, 1, 1, 1.5, 1.5]),
    "boxes": np.array([[0, 0, 3, 3.0]]),
    "mask": _RNG.random((4, 4)) < 0.5,
    "chosen": np.array([True, False, True, True]),
    "yes": np.True_,
    "axis": np.int64(1),
    "trips": np.int64(3),
    "first": np.array([0]),
    "third": np.array([3]),
    "flat": np.array([4, 16]),
    "square": np.array([4, 4]),
    "block": np.array([2, 2]),
    "repeats": np.array([1, 2, 1, 1]),
    "wide": np.array([2, 4, 4, 4]),
    "pads": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "lengths": np.array([1, 2, 3, 4]),
    "rows": np.array([[2], [0], [1], [3]]),
    "places": _RNG.permuted(np.tile(np.arange(4), (4, 1)), axis=0),
}

_UNARY = """Identity Flatten Squeeze Transpose Neg Abs Relu LeakyRelu ReduceSum ReduceMean ReduceMax
    ReduceMin ReduceL1 ReduceL2 ReduceSumSquare GlobalMaxPool GlobalAveragePool GlobalLpPool Trilu
    Dropout ArgMax ArgMin Hardmax Sign NonZero IsNaN IsInf LpNormalization HardSigmoid Sigmoid Tanh
    Erf ThresholdedRelu HardSwish Mish Elu Softplus"""
_BINARY = "Add Sub Sum Mean Min Max Mul MatMul Equal Less LessOrEqual Greater GreaterOrEqual"
_POOLS = "MaxPool AveragePool LpPool"
# The node under test comes last. A leading number is the opset, which is otherwise 18.
CASES = [
    *(f"y = {op}(x)" for op in _UNARY.split()),
    *(f"y = {op}(x, z)" for op in _BINARY.split()),
    *(f"y = {op}<kernel_shape=[2,2], pads=[1,1,0,0]>(x)" for op in _POOLS.split()),
    "20 y = Gelu(x)",
    "y = Mul(x, x)",
    "y = Mul(x, gain)",
    "y = Less(x, high)",
    "y = Div(x, positive)",
    "y = Div(two, positive)",
    "y = Pow(x, two)",
    "y = Pow(positive, low)",
    "y = Sqrt(positive)",
    "y = Reciprocal(positive)",
    "y = Cast<to=1>(x)",
    "y = Reshape(x, flat)",
    "y = Unsqueeze(x, first)",
    "y = Expand(x, wide)",
    "y = Tile(x, repeats)",
    "y = Concat<axis=1>(x, z)",
    "y, y2 = Split<axis=1, num_outputs=2>(x)",
    "y = Slice(m, first, third)",
    "y = Gather(m, rows)",
    "y = GatherElements(m, places)",
    "y = GatherND(m, rows)",
    "y = DepthToSpace<blocksize=2>(x)",
    "y = SpaceToDepth<blocksize=2>(x)",
    "y = Compress<axis=0>(m, chosen)",
    "y = ReverseSequence(m, lengths)",
    "y = Where(mask, m, high)",
    "y = CenterCropPad(m, flat)",
    "y = CumSum(x, axis)",
    "y, y2 = TopK(x, third)",
    "p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)"
    "  y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, at)",
    "y = Col2Im(columns, square, block)",
    "y = PRelu(x, gain)",
    "y = GridSample(x, grid)",
    "y = RoiAlign(x, boxes, first)",
    "9 y = Upsample(x, zoom)",
    'y = Resize<mode="cubic">(x, , zoom)',
    '10 y = Resize<mode="linear">(x, zoom)',
    'y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, roi, zoom)',
    "y = ScatterND(m, rows, n)",
    'y = ScatterElements<reduction="add">(m, places, n)',
    "y = Gemm<alpha=0.5, beta=3.0>(m, n, bias)",
    "y = Gemm(m, n)",
    "y = Conv(x, kernel, bias)",
    "y = ConvTranspose(x, kernel, bias)",
    'y = Einsum<equation="ij,jk,k->i">(m, n, gain)',
    "y = Clip(x, low, high)",
    "y = Clip(x, , high)",
    "10 y = Clip<min=-0.5, max=0.7>(x)",
    "y = Pad(x, pads, high)",
    "10 y = Pad<pads=[1,1,1,1], value=0.7>(m)",
    "y = ThresholdedRelu<alpha=0.3>(x)",
    "y = HardSigmoid<alpha=0.4, beta=0.3>(x)",
    "y = LayerNormalization<epsilon=0.3>(x, gain, bias)",
    "y = LayerNormalization(x, gain)",
    "y = InstanceNormalization<epsilon=0.3>(x, gain, bias)",
    "21 y = GroupNormalization<num_groups=2, epsilon=0.3>(x, gain, bias)",
    "23 y = RMSNormalization<epsilon=0.3>(x, gain)",
    "y = BatchNormalization<epsilon=0.3>(x, gain, bias, bias, gain)",
    """c = Greater(m, n)  k = Reshape(c, all)  g = Gather(k, axis)  y = If(g)
    <then_branch = a () => (float[4,4] t) { t = Neg(m) },
    else_branch = b () => (float[4,4] e) { e = Add(n, bias) }>""",
    """y, y2 = Loop(trips, yes, m) <body = b (int64 i, bool c, float[4,4] h)
    => (bool k, float[4,4] g, float[4,4] s) { k = Identity(c)  g = Add(h, n)  s = Tanh(g) }>""",
    """y, y2 = Scan(gain, m) <num_scan_inputs = 1, body = b (float[4] h, float[4] r)
    => (float[4] g, float[4] s) { g = Add(h, r)  s = Sin(g) }>""",
]
# No scale can pass through these nodes, although it can through other nodes of the same operator.
UNSCALABLE = [
    "y = Pow(positive, high)",
    "y = Pow(positive, z)",
    'y = ScatterND<reduction="mul">(m, rows, n)',
    'y = Resize<coordinate_transformation_mode="tf_crop_and_resize", extrapolation_value=3.0>'
    "(x, roi, zoom)",
    "y = Selu(x)",
]


def build(case):
    opset, text = re.fullmatch(r"(\d*) ?(.*)", case, re.DOTALL).groups()
    words = set(re.findall(r"\w+", text))
    sample = {name: value.astype(np.float32) for name, value in INPUTS.items() if name in words}
    inputs = ", ".join(f"float{list(value.shape)} {name}" for name, value in sample.items())
    weights = {k: v for k, v in (WEIGHTS | {"all": np.array([-1])}).items() if k in words}
    proto = parse(f"({inputs}) => () {{ {text} }}", int(opset or 18), **weights)
    proto.graph.node[-1].name = "node"
    outputs = map(onnx.helper.make_empty_tensor_value_info, proto.graph.node[-1].output)
    proto.graph.output.extend(outputs)
    return proto, sample


def scaled_plans(structure):
    """Every plan, from a small family, under which a scale enters the node."""
    model, node = structure.model, structure.model.nodes["node"]
    for result, first in itertools.product((0, 4, -2), (None, 2, -4)):
        exponents = dict.fromkeys(filter(model.is_float, node.results), result) if result else {}
        chosen = () if first is None else (Rescale("node", 0, first),)
        plan = Plan("fp32", scales=scales(exponents), rescales=chosen)
        try:
            if (first is None or model.is_float(node.inputs[0])) and operand_exponents(
                structure, plan
            ):
                yield plan
        except InputError:
            continue


def label(case):
    return " ".join(case.split())[:60]


def test_every_rule_has_a_case():
    assert {build(case)[0].graph.node[-1].op_type for case in CASES} == set(rules._RULES)


@pytest.mark.parametrize(
    "case", [c for c in CASES if not re.search(r"= (Sigmoid|Tanh|Erf)\(x", c)], ids=label
)
def test_a_scaled_plan_reproduces_the_original(case):
    original, sample = build(case)
    structure, expected = structure_of(original, "fp32"), run(original, sample)
    plans = list(scaled_plans(structure))
    assert plans
    for plan in plans:
        assert error_of(expected, run(to_proto(convert(structure, plan)), sample)) < 2e-6, plan


@pytest.mark.parametrize("case", CASES, ids=label)
def test_an_all_fp32_plan_reproduces_the_original(case):
    original, sample = build(case)
    structure = structure_of(original)
    proto = to_proto(convert(structure, Plan(layers=pins(structure.rules))))
    assert error_of(run(original, sample), run(proto, sample)) == 0


@pytest.mark.parametrize("case", UNSCALABLE, ids=label)
def test_no_scale_enters_where_it_would_change_the_function(case):
    assert not list(scaled_plans(structure_of(build(case)[0], "fp32")))


@pytest.mark.parametrize("op", ["Sigmoid", "Tanh", "Erf"])
def test_a_gate_is_flat_beyond_where_its_scaled_input_is_clipped(op):
    original = parse(f"(float[6] x) => (float[6] y) {{ h = Neg(x)  [gate] y = {op}(h) }}")
    structure = structure_of(original)
    edge = structure.rules["gate"].flat_beyond
    far = np.array([edge, 10 * edge, 1e30, -edge, -10 * edge, -1e30], np.float32)
    (values,) = run(original, {"x": far})
    assert np.ptp(values.reshape(2, 3), axis=1).tolist() == [0, 0]
    plan = Plan(scales=scales({"h": 10}))
    sample = {"x": np.array([-3e6, -1, -0.25, 0.5, 2, 3e6], np.float32)}
    narrow = with_rounding(to_proto(convert(structure, plan)))
    assert error_of(run(original, sample), run(narrow, sample)) < 1e-3
