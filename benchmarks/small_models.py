"""Seeded small models for the coverage benchmark, each kind with its own way of going wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser

Random = np.random.Generator
Sample = dict[str, np.ndarray]


@dataclass(frozen=True)
class SmallModel:
    """`text` is ONNX text from the signature on, with one input `x`, which `draw` gives."""

    text: str
    weights: dict[str, Any]
    draw: Callable[[Random], np.ndarray]

    def proto(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {self.text}')
        for name, values in self.weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
        return model

    def samples(self, rng: Random, count: int) -> list[Sample]:
        return [{"x": np.float32(self.draw(rng))} for _ in range(count)]


def _dense(rng: Random, rows: int, columns: int, gain: float = 1.0) -> np.ndarray:
    return rng.normal(size=(rows, columns)) * gain / rows**0.5


def _kernel(rng: Random, outputs: int, inputs: int, gain: float) -> np.ndarray:
    return _dense(rng, inputs * 9, outputs, gain).T.reshape(outputs, inputs, 3, 3)


def _picture(rng: Random) -> np.ndarray:
    """Blocks under noise, whose brightness and contrast vary from one image to the next."""
    blocks = rng.normal(size=(1, 3, 4, 4)).repeat(4, 2).repeat(4, 3)
    contrast = np.exp(rng.normal(-2, 0.4))
    return np.clip(
        rng.uniform(0.2, 0.8) + contrast * (blocks + rng.normal(size=blocks.shape) / 3), 0, 1
    )


def _mlp(rng: Random, width: int, gain: float) -> tuple[str, dict[str, Any]]:
    """From x of 32 features to `h` of that width."""
    text = "a = MatMul(x, w1) b = Relu(a) c = MatMul(b, w2) d = Relu(c) h = MatMul(d, w3)"
    sizes = {"w1": (32, 64, 1.4), "w2": (64, 48, 1.4), "w3": (48, width, gain)}
    return text, {name: _dense(rng, *size) for name, size in sizes.items()}


def chain(rng: Random) -> SmallModel:
    """Twelve layers, each of which enlarges the rounding of those before it."""
    body = " ".join(
        f"m{i} = MatMul({f't{i}' if i else 'x'}, w{i}) t{i + 1} = Tanh(m{i})" for i in range(12)
    )
    weights = {f"w{i}": _dense(rng, 16, 16, 2.5) for i in range(12)}
    text = f"(float[8,16] x) => (float[8,16] t12) {{ {body} }}"
    return SmallModel(text, weights, lambda r: r.normal(size=(8, 16)))


def cnn(rng: Random) -> SmallModel:
    """A classifier with HardSwish whose activations leave FP16's range."""
    text = """(float[1,3,16,16] x) => (float[1,20] y) {
        a = Conv(x, w1, b1) b = HardSwish(a) c = Conv(b, w2) d = HardSwish(c) e = Conv(d, w3)
        f = Relu(e) p = GlobalAveragePool(f) q = Flatten(p) y = MatMul(q, w4) }"""
    first = _kernel(rng, 12, 3, 8)
    weights = {"w1": first, "b1": -first.sum((1, 2, 3)) / 2, "w2": _kernel(rng, 16, 12, 6e4)}
    weights |= {"w3": _kernel(rng, 24, 16, 1), "w4": _dense(rng, 24, 20, 1e-4)}
    return SmallModel(text, weights, _picture)


def attention(rng: Random) -> SmallModel:
    """Two blocks with sharp attention and a norm."""
    body, weights = [], {"gain": np.ones(24)}
    for i, source in enumerate(("x", "n0")):
        body.append(
            f"""q{i} = MatMul({source}, wq{i}) t{i} = Transpose({source}) s{i} = MatMul(q{i}, t{i})
            p{i} = Softmax(s{i}) o{i} = MatMul(p{i}, {source}) v{i} = MatMul(o{i}, wv{i})
            r{i} = Add({source}, v{i}) n{i} = LayerNormalization(r{i}, gain)"""
        )
        weights |= {f"wq{i}": _dense(rng, 24, 24, 1.5), f"wv{i}": _dense(rng, 24, 24, 2)}
    text = f"(float[12,24] x) => (float[12,24] n1) {{ {' '.join(body)} }}"
    return SmallModel(text, weights, lambda r: r.normal(size=(12, 24)))


def probabilities(rng: Random) -> SmallModel:
    """One confident Softmax, whose error is large only where two classes nearly tie."""
    body, weights = _mlp(rng, 30, 6)
    text = f"(float[2,32] x) => (float[2,30] y) {{ {body} y = Softmax(h) }}"
    return SmallModel(text, weights, lambda r: r.normal(size=(2, 32)))


def score(rng: Random) -> SmallModel:
    """A single number, so that nothing averages out within a sample."""
    body, weights = _mlp(rng, 1, 3)
    text = f"(float[1,32] x) => (float[1,1] y) {{ {body} y = Sigmoid(h) }}"
    return SmallModel(text, weights, lambda r: r.normal(size=(1, 32)))


def variance(rng: Random) -> SmallModel:
    """A variance in one pass, which cancels more the larger an input's offset is."""
    text = """(float[4,64] x) => (float[4,16] y) {
        m = ReduceMean<axes=[1]>(x) p = Mul(x, x) q = ReduceMean<axes=[1]>(p) mm = Mul(m, m)
        v = Sub(q, mm) e = Add(v, eps) s = Sqrt(e) d = Sub(x, m) n = Div(d, s)
        h = MatMul(n, w1) r = Relu(h) y = MatMul(r, w2) }"""
    weights = {"eps": 1e-5, "w1": _dense(rng, 64, 32), "w2": _dense(rng, 32, 16)}
    return SmallModel(text, weights, lambda r: r.normal(size=(4, 64)) + r.uniform(2, 9, (4, 1)))


def lookup(rng: Random) -> SmallModel:
    """A computed index, which rounding moves on only a few inputs in a hundred."""
    body, weights = _mlp(rng, 16, 1)
    text = f"""(float[2,32] x) => (float[2,16] y) {{ {body} m = ReduceMean<axes=[1], keepdims=0>(x)
        t = Sigmoid(m) s = Mul(t, rows) f = Floor(s) i = Cast<to=7>(f) g = Gather(table, i)
        y = Add(h, g) }}"""
    weights |= {"rows": 63.0, "table": rng.normal(size=(64, 16))}
    return SmallModel(text, weights, lambda r: r.normal(size=(2, 32)))


def _tokens(rng: Random) -> np.ndarray:
    contrast = np.minimum(1, rng.uniform(0, 400, (2048, 1)))
    return 1 + contrast * rng.normal(size=(2048, 8)) / 2


def tokens(rng: Random) -> SmallModel:
    """A norm over many rows, where a few nearly constant outlier rows amplify rounding."""
    text = """(float[2048,8] x) => (float[2048,8] y) {
        n = LayerNormalization<epsilon=1e-12>(x, gain) h = MatMul(n, w1) r = Relu(h)
        y = MatMul(r, w2) }"""
    weights = {"gain": np.ones(8), "w1": _dense(rng, 8, 16), "w2": _dense(rng, 16, 8)}
    return SmallModel(text, weights, _tokens)


_MAKERS = chain, cnn, attention, probabilities, score, variance, lookup, tokens
KINDS = {make.__name__: make for make in _MAKERS}
