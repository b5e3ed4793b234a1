"""One execution of a node, as a gradient rule sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from precfix.model.graph.model import Node
from precfix.model.graph.weights import Array
from precfix.sensitivity.tape import Tape, Tensors


class NoGradient(Exception):
    """A rule does not cover this form of its operator, so the node is measured instead."""


@dataclass(frozen=True)
class Call:
    """A node with the tensors of one forward pass. `x` is its first input, `y` its first output."""

    tape: Tape
    node: Node
    tensors: Tensors

    def input(self, slot: int, default: Any = None) -> Any:
        given = self.node.inputs[slot] if slot < len(self.node.inputs) else ""
        return self.tape.value(given, self.tensors) if given else default

    @property
    def x(self) -> Array:
        return np.asarray(self.input(0))

    @property
    def y(self) -> Array:
        return np.asarray(self.tensors[self.node.outputs[0]])

    def run(self, role: str, helper: Node, *inputs: Array) -> list[Any]:
        """Run a helper node on these inputs. Its attributes must be the same on every call."""
        found = self.tape.run(
            (self.node.name, role), [helper], dict(zip(helper.inputs, inputs, strict=True))
        )
        return [found[name] for name in helper.outputs]


# A rule maps the gradient of a node's first output to the gradient of the input in one slot.
Rule = Callable[[Call, int, Array], Array]


def unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    """Add up a gradient over the axes along which its tensor was broadcast."""
    if gradient.shape == shape:
        return gradient
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(gradient.sum(axes, keepdims=True)).reshape(shape)
