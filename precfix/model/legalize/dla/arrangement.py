"""Arrange a model's channels as DLA needs them: first among the axes, ungrouped and unpadded.

This runs before the other rules for DLA, which then remove the Transposes, shuffles and padding
that it leaves. It is a rewrite of its own, since a stored plan names the nodes that those make.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from precfix.model.graph.edit import NotApplicable
from precfix.model.graph.model import Model, Node
from precfix.model.graph.weights import FLOAT
from precfix.model.legalize.dla.layouts import ELEMENTWISE, Route, all_routes
from precfix.model.legalize.dla.limits import MOST_DECONVOLUTION
from precfix.model.legalize.dla.windows import conv, padding_of, require_croppable, zeros_added
from precfix.model.legalize.rounds import Legalized, with_rules
from precfix.model.legalize.surgery import LegalizationRule, Surgery, Tensor

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_IN_ANY_LAYOUT = (ELEMENTWISE - {"BatchNormalization"}) | {"Concat", "Pad", "Sum"}
_FIRST_WITH_PAD_INPUTS = 11
# Without groups, a kernel grows with the square of its channels. This allows 512 of them at 4 x 4.
_MOST_WEIGHTS = 2**22


def arrange_for_dla(model: Model) -> Legalized:
    """Apply the rules of this file. The model's shapes must be fixed."""
    return with_rules(model, _rules)


def _rules(model: Model) -> Iterator[tuple[Node, LegalizationRule]]:
    routes = all_routes(model)
    for node in model.graph.nodes:
        made = node.outputs[0]
        if model.dtype(made) != FLOAT:
            continue
        if node.kind in ("ReduceMean", "ReduceMax"):
            yield node, partial(_reduced_with_channels_first, routes=routes)
        if len(model.value(made).static_shape or ()) != 4:
            continue
        if node.kind in _IN_ANY_LAYOUT and made not in routes:
            yield node, partial(_with_channels_first, routes=routes)
        if rule := _RULES.get(node.kind):
            yield node, rule


def _has_channels_last(model: Model, tensor: str, route: Route | None) -> bool:
    """Tell whether a tensor was transposed to NHWC, and has had only its channels moved since."""
    nodes = route.nodes if route else ()
    turns = [n for n in nodes if n.kind == "Transpose" and len(n.attribute("perm", ())) == 4]
    if not turns or list(turns[-1].attribute("perm")) != _TO_LAST:
        return False
    turned, shape = (model.value(name).static_shape for name in (turns[-1].outputs[0], tensor))
    return turned is not None and shape is not None and turned[:-1] == shape[:-1]


def _in_nchw(cut: Surgery, tensor: str) -> Tensor:
    """A tensor in NHWC, transposed back. The next round cancels a pair of Transposes."""
    return cut.add("Transpose", cut.outer(tensor), perm=_TO_FIRST)


def _reduced_with_channels_first(cut: Surgery, routes: Mapping[str, Route]) -> Model:
    """Compute a global pool that is written as a reduction of NHWC's height and width."""
    node, source = cut.node, cut.node.inputs[0]
    axes = cut.constant(1) if cut.input(1) else node.attribute("axes", ())
    is_global = sorted(axis % 4 for axis in axes) == [1, 2]
    if not is_global or not _has_channels_last(cut.model, source, routes.get(source)):
        raise NotApplicable("it does not reduce the height and width of a picture in NHWC")
    result = cut.reduce(node.op, _in_nchw(cut, source), [2, 3])
    if node.attribute("keepdims", 1):
        return cut.end("Transpose", result, perm=_TO_LAST)
    return cut.end_reshaped(result)


def _with_channels_first(cut: Surgery, routes: Mapping[str, Route]) -> Model:
    """Compute a node in NCHW, and transpose its result to NHWC in place of its operands."""
    model, node = cut.model, cut.node
    computed = [name for name in node.inputs if name and name not in model.weights]
    if not computed or not all(_has_channels_last(model, n, routes.get(n)) for n in computed):
        raise NotApplicable("an operand is not in NHWC")

    def operand(name: str) -> object:
        if not name:
            return None
        if weight := model.weights.get(name):
            values = weight.array()
            if not values.ndim or node.kind == "Clip":
                return cut.outer(name)
            return values.reshape((1, 1, 1, *values.shape)[-4:]).transpose(_TO_FIRST).copy()
        return _in_nchw(cut, name)

    if node.kind == "Pad":
        sizes = padding_of(model, node)[:, _TO_FIRST].ravel().tolist()
        result = _padded(cut, operand(node.inputs[0]), sizes)
    elif node.kind == "Concat":
        if node.attribute("axis") % 4 != 3:
            raise NotApplicable("it does not join channels")
        result = cut.add("Concat", *map(operand, node.inputs), axis=1)
    else:
        result = cut.add(node.op, *map(operand, node.inputs), **cut.attributes)
    return cut.end("Transpose", result, perm=_TO_LAST)


def _padded(cut: Surgery, x: Tensor, sizes: list[int]) -> Tensor:
    """Add a Pad with these sizes, and with the mode and value of the Pad that is being replaced."""
    if cut.model.opset < _FIRST_WITH_PAD_INPUTS:
        return cut.add("Pad", x, **cut.attributes | {"pads": sizes})
    return cut.add("Pad", x, sizes, *cut.inputs[2:3], **cut.attributes)


def _transposed_back(cut: Surgery) -> Model:
    """A Transpose that undoes the one before it gives that one's input."""
    before, after = cut.model.producers.get(cut.node.inputs[0]), cut.node.attribute("perm", ())
    if not before or before.kind != "Transpose" or not after:
        raise NotApplicable("it follows no Transpose")
    if np.argsort(after).tolist() != list(before.attribute("perm", ())):
        raise NotApplicable("it does not undo the Transpose before it")
    return cut.end("Identity", cut.outer(before.inputs[0]))


def _single_concat(cut: Surgery) -> Model:
    if len(cut.inputs) > 1:
        raise NotApplicable("it joins several tensors")
    return cut.end("Identity", cut.x)


def _padded_channels(cut: Surgery) -> Model:
    """Channels of zeros come from a 1 x 1 Conv whose kernel is a shifted identity matrix."""
    sizes, depth = zeros_added(cut.model, cut.node), cut.shape[1]
    made = cut.shape_of(cut.node.outputs[0])[1]
    if sizes[:, 0].any() or not sizes[:, 1].any() or sizes[:, 2:].min() < 0:
        raise NotApplicable("it pads no channels, pads the batch, or crops the picture")
    if sizes[:, 2].any() and not sizes[:, 3].any():
        raise NotApplicable("it pads the height and width of a picture in NHWC")
    if made * depth > _MOST_WEIGHTS:
        raise NotApplicable("its kernel would be too large")
    result = conv(cut, cut.x, np.eye(made, depth, -sizes[0, 1])[..., None, None])
    sizes[:, 1] = 0
    return cut.end_with(_padded(cut, result, sizes.ravel().tolist()) if sizes.any() else result)


def _without_groups(cut: Surgery) -> Model:
    """A ConvTranspose with groups equals one whose kernel has them as blocks on its diagonal."""
    node, kernel, groups = cut.node, cut.array(1), cut.node.attribute("group", 1)
    if groups == 1 or kernel.size * groups > _MOST_WEIGHTS:
        raise NotApplicable("it has no groups, or its kernel would be too large")
    sizes = (*kernel.shape[2:], *node.attribute("strides", ()))
    if max(sizes) > MOST_DECONVOLUTION or max(node.attribute("dilations", [1])) > 1:
        raise NotApplicable("DLA would refuse it without groups too")
    require_croppable(node)
    blocks = kernel.reshape(groups, -1, *kernel.shape[1:])
    whole = np.einsum("gh,gio...->giho...", np.eye(groups, dtype=kernel.dtype), blocks)
    whole = whole.reshape(len(kernel), -1, *kernel.shape[2:])
    return cut.end_alike(cut.x, whole, *cut.inputs[2:], without="group")


def _repeated_pixels(cut: Surgery) -> Model:
    """For a whole factor s, TensorFlow's floor((x + 0.5) / s) equals floor(x / s)."""
    names = "mode", "coordinate_transformation_mode", "nearest_mode"
    settings = [cut.node.attribute(name, b"nearest") for name in names]
    if settings != [b"nearest", b"tf_half_pixel_for_nn", b"floor"]:
        raise NotApplicable("it is not TensorFlow's nearest Resize")
    given = cut.array(2) if cut.input(2) else ()
    factors = given if len(given) else np.divide(cut.shape_of(cut.node.outputs[0]), cut.shape)
    if np.mod(factors, 1).any():
        raise NotApplicable("a factor is not whole")
    return cut.end_alike(coordinate_transformation_mode="asymmetric")


_RULES: Mapping[str, LegalizationRule] = {
    "Transpose": _transposed_back,
    "Concat": _single_concat,
    "Pad": _padded_channels,
    "Resize": _repeated_pixels,
    "ConvTranspose": _without_groups,
}
