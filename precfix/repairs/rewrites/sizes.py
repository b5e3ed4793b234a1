"""Work out a Reshape's target shape, even where it is assembled from other tensors' shapes."""

from dataclasses import dataclass, replace

import onnx

from precfix.model.graph.model import Model, Node, Value
from precfix.model.onnx_io.export import skeleton, value_info
from precfix.model.onnx_io.parse import read_value

# These keep the elements of a shape, and their order.
_KEEPING = frozenset({"Unsqueeze", "Squeeze", "Reshape", "Cast", "Identity"})


@dataclass(frozen=True)
class SizeOf:
    """The length of one axis of a tensor, which is known only at run time."""

    tensor: str
    axis: int
    name: str | None


Size = int | SizeOf


def with_ranks(model: Model) -> Model:
    """Infer the ranks that ONNX has lost.

    In old opsets, ONNX loses the rank at a Reshape whose sizes it does not know.
    """
    hints = []
    for node in model.graph.nodes:
        if node.kind == "Reshape" and model.value(result := node.outputs[0]).shape is None:
            for rank in model.value(node.inputs[-1]).static_shape or ():
                hints.append(value_info(result, Value(model.dtype(result), (None,) * rank)))
    if not hints:
        return model
    proto = skeleton(model)
    proto.graph.value_info.extend(hints)
    ranked = {
        info.name: read_value(info.type)
        for info in onnx.shape_inference.infer_shapes(proto).graph.value_info
        if model.dtype(info.name) and model.value(info.name).shape is None
    }
    return replace(model, values={**model.values, **ranked})


def sizes_of(model: Model, tensor: str) -> list[Size] | None:
    """Return an integer tensor's elements, or None unless all are constants or axis lengths."""
    if weight := model.weights.get(tensor):
        return [int(size) for size in weight.array().reshape(-1)]
    if (node := model.producers.get(tensor)) is None:
        return None
    if node.kind == "Shape":
        return _shape(model, node)
    if node.kind in _KEEPING:
        return sizes_of(model, node.inputs[0])
    if node.kind not in ("Concat", "Gather", "Slice"):
        return None
    given = [sizes_of(model, name) for name in node.inputs]
    parts = [part for part in given if part is not None]
    if len(parts) < len(given):
        return None
    if node.kind == "Concat":
        return [size for part in parts for size in part]
    return _selected(node, parts[0], [size for part in parts[1:] for size in part])


def _shape(model: Model, node: Node) -> list[Size] | None:
    if (shape := model.value(node.inputs[0]).shape) is None:
        return None
    sizes = [s if isinstance(s, int) else SizeOf(node.inputs[0], i, s) for i, s in enumerate(shape)]
    return [*sizes[node.attribute("start", 0) : node.attribute("end")]]


def _selected(node: Node, sizes: list[Size], settings: list[Size]) -> list[Size] | None:
    numbers = [setting for setting in settings if isinstance(setting, int)]
    if not numbers or len(numbers) < len(settings):
        return None
    if node.kind == "Gather":
        inside = all(-len(sizes) <= index < len(sizes) for index in numbers)
        return [sizes[index] for index in numbers] if inside else None
    start, end, _axis, step = [*numbers, 1, 1][:4]
    return sizes[start:end] if step == 1 else None
