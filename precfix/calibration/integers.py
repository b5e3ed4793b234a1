"""Find the tensors that contain only integers, and bound them by shapes, constants and types."""

import math
from collections.abc import Collection

import numpy as np

from precfix.calibration.ranges import peak_of, subsample
from precfix.model.graph.flow import SELECTING
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import numpy_type

_ROUNDING = frozenset({"Floor", "Ceil", "Round"})
_SUMS = frozenset({"ReduceSum", "CumSum"})
# Every FP32 value above this is an integer, so being one says nothing about its purpose.
_LARGEST = 2.0**24


def integer_bounds(model: Model, flags: Collection[str]) -> dict[str, float]:
    """Return the largest magnitude of each integer-valued tensor, which may be infinite.

    `flags` are the inputs that contain only 0 and 1.
    """
    bounds: dict[str, float] = {}
    for name, weight in model.weights.items():
        if weight.size and numpy_type(weight.dtype).kind in "biuf":
            values = weight.array()
            whole = _is_whole(subsample(values)) and _is_whole(values)
            if whole and (peak := peak_of(values.astype(np.float64))) <= _LARGEST:
                bounds[name] = peak
    for name in model.graph.inputs:
        if (limit := _type_limit(model, name)) is not None:
            bounds[name] = 1.0 if name in flags else limit
    for node in model.nodes.values():
        for index, name in enumerate(node.results):
            derived = _derived(model, node, index, bounds) if name and not node.bodies else None
            known = [bound for bound in (derived, _type_limit(model, name)) if bound is not None]
            if known:
                bounds[name] = min(known)
    return bounds


def _is_whole(values: np.typing.NDArray[np.float64]) -> bool:
    return values.dtype.kind != "f" or bool((np.rint(values) == values).all())


def _type_limit(model: Model, tensor: str) -> float | None:
    dtype = numpy_type(model.dtype(tensor)) if model.dtype(tensor) else None
    if dtype is None or dtype.kind not in "biu":
        return None
    return 1.0 if dtype.kind == "b" else float(np.iinfo(dtype).max)


def _length(model: Model, tensor: str, axis: int | None = None) -> float:
    """Count the elements along one axis, or else in the whole tensor."""
    shape = model.value(tensor).shape
    sizes = [None] if not shape else shape if axis is None else [shape[axis]]
    return math.prod(size if isinstance(size, int) else math.inf for size in sizes)


def _derived(model: Model, node: Node, index: int, bounds: dict[str, float]) -> float | None:
    if node.kind in ("ArgMax", "ArgMin") or (node.kind == "TopK" and index == 1):
        return _length(model, node.inputs[0], node.attribute("axis", -int(node.kind == "TopK")))
    if node.kind in _ROUNDING:
        return bounds.get(node.inputs[0], math.inf)
    if node.kind == "Sign":
        return 1.0
    # Operands of another type than the result are indices, shapes or conditions.
    dtype = model.dtype(node.results[index])
    data = [name for name in node.inputs if node.kind == "Cast" or model.dtype(name) == dtype]
    if not data or not all(name in bounds for name in data) or index:
        return None
    sizes = [bounds[name] for name in data]
    if node.kind in ("Add", "Sub", "Sum"):
        return sum(sizes)
    if node.kind == "Mul":
        return math.prod(sizes) if all(sizes) else 0.0
    if node.kind in _SUMS:
        axis = model.scalar(node.inputs[1]) if len(node.inputs) > 1 else None
        return sizes[0] and sizes[0] * _length(model, data[0], None if axis is None else int(axis))
    if node.kind == "Clip" and len(sizes) == 3:
        return max(sizes[1:])
    if node.kind == "Mod":
        return sizes[1]
    return max(sizes) if node.kind in SELECTING | {"Neg", "Abs", "Split"} else None
