"""What TensorRT's ONNX parsers reject or misread, and the release that fixes each case.

The facts are from the sources of onnx-tensorrt 8.2 to 10.1, and from its changelog after that.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto

from precfix.model.graph.model import Model, Node, schema_of
from precfix.model.graph.operators import RECURRENT
from precfix.model.graph.weights import REDUCED, type_name
from precfix.targets.formats import BF16, FP16
from precfix.targets.platforms import NEWEST, OLDEST, Release

NEVER = (99, 0)
# Parsers before 10.0 read every later opset as if it were this one.
LAST_OPSET_OF_8 = 17

# The first release with each operator that 8.2 lacks.
_ARRIVALS = {
    (8, 4): "HardSwish Shrink Xor",
    (8, 5): "GridSample MeanVarianceNormalization Mod NonZero OneHot RandomNormal RandomNormalLike "
    "RoiAlign Trilu",
    (8, 6): "IsInf LayerNormalization",
    (10, 0): "CastLike Gelu GroupNormalization Hardmax Mish",
    (10, 1): "DeformConv",
    (10, 4): "BlackmanWindow HammingWindow HannWindow STFT",
    (10, 14): "Attention",
    (10, 15): "RMSNormalization RotaryEmbedding TensorScatter",
    (11, 0): "Swish",
    NEVER: "AffineGrid Bernoulli BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor "
    "CausalConvWithState CenterCropPad Col2Im Compress ConcatFromSequence ConvInteger CumProd DFT "
    "Det DynamicQuantizeLinear Expm1 GeGLU GroupedMatMul LinearAttention Log1p LogCumSumExp "
    "MatMulInteger MaxRoiPool MaxUnpool MelWeightMatrix Multinomial NegativeLogLikelihoodLoss "
    "Optional OptionalGetElement OptionalHasElement QLinearConv QLinearMatMul SequenceAt "
    "SequenceConstruct SequenceEmpty SequenceErase SequenceInsert SequenceLength SequenceMap "
    "SoftmaxCrossEntropyLoss SplitToSequence SwiGLU TfIdfVectorizer Unique",
}
_FIRST = {op: release for release, names in _ARRIVALS.items() for op in names.split()}
_NOOP = "noop_with_empty_axes"
# Attributes of later opsets that matter only to 8-bit and 4-bit floats, or that a rule handles.
_HARMLESS = frozenset({"saturate", "round_mode", "stash_type", _NOOP})
_NO_BF16 = frozenset({"InstanceNormalization", "DeformConv", "Shrink"})
_REDUCTIONS = (b"add", b"mul", b"max", b"min")
_UNREAD_VALUES: dict[tuple[str, str], dict[Any, Release]] = {
    ("Resize", "coordinate_transformation_mode"): {
        b"half_pixel_symmetric": NEVER,
        b"tf_crop_and_resize": NEVER,
    },
    ("Resize", "mode"): {b"cubic": (8, 5)},
    ("Resize", "antialias"): {1: NEVER},
    ("Resize", "keep_aspect_ratio_policy"): {b"not_larger": NEVER, b"not_smaller": NEVER},
    **{(op, "layout"): {1: NEWEST} for op in RECURRENT},
    ("LSTM", "input_forget"): {1: NEVER},
    ("Pad", "mode"): {b"wrap": (10, 0)},
    ("ScatterND", "reduction"): dict.fromkeys((*_REDUCTIONS, b"mean"), NEVER),
    ("ScatterElements", "reduction"): {**dict.fromkeys(_REDUCTIONS, (10, 0)), b"mean": NEVER},
}


@dataclass(frozen=True)
class Refusal:
    """A node that TensorRT's parser rejects or misreads.

    `until` is the first release that reads the node correctly, and `reason` selects the rule that
    fixes it. `what` and `remedy` go into the error message.
    """

    node: Node
    reason: str
    until: Release
    what: str
    remedy: str = "Export the model with an older opset"


def has_operator(op: str, release: Release) -> bool:
    return _FIRST.get(op, OLDEST) <= release


def operator_refusals(model: Model, node: Node) -> Iterator[Refusal]:
    """Yield what some release rejects or misreads in a node's operator and attributes."""
    yield from _of_operator(model, node)
    yield from _of_form(model, node)
    yield from _of_opset(model, node)


def _of_operator(model: Model, node: Node) -> Iterator[Refusal]:
    if node.op in _FIRST:
        remedy = "Export the model without this operator, or give a plugin for it with --plugin"
        yield Refusal(node, "missing", _FIRST[node.op], "its parser lacks the operator", remedy)
    if node.op == "GroupNormalization" and model.opset >= 21:
        yield Refusal(node, "missing", (10, 9), "it applies the scale per group, not per channel")
    if node.op == "Trilu" and len(model.value(node.inputs[0]).shape or ()) > 3:
        yield Refusal(node, "missing", (8, 6), "it supports at most three axes")
    if node.op == "GridSample" and len(model.value(node.inputs[0]).shape or ()) > 4:
        yield Refusal(node, "rank", NEWEST, "it samples only in two dimensions", "Use 4-D inputs")
    if node.op == "Mod" and model.is_float(node.inputs[0]) and not node.attribute("fmod"):
        yield Refusal(node, "unparsed form", NEVER, "it supports floats only with fmod=1")
    if node.op == "Attention":
        yield from _of_attention(model, node)
    if node.op == "NonMaxSuppression":
        what, remedy = "it pads the result to a fixed size", "Run NMS in your application"
        yield Refusal(node, "padded result", (8, 5), what, remedy)
    for name in node.attributes:
        unread = _UNREAD_VALUES.get((node.op, name), {})
        if unread and (value := node.attribute(name)) in unread:
            text = value.decode() if isinstance(value, bytes) else value
            remedy = f"Export the model without {name}={text}"
            yield Refusal(
                node, "attribute", unread[value], f"it does not support {name}={text}", remedy
            )


def _of_attention(model: Model, node: Node) -> Iterator[Refusal]:
    query, _, value = (model.value(name).shape or () for name in node.inputs[:3])
    if len(query) == 3:
        yield Refusal(node, "unparsed form", NEWEST, "it supports only 4-D operands")
    heads = {size for size in (*query[3:], *value[3:]) if isinstance(size, int)}
    two_masks = node.attribute("is_causal") and any(node.inputs[3:4])
    cached = any((*node.inputs[4:], *node.outputs[1:]))
    if cached or two_masks or len(heads) > 1 or node.attribute("softcap"):
        what = "it does not support a KV cache, a softcap, two masks or unequal head sizes"
        yield Refusal(node, "unparsed form", NEVER, what)


def _of_form(model: Model, node: Node) -> Iterator[Refusal]:
    """Yield the refusals that concern only how a node is written.

    The parser reads other forms of the same operator correctly.
    """
    op, given = node.op, node.attributes
    if op == "GridSample" and node.attribute("mode") == b"linear":
        yield Refusal(node, "default attribute", NEVER, "it runs mode=linear as nearest")
    if op == "GridSample" and node.attribute("mode") == b"cubic":
        remedy = "Export the model with an opset from 16 to 19"
        yield Refusal(node, "spelling", NEVER, "it runs mode=cubic as nearest", remedy)
    if op == "ScatterND" and node.attribute("reduction") == b"none":
        yield Refusal(node, "default attribute", NEWEST, "it rejects reduction=none")
    if op == "Trilu" and "upper" not in given:
        yield Refusal(node, "implied attribute", NEWEST, "it defaults to the lower triangle")
    if op == "Reshape" and model.opset >= 14 and "allowzero" not in given:
        yield Refusal(node, "implied attribute", (8, 4), "it needs the attribute allowzero")
    if op == "Shape" and given:
        yield Refusal(node, "part of shape", (10, 0), "it ignores start and end")
    if op == "Split" and "num_outputs" in given:
        yield Refusal(node, "implied sizes", (10, 0), "it rounds the sizes of the parts down")
    if op == "Resize" and "axes" in given:
        yield Refusal(node, "some axes", NEWEST, "it ignores axes, or supports them only in part")
    if op == "Pad" and any(node.inputs[3:]):
        yield Refusal(node, "some axes", (10, 0), "it ignores or rejects axes")
    if op == "Clip" and FP16.onnx_type in map(model.dtype, node.inputs[1:]):
        remedy = "Build from the model.fp32.onnx that `precfix repair` writes"
        yield Refusal(node, "type", (8, 5), "it reads FP16 bounds as FP32", remedy)
    if op.startswith("Reduce") or op in ("Squeeze", "Unsqueeze"):
        yield from _of_axes(model, node)


def _of_axes(model: Model, node: Node) -> Iterator[Refusal]:
    axes, reduces = next(filter(None, node.inputs[1:]), None), node.op.startswith("Reduce")
    if axes and axes not in model.weights:
        until, remedy = NEVER if reduces else (10, 7), "Export the model with constant axes"
        yield Refusal(node, "computed axes", until, "it supports only constant axes", remedy)
    elif reduces and (not model.weights[axes].size if axes else node.attribute(_NOOP)):
        yield Refusal(node, "no axes", (10, 0), "it misreads an empty list of axes")
    elif reduces and axes and node.op != "ReduceSum":
        remedy = f"Export the model with opset {LAST_OPSET_OF_8}"
        yield Refusal(node, "spelling", (10, 0), "it reduces over every axis", remedy)


def _of_opset(model: Model, node: Node) -> Iterator[Refusal]:
    """Yield a refusal for each feature of the node that opset 17 cannot express."""
    if model.opset <= LAST_OPSET_OF_8 or not (schema := schema_of(node.op, model.opset)):
        return
    remedy = f"Export the model with opset {LAST_OPSET_OF_8}"
    if not (old := schema_of(node.op, LAST_OPSET_OF_8)):
        yield Refusal(node, "missing", (10, 0), "its parser lacks the operator", remedy)
        return
    for name in sorted(node.attributes.keys() - old.attributes.keys() - _HARMLESS):
        value, known = node.attribute(name), schema.attributes.get(name)
        typed = known and known.default_value.type
        default = onnx.helper.get_attribute_value(known.default_value) if known and typed else None
        if value != default and not (name == "dilations" and set(value) == {1}):
            yield Refusal(node, "attribute", (10, 0), f"it ignores {name}", remedy)
    for formal, tensor in zip(old.inputs, node.inputs, strict=False):
        dtype = model.dtype(tensor)
        if dtype and f"tensor({TensorProto.DataType.Name(dtype).lower()})" not in formal.types:
            yield Refusal(node, "type", (10, 0), f"it supports no {type_name(dtype)} here", remedy)


def strong_typing_refusal(model: Model, node: Node) -> Refusal | None:
    """Return a refusal if TensorRT 10's parser adds FP32 layers to this FP16 or BF16 node.

    Such a node cannot be built in a strongly typed network.
    """
    if (dtype := model.dtype(node.inputs[0]) if node.inputs else 0) not in REDUCED:
        return None
    stateless = node.kind == "LSTM" and sum(map(bool, node.inputs[5:7])) < 2
    mixed = stateless or node.kind in ("GRU", "Mean", "IsInf")
    if mixed or (dtype == BF16.onnx_type and node.kind in _NO_BF16):
        what = (
            "its ONNX parser adds FP32 operations to this FP16 or BF16 layer, and a strongly typed "
            "network does not allow the two types to be mixed"
        )
        remedy = "Remove --typing, so that precfix can fall back to weak typing"
        return Refusal(node, "typing", NEWEST, what, remedy)
    return None
