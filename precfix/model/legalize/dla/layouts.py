"""DLA rules for nodes that only move data, such as a channel shuffle, and for their readers.

Exporters write the same rearrangement in many ways, so these rules do not match patterns. They run
the nodes on a tensor of coordinates, which shows where each value comes from, and then build a Conv
that reads the value from there.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from precfix.model.graph.edit import Input, NotApplicable, Steps
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import MOVEMENT
from precfix.model.graph.weights import Array
from precfix.model.legalize.dla.arithmetic import ARITHMETIC
from precfix.model.legalize.dla.windows import conv
from precfix.model.runtime.session import CpuSession, fragment

_MOVES = MOVEMENT - {"Where", "Trilu", "Compress", "CenterCropPad"}
ELEMENTWISE = frozenset(
    {"Relu", "LeakyRelu", "PRelu", "Sigmoid", "Tanh", "Abs", "BatchNormalization"}
    | {"Add", "Sub", "Mul", "Max", "Min", *ARITHMETIC}
)


@dataclass(frozen=True)
class Route:
    """The `nodes` that compute a tensor only by moving the values of `source`."""

    source: str
    nodes: tuple[Node, ...] = ()


def all_routes(model: Model) -> dict[str, Route]:
    """Find the route of each tensor that has one."""
    routes: dict[str, Route] = {}
    for node in (node for node in model.graph.nodes if node.kind in _MOVES):
        given = [name for name in node.inputs if name]
        parts = [routes.get(name) or Route(name) for name in given if model.is_float(name)]
        settled = all(model.is_float(name) != (name in model.weights) for name in given)
        if settled and len({part.source for part in parts}) == 1:
            nodes = (*dict.fromkeys(step for part in parts for step in part.nodes), node)
            routes |= dict.fromkeys(node.outputs, Route(parts[0].source, nodes))
    return routes


def refused_routes(model: Model, refused: Collection[str]) -> dict[str, Route]:
    """Return the routes that start at a 4-D tensor and contain a node that DLA refuses."""
    return {
        name: route
        for name, route in all_routes(model).items()
        if len(model.value(route.source).static_shape or ()) == 4
        and any(node.name in refused for node in route.nodes)
        and not _is_padded_with_infinity(model, route.source)
    }


def _is_padded_with_infinity(model: Model, tensor: str) -> bool:
    """Whether the tensor comes from a Pad with an infinite value.

    A Conv multiplies the values that it does not select by 0, which turns an infinity into NaN.
    """
    pad = model.producers.get(tensor)
    fill = model.scalar(pad.inputs[2]) if pad and pad.kind == "Pad" and pad.inputs[2:] else None
    return fill is not None and math.isinf(fill)


def _coordinates(steps: Steps, tensor: str, route: Route) -> tuple[Array, Array, Array]:
    """Return the source channel, row and column of each value.

    They must be the same for every image in the batch.
    """
    source, shape = steps.shape_of(route.source), steps.shape_of(tensor)
    if not shape or shape[0] != source[0] or 0 in (*shape, *source):
        raise NotApplicable("it changes the batch axis")
    grids = [np.broadcast_to(g, source).astype(np.float32) for g in np.indices(source, sparse=True)]
    part = fragment(steps.model, route.nodes, {route.source: grids[0]})
    session = CpuSession(part, threads=1, lean=True)
    picture, *found = (session.run({route.source: grid})[tensor].astype(int) for grid in grids)
    if (np.arange(shape[0]) != picture.T).any() or any((each != each[0]).any() for each in found):
        raise NotApplicable("it mixes the images of a batch")
    return found[0][0], found[1][0], found[2][0]


def _one_hot(shape: tuple[int, ...], *places: Array) -> Array:
    kernel = np.zeros(shape, np.float32)
    kernel[places] = 1
    return kernel


def _gathered(steps: Steps, tensor: str, route: Route) -> str:
    """y[c, h, w] = x[C(c), h s + I(c), w t + J(c)] is a Conv with one 1 for each c."""
    x, (_, depth, *sizes) = route.source, steps.shape_of(route.source)
    channel, *places = _coordinates(steps, tensor, route)
    if channel.shape[1] > sizes[0] or channel.shape[2] > sizes[1]:
        return _spread(steps, x, (depth, *sizes), channel, places)
    own, grid = np.arange(len(channel)), np.indices(channel.shape[1:])
    strides = [int(np.ptp(places[0][0, :2, 0]) or 1), int(np.ptp(places[1][0, 0, :2]) or 1)]
    kernel_size = [channel, *(p - g * s for p, g, s in zip(places, grid, strides, strict=True))]
    if any((each != each[:, :1, :1]).any() for each in kernel_size):
        raise NotApplicable("no Conv moves values in this way")
    read, *offsets = (each[:, 0, 0] for each in kernel_size)
    window = [
        max(int(offset.max()) + 1, size - made * stride + 1)
        for offset, size, made, stride in zip(
            offsets, sizes, channel.shape[1:], strides, strict=True
        )
    ]
    if not np.array_equal(read, np.arange(depth)):
        kernel = _one_hot((len(read), depth, *window), own, read, *offsets)
        return conv(steps, x, kernel, strides=strides)
    if window == strides == [1, 1]:
        return x
    kernel = _one_hot((depth, 1, *window), read, 0 * read, *offsets)
    return conv(steps, x, kernel, strides=strides, group=depth)


def _spread(
    steps: Steps, x: str, source: tuple[int, ...], channel: Array, places: list[Array]
) -> str:
    """y[c, h r + i, w q + j] = x[C(c, i, j), h, w] is a ConvTranspose with a stride of r by q."""
    window = [
        max(1, made // size) for made, size in zip(channel.shape[1:], source[1:], strict=True)
    ]
    block, grid = channel[:, : window[0], : window[1]], np.indices(channel.shape[1:])
    regular = all((p == g // r).all() for p, g, r in zip(places, grid, window, strict=True))
    if not regular or not np.array_equal(channel, np.tile(block, source[1:])):
        raise NotApplicable("no ConvTranspose moves values in this way")
    kernel = _one_hot((source[0], *block.shape), block, *np.indices(block.shape))
    return steps.add("ConvTranspose", x, kernel, kernel_shape=window, strides=window)


def _moved(steps: Steps, routes: Mapping[str, Route]) -> list[Node]:
    outputs = steps.node.outputs
    if not all(name in routes and len(steps.shape_of(name)) == 4 for name in outputs):
        raise NotApplicable("its output is not 4-D")
    return steps.end_with(*(_gathered(steps, name, routes[name]) for name in outputs))


def _conv_of_channels(steps: Steps, route: Route) -> list[Node]:
    """Conv(x[C], w) = Conv(x, v), where v[:, C(c)] = w[:, c]. This adds almost no work."""
    kernel, (_, depth, *sizes) = steps.input_array(1), steps.shape_of(route.source)
    cheap = kernel.shape[1] >= depth or kernel.shape[2:] == (1, 1)
    if steps.node.attribute("group", 1) > 1 or list(steps.shape[2:]) != sizes or not cheap:
        raise NotApplicable("it has groups, or would grow")
    channel, *places = _coordinates(steps, steps.x, route)
    in_place = all((p == g).all() for p, g in zip(places, np.indices(sizes), strict=True))
    if not in_place or (channel != channel[:, :1, :1]).any():
        raise NotApplicable("more than channels are moved")
    moved = np.zeros((len(kernel), depth, *kernel.shape[2:]), kernel.dtype)
    np.add.at(moved.swapaxes(0, 1), channel[:, 0, 0], kernel.swapaxes(0, 1))
    return steps.end_alike(route.source, moved, *steps.inputs[2:])


def _gemm_as_conv(steps: Steps, route: Route) -> list[Node]:
    """Write a Gemm or MatMul as a Conv.

    Flatten(x) B + C is a Conv whose kernel covers the whole image, followed by a Flatten.
    """
    node, matrix = steps.node, steps.input_array(1)
    if len(steps.shape) != 2 or matrix.ndim != 2 or node.attribute("transA"):
        raise NotApplicable("it does not multiply one row for each image")
    rows = node.attribute("alpha", 1.0) * (matrix if node.attribute("transB") else matrix.T)
    bias = (
        [node.attribute("beta", 1.0) * _by_channel(steps, 2, len(rows))] if steps.input(2) else []
    )
    kernel = np.zeros((len(rows), *steps.shape_of(route.source)[1:]), matrix.dtype)
    np.add.at(np.moveaxis(kernel, 0, -1), _coordinates(steps, node.inputs[0], route), rows.T)
    return steps.end_reshaped(conv(steps, route.source, kernel, *bias))


def _by_channel(steps: Steps, index: int, channels: int) -> Array:
    if (values := steps.input_array(index)).shape not in (
        (),
        (1,),
        (1, 1),
        (channels,),
        (1, channels),
    ):
        raise NotApplicable("a constant differs between the images of a batch")
    return np.broadcast_to(values.ravel(), channels)


def _before_flattening(steps: Steps, routes: Mapping[str, Route]) -> list[Node]:
    """f(Flatten(x)) = Flatten(f(x)), which moves the Flatten towards the model's end."""
    node, shape = steps.node, steps.shape_of(steps.node.outputs[0])

    def operand(index: int, name: str) -> Input:
        if index and node.op in ("Clip", "Pow", "BatchNormalization"):
            return steps.inputs[index]
        if name in steps.model.weights:
            values = _by_channel(steps, index, shape[1]).reshape(1, -1, 1, 1)
            return values.copy() if steps.input_array(index).size > 1 else values[0, 0, 0, 0, ...]
        if name not in routes or steps.shape_of(routes[name].source) != (*shape, 1, 1):
            raise NotApplicable("an operand is not a flattened 1 x 1 image")
        if not np.array_equal(_coordinates(steps, name, routes[name])[0], np.arange(shape[1])):
            raise NotApplicable("its channels are moved")
        return routes[name].source

    if len(shape) != 2:
        raise NotApplicable("it is not flat")
    operands = [operand(*each) for each in enumerate(node.inputs)]
    return steps.end_reshaped(steps.add(node.op, *operands, **steps.attributes))


def without_route(steps: Steps, routes: Mapping[str, Route]) -> list[Node]:
    """Compute a node directly from the source of its inputs' routes."""
    kind, route = steps.node.kind, routes.get(steps.x)
    if kind in _MOVES:
        return _moved(steps, routes)
    if kind in ELEMENTWISE:
        return _before_flattening(steps, routes)
    if route and kind == "Conv":
        return _conv_of_channels(steps, route)
    if route and kind in ("Gemm", "MatMul"):
        return _gemm_as_conv(steps, route)
    raise NotApplicable("it needs its operands as they are")
