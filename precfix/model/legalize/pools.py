"""The pooling layers that TensorRT's parsers reject, and a rule that computes them with Slices."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np

from precfix.model.graph.edit import NotApplicable, Steps, require
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import FIRST_WITH_PAD_INPUT
from precfix.model.graph.weights import Array
from precfix.model.legalize.refusals import NEVER, Refusal
from precfix.model.legalize.rounds import LegalizationRule

_END = 2**31 - 1


def pool_refusals(_model: Model, node: Node) -> Iterator[Refusal]:
    if node.op not in ("MaxPool", "AveragePool", "LpPool"):
        return
    if any(step != 1 for step in node.attribute("dilations", ())):
        remedy = (
            "Export it without dilations, or with fixed sizes, explicit pads and opset 11 or later"
        )
        yield Refusal(node, "window", NEVER, "it does not support dilated pooling", remedy)
    if node.attribute("p", 2) not in (1, 2):
        yield Refusal(node, "window", NEVER, "it supports only p=1 and p=2", "Use one of those")
    before, after = np.reshape(node.attribute("pads", [0, 0]), (2, -1))
    if node.op == "AveragePool" and not np.isin(after - before, (0, 1)).all():
        what = "the padding at the end must equal that at the start, or exceed it by one"
        yield Refusal(node, "window", (8, 5), what, "Use a separate Pad layer")


@dataclass(frozen=True)
class _Axis:
    """A pool's geometry along one axis. `overhang` is how far ceil_mode reaches past the pads."""

    size: int | None
    window: int
    stride: int
    dilation: int
    before: int
    after: int
    overhang: int = 0

    @property
    def span(self) -> int:
        return (self.window - 1) * self.dilation + 1

    @property
    def padded(self) -> int:
        if self.size is None:
            raise NotApplicable("its size is not fixed")
        return self.before + self.size + self.after

    def counts(self, *, with_padding: bool) -> Array:
        """Return the number of values that each window averages."""
        if not self.overhang and (with_padding or not (self.before or self.after)):
            return np.array([self.window])
        starts = np.arange(0, self.padded + self.overhang - self.span + 1, self.stride)
        taps = starts[:, None] + np.arange(0, self.span, self.dilation)
        low, high = (0, self.padded) if with_padding else (self.before, self.padded - self.after)
        return np.array(((low <= taps) & (taps < high)).sum(1))


def _axes(steps: Steps) -> Iterator[_Axis]:
    node, windows = steps.node, steps.node.attribute("kernel_shape")
    require(b"SAME" not in node.attribute("auto_pad", b""), "runtimes disagree on its padding")
    count, shape = len(windows), steps.model.value(node.inputs[0]).shape
    strides, dilations = (node.attribute(name, [1] * count) for name in ("strides", "dilations"))
    pads = node.attribute("pads", [0] * 2 * count)
    for index in range(count):
        size = shape[2 + index] if shape else None
        size = size if isinstance(size, int) else None
        axis = _Axis(size, windows[index], strides[index], dilations[index], *pads[index::count])
        if node.attribute("ceil_mode") and axis.stride > 1:
            overhang = (axis.span - axis.padded) % axis.stride
            if axis.after + overhang < axis.span:  # no window may start in the padding at the end
                axis = replace(axis, overhang=overhang)
        yield axis


def _from_slices(steps: Steps) -> list[Node]:
    """Pool one axis at a time, with one strided Slice for each position in the window."""
    node, x, axes = steps.node, steps.x, list(_axes(steps))
    require(steps.model.opset >= FIRST_WITH_PAD_INPUT, "its opset is too old")
    require(
        steps.model.is_float(node.inputs[0]) and not any(node.outputs[1:]),
        "it is not a float pool with one output",
    )
    power, is_max = float(node.attribute("p", 2)), node.op == "MaxPool"
    if node.op == "LpPool":
        x = steps.add("Pow", steps.add("Abs", x), power)
    for index, axis in enumerate(axes, 2):
        pads = np.zeros((2, 2 + len(axes)), np.int64)
        pads[:, index] = axis.before, axis.after + axis.overhang
        if pads.any():
            x = steps.add("Pad", x, pads.ravel(), -np.inf if is_max else 0.0)
        taps = [
            steps.add("Slice", x, [start], [start + 1 - axis.span or _END], [index], [axis.stride])
            for start in range(0, axis.span, axis.dilation)
        ]
        x = reduce(partial(steps.add, "Max" if is_max else "Add"), taps)
        if node.op == "AveragePool":
            counts = axis.counts(with_padding=bool(node.attribute("count_include_pad")))
            x = steps.add(
                "Div", x, steps.like_input(counts.reshape(-1, *[1] * (len(axes) + 1 - index)))
            )
    return steps.end_with(steps.add("Pow", x, 1 / power) if node.op == "LpPool" else x)


POOLS: Mapping[str, LegalizationRule] = {"window": _from_slices}
