"""Small models, each of which tests one behaviour of FP16 or of DLA."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import onnx.parser
from onnx import numpy_helper

from precfix.model.graph.weights import Array
from precfix.model.normalize.load import read_model
from precfix.model.runtime.session import CpuSession
from precfix.targets.formats import FP16

RIGHT, ROUNDED, WRONG = "right", "less exact", "wrong"
INFINITE, SATURATED, ZEROS, UNSTABLE = "Inf or NaN", "saturates", "zeros", "differs between runs"


@dataclass(frozen=True)
class Probe:
    """A small model that tests one behaviour of a device.

    `text` is a graph from x to y, and `answer` is its result in exact arithmetic. `assumed` lists
    the outcomes that precfix relies on. If it is empty, any outcome is acceptable.
    """

    question: str
    text: str
    x: Array
    answer: Array
    weights: Mapping[str, Array] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()
    fp32: tuple[str, ...] = ()
    tolerance: float = 5e-3
    opset: int = 13
    legalized: bool = False  # whether the graph is legalized for DLA before it is built

    def model(self) -> onnx.ModelProto:
        x, y = (",".join(map(str, values.shape)) for values in (self.x, self.answer))
        header = f'<ir_version: 8, opset_import: ["": {self.opset}]>'
        model = onnx.parser.parse_model(
            f"{header} probe (float[{x}] x) => (float[{y}] y) {{ {self.text} }}"
        )
        for name, values in self.weights.items():
            typed = values if values.dtype.kind == "i" else values.astype(np.float32)
            model.graph.initializer.append(numpy_helper.from_array(typed, name))
        return model

    def outcome_of(self, runs: list[Array]) -> tuple[str, float]:
        """Classify the outputs of several runs. Return the outcome and the relative L2 error."""
        found = runs[0].astype(np.float64)
        if not np.isfinite(found).all():
            return INFINITE, float("inf")
        error = float(np.linalg.norm(found - self.answer) / np.linalg.norm(self.answer))
        if not all(np.array_equal(runs[0], other) for other in runs):
            return UNSTABLE, error
        if error <= self.tolerance:
            return RIGHT, error
        if np.abs(found).max() == FP16.largest:
            return SATURATED, error
        return (ROUNDED if error < 0.05 else WRONG if found.any() else ZEROS), error


def _convolution(
    question: str, x: Array, w: Array, *assumed: str, tolerance: float = 5e-3, wide: bool = False
) -> Probe:
    """Create a probe with a 1x1 Conv, which DLA also supports. `x` is repeated over 8x8 pixels."""
    image = np.tile(x[None, :, None, None], (1, 1, 8, 8))
    answer = np.einsum("nchw,oc->nohw", image, w)
    text, weights = "[conv] y = Conv(x, w)", {"w": w[:, :, None, None]}
    return Probe(question, text, image, answer, weights, assumed, ("conv",) * wide, tolerance)


def _shared(overflow: tuple[str, ...], sums: tuple[str, ...]) -> Iterator[Probe]:
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=64), rng.normal(size=(64, 64))
    yield _convolution("A convolution in range", x, w, RIGHT)
    yield _convolution("A result of 90,000", np.full(16, 300.0), 300 * np.eye(16), *overflow)
    tiny = np.eye(16) * 3 * 2.0**-20
    yield _convolution("Subnormal weights", np.full(16, 1024.0), tiny, RIGHT)
    terms = np.tile(rng.integers(100, 128, 256), 2) + 128.0 * (np.arange(512) == 0)
    signs = np.ones((64, 1)) * np.repeat([16.0, -16.0], 256)
    yield _convolution("Conv whose partial sums leave the range", terms, signs, *sums)


def gpu_probes(has_layer_norm: bool) -> Iterator[Probe]:
    # A kernel that is fused with the cast to the FP32 output may never round to FP16.
    yield from _shared(overflow=(INFINITE, RIGHT), sums=())
    rng = np.random.default_rng(1)
    x, w = rng.normal(size=64), rng.normal(size=(64, 64))
    yield _convolution("An FP32 engine with TF32 off", x, w, tolerance=1e-5, wide=True)
    large = rng.uniform(300, 400, (4, 4096))
    text = "[square] q = Mul(x, x)  [root] r = Sqrt(q)  y = Relu(r)"
    yield Probe("FP32 layers among FP16 ones", text, large, large, {}, (RIGHT,), ("square", "root"))
    terms = np.tile(rng.integers(1, 3, (1, 32)) * 256, 2) + 32 * np.eye(1, 64)
    signs = np.repeat([256.0, -256.0], 32)[:, None] * np.ones(64)
    question = "MatMul whose partial sums leave the range"
    yield Probe(question, "y = MatMul(x, w)", terms, terms @ signs, {"w": signs})
    mean, norm = large.mean(1, keepdims=True), np.linalg.norm(large, axis=1, keepdims=True)
    yield Probe("ReduceMean whose sum leaves the range", "y = ReduceMean<axes=[1]>(x)", large, mean)
    yield Probe("ReduceL2 whose squares leave the range", "y = ReduceL2<axes=[1]>(x)", large, norm)
    flat = np.zeros((2, 131072))
    yield Probe("Softmax 131,072 wide", "y = Softmax(x)", flat, flat + 2.0**-17)
    if has_layer_norm:
        wide = rng.normal(size=(4, 256)) * 1000
        yield Probe(
            "LayerNormalization whose squares leave the range",
            "y = LayerNormalization(x, gain, bias)",
            wide,
            (wide - wide.mean(1, keepdims=True)) / wide.std(1, keepdims=True),
            {"gain": np.ones(256), "bias": np.zeros(256)},
            assumed=(RIGHT,),
            opset=17,
        )


def dla_probes() -> Iterator[Probe]:
    yield from _shared(overflow=(SATURATED,), sums=(RIGHT,))
    x = np.linspace(-8, 8, 1024).reshape(1, 16, 8, 8)
    answer = 1 / (1 + np.exp(-x))
    yield Probe("Sigmoid from a table", "y = Sigmoid(x)", x, answer, {}, (RIGHT,), tolerance=1e-2)
    for question, (body, weights) in _ON_DLA.items():
        yield _between_convs(question, body, weights)


# Patterns that plans expect to stay on DLA. Each computes b from a, which is [1, 16, 18, 18].
_ON_DLA: Mapping[str, tuple[str, Mapping[str, Array]]] = {
    "A scale's Mul": ("b = Mul(a, c)", {"c": np.array(0.125)}),
    "HardSwish": ("b = HardSwish(a)", {}),
    "Div by a constant": ("b = Div(a, c)", {"c": np.array(6.0)}),
    "Clip around 0": ("b = Clip(a, low, high)", {"low": np.array(-2.0), "high": np.array(0.5)}),
    "A pooled gate": ("m = GlobalAveragePool(a)  g = HardSigmoid(m)  b = Mul(a, g)", {}),
    "A mean over an odd size": (
        "p = MaxPool<kernel_shape=[2,2]>(a)  b = ReduceMean<axes=[2,3]>(p)",
        {},
    ),
    "A large MaxPool": ("b = MaxPool<kernel_shape=[9,9], pads=[4,4,4,4]>(a)", {}),
    "Flatten and Gemm": (
        "m = GlobalMaxPool(a)  f = Flatten(m)  g = Gemm(f, c)  b = Reshape(g, shape)",
        {"c": np.eye(16)[::-1], "shape": np.array([1, 16, 1, 1])},
    ),
    "Pad": (
        "p = Pad(a, pads)  b = MaxPool<kernel_shape=[2,2]>(p)",
        {"pads": np.array([0, 0, 0, 0, 0, 0, 1, 1])},
    ),
    "A channel shuffle": (
        "r = Reshape(a, apart)  t = Transpose<perm=[0,2,1,3,4]>(r)  s = Reshape(t, joined)  "
        "b = Relu(s)",
        {"apart": np.array([1, 2, 8, 18, 18]), "joined": np.array([1, 16, 18, 18])},
    ),
    "Space to depth and back": (
        "s = SpaceToDepth<blocksize=2>(a)  r = Relu(s)  b = DepthToSpace<blocksize=2>(r)",
        {},
    ),
}


def _between_convs(question: str, body: str, weights: Mapping[str, Array]) -> Probe:
    rng = np.random.default_rng(2)
    x, mixing = rng.normal(1, 2, (1, 16, 18, 18)), rng.normal(size=(16, 16, 1, 1)) / 4
    text, weights = f"a = Conv(x, w)  {body}  y = Conv(b, w)", {"w": mixing, **weights}
    probe = Probe(
        f"{question} between two Convs", text, x, x, weights, (RIGHT,), (), 1e-2, 14, True
    )
    model = read_model(probe.model()).model
    return replace(probe, answer=CpuSession(model).run({"x": x.astype(np.float32)})["y"])
