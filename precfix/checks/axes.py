"""Infer from a model's graph which axis of an output is the class axis or the time axis."""

from precfix.model.graph.model import Model

_SOFTMAX_AXIS_OPSET = 13
_CHANNELS_FIRST = {"Conv", "ConvTranspose", "BatchNormalization", "DepthToSpace"}
# These change values or sizes, but leave each axis where it is.
_KEEP_AXES = {
    *("Add", "Sub", "Mul", "Div", "Neg", "Exp", "Log", "Clip", "Relu", "Sigmoid", "Tanh"),
    *("Cast", "Identity", "Resize", "Upsample", "Slice", "Pad", "Concat", "MaxPool", "AveragePool"),
}
_MOST_CHANNELS_LAST = 4


def channel_axis(model: Model, name: str, shape: tuple[int, ...]) -> int:
    """Return the class or channel axis of an output.

    It is the axis of the Softmax, Conv or GEMM layer that computes the output. If there is no such
    layer, it is 1 for an NCHW tensor, and otherwise the last axis.
    """
    rank = len(shape)
    # `order` maps each axis of `node`'s result to an axis of the model's output.
    order, node = list(range(rank)), model.producers.get(name)
    while node is not None and rank > 1:
        if node.kind in ("Softmax", "LogSoftmax"):
            usual = -1 if model.opset >= _SOFTMAX_AXIS_OPSET else 1
            return order[int(node.attribute("axis", usual))]
        if node.kind in _CHANNELS_FIRST or node.kind in ("MatMul", "Gemm"):
            return order[1 if node.kind in _CHANNELS_FIRST else -1]
        if node.kind == "Transpose":
            moved = node.attribute("perm") or range(rank)[::-1]
            order = [order[list(moved).index(axis)] for axis in range(rank)]
        elif node.kind not in _KEEP_AXES:
            break
        same_rank = (n for n in node.inputs if len(model.value(n).shape or order) == rank)
        node = next((model.producers[n] for n in same_rank if n in model.producers), None)
    return 1 if rank >= 4 and shape[-1] > _MOST_CHANNELS_LAST else rank - 1


def has_time_first(model: Model, name: str, shape: tuple[int, ...]) -> bool:
    """Whether an output has the layout [time, batch, class] that PyTorch's CTC loss uses."""
    if len(shape) != 3 or shape[0] == 1:
        return False
    given = next(iter(model.graph.inputs), "")
    batch, declared = (model.value(given).shape or (None,))[0], model.value(name).shape or shape
    return shape[1] == 1 or (batch is not None and declared[0] != batch == declared[1])
