"""Helpers that apply a plan directly, check a written model, and draw random graphs and plans."""

import numpy as np
import onnx
from hypothesis import strategies as st

from precfix.model.normalize.load import normalized, read_model
from precfix.model.onnx_io.export import to_proto
from precfix.model.precision.structure import Structure
from precfix.plan import Layer, Plan, Scale
from precfix.repairs.convert import convert
from precfix.repairs.scaling import node_exponents
from precfix.targets.formats import TARGET_FORMATS
from tests.models import Example, matrix

ROWS, WIDTH = 3, 8


def structure_of(proto, target="fp16"):
    return Structure(normalized(read_model(proto).model), TARGET_FORMATS[target])


def converted(structure, plan):
    proto = to_proto(convert(structure, plan))
    onnx.checker.check_model(proto, full_check=True)
    return proto


def pins(names):
    return tuple(Layer(name, "user") for name in names)


def scales(exponents):
    return tuple(Scale(exponent, "test", (name,)) for name, exponent in exponents.items())


def written(result):
    """Load the repaired model, and assert that it passed and is valid."""
    assert result.passed, result.verification.accuracy.failure
    proto = onnx.load(result.files[0])
    onnx.checker.check_model(proto, full_check=True)
    return proto


def operators(proto):
    return [node.op_type for node in proto.graph.node]


# Each maps tensors of one shape to another. `a` and `b` are earlier tensors, `w` is a matrix, `v`
# a vector and `c` a positive scalar. Names that begin with `o` belong to the step.
_STEPS = (
    "{o} = MatMul({a}, {w})",
    "{o} = Gemm({a}, {w}, {v})",
    "{o} = Add({a}, {b})",
    "{o} = Sub({a}, {v})",
    "{o} = Mul({a}, {b})",
    "{o} = Div({a}, {c})",
    "{o} = Max({a}, {b})",
    "{o} = LeakyRelu({a})",
    "{o} = Tanh({a})",
    "{o} = Sin({a})",
    "{o} = Softmax({a})",
    "{o} = LayerNormalization({a}, {v})",
    "{o}g = Sigmoid({a})  {o} = Mul({a}, {o}g)",
    "{o}n = Neg({c})  {o} = Clip({a}, {o}n, {c})",
    "{o}p = Greater({a}, {v})  {o} = Where({o}p, {a}, {b})",
    "{o}s = Shape({a})  {o}f = Flatten<axis=0>({a})  {o} = Reshape({o}f, {o}s)",
    "{o}d = Cast<to=11>({a})  {o}e = Abs({o}d)  {o} = Cast<to=1>({o}e)",
    """{o}q = Mul({a}, {a})  {o}m = ReduceMean<axes=[1]>({o}q)  {o}e = Add({o}m, epsilon)
    {o}r = Sqrt({o}e)  {o} = Div({a}, {o}r)""",
)
# These are in opset 20, and the parser of TensorRT 8 lacks or misreads each.
_RECENT_STEPS = (
    "{o} = Gelu({a})",
    '{o} = Gelu<approximate="tanh">({a})',
    "{o} = Mish({a})",
    "{o} = HardSwish({a})",
    "{o}m = ReduceMean({a}, last)  {o} = Sub({a}, {o}m)",
    "{o}l, {o}r = Split<axis=1, num_outputs=2>({a})  {o} = Concat<axis=1>({o}r, {o}l)",
    "{o}s = Shape<start=1>({a})  {o}c = Cast<to=1>({o}s)  {o} = Div({a}, {o}c)",
)
_BODIES = (
    """{o} = If(flag) <then_branch = t () => (float[N,8] {o}t) {{ {o}t = MatMul({a}, {w}) }},
    else_branch = e () => (float[N,8] {o}e) {{ {o}e = Identity({b}) }}>""",
    """{o} = Loop(trips, yes, {a}) <body = b (int64 {o}i, bool {o}c, float[N,8] {o}h)
    => (bool {o}k, float[N,8] {o}n) {{ {o}k = Identity({o}c)  {o}m = Mul({o}h, {v})
    {o}n = Add({o}m, {b}) }}>""",
    """{o}z, {o} = Scan({v}, {a}) <num_scan_inputs = 1, body = b (float[8] {o}h, float[8] {o}r)
    => (float[8] {o}n, float[8] {o}y) {{ {o}n = Add({o}h, {o}r)  {o}y = MatMul({o}n, {w}) }}>""",
)


@st.composite
def examples(draw, gains=(1.0,), bodies=True, opset=17):
    """Draw a graph of up to seven steps, with shared weights and outputs that feed other nodes."""
    gain = st.sampled_from(gains)
    weights = {"epsilon": 1e-5, "trips": np.int64(2), "yes": np.True_}
    for index in range(2):
        weights[f"w{index}"] = matrix(WIDTH, WIDTH, gain=draw(gain), seed=index)
        weights[f"v{index}"] = np.linspace(0.5, 1.5, WIDTH) * (-1) ** index
        weights[f"c{index}"] = 1.5 / draw(gain)
    steps = _STEPS
    if opset > 17:
        steps, weights["last"] = _STEPS[:-1] + _RECENT_STEPS * 2, [-1]
    tensors, lines = ["x"], []
    for index in range(draw(st.integers(2, 7))):
        names = {kind: f"{kind}{draw(st.integers(0, 1))}" for kind in "wvc"}
        step = draw(st.sampled_from(steps + _BODIES * 2 * bodies + _STEPS[:2] * 2))
        other = draw(st.sampled_from(tensors))
        lines.append(step.format(o=f"t{index}", a=tensors[-1], b=other, **names))
        tensors.append(f"t{index}")
    outputs = dict.fromkeys([tensors[-1], draw(st.sampled_from(tensors[1:]))])
    signature = ", ".join(f"float[N,8] {name}" for name in outputs)
    return Example(
        f"(float[N,8] x, bool flag) => ({signature}) {{ {'  '.join(lines)} }}",
        lambda rng: {"x": rng.normal(size=(ROWS, WIDTH)), "flag": rng.random() < 0.6},
        weights,
        opset,
    )


@st.composite
def plans(draw, structure):
    """Draw a plan with any precision constraints, and any exponents that the rules allow."""
    exponents = {}
    for name in structure.rules:
        node, exponent = structure.model.nodes[name], draw(st.sampled_from([0, -6, -1, 3, 16]))
        wanted = dict.fromkeys(filter(structure.model.is_float, node.results), exponent)
        if exponent and node_exponents(structure, node, exponents | wanted, {}) is not None:
            exponents |= wanted
    pinned = [name for name in structure.rules if draw(st.booleans())]
    return Plan(structure.target.name, layers=pins(pinned), scales=scales(exponents))
