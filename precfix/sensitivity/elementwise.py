"""The derivatives of operators that work on each element by itself."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from precfix.model.graph.weights import Array
from precfix.sensitivity.call import Call, Rule, unbroadcast


def _sigmoid(x: Array) -> Any:
    return 0.5 + 0.5 * np.tanh(x / 2)


def _inside(values: Array, low: Any, high: Any) -> Any:
    return (values > low) & (values < high)


def _gelu(c: Call) -> Any:
    """Both forms are x Φ(x) to within 0.1%."""
    passed = np.divide(c.y, c.x, out=np.full_like(c.y, 0.5), where=c.x != 0)
    return passed + c.x * np.exp(-c.x * c.x / 2) / math.sqrt(2 * math.pi)


def _mish(c: Call) -> Any:
    gate = np.tanh(np.logaddexp(0, c.x))
    return gate + c.x * (1 - gate * gate) * _sigmoid(c.x)


def _selu(c: Call) -> Any:
    alpha, gamma = c.node.attribute("alpha", 1.6732632), c.node.attribute("gamma", 1.050701)
    return np.where(c.x > 0, gamma, c.y + alpha * gamma)


def _prelu(c: Call, slot: int) -> Any:
    return np.minimum(c.x, 0) if slot else np.where(c.x > 0, 1, c.input(1))


def _power(c: Call, slot: int) -> Any:
    exponent = np.asarray(c.input(1), c.x.dtype)
    if slot:
        return c.y * np.log(np.abs(c.x))
    if exponent.size == 1 and exponent.item() in (2, 3):  # NumPy's general power is slow
        return 2 * c.x if exponent.item() == 2 else 3 * c.x * c.x
    return exponent * c.x ** (exponent - 1)


def _picked(c: Call, slot: int) -> Any:
    return c.y == c.input(slot)


def _clip(c: Call, slot: int) -> Any:
    return (c.y == c.input(slot)) & (c.y != c.x) if slot else c.y == c.x


_UNARY: dict[str, Callable[[Call], Any]] = {
    "Abs": lambda c: np.sign(c.x),
    "Atan": lambda c: 1 / (1 + c.x * c.x),
    "Cos": lambda c: -np.sin(c.x),
    "Elu": lambda c: np.where(c.x > 0, 1, c.y + c.node.attribute("alpha", 1.0)),
    "Erf": lambda c: np.exp(-c.x * c.x) * (2 / math.sqrt(math.pi)),
    "Exp": lambda c: c.y,
    "Gelu": _gelu,
    "HardSigmoid": lambda c: _inside(c.y, 0, 1) * np.float32(c.node.attribute("alpha", 0.2)),
    "HardSwish": lambda c: _inside(c.x, -3, 3) * (c.x / 3 + 0.5) + (c.x >= 3),
    "LeakyRelu": lambda c: np.where(c.x > 0, 1, np.float32(c.node.attribute("alpha", 0.01))),
    "Log": lambda c: 1 / c.x,
    "Mish": _mish,
    "Neg": lambda c: -1,
    "Reciprocal": lambda c: -c.y * c.y,
    "Relu": lambda c: c.x > 0,
    "Selu": _selu,
    "Sigmoid": lambda c: c.y * (1 - c.y),
    "Sin": lambda c: np.cos(c.x),
    "Softplus": lambda c: _sigmoid(c.x),
    "Softsign": lambda c: np.square(1 - np.abs(c.y)),
    "Sqrt": lambda c: np.divide(0.5, c.y, out=np.zeros_like(c.y), where=c.y != 0),
    "Tanh": lambda c: 1 - c.y * c.y,
}
_BY_SLOT: dict[str, Callable[[Call, int], Any]] = {
    "Clip": _clip,
    "Div": lambda c, slot: -c.y / c.input(1) if slot else 1 / c.input(1),
    "Max": _picked,
    "Mean": lambda c, slot: 1 / len(c.node.inputs),
    "Min": _picked,
    "Mul": lambda c, slot: c.input(1 - slot),
    "Pow": _power,
    "PRelu": _prelu,
    "Sub": lambda c, slot: -1 if slot else 1,
    "Where": lambda c, slot: c.x if slot == 1 else ~c.x,
}


def _times_derivative(c: Call, slot: int, g: Array) -> Array:
    kind = c.node.kind
    derivative = _UNARY[kind](c) if kind in _UNARY else _BY_SLOT[kind](c, slot)
    return unbroadcast(np.asarray(g * derivative), np.shape(c.input(slot)))


def _passed_on(c: Call, slot: int, g: Array) -> Array:
    return unbroadcast(g, np.shape(c.input(slot)))


RULES: dict[str, Rule] = {
    **dict.fromkeys([*_UNARY, *_BY_SLOT], _times_derivative),
    **dict.fromkeys(("Add", "Sum", "Cast", "Identity", "Expand"), _passed_on),
}
