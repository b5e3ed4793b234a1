"""The faster forms that narrow products take, where their sizes and neighbours allow."""

from collections import Counter

import numpy as np
import pytest

from tests import zoo
from tests.models import Example, matrix, parse
from tests.test_narrow_products import error, narrowed

SAME = "pads=[1,1,1,1]"
SIXTEEN_BITS = 2.0**-15


def products(model):
    """Each ConvTranspose's groups and the shape of its kernel."""
    nodes = (node for node in model.nodes.values() if node.op == "ConvTranspose")
    return [(node.attribute("group", 1), model.weights[node.inputs[1]].shape) for node in nodes]


def network(body, shape, **kernels):
    text = f"(float[{','.join(map(str, shape))}] x) => (float[N,C,H,W] y) {{ {body} }}"
    weights = {name: matrix(*sizes) for name, sizes in kernels.items()}
    return parse(text, b=np.linspace(-1, 1, 16), **weights)


@pytest.mark.parametrize(
    ("expression", "shape", "kernel", "form"),
    [
        ("Conv(x, w, b)", (1, 1024, 5, 4), (16, 1024, 1, 1), (2, (2048, 16, 1, 1))),
        ("Conv(x, w, b)", (1, 2048, 5, 4), (16, 2048, 1, 1), (4, (4096, 16, 1, 1))),
        (f"Conv<{SAME}>(x, w, b)", (2, 128, 5, 4), (16, 128, 3, 3), (1, (256, 48, 1, 3))),
        ("Conv<pads=[1,2,1,0]>(x, w, b)", (2, 96, 5, 4), (16, 96, 3, 4), (1, (192, 48, 1, 4))),
        (f"ConvTranspose<{SAME}>(x, w, b)", (2, 128, 5, 4), (128, 16, 3, 3), (1, (256, 48, 1, 3))),
        ("Conv(x, w, b)", (1, 128, 5, 4), (16, 128, 3, 3), (2, (256, 16, 3, 3))),
        (
            f"Conv<{SAME}, dilations=[2,2]>(x, w, b)",
            (1, 128, 7, 6),
            (16, 128, 3, 3),
            (2, (256, 16, 3, 3)),
        ),
        (
            f"ConvTranspose<{SAME}, strides=[2,2]>(x, w, b)",
            (1, 128, 5, 4),
            (128, 16, 3, 3),
            (2, (256, 16, 3, 3)),
        ),
        (
            f"Conv<{SAME}, strides=[2,2]>(x, w, b)",
            (1, 128, 5, 4),
            (16, 128, 3, 3),
            (2, (2304, 16, 1, 1)),
        ),
    ],
)
def test_a_long_sum_with_a_small_result_is_divided(expression, shape, kernel, form):
    proto = network(f"[c] p = {expression}  y = Neg(p)", shape, w=kernel)
    model = narrowed(proto, "c", "c")
    assert products(model) == [form]
    assert error(proto, model, shape) < SIXTEEN_BITS


@pytest.mark.parametrize(
    ("expression", "shape"),
    [
        ("Conv(x, w)", (1, 1024, 5, 4)),
        ("Conv(x, w, b)", ("N", 1024, 5, 4)),
        ("Conv(x, w, b)", (1, 1024, 100, 100)),
        ("Conv(x, w, b)", (1, 512, 5, 4)),
        ("Conv(x, w, b)", (1, 1025, 5, 4)),
    ],
)
def test_any_other_sum_stays_whole(expression, shape):
    proto = network(f"[c] p = {expression}  y = Neg(p)", shape, w=(16, shape[1], 1, 1))
    assert products(narrowed(proto, "c", "c")) == [(1, (2 * shape[1], 16, 1, 1))]


CHAIN = f"[a] p = Conv<{SAME}>(x, first, b)  r = Relu(p)"


@pytest.mark.parametrize(
    ("rest", "split", "results", "limit"),
    [
        ("[z] y = Conv(r, second)", "az", 32, SIXTEEN_BITS),
        ("[z] y = Conv(r, second)", "z", 32, 5e-4),
        ("[z] y = Conv(r, second)", "a", 16, 5e-4),
        ("[z] y = Conv<strides=[2,2]>(r, second)", "az", 16, SIXTEEN_BITS),
        ("[z] q = Conv(r, second)  y = Mul(q, r)", "az", 16, SIXTEEN_BITS),
        ("[z] q = Conv(r, second)  y = Mul(q, p)", "az", 16, SIXTEEN_BITS),
    ],
)
def test_a_small_conv_writes_the_pair_if_that_is_all_that_is_read(rest, split, results, limit):
    shape = (2, 8, 6, 6)
    proto = network(f"{CHAIN}  {rest}", shape, first=(16, 8, 3, 3), second=(16, 16, 1, 1))
    model = narrowed(proto, "az", split)
    assert [kernel[1] for _, kernel in products(model)] == [results, 16]
    assert error(proto, model, shape) < limit


def bottlenecks(batch, size):
    """A stage of a ResNet-50: a block that halves the image, and two with plain shortcuts."""
    blocks = "".join(
        f"""[down{i}] d{i} = Conv(t{i}, down, b) r{i} = Relu(d{i})
        [mid{i}] m{i} = Conv<{SAME}>(r{i}, mid, b) n{i} = Relu(m{i})
        [up{i}] u{i} = Conv(n{i}, up, wide) s{i} = Add(u{i}, t{i}) t{i + 1} = Relu(s{i}) """
        for i in range(2)
    )
    rng = np.random.default_rng(1)
    return Example(
        f"""(float[{batch},128,{size},{size}] x) => (float[N,128,H,W] y) {{
        [halve] h = Conv<{SAME}, strides=[2,2]>(x, mid, b)  g = Relu(h)  [up] u = Conv(g, up, wide)
        [skip] k = Conv<strides=[2,2]>(x, skip)  s = Add(u, k)  t0 = Relu(s)  {blocks}
        [last] l = Conv(t2, down, b)  y = MaxPool<kernel_shape=[2,2]>(l) }}""",
        zoo.normal(batch, 128, size, size),
        {
            "down": matrix(128, 512, 1, 1),
            "mid": matrix(128, 128, 3, 3),
            "up": matrix(512, 128, 1, 1, gain=0.2),
            "skip": matrix(512, 128, 1, 1, seed=1),
            "b": rng.normal(size=128) / 4,
            "wide": rng.normal(size=512) / 4,
        },
    )


def convs_of(proto):
    return [node.name for node in proto.graph.node if node.op_type == "Conv"]


def test_a_residual_stream_is_held_as_a_pair_and_only_its_branches_are_rounded():
    proto = bottlenecks(1, 12).model()
    model = narrowed(proto, convs_of(proto), convs_of(proto))
    made = (node for node in model.nodes.values() if node.op == "ConvTranspose")
    readers = Counter(model.uses(node.outputs[0])[0][0].op for node in made)
    assert readers == {"Concat": 2, "Cast": 7}
    whole = error(proto, narrowed(proto, convs_of(proto)), shape := (1, 128, 12, 12))
    assert error(proto, model, shape) < whole / 8


def test_a_pair_reaches_the_convs_in_both_branches_of_an_if():
    text = """(float[2,8,6,6] x) => (float[2,8,6,6] y) {
        t = Tanh(x)  m = ReduceMax<keepdims=0>(t)  k = Greater(m, zero)
        y = If(k) <then_branch = one () => (float[2,8,6,6] p) { [a] p = Conv(t, w) },
                   else_branch = two () => (float[2,8,6,6] q) { [z] q = Conv(t, w) }> }"""
    proto = parse(text, w=matrix(8, 8, 1, 1), zero=0.0)
    assert error(proto, narrowed(proto, "az", "az"), (2, 8, 6, 6)) < SIXTEEN_BITS
