"""Arrange a model's channels as DLA needs them: in NCHW, without groups and without padding.

This runs before the other DLA rules, which then remove the Transposes, shuffles and padding that it
leaves behind. It is a separate rewrite because stored plans refer to the nodes that those other
rules create, which must not change.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from precfix.model.graph.edit import Input, NotApplicable, Steps
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import FIRST_WITH_PAD_INPUT
from precfix.model.graph.weights import FLOAT
from precfix.model.legalize.dla.layouts import ELEMENTWISE, Route, all_routes
from precfix.model.legalize.dla.limits import MOST_DECONVOLUTION
from precfix.model.legalize.dla.windows import conv, padding_of, require_croppable, zeros_added
from precfix.model.legalize.rounds import LegalizationRule, Legalized, with_rules

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_IN_ANY_LAYOUT = (ELEMENTWISE - {"BatchNormalization"}) | {"Concat", "Pad", "Sum"}
# Without groups, a kernel grows with the square of its channels. This allows 512 of them at 4 x 4.
_MOST_WEIGHTS = 2**22


def arrange_for_dla(model: Model) -> Legalized:
    """Rearrange the channels wherever a rule applies. The model's shapes must be static."""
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
    """Whether a tensor was transposed to NHWC, and only its channels have moved since."""
    nodes = route.nodes if route else ()
    turns = [n for n in nodes if n.kind == "Transpose" and len(n.attribute("perm", ())) == 4]
    if not turns or list(turns[-1].attribute("perm")) != _TO_LAST:
        return False
    turned, shape = (model.value(name).static_shape for name in (turns[-1].outputs[0], tensor))
    return turned is not None and shape is not None and turned[:-1] == shape[:-1]


def _in_nchw(steps: Steps, tensor: str) -> str:
    """Transpose an NHWC tensor back to NCHW. The next round cancels the pair of Transposes."""
    return steps.add("Transpose", tensor, perm=_TO_FIRST)


def _reduced_with_channels_first(steps: Steps, routes: Mapping[str, Route]) -> list[Node]:
    """Compute a global pool that is written as a reduction of NHWC's height and width."""
    node, source = steps.node, steps.x
    axes = steps.input_integers(1) if steps.input(1) else node.attribute("axes", ())
    is_global = sorted(axis % 4 for axis in axes) == [1, 2]
    if not is_global or not _has_channels_last(steps.model, source, routes.get(source)):
        raise NotApplicable("it does not reduce the height and width of an NHWC image")
    result = steps.reduce(node.op, _in_nchw(steps, source), [2, 3])
    if node.attribute("keepdims", 1):
        return steps.end("Transpose", result, perm=_TO_LAST)
    return steps.end_reshaped(result)


def _with_channels_first(steps: Steps, routes: Mapping[str, Route]) -> list[Node]:
    """Compute a node in NCHW, and transpose its output to NHWC instead of its inputs."""
    model, node = steps.model, steps.node
    computed = [name for name in node.inputs if name and name not in model.weights]
    if not computed or not all(_has_channels_last(model, n, routes.get(n)) for n in computed):
        raise NotApplicable("an operand is not in NHWC")

    def operand(name: str) -> Input:
        if not name:
            return name
        if weight := model.weights.get(name):
            values = weight.array()
            if not values.ndim or node.kind == "Clip":
                return name
            return values.reshape((1, 1, 1, *values.shape)[-4:]).transpose(_TO_FIRST).copy()
        return _in_nchw(steps, name)

    if node.kind == "Pad":
        sizes = padding_of(model, node)[:, _TO_FIRST].ravel().tolist()
        result = _padded(steps, operand(node.inputs[0]), sizes)
    elif node.kind == "Concat":
        if node.attribute("axis") % 4 != 3:
            raise NotApplicable("it does not join channels")
        result = steps.add("Concat", *map(operand, node.inputs), axis=1)
    else:
        result = steps.add(node.op, *map(operand, node.inputs), **steps.attributes)
    return steps.end("Transpose", result, perm=_TO_LAST)


def _padded(steps: Steps, x: Input, sizes: list[int]) -> str:
    """Add a Pad with these sizes, and with the mode and value of the Pad that is being replaced."""
    if steps.model.opset < FIRST_WITH_PAD_INPUT:
        return steps.add("Pad", x, **steps.attributes | {"pads": sizes})
    return steps.add("Pad", x, sizes, *steps.inputs[2:3], **steps.attributes)


def _transposed_back(steps: Steps) -> list[Node]:
    """Remove a Transpose that undoes the one before it."""
    before, after = steps.model.producers.get(steps.x), steps.node.attribute("perm", ())
    if not before or before.kind != "Transpose" or not after:
        raise NotApplicable("it follows no Transpose")
    if np.argsort(after).tolist() != list(before.attribute("perm", ())):
        raise NotApplicable("it does not undo the Transpose before it")
    return steps.end("Identity", before.inputs[0])


def _single_concat(steps: Steps) -> list[Node]:
    if len(steps.inputs) > 1:
        raise NotApplicable("it joins several tensors")
    return steps.end("Identity", steps.x)


def _padded_channels(steps: Steps) -> list[Node]:
    """Add zero channels with a 1 x 1 Conv whose kernel is a shifted identity matrix."""
    sizes, depth = zeros_added(steps.model, steps.node), steps.shape[1]
    made = steps.shape_of(steps.node.outputs[0])[1]
    if sizes[:, 0].any() or not sizes[:, 1].any() or sizes[:, 2:].min() < 0:
        raise NotApplicable("it pads no channels, pads the batch, or crops the image")
    if sizes[:, 2].any() and not sizes[:, 3].any():
        raise NotApplicable("it pads the height and width of an NHWC image")
    if made * depth > _MOST_WEIGHTS:
        raise NotApplicable("its kernel would be too large")
    result = conv(steps, steps.x, np.eye(made, depth, -sizes[0, 1])[..., None, None])
    sizes[:, 1] = 0
    return steps.end_with(_padded(steps, result, sizes.ravel().tolist()) if sizes.any() else result)


def _without_groups(steps: Steps) -> list[Node]:
    """Replace a grouped ConvTranspose by an ungrouped one with a block-diagonal kernel."""
    node, kernel, groups = steps.node, steps.input_array(1), steps.node.attribute("group", 1)
    if groups == 1 or kernel.size * groups > _MOST_WEIGHTS:
        raise NotApplicable("it has no groups, or its kernel would be too large")
    sizes = (*kernel.shape[2:], *node.attribute("strides", ()))
    if max(sizes) > MOST_DECONVOLUTION or max(node.attribute("dilations", [1])) > 1:
        raise NotApplicable("DLA would refuse it without groups too")
    require_croppable(node)
    blocks = kernel.reshape(groups, -1, *kernel.shape[1:])
    whole = np.einsum("gh,gio...->giho...", np.eye(groups, dtype=kernel.dtype), blocks)
    whole = whole.reshape(len(kernel), -1, *kernel.shape[2:])
    return steps.end_alike(steps.x, whole, *steps.inputs[2:], without="group")


def _repeated_pixels(steps: Steps) -> list[Node]:
    """Replace TensorFlow's nearest Resize by the asymmetric one that DLA supports.

    For an integer factor s, floor((x + 0.5) / s) equals floor(x / s).
    """
    names = "mode", "coordinate_transformation_mode", "nearest_mode"
    settings = [steps.node.attribute(name, b"nearest") for name in names]
    if settings != [b"nearest", b"tf_half_pixel_for_nn", b"floor"]:
        raise NotApplicable("it is not TensorFlow's nearest Resize")
    given = steps.input_array(2) if steps.input(2) else ()
    factors = given if len(given) else np.divide(steps.shape_of(steps.node.outputs[0]), steps.shape)
    if np.mod(factors, 1).any():
        raise NotApplicable("a factor is not an integer")
    return steps.end_alike(coordinate_transformation_mode="asymmetric")


_RULES: Mapping[str, LegalizationRule] = {
    "Transpose": _transposed_back,
    "Concat": _single_concat,
    "Pad": _padded_channels,
    "Resize": _repeated_pixels,
    "ConvTranspose": _without_groups,
}
