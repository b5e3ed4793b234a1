"""Each operator's kind of layer, and what it computes from its attributes and its inputs."""

import ctypes
import math

import numpy as np


def _conv(a, x, w, bias=None):
    assert set(a.get("dilations", [1])) == {1}
    if a.get("group", 1) > 1:
        assert w.shape[:2] == (a["group"], 1), "the stand-in's only grouped Conv is depthwise"
        w = w * np.eye(len(w), dtype=w.dtype)[:, :, None, None]
    top, left, bottom, right = a.get("pads", [0] * 4)
    x = np.pad(x, [(0, 0), (0, 0), (top, bottom), (left, right)], "constant")
    rows, columns = (x.shape[axis] - w.shape[axis] + 1 for axis in (2, 3))
    y = sum(
        np.einsum("nchw,oc->nohw", x[:, :, i : i + rows, j : j + columns], w[:, :, i, j])
        for i, j in np.ndindex(*w.shape[2:])
    )
    down, across = a.get("strides", [1, 1])
    return y[:, :, ::down, ::across] + (0 if bias is None else bias[:, None, None])


def _steps(a, x, scale):
    return scale.reshape([-1 if axis == a.get("axis", 1) else 1 for axis in range(x.ndim)])


def _quantize(a, x, scale, zero):
    """Quantize, but keep the integer results in a float array."""
    return np.clip(np.rint(x / _steps(a, x, scale)), -128, 127)


def _softmax(a, x):
    powers = np.exp(x - x.max(a.get("axis", -1), keepdims=True))
    return powers / powers.sum(a.get("axis", -1), keepdims=True)


def _layer_norm(a, x, gain, bias=0):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt(x.var(-1, keepdims=True) + a.get("epsilon", 1e-5)) * gain + bias


def _reduce(function):
    def reduce(a, x, axes=None):
        axes = a.get("axes", range(x.ndim)) if axes is None else axes
        return function(x, axis=tuple(axes), keepdims=bool(a.get("keepdims", 1)))

    return "REDUCE", reduce


def _plain(kind, function):
    return kind, lambda a, *inputs: function(*inputs)


def plugin(op):
    """Find a fake plugin, which is a C function `fake_plugin_<op>(float *, long, int is_half)`."""
    return getattr(ctypes.CDLL(None), f"fake_plugin_{op}", None)


def run_plugin(op, x, is_half):
    y = np.array(x, np.float32)
    plugin(op)(ctypes.c_void_p(y.ctypes.data), ctypes.c_long(y.size), int(is_half))
    return y


OPERATORS = {
    "Add": _plain("ELEMENTWISE", np.add),
    "Sub": _plain("ELEMENTWISE", np.subtract),
    "Mul": _plain("ELEMENTWISE", np.multiply),
    "Div": _plain("ELEMENTWISE", np.divide),
    "Pow": _plain("ELEMENTWISE", np.power),
    "Greater": _plain("ELEMENTWISE", np.greater),
    "Relu": _plain("ACTIVATION", lambda x: np.maximum(x, 0)),
    "Sigmoid": _plain("ACTIVATION", lambda x: 1 / (1 + np.exp(-x))),
    "Tanh": _plain("ACTIVATION", np.tanh),
    "Clip": _plain("ACTIVATION", lambda x, low=None, high=None: np.clip(x, low, high)),
    "Softplus": _plain("ACTIVATION", lambda x: np.logaddexp(0, x)),
    "Erf": _plain("UNARY", np.vectorize(math.erf, otypes="f")),
    "Exp": _plain("UNARY", np.exp),
    "Log": _plain("UNARY", np.log),
    "Sin": _plain("UNARY", np.sin),
    "Sqrt": _plain("UNARY", np.sqrt),
    "Atan": _plain("UNARY", np.arctan),
    "Reciprocal": _plain("UNARY", np.reciprocal),
    "MatMul": _plain("MATRIX_MULTIPLY", np.matmul),
    "Where": _plain("SELECT", np.where),
    "Identity": _plain("IDENTITY", np.asarray),
    "Cast": _plain("CAST", np.asarray),
    "Shape": _plain("SHAPE", lambda x: np.array(x.shape)),
    "NonZero": _plain("NON_ZERO", lambda x: np.array(np.nonzero(x))),
    "Reshape": _plain("SHUFFLE", lambda x, shape: x.reshape(shape)),
    "Flatten": _plain("SHUFFLE", lambda x: x.reshape(len(x), -1)),
    "GlobalAveragePool": _plain("REDUCE", lambda x: x.mean((2, 3), keepdims=True)),
    "Transpose": ("SHUFFLE", lambda a, x: x.transpose(a.get("perm"))),
    "Concat": ("CONCATENATION", lambda a, *parts: np.concatenate(parts, a["axis"])),
    "Gather": ("GATHER", lambda a, x, indices: np.take(x, indices, a.get("axis", 0))),
    "Conv": ("CONVOLUTION", _conv),
    "QuantizeLinear": ("QUANTIZE", _quantize),
    "DequantizeLinear": ("DEQUANTIZE", lambda a, x, scale, zero: x * _steps(a, x, scale)),
    "Softmax": ("SOFTMAX", _softmax),
    "LayerNormalization": ("NORMALIZATION", _layer_norm),
    "ReduceSum": _reduce(np.sum),
    "ReduceMean": _reduce(np.mean),
    "ReduceMax": _reduce(np.max),
    "ReduceL2": _reduce(lambda x, **how: np.sqrt(np.sum(x * x, **how))),
    "Constant": ("CONSTANT", lambda a: a["value"]),
    "Broadcast": _plain("SHUFFLE", np.asarray),
}
