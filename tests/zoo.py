"""One small model for each way of breaking in FP16."""

import numpy as np

from tests.models import Example, matrix

LOWEST = float(np.finfo(np.float32).min)


def normal(*shape, scale=1.0):
    return lambda rng: {"x": rng.normal(size=shape) * scale}


def pixels(*shape):
    return lambda rng: {"x": rng.uniform(0, 255, shape)}


def _padded(rng):
    keep = np.arange(12) < rng.integers(2, 12, size=(2, 1, 1))
    return {"x": rng.normal(size=(2, 12, 16)), "keep": keep.astype(np.int64)}


def _with_zero_row(rng):
    return {"x": rng.normal(size=(6, 24)) * (np.arange(6) != rng.integers(6))[:, None]}


def _one_hot_far_out(rng):
    return {"x": (np.arange(30000) == rng.integers(9000, 30000, size=(6, 1))) * 5.0}


HEALTHY = Example(
    """(float[N,24] x) => (float[N,10] y) {
    [hidden] h = Gemm(x, w, b)  [relu] r = Relu(h)  [head] z = MatMul(r, v)
    [softmax] y = Softmax(z) }""",
    lambda rng: {"x": rng.normal(size=(rng.integers(1, 5), 24))},
    {"w": matrix(24, 48), "b": np.linspace(-1, 1, 48), "v": matrix(48, 10)},
)

CONV_OVERFLOW = Example(
    """(float[1,3,12,12] x) => (float[1,5] y) {
    [stem] a = Conv(x, w1)  [relu1] b = Relu(a)  [hot] c = Conv(b, w2, b2)  [relu2] d = Relu(c)
    [pool] p = GlobalAveragePool(d)  [flat] f = Flatten(p)  [head] y = MatMul(f, w3) }""",
    pixels(1, 3, 12, 12),
    {
        "w1": matrix(8, 3, 3, 3, gain=4),
        "w2": matrix(8, 8, 3, 3, gain=200),
        "b2": np.linspace(-2e3, 2e3, 8),
        "w3": matrix(8, 5, gain=1e-4),
    },
)

CONV_SILU = Example(
    """(float[1,3,12,12] x) => (float[1,4,6,6] y) {
    [conv1] a = Conv(x, w1)  g = Sigmoid(a)  s = Mul(a, g)
    [conv2] b = Conv(s, w2)  h = Sigmoid(b)  t = Mul(b, h)  [conv3] y = Conv(t, w3) }""",
    pixels(1, 3, 12, 12),
    {
        "w1": matrix(8, 3, 3, 3, gain=300),
        "w2": matrix(8, 8, 3, 3, gain=20),
        "w3": matrix(4, 8, 3, 3, gain=1e-5),
    },
)

LAYER_NORM = Example(
    """(float[2,10,32] x) => (float[2,10,32] y) {
    [project] h = MatMul(x, w)  mean = ReduceMean<axes=[-1]>(h)  d = Sub(h, mean)
    [square] q = Pow(d, two)  var = ReduceMean<axes=[-1]>(q)  [guard] e = Add(var, eps)
    s = Sqrt(e)  n = Div(d, s)  g = Mul(n, gain)  y = Add(g, bias) }""",
    normal(2, 10, 32),
    {
        "w": matrix(32, 32, gain=500),
        "two": 2.0,
        "eps": 1e-5,
        "gain": np.linspace(0.5, 2, 32),
        "bias": np.linspace(-1, 1, 32),
    },
)

RMS_NORM = Example(
    """(float[2,10,32] x) => (float[2,10,32] y) {
    h = MatMul(x, w)  [feed] f = MatMul(h, v)  r = Add(h, f)  q = Mul(r, r)
    var = ReduceMean<axes=[-1]>(q)  e = Add(var, eps)  s = Sqrt(e)  i = Div(one, s)
    n = Mul(r, i)  y = Mul(gain, n) }""",
    normal(2, 10, 32),
    {
        "w": matrix(32, 32, gain=40),
        "v": matrix(32, 32, gain=2000, seed=1),
        "eps": 1e-6,
        "one": 1.0,
        "gain": np.linspace(0.5, 2, 32),
    },
)

FUSED_NORM = Example(
    """(float[4,32] x) => (float[4,32] y) {
    h = MatMul(x, w)  y = LayerNormalization(h, gain, bias) }""",
    normal(4, 32),
    {"w": matrix(32, 32, gain=1e5), "gain": np.linspace(0.5, 2, 32), "bias": np.zeros(32)},
)

SUM_OF_SQUARES = Example(
    """(float[3,32] x) => (float[3,256] y) {
    h = MatMul(x, w)  q = Mul(h, h)  [total] t = ReduceSum(q, axis)  n = Sqrt(t)
    y = Div(h, n) }""",
    normal(3, 32),
    {"w": matrix(32, 256, gain=25), "axis": [1]},
)

ATTENTION = Example(
    """(float[12,32] x) => (float[12,32] y) {
    q = MatMul(x, wq)  k = MatMul(x, wk)  t = Transpose(k)  [scores] s = MatMul(q, t)
    z = Div(s, d)  p = Softmax(z)  y = MatMul(p, x) }""",
    normal(12, 32),
    {"wq": matrix(32, 32, gain=150), "wk": matrix(32, 32, gain=150, seed=1), "d": 1.2e5},
)

TWO_MASKS = Example(
    """(float[2,12,16] x, int64[2,1,12] keep) => (float[2,12,16] y) {
    k = Cast<to=1>(keep)  drop = Sub(one, k)  [padding] pad = Mul(drop, huge)
    [future] both = Add(pad, causal)  t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)
    z = Add(s, both)  p = Softmax(z)  y = MatMul(p, x) }""",
    _padded,
    {"one": 1.0, "huge": -1e9, "causal": np.triu(np.full((12, 12), LOWEST), 1)},
)

BATCH_NORM = Example(
    """(float[1,3,10,10] x) => (float[1,6,8,8] y) {
    c = Conv(x, w)  [norm] n = BatchNormalization(c, gain, bias, mean, var)  y = Tanh(n) }""",
    pixels(1, 3, 10, 10),
    {
        "w": matrix(6, 3, 3, 3, gain=12),
        "gain": np.ones(6),
        "bias": np.zeros(6),
        "mean": np.linspace(-100, 100, 6),
        "var": np.linspace(2e6, 4e6, 6),
    },
)

AREAS = Example(
    """(float[20,2] x) => (float[20,1] y) {
    p = Mul(x, side)  w, h = Split<axis=1>(p)  [area] a = Mul(w, h)  [square] b = Mul(w, w)
    t = Add(a, b)  y = Div(a, t) }""",
    lambda rng: {"x": rng.uniform(0.1, 1, (20, 2))},
    {"side": 1920.0},
)

LARGE_INPUT_AND_OUTPUT = Example(
    "(float[4,16] x) => (float[4,16] y) { h = MatMul(x, w)  y = Relu(h) }",
    normal(4, 16, scale=1e6),
    {"w": matrix(16, 16)},
)

TINY_VALUES = Example(
    """(float[4,16] x) => (float[4,16] y) {
    [shrink] h = MatMul(x, w)  r = Relu(h)  y = MatMul(r, v) }""",
    normal(4, 16),
    {"w": matrix(16, 16, gain=1e-8), "v": matrix(16, 16, gain=1e4, seed=1)},
)

EPSILON = Example(
    """(float[6,24] x) => (float[6,12] y) {
    h = MatMul(x, w)  n = ReduceL2<axes=[1]>(h)  [guard] m = Clip(n, eps)  i = Reciprocal(m)
    y = Mul(h, i) }""",
    _with_zero_row,
    {"w": matrix(24, 12), "eps": 1e-12},
)

LOG_SUM_EXP = Example(
    """(float[4,24] x) => (float[4,1] y) {
    h = MatMul(x, w)  [exp] e = Exp(h)  [sum] s = ReduceSum(e, axis)  [log] y = Log(s) }""",
    normal(4, 24),
    {"w": matrix(24, 24, gain=14), "axis": [1]},
)

INDICES = Example(
    """(float[6,30000] x) => (float[6,1] y) {
    i = ArgMax<axis=1>(x)  [to_float] f = Cast<to=1>(i)  [modulo] m = Mod<fmod=1>(f, width)
    y = Mul(m, stride) }""",
    _one_hot_far_out,
    {"width": 100.0, "stride": 4.0},
)

ANGLES = Example(
    """(float[16,8] x, int64[16,1] at) => (float[16,8] y) {
    [to_float] p = Cast<to=1>(at)  [angle] a = Mul(p, rate)  [sin] s = Sin(a)  h = MatMul(x, w)
    y = Mul(h, s) }""",
    lambda rng: {"x": rng.normal(size=(16, 8)), "at": rng.integers(0, 5000, (16, 1))},
    {"rate": 0.7 ** np.arange(8), "w": matrix(8, 8)},
)

BRANCH = Example(
    """(float[4,16] x, bool hot) => (float[4,16] y) {
    a = MatMul(x, w)
    y = If(hot) <
      then_branch = first () => (float[4,16] t) { [inner] b = MatMul(a, up)  t = MatMul(b, down) },
      else_branch = second () => (float[4,16] e) { e = MatMul(a, w) }> }""",
    lambda rng: {"x": rng.normal(size=(4, 16)) * 20, "hot": rng.random() < 0.5},
    {
        "w": matrix(16, 16),
        "up": matrix(16, 16, gain=5e3, seed=1),
        "down": matrix(16, 16, gain=1e-3),
    },
)

# These models overflow inside a kernel, although none of their tensors exceeds FP16's range.

CANCELLING_MATMUL = Example(
    "(float[1,64] x) => (float[1,64] y) { [sum] y = MatMul(x, w) }",
    lambda rng: {"x": np.tile(rng.integers(1, 3, (1, 32)) * 256, 2) + np.eye(1, 64) * 32},
    {"w": np.repeat([256.0, -256.0], 32)[:, None] * np.ones(64)},
)

CANCELLING_CONV = Example(
    "(float[1,512,8,8] x) => (float[1,64,8,8] y) { [sum] y = Conv(x, w) }",
    lambda rng: {
        "x": np.tile(rng.integers(100, 128, (1, 256, 8, 8)), (1, 2, 1, 1))
        + (np.arange(512) == 0)[:, None, None] * 128.0
    },
    {"w": np.ones((64, 1, 1, 1)) * np.repeat([16.0, -16.0], 256)[:, None, None]},
)

REDUCE_L2 = Example(
    "(float[4,64] x) => (float[4,1] y) { h = MatMul(x, w)  [norm] y = ReduceL2<axes=[1]>(h) }",
    normal(4, 64),
    {"w": matrix(64, 64, gain=200)},
)

WIDE_SOFTMAX = Example(
    "(float[2,131072] x) => (float[2,131072] y) { h = Mul(x, k)  [softmax] y = Softmax(h) }",
    normal(2, 131072),
    {"k": 0.05},
)


def _encoder_layer(n, x, skip):
    return f"""
    p{n} = Pow({x}, two)  m{n} = ReduceMean<axes=[-1]>(p{n})  e{n} = Add(m{n}, epsilon)
    r{n} = Sqrt(e{n})  n{n} = Div({x}, r{n})
    q{n} = MatMul(n{n}, wq{n})  qh{n} = Reshape(q{n}, heads)
    qt{n} = Transpose<perm=[0,2,1,3]>(qh{n})
    k{n} = MatMul(n{n}, wk{n})  kh{n} = Reshape(k{n}, heads)
    kt{n} = Transpose<perm=[0,2,3,1]>(kh{n})
    v{n} = MatMul(n{n}, wv{n})  vh{n} = Reshape(v{n}, heads)
    vt{n} = Transpose<perm=[0,2,1,3]>(vh{n})
    s{n} = MatMul(qt{n}, kt{n})  sm{n} = Add(s{n}, mask)  a{n} = Softmax(sm{n})
    c{n} = MatMul(a{n}, vt{n})  ct{n} = Transpose<perm=[0,2,1,3]>(c{n})
    cf{n} = Reshape(ct{n}, flat)
    o{n} = MatMul(cf{n}, wo{n})  h{n} = Add({x}, o{n})
    pp{n} = Pow(h{n}, two)  mm{n} = ReduceMean<axes=[-1]>(pp{n})  ee{n} = Add(mm{n}, epsilon)
    rr{n} = Sqrt(ee{n})  nn{n} = Div(h{n}, rr{n})
    u{n} = MatMul(nn{n}, wu{n})  g{n} = Relu(u{n})  d{n} = MatMul(g{n}, wd{n})
    {skip}"""


# A transformer whose skip connection is scaled before it is added to the output of a MatMul.
SCALED_SKIP = Example(
    f"""(int64[8,32] x) => (float[8,32,128] y) {{
    words = Gather(table, x)  used = Greater(x, zero)  wide = Unsqueeze(used, axes)
    mask = Where(wide, nothing, masked)
    {_encoder_layer(1, "words", "skip = Mul(h1, quarter)  [sum] z = Add(skip, d1)")}
    {_encoder_layer(2, "z", "y = Add(h2, d2)")} }}""",
    lambda rng: {"x": rng.integers(0, 50, (8, 32))},
    {
        "table": matrix(50, 128, gain=7),
        **{"two": 2.0, "epsilon": 1e-3, "quarter": 0.25, "nothing": 0.0, "masked": -1e4},
        **{"zero": 0, "axes": [1, 2], "heads": [8, 32, 2, 64], "flat": [8, 32, 128]},
        **{
            f"w{role}{n}": matrix(128, 128, gain=0.3, seed=2 * seed + n)
            for seed, role in enumerate("qkvoud")
            for n in (1, 2)
        },
    },
)
