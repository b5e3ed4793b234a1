"""The gradients of operators that only move values."""

from collections.abc import Sequence

import numpy as np

from precfix.model.graph.operators import MOVEMENT
from precfix.model.graph.weights import Array
from precfix.sensitivity.call import Call, NoGradient, Rule

# These copy values too, unless they have a `reduction`.
COPYING = MOVEMENT | {"Pad", "ScatterND", "ScatterElements"}
# The bits of FP32's smallest normal number. Tags start here, far below any constant of a model.
_FIRST_TAG = 2**23


def by_tags(c: Call, slot: int, gradients: Sequence[Array | None]) -> Array:
    """Compute a gradient by running the node on an input whose values encode their positions."""
    name, x = c.node.inputs[slot], np.asarray(c.input(slot))
    if c.node.attribute("reduction", b"none") != b"none" or x.dtype != np.float32:
        raise NoGradient
    tags = np.arange(_FIRST_TAG, _FIRST_TAG + x.size, dtype=np.int32).view(np.float32)
    tagged = {**c.tensors, name: tags.reshape(x.shape)}
    moved, total = c.tape.run((c.node.name, "alone"), [c.node], tagged), np.zeros(x.size)
    for result, gradient in zip(c.node.outputs, gradients, strict=True):
        if gradient is not None:
            places = moved[result].view(np.int32).ravel() - _FIRST_TAG
            ours = (places >= 0) & (places < x.size)
            total += np.bincount(places[ours], gradient.ravel()[ours], x.size)
    return (total / c.node.inputs.count(name)).astype(np.float32).reshape(x.shape)


def _reshaped(c: Call, slot: int, g: Array) -> Array:
    return g.reshape(c.x.shape)


def _transposed(c: Call, slot: int, g: Array) -> Array:
    order = c.node.attribute("perm", range(g.ndim)[::-1])
    return np.ascontiguousarray(g.transpose(np.argsort(order))).reshape(c.x.shape)


def _part(c: Call, slot: int, g: Array) -> Array:
    axis = c.node.attribute("axis")
    ends = np.cumsum([c.input(index).shape[axis] for index in range(len(c.node.inputs))])
    return np.split(g, ends[:-1], axis)[slot]


# Faster rules for the most common of these operators.
RULES: dict[str, Rule] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshaped),
    "Concat": _part,
    "Transpose": _transposed,
}
