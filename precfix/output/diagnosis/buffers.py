"""Explain wrong outputs that a user's own program got from a correct engine.

The usual cause is a buffer of the wrong type, because an FP16 engine still has FP32 bindings. Each
possible mistake is simulated on the FP32 model, and the one that reproduces the outputs is
reported.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from precfix.model.graph.model import Model, Sample
from precfix.model.graph.operators import MOVEMENT
from precfix.model.graph.weights import Array

_CONFUSED = {"f": ("float16", "float32", "float64"), "i": ("int32", "int64")}
_MATCH = 0.05
_LIMITS = {
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax", "Hardmax"), (0.0, 1.0)),
    **dict.fromkeys(("Tanh", "Erf", "Sin", "Cos", "Softsign", "Sign"), (-1.0, 1.0)),
    **dict.fromkeys(
        ("Relu", "Exp", "Abs", "Sqrt", "Softplus", "ArgMax", "ArgMin"), (0.0, math.inf)
    ),
    "LogSoftmax": (-math.inf, 0.0),
}


def reinterpret(values: Array, dtype: np.dtype[Any], count: int) -> Array:
    """Reinterpret the bytes as `count` values of another type. Missing bytes count as zero."""
    data = np.zeros(count * dtype.itemsize, np.uint8)
    given = np.ascontiguousarray(values).reshape(-1).view(np.uint8)[: data.size]
    data[: given.size] = given
    return data.view(dtype)


def _confusable_types(dtype: np.dtype[Any]) -> list[np.dtype[Any]]:
    return [np.dtype(name) for name in _CONFUSED.get(dtype.kind, ()) if name != dtype.name]


def as_read(observed: Array, binding: np.dtype[Any], like: Array) -> Array | None:
    """Return what the program saw, in the output's shape, or None if the size differs."""
    if observed.dtype == np.uint8 and binding != np.uint8:  # raw bytes
        fitting = [
            t
            for t in (binding, *_confusable_types(binding))
            if observed.size == like.size * t.itemsize
        ]
        observed = reinterpret(observed, fitting[0], like.size) if fitting else observed[:0]
    return observed.reshape(like.shape) if observed.size == like.size else None


def explain(
    sample: Sample,
    observed: Mapping[str, Array],
    bindings: Mapping[str, np.dtype[Any]],
    run: Callable[[Sample], Mapping[str, Any] | None],
) -> list[str]:
    """Describe the mistakes that reproduce `observed`. The list is empty if none does."""
    for mistakes, fed in _input_mistakes(sample, bindings):
        if (outputs := run(fed)) is None:
            continue
        readings = [
            _output_mistake(name, outputs[name], got, bindings[name])
            for name, got in observed.items()
        ]
        if None not in readings:
            return [*mistakes, *filter(None, readings)]
    return []


def _input_mistakes(
    sample: Sample, bindings: Mapping[str, np.dtype[Any]]
) -> Iterator[tuple[list[str], Sample]]:
    """Yield each way that the program may have filled the inputs, with messages that describe it.

    The correct sample comes first. Then each input alone, and all together, get a wrong type.
    """
    yield [], sample
    names = [name for name in sample if name in bindings]
    for group in dict.fromkeys([*((name,) for name in names), tuple(names)]):
        for dtype in dict.fromkeys(t for name in group for t in _confusable_types(bindings[name])):
            wrong = [name for name in group if dtype in _confusable_types(bindings[name])]
            with np.errstate(all="ignore"):
                fed = {
                    name: reinterpret(sample[name].astype(dtype), bindings[name], sample[name].size)
                    for name in wrong
                }
            messages = [
                f"The program writes {dtype.name} bytes into the input '{name}', whose binding is "
                f"{bindings[name].name}. Fill the buffer with {bindings[name].name}."
                for name in wrong
            ]
            yield messages, {**sample, **{k: v.reshape(sample[k].shape) for k, v in fed.items()}}


def _output_mistake(
    name: str, produced: Array, observed: Array, binding: np.dtype[Any]
) -> str | None:
    """Describe how the program misread an output.

    Return an empty string if it was read correctly, and None if no wrong type explains the values.
    """
    with np.errstate(all="ignore"):
        written = produced.astype(binding)
    seen = as_read(observed, binding, written)
    if seen is not None and _close(written, seen):
        return ""
    for dtype in _confusable_types(binding):
        if _is_misread(written, observed, dtype):
            return (
                f"The program reads the output '{name}' as {dtype.name}, but its binding is "
                f"{binding.name}. Size and read the buffer as {binding.name}."
            )
    return None


def _is_misread(written: Array, observed: Array, dtype: np.dtype[Any]) -> bool:
    """Whether `observed` is what reading the bytes of `written` as `dtype` would give."""
    if observed.dtype == np.uint8:
        if observed.size != written.size * dtype.itemsize:
            return False
        data = observed
    else:
        with np.errstate(all="ignore"):
            data = observed.astype(dtype)  # the program may have widened them to save them
        if not np.array_equal(data, observed, equal_nan=True):
            return False
    count = min(written.size, data.nbytes // written.itemsize)
    return count > 0 and _close(
        written.reshape(-1)[:count], reinterpret(data, written.dtype, count)
    )


def _close(want: Array, got: Array) -> bool:
    with np.errstate(all="ignore"):
        want, got = want.astype(np.float64).reshape(-1), got.astype(np.float64).reshape(-1)
        # Bytes of a NaN may not survive a conversion, so a few values may be lost.
        usable = np.isfinite(want) & np.isfinite(got)
        if np.mean(np.isfinite(want) == np.isfinite(got)) < 0.9:
            return False
        error = np.linalg.norm((got - want)[usable])
        return bool(error <= _MATCH * np.linalg.norm(want[usable]))


def impossible_values(model: Model, name: str, values: Array) -> str | None:
    """Return a message if the output has values that its last operator can never produce."""
    node = model.producers.get(name)
    while node and node.kind in (MOVEMENT | {"Cast"}) - {"Concat", "Where", "Trilu"}:
        node = model.producers.get(node.inputs[0])
    if node is None or not values.size:
        return None
    limits = _LIMITS.get(node.kind)
    if node.kind == "Clip":
        given = [*map(model.scalar, node.inputs[1:]), None, None]
        low = node.attribute("min", -math.inf) if given[0] is None else given[0]
        limits = low, node.attribute("max", math.inf) if given[1] is None else given[1]
    if limits is None:
        return None
    slack = 1e-2 * max([1.0, *(abs(limit) for limit in limits if math.isfinite(limit))])
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        outside = wide[(wide < limits[0] - slack) | (wide > limits[1] + slack)]
    if not outside.size:
        return None
    return (
        f"The output '{name}' contains {outside[np.argmax(np.abs(outside))]:.6g}, which its last "
        f"operator, {node.op}, cannot produce: its range is {limits[0]:g} to {limits[1]:g}. "
        "Reduced precision cannot cause that, so the buffer or its type is wrong."
    )
