"""The Q/DQ nodes that TensorRT supports, and rules that convert others to that form.

TensorRT requires positive scales, and signed integers with a zero point of 0. Only weights may have
a scale for each channel. Parsers before 8.6 need an explicit zero point, and all of them default to
axis 0 where ONNX defaults to axis 1.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from onnx import TensorProto

from precfix.model.graph.edit import Steps, require
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import Array, type_name
from precfix.model.legalize.refusals import NEVER, Refusal
from precfix.model.legalize.rounds import LegalizationRule
from precfix.model.runtime.session import CpuSession, fragment
from precfix.targets.platforms import NEWEST, OLDEST, Release

QUANTIZERS = frozenset({"QuantizeLinear", "DequantizeLinear"})
QUANTIZATION = "quantization"  # the reason of every refusal here
_TYPES: Mapping[int, Release] = {
    TensorProto.INT8: OLDEST,
    TensorProto.INT4: (10, 0),
    TensorProto.FLOAT8E4M3FN: (10, 0),
    TensorProto.FLOAT4E2M1: (10, 8),
}
_REMEDY = (
    "Let precfix quantize it again, with --target int8 and the FP32 original as --reference; "
    "or export it with symmetric int8, and one scale for each activation"
)


def quantizer_refusals(model: Model, node: Node) -> Iterator[Refusal]:
    if node.op not in QUANTIZERS:
        return

    def refusal(until: Release, what: str) -> Refusal:
        return Refusal(node, QUANTIZATION, until, what, _REMEDY)

    scale, zero = (model.weights.get(name) for name in (*node.inputs, "")[1:3])
    stored = model.dtype(node.outputs[0] if node.op == "QuantizeLinear" else node.inputs[0])
    if zero and zero.array().astype(np.float32).any():
        yield refusal(NEVER, "it supports only a zero point of 0")
    if stored and (since := _TYPES.get(stored, NEVER)) > OLDEST:
        yield refusal(since, f"it does not quantize to {type_name(stored)}")
    if scale and not (scale.array().astype(np.float32) > 0).all():
        yield refusal(NEVER, "it supports only positive scales")
    if _is_activation_by_channel(model, node):
        yield refusal(NEVER, "it supports a scale for each channel only in weights")
    if not any(node.inputs[2:]):
        yield refusal((8, 6), "it needs the zero point as an input")
    if scale and scale.size > 1 and "axis" not in node.attributes:
        yield refusal(NEWEST, "it assumes that the scales run along axis 0")
    if "output_dtype" in node.attributes and stored == TensorProto.INT8:
        yield refusal((10, 0), "it ignores output_dtype")


def _is_activation_by_channel(model: Model, node: Node) -> bool:
    scale = model.weights.get(node.inputs[1])
    if not scale or scale.size == 1 or node.attribute("block_size"):
        return False
    source = model.origin(node.inputs[0], QUANTIZERS)
    return source not in model.weights and source in model.downstream(model.graph.inputs)


def _symmetric(steps: Steps) -> list[Node]:
    """Replace a DQ, together with the Q before it, by a pair that TensorRT supports.

    uint8 with a zero point of 128 represents the same values as int8 with one of 0.
    """
    model, node = steps.model, steps.node
    require(node.op == "DequantizeLinear", "a Q is replaced together with its DQ")
    require(model.has_constant_weights(node), "its scale is computed")
    require(not _is_activation_by_channel(model, node), "its channels have different ranges")
    if node.inputs[0] in model.weights:
        return _of_weights(steps, node)
    source = model.producers.get(node.inputs[0])
    if not source or source.kind != "QuantizeLinear":
        return steps.end("DequantizeLinear", steps.x, *_settings(steps, node), axis=_axis(node))
    require(model.has_constant_weights(source), "its scale is computed")
    if source.inputs[0] in model.weights:
        return _of_weights(steps, source, node)
    settings, data = _settings(steps, source, paired=True), source.inputs[0]
    whole = steps.add("QuantizeLinear", data, *settings, axis=_axis(source))
    return steps.end(
        "DequantizeLinear", whole, *_settings(steps, node, paired=True), axis=_axis(node)
    )


def _axis(node: Node) -> int:
    return int(node.attribute("axis", 1))


def _settings(steps: Steps, node: Node, *, paired: bool = False) -> tuple[str, Array]:
    """Return the scale and the int8 zero point of a symmetric Q or DQ.

    uint8 can be changed to int8 only if the Q and its DQ are replaced together (`paired`).
    """
    model, stored = steps.model, steps.model.dtype(steps.x)
    scale = model.weights[node.inputs[1]].array()
    zero = model.weights[node.inputs[2]].array() if any(node.inputs[2:]) else np.zeros(())
    shifted = paired and stored == TensorProto.UINT8
    require(shifted or stored == TensorProto.INT8, "int8 cannot represent its values")
    require((zero == (128 if shifted else 0)).all(), "its range is not symmetric")
    require(
        (scale > 0).all() and not node.attribute("block_size"),
        "its scales are not positive, or are per block",
    )
    return node.inputs[1], np.zeros(scale.shape, np.int8)


def _of_weights(steps: Steps, *nodes: Node) -> list[Node]:
    """Dequantize a constant, and quantize it again if symmetric int8 represents it exactly.

    Otherwise it stays in floating point. A channel whose scale is 0 contains only zeros, so it can
    be given any scale.
    """
    session = CpuSession(fragment(steps.model, nodes, {}), threads=1, lean=True)
    values, scale = session.run({})[steps.node.outputs[0]], np.abs(steps.input_array(1))
    narrow = steps.model.dtype(steps.x) in (TensorProto.INT8, TensorProto.UINT8)
    if narrow and not steps.node.attribute("block_size"):
        scale, axis = np.where(scale > 0, scale, 1), _axis(steps.node) % max(1, values.ndim)
        step = scale.reshape([-1 if each == axis else 1 for each in range(values.ndim)])
        if np.array_equal(np.rint(values / step).clip(-128, 127) * step, values):
            settings = scale, np.zeros(scale.shape, np.int8)
            whole = steps.add("QuantizeLinear", values, *settings, axis=axis)
            return steps.end("DequantizeLinear", whole, *settings, axis=axis)
    return steps.end("Identity", values)


REQUANTIZATIONS: Mapping[str, LegalizationRule] = {QUANTIZATION: _symmetric}
