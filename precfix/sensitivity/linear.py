"""The gradients of Conv and GEMM layers, pooling and Resize."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from precfix.model.graph.model import Node, make_node
from precfix.model.graph.weights import Array
from precfix.sensitivity.call import Call, NoGradient, Rule, unbroadcast

_FIRST_WITH_RESIZE_SIZES = 11
# The names of a helper node's tensors.
_A, _B, _C, _Y = (f"precfix/gradient/{name}" for name in "abcy")


def _product(c: Call, left: Array, right: Array) -> Array:
    """Multiply two matrices in ONNX Runtime.

    It uses one thread, whereas NumPy's BLAS would compete with the threads of the other samples.
    """
    helper = make_node("MatMul", [_A, _B], _Y)
    return np.asarray(c.run(f"product {left.ndim} {right.ndim}", helper, left, right)[0])


def _matmul(c: Call, slot: int, g: Array) -> Array:
    left, right = c.x, np.asarray(c.input(1))
    if right.ndim == 1:
        right, g = right[:, None], g[..., None]
    if left.ndim == 1:
        left, g = left[None], g[..., None, :]
    if slot:
        found = unbroadcast(_product(c, left.swapaxes(-1, -2), g), right.shape)
    else:
        found = unbroadcast(_product(c, g, right.swapaxes(-1, -2)), left.shape)
    return found.reshape(np.shape(c.input(slot)))


def _gemm(c: Call, slot: int, g: Array) -> Array:
    if slot == 2:
        return unbroadcast(g * c.node.attribute("beta", 1.0), np.shape(c.input(2)))
    flips = c.node.attribute("transA"), c.node.attribute("transB")
    left, right = (c.input(i).T if flips[i] else c.input(i) for i in (0, 1))
    found = _product(c, left.T, g) if slot else _product(c, g, right.T)
    return np.asarray((found.T if flips[slot] else found) * c.node.attribute("alpha", 1.0))


def _conv(c: Call, slot: int, g: Array) -> Array:
    """Compute the gradient of a Conv with a ConvTranspose, or the reverse, and undo the padding."""
    node, x, kernel = c.node, c.x, np.asarray(c.input(1))
    if slot or node.attribute("output_shape"):
        raise NoGradient
    rank, groups = x.ndim - 2, node.attribute("group", 1)
    strides, gaps = (np.array(node.attribute(key, [1] * rank)) for key in ("strides", "dilations"))
    small, large = (g, x) if node.kind == "Conv" else (x, g)
    spans = (np.array(kernel.shape[2:]) - 1) * gaps + 1
    whole = (np.array(small.shape[2:]) - 1) * strides + spans
    before, mode = np.array(node.attribute("pads", [0] * rank)[:rank]), node.attribute("auto_pad")
    if mode in (b"SAME_UPPER", b"SAME_LOWER"):
        before = ((whole - large.shape[2:]).clip(0) + (mode == b"SAME_LOWER")) // 2
    form = {"group": groups, "strides": strides.tolist(), "dilations": gaps.tolist()}
    if node.kind == "ConvTranspose":
        helper = make_node("Conv", [_A, _B], _Y, **form)
        return np.asarray(c.run("gradient", helper, _window(g, -before, whole), kernel)[0])
    helper = make_node("ConvTranspose", [_A, _B], _Y, **form)
    if (strides == 1).all():  # ONNX Runtime's Conv is much faster than its ConvTranspose
        by_group = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
        kernel = np.flip(by_group.reshape(-1, *by_group.shape[2:]), tuple(range(2, x.ndim)))
        helper = make_node("Conv", [_A, _B], _Y, pads=(spans - 1).tolist() * 2, **form)
    return _window(c.run("gradient", helper, g, kernel)[0], before, np.array(x.shape[2:]))


def _window(values: Array, starts: Array, sizes: Array) -> Array:
    """Cut a window out of the spatial axes, padded with zeros where it extends past the edges."""
    before, after = (-starts).clip(0), (starts + sizes - values.shape[2:]).clip(0)
    if before.any() or after.any():
        values = np.pad(values, [(0, 0), (0, 0), *zip(before, after, strict=True)])
    window = map(slice, starts + before, starts + before + sizes)
    return np.ascontiguousarray(values[(slice(None), slice(None), *window)])


def _max_pool(c: Call, slot: int, g: Array) -> Array:
    helper = replace(c.node, inputs=(_A,), outputs=(_Y, _B)).with_attributes(storage_order=0)
    places = c.run("gradient", helper, c.x)[1]
    return np.bincount(places.ravel(), g.ravel(), c.x.size).astype(g.dtype).reshape(c.x.shape)


def _separable(g: Array, x: Array, axes: range, matrix: Callable[[int, Array], Array]) -> Array:
    """Backpropagate through a linear map that works on each axis separately.

    `matrix` applies the map along one axis to a batch of unit vectors.
    """
    for axis in axes:
        rows = matrix(axis, np.eye(x.shape[axis], dtype=np.float32)[:, None])[:, 0]
        g = np.moveaxis(np.moveaxis(g, axis, -1) @ rows.T, -1, axis)
    return g


def _average_pool(c: Call, slot: int, g: Array) -> Array:
    node, rank = c.node, c.x.ndim - 2

    def matrix(axis: int, units: Array) -> Array:
        lists = {"kernel_shape", "strides", "dilations", "pads"}.intersection(node.attributes)
        along = {key: node.attribute(key)[axis - 2 :: rank] for key in lists}
        helper = replace(node, inputs=(_A,), outputs=(_Y,)).with_attributes(**along)
        return np.asarray(c.run(f"axis {axis}", helper, units)[0])

    return _separable(g, c.x, range(2, c.x.ndim), matrix)


def _resize(c: Call, slot: int, g: Array) -> Array:
    node, x, y = c.node, c.x, c.y
    crops = node.attribute("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if slot or crops or c.tape.model.opset < _FIRST_WITH_RESIZE_SIZES or x.shape[:2] != y.shape[:2]:
        raise NoGradient
    dropped = ("axes", "keep_aspect_ratio_policy")
    kept = {key: value for key, value in node.attributes.items() if key not in dropped}
    helper = Node(_Y, "Resize", (_A, _B, f"{_B}/scales", _C), (_Y,), kept)

    def matrix(axis: int, units: Array) -> Array:
        none, sizes = np.zeros(0, np.float32), np.array([len(units), 1, 1, y.shape[axis]])
        return np.asarray(c.run("gradient", helper, units[:, None], none, none, sizes)[0][:, 0])

    return _separable(g, x, range(2, x.ndim), matrix)


RULES: dict[str, Rule] = {
    "AveragePool": _average_pool,
    "Conv": _conv,
    "ConvTranspose": _conv,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": _max_pool,
    "Resize": _resize,
}
