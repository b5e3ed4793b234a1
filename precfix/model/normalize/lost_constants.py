"""Detect the constants that an earlier conversion to FP16 or BF16 has damaged."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from precfix.model.graph.flow import BOUNDED, flow_of
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import MOVEMENT
from precfix.model.graph.weights import REDUCED, Weight, type_name
from precfix.targets.formats import FP16

_MAGNITUDE_BITS = 0x7FFF
_NAMES_SHOWN = 3
_PASSIVE = MOVEMENT | {"Cast"}
_CHOOSING = ("LogSoftmax", "TopK", "ReduceMax", "ReduceMin", "MaxPool", "GlobalMaxPool")
_FACTORS = frozenset({"Mul", "Div", "MatMul", "Gemm", "Conv", "ConvTranspose"})
_SINGULAR_AT_ZERO = frozenset({"Sqrt", "Reciprocal", "Log"})
_FINDINGS = {
    "infinite": "contain Inf or NaN",
    "clamped": "reach 65504, so they may have been clamped",
    "zero": "are zero, where a factor or an epsilon is expected",
    "subnormal": "are entirely below FP16's normal range",
}


def warnings_for(model: Model) -> Iterator[str]:
    """Yield warnings about FP16 and BF16 constants, and name those whose values were lost."""
    reduced = {name: weight for name, weight in model.weights.items() if weight.dtype in REDUCED}
    if not reduced:
        return
    types = " and ".join(sorted({type_name(weight.dtype) for weight in reduced.values()}))
    yield (
        f"The model already contains {types} constants. The FP32 reference uses them as they are, "
        "so their rounding error is not measured. Repair the FP32 original if you have it."
    )
    found = {name: _loss(model, name, weight) for name, weight in reduced.items()}
    for loss, finding in _FINDINGS.items():
        if names := [name for name in found if found[name] == loss]:
            shown = ", ".join(f"'{name}'" for name in names[:_NAMES_SHOWN])
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            yield f"These constants {finding}: {shown}{more}. Their FP32 values are lost."


def with_finite_masks(model: Model) -> Model:
    """Replace each mask factor that has overflowed to infinity with FP16's largest finite value.

    `(1 - keep) * -Inf` is NaN wherever `keep` is 1, so the original factor must have been finite.
    """
    weights = dict(model.weights)
    for name, weight in model.weights.items():
        if weight.dtype in REDUCED and weight.size == 1 and np.isinf(weight.array()).all():
            multiplied = any(node.kind == "Mul" for node, _ in _readers(model, name))
            if multiplied and _is_mask(model, name):
                values = np.sign(weight.array().astype(np.float32)) * FP16.largest
                weights[name] = Weight.of(np.asarray(values, weight.array().dtype))
    return replace(model, weights=weights)


def _loss(model: Model, name: str, weight: Weight) -> str | None:
    """Return the key in `_FINDINGS` that describes the damage to a constant, if there is any."""
    if not weight.size:
        return None
    values = weight.array()
    top = (values.reshape(-1).view(np.uint16) & _MAGNITUDE_BITS).max()
    peak, readers = float(np.array(top).view(values.dtype)), list(_readers(model, name))
    if not peak:
        return "zero" if any(_needs_a_value(model, *reader) for reader in readers) else None
    if not np.isfinite(peak):
        return None if all(node.kind in BOUNDED for node, _ in readers) else "infinite"
    if values.dtype != np.float16:
        return None
    if peak == FP16.largest:
        return None if _is_mask(model, name) else "clamped"
    factor = any(node.kind in _FACTORS and index < 2 for node, index in readers)
    return "subnormal" if factor and peak < FP16.smallest_normal else None


def _is_mask(model: Model, name: str) -> bool:
    """Whether the constant only masks values out of a Softmax, TopK, maximum or the like."""

    def hides(node: Node, index: int) -> bool:
        flow = flow_of(model, node, index, negative=True)
        makers = {model.producers[tensor].kind for tensor in flow.carriers} if flow else set()
        return flow is not None and (not flow.ends or not makers.isdisjoint(_CHOOSING))

    return all(node.kind in BOUNDED or hides(node, index) for node, index in model.uses(name))


def _needs_a_value(model: Model, node: Node, index: int) -> bool:
    if node.kind in _FACTORS:
        return index < 2
    return (node.kind in ("Add", "Max") or (node.kind, index) == ("Clip", 1)) and any(
        user.kind in _SINGULAR_AT_ZERO or (user.kind, slot) == ("Div", 1)
        for user, slot in _readers(model, node.outputs[0])
    )


def _readers(model: Model, tensor: str) -> Iterator[tuple[Node, int]]:
    """Yield the nodes that compute with a tensor, looking through Casts and data movement."""
    seen, pending = {tensor}, [tensor]
    while pending:
        for node, index in model.uses(pending.pop()):
            if node.kind not in _PASSIVE or index:
                yield node, index
            elif node.outputs[0] not in seen:
                seen.add(node.outputs[0])
                pending.append(node.outputs[0])
