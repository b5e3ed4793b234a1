"""Which layers DLA supports, by chip and release. On real hardware the builder decides.

Sources:
    guide   "DLA Supported Layers and Restrictions" in NVIDIA's TensorRT Developer Guide
    matrix  operators/README.md of NVIDIA/Deep-Learning-Accelerator-SW, for 8.5 and for 8.6
    api     NvInfer.h, and the docstrings of TensorRT 10.3 and 11.4
    log     the builder's messages on an Orin, as users have published them
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from precfix.model.graph.model import SHAPE_READERS, Model, Node
from precfix.model.legalize.refusals import NEVER, Refusal
from precfix.targets.platforms import OLDEST, Platform, Release, show_release

DlaRefusal = tuple[str, str]  # the reason, which selects a rule, and a description of the limit


@dataclass(frozen=True)
class Chip:
    """The limits of one chip's DLA. `loadables` is the number of subgraphs that a core can load."""

    loadables: int
    most_batch: int
    excludes_padding: bool  # whether an average can exclude its padding (api)


CHIPS = {"xavier": Chip(8, 32, False), "orin": Chip(16, 4096, True)}
MOST_WINDOW, MOST_KERNEL, MOST_STRIDE, MOST_BOUND = 8, 32, 8, 127  # guide
MOST_DECONVOLUTION = 22  # for its kernel and its stride
_MOST_SIZE, _MOST_SOFTMAX, _BANKS = 8192, 1024, 16  # guide, api, guide
_UNNAMED = (8, 5)  # the release whose limits apply where no board is named

# The first release of a JetPack with each operator, and the chips that have it.
_OPERATORS: tuple[tuple[Release, tuple[str, ...], str], ...] = (
    (OLDEST, ("xavier", "orin"), "Conv ConvTranspose Gemm MatMul MaxPool AveragePool Concat LRN "
        "Relu LeakyRelu PRelu Sigmoid Tanh Clip BatchNormalization Add Sub Mul Max Min Sum"),
    ((8, 4), ("xavier", "orin"), "Resize Upsample Abs"),  # guide
    ((8, 4), ("orin",), "Softmax"),  # guide
    ((8, 5), ("orin",), "Reshape Transpose Slice Split"),  # matrix
    # The matrix names 8.6.12, a release for DRIVE. JetPack 6.0 has 8.6.2.
    # It lists Sin and Cos too, but TensorRT gives DLA no unary layer other than Abs (api).
    ((10, 0), ("orin",), "Div ReduceMax GlobalMaxPool"),
)  # fmt: skip
_SUPPORT = {op: (since, chips) for since, chips, names in _OPERATORS for op in names.split()}
_NO_LAYER = frozenset({"Cast", "Identity", "Dropout"})  # the parser creates no layer for these
# Each mode of Resize with its largest factor, and the coordinate and rounding modes it has (api).
_RESIZES: Mapping[bytes, tuple[int, set[tuple[bytes, bytes]]]] = {
    b"nearest": (32, {(b"asymmetric", b"floor"), (b"half_pixel", b"round")}),
    b"linear": (4, {(b"half_pixel", b"")}),
}
_REMEDIES = {
    "missing": "Replace it by layers that this DLA has, or move it to the model's end",
    "release": "Use a later JetPack, and name it with --jetpack",
    "shape": "Keep tensors 4-D and small, and leave decoding to the model's end",
    "nested": "Export the model without control flow",
    "kernel": "Use a 2-D kernel with constant weights, within DLA's limits",
    "buffer": "Use fewer input channels or a narrower image for this layer",
    "padding": "Export the layer without padding",
    "window": "Use smaller windows",
    "bounds": "Use Relu, or a Clip from 0 to at most 127",
    "layout": "Keep tensors in NCHW, and rearrange them only at the model's end",
    "single": "Remove it from the model",
    "broadcast": "Give both operands one shape, or one value for each channel",
    "resize": "Upsample by an integer factor, in nearest mode and without align_corners",
    "axis": "Take the Softmax over at most 1024 channels",
}


def computes(model: Model, node: Node) -> bool:
    """Whether a node becomes a layer that works on float data."""
    touches_floats = any(map(model.is_float, (*node.inputs, *node.outputs)))
    return touches_floats and node.kind not in _NO_LAYER | SHAPE_READERS


def dla_refusals(model: Model, platform: Platform) -> dict[str, Refusal]:
    """Return the first DLA limit that each node violates. The model's shapes must be static."""
    inside = {n.name for top in model.graph.nodes for b in top.bodies.values() for n in b.walk()}
    nested, found = iter([("nested", "it lies in an If or a loop")] * len(inside)), {}
    for node in model.nodes.values():
        faults = nested if node.name in inside else _faults(model, node, platform)
        if computes(model, node) and (fault := next(faults, None)):
            found[node.name] = Refusal(node, fault[0], NEVER, fault[1], _REMEDIES[fault[0]])
    return found


def _faults(model: Model, node: Node, platform: Platform) -> Iterator[DlaRefusal]:
    name = platform.dla or "orin"
    chip, (since, chips) = CHIPS[name], _SUPPORT.get(node.kind, (NEVER, ()))
    if not chips:
        yield "missing", f"DLA has no {node.op}"
    if name not in chips:
        yield "missing", f"only Orin's DLA has {node.op}"
    if (platform.release if platform.is_classic else _UNNAMED) < since:
        yield "release", f"DLA has no {node.op} before TensorRT {show_release(since)}"
    for tensor in (*node.inputs, *node.outputs):
        if model.is_float(tensor) and tensor not in model.weights:
            yield from _of_shape(model.value(tensor).static_shape, chip)
    if check := _CHECKS.get(node.kind):
        yield from check(model, node)
    excludes = any(node.attribute("pads", ())) and not node.attribute("count_include_pad")
    if node.kind == "AveragePool" and excludes and not chip.excludes_padding:
        yield "padding", "this DLA counts the padding in an average"


def _of_shape(shape: tuple[int, ...] | None, chip: Chip) -> Iterator[DlaRefusal]:
    if shape is None:
        yield "shape", "its shape is not fixed"
    elif len(shape) > 4:
        yield "shape", "a tensor has more than 4 axes"
    elif len(shape) == 4 and shape[0] > chip.most_batch:
        yield "shape", f"its batch is over {chip.most_batch}"
    elif max(shape, default=0) > _MOST_SIZE:
        yield "shape", f"an axis is longer than {_MOST_SIZE}"


def _shape(model: Model, tensor: str) -> tuple[int, ...]:
    return model.value(tensor).static_shape or ()


def _outside(
    values: Sequence[float], low: float, high: float, what: str, reason: str
) -> Iterator[DlaRefusal]:
    if not all(low <= value <= high for value in values):
        yield reason, f"its {what} is outside {low}..{high}"


def _conv(model: Model, node: Node) -> Iterator[DlaRefusal]:
    kernel, pads = _shape(model, node.inputs[1])[2:], node.attribute("pads", [0])
    strides, dilations = node.attribute("strides", [1]), node.attribute("dilations", [1])
    if node.inputs[1] not in model.weights or len(kernel) != 2:
        yield "kernel", "it is not a 2-D convolution with constant weights"
    if node.op == "ConvTranspose":
        if node.attribute("group", 1) > 1 or max(dilations) > 1:
            yield "kernel", "it has groups or dilation"
        yield from _outside(kernel, 1, MOST_DECONVOLUTION, "kernel", "kernel")
        yield from _outside(strides, 1, MOST_DECONVOLUTION, "stride", "kernel")
        if any(pads) or any(node.attribute("output_padding", ())):
            yield "padding", "it has padding"
        return
    if any(pad >= kernel[axis % 2] for axis, pad in enumerate(pads)):
        yield "padding", "its padding is not smaller than its kernel"
    yield from _outside(kernel, 1, MOST_KERNEL, "kernel", "kernel")
    yield from _outside(strides, 1, MOST_STRIDE, "stride", "kernel")
    yield from _outside(dilations, 1, 32, "dilation", "kernel")
    if (banks := _banks(_shape(model, node.inputs[0]), kernel, dilations[0])) > _BANKS:
        yield "buffer", f"it needs {banks} of the convolution buffer's {_BANKS} banks"


def _banks(source: tuple[int, ...], kernel: tuple[int, ...], dilation: int) -> int:
    """Count the buffer banks for one FP16 kernel and the input rows that it spans (guide)."""
    _, channels, _, width = source
    for_kernel = math.ceil(2 * channels * math.prod(kernel) / 32768)
    entries_a_row = math.ceil(math.ceil(channels / 16) * width / 4)
    return for_kernel + math.ceil(entries_a_row * ((kernel[0] - 1) * dilation + 1) / 256)


def _pool(model: Model, node: Node) -> Iterator[DlaRefusal]:
    if len(window := node.attribute("kernel_shape")) != 2:
        yield "kernel", "it is not 2-D"
    yield from _outside(window, 1, MOST_WINDOW, "window", "window")
    yield from _outside(node.attribute("strides", []), 1, 16, "stride", "window")
    yield from _outside(node.attribute("pads", []), 0, 7, "padding", "padding")


def _constant_second(model: Model, node: Node) -> Iterator[DlaRefusal]:
    if node.inputs[1] not in model.weights:
        yield "missing", "its second input is not constant"


def clip_bounds(model: Model, node: Node) -> tuple[float, float] | None:
    """Return a Clip's bounds, or None unless both are constant. An omitted bound is infinite."""
    names = (*node.inputs[1:], "", "")[:2]
    defaults = node.attribute("min", -math.inf), node.attribute("max", math.inf)
    low, high = (model.scalar(n) if n else d for n, d in zip(names, defaults, strict=True))
    return None if low is None or high is None else (low, high)


def _clip(model: Model, node: Node) -> Iterator[DlaRefusal]:
    low, high = clip_bounds(model, node) or (math.nan, math.nan)
    if low != 0:
        yield "bounds", "its lower bound is not 0"
    yield from _outside([high], 1, MOST_BOUND, "upper bound", "bounds")


def _elementwise(model: Model, node: Node) -> Iterator[DlaRefusal]:
    """Check an elementwise node's operands.

    An operand may have one value for each channel or for each image. No source confirms this.
    """
    whole = _shape(model, node.outputs[0])
    for name in node.inputs if len(whole) == 4 else ():
        shape = (1, 1, 1, 1, *_shape(model, name))[-4:]
        fits = shape[1:] == whole[1:] or shape[2:] == (1, 1)
        if not fits or (name not in model.weights and shape[0] != whole[0]):
            yield "broadcast", "it broadcasts otherwise than over height and width"


def _softmax(model: Model, node: Node) -> Iterator[DlaRefusal]:
    shape = _shape(model, node.inputs[0])
    axis = node.attribute("axis", -1 if model.opset >= 13 else 1) % max(1, len(shape))
    if not axis:
        yield "axis", "it runs over the batch axis"
    if _MOST_SOFTMAX < shape[axis] < math.prod(shape[1:]):
        yield "axis", f"its axis is longer than {_MOST_SOFTMAX}"


def _concat(model: Model, node: Node) -> Iterator[DlaRefusal]:
    if len(_shape(model, node.outputs[0])) != 4 or node.attribute("axis") not in (1, -3):
        yield "layout", "it does not join channels"
    if len(node.inputs) == 1:
        yield "single", "it has only one input"


def _lrn(model: Model, node: Node) -> Iterator[DlaRefusal]:
    if node.attribute("size") not in (3, 5, 7, 9):
        yield "window", "its window is not 3, 5, 7 or 9"


def _resize(model: Model, node: Node) -> Iterator[DlaRefusal]:
    before, after = _shape(model, node.inputs[0]), _shape(model, node.outputs[0])
    mode, sizes = node.attribute("mode", b"nearest"), list(zip(before, after, strict=True))
    whole = len(before) == 4 and all(a and b % a == 0 for a, b in sizes)
    if mode not in _RESIZES or not whole or before[:2] != after[:2]:
        yield "resize", "it is not a nearest or linear enlargement by a whole factor"
    most, known = _RESIZES[mode]
    yield from _outside([b // a for a, b in sizes], 1, most, "factor", "resize")
    defaults = (b"half_pixel", b"round") if model.opset >= 11 else (b"asymmetric", b"floor")
    grid = node.attribute("coordinate_transformation_mode", defaults[0]).removeprefix(b"pytorch_")
    rounding = node.attribute("nearest_mode", defaults[1])[:5] if mode == b"nearest" else b""
    if (grid, rounding) not in known:
        yield "resize", f"DLA has no {mode.decode()} Resize with its coordinates, {grid.decode()}"


def _rearranges(model: Model, node: Node) -> Iterator[DlaRefusal]:
    shapes = [_shape(model, name) for name in (node.inputs[0], *node.outputs)]
    if any(len(shape) != 4 for shape in shapes):
        yield "layout", "it is not 4-D"
    if len({shape[0] for shape in shapes}) > 1 or node.attribute("perm", [0])[0]:
        yield "layout", "it changes the batch axis"
    steps = model.weights.get(node.inputs[4]) if node.op == "Slice" and node.inputs[4:] else None
    yield from _outside(steps.array().tolist() if steps else [], 1, 1, "step", "layout")
    beside = [model.producers.get(node.inputs[0]), *(n for n, _ in model.uses(node.outputs[0]))]
    if node.op == "Reshape" and any(n and n.op in ("Slice", "Split", "Concat") for n in beside):
        yield "layout", "it is next to a Slice or a Concat"  # log


_CHECKS: dict[str, Callable[[Model, Node], Iterator[DlaRefusal]]] = {
    **dict.fromkeys(("Conv", "ConvTranspose"), _conv),
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("MatMul", "Gemm", "PRelu"), _constant_second),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum"), _elementwise),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    **dict.fromkeys(("Reshape", "Transpose", "Slice", "Split", "ReduceMax"), _rearranges),
    "Clip": _clip,
    "Softmax": _softmax,
    "Concat": _concat,
    "LRN": _lrn,
}
