"""Compute an FP32 Conv on FP16 operands, with its sum, bias and result in FP32.

That is as exact as TF32, and faster. The Conv becomes a ConvTranspose, whose kernel in TensorRT-RTX
adds up in FP32 and hands that sum, unrounded, to the Cast and the Add that are fused into it.

A Conv that is split too gets twice the terms, and about 16 bits in place of 11. With A the FP16
value of a, B that of (1 - k) b, and k = 1/32:

    a b ≈ A B + (A + (a - A) / k) (b - B)

The second term is small, so it matters little that its factors are rounded as well.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from precfix.formats import FP16
from precfix.graph.convs import as_transposed, is_plain, mirrored
from precfix.graph.model import Model, Node, make_node
from precfix.graph.weights import FLOAT, Array, Weight
from precfix.repairs.expansion import Expansion

_HALF = FP16.onnx_type
_SHARE = np.float32(1 / 32)
_COARSENER = np.array(2.0**13, np.float32)
_FIRST_OPSET_WITH_SLICE_INPUTS = 10
# A strided Conv is computed at every place, and most are dropped. That pays only within these.
_MOST_WASTE, _FEWEST_STRIDED_CHANNELS = 4, 16
_WIDENING = 4


def can_be_narrow(model: Model, node: Node) -> bool:
    if model.opset < _FIRST_OPSET_WITH_SLICE_INPUTS:
        return False
    if node.kind == "ConvTranspose":
        return is_plain(model, node)
    if not as_transposed(model, node):
        return False
    waste = 1 if _is_pointwise(model, node) else math.prod(node.attribute("strides", [1]))
    channels = model.weights[node.inputs[1]].shape[1]
    return waste == 1 or (waste <= _MOST_WASTE and channels >= _FEWEST_STRIDED_CHANNELS)


def splits_for_free(model: Model, node: Node) -> bool:
    """Whether a Conv has so few terms that its time goes into writing the result."""
    results, *terms = model.weights[node.inputs[1]].shape
    return node.kind == "Conv" and results >= _WIDENING * math.prod(terms)


def joined_convs(model: Model, node: Node, narrow: Collection[str]) -> list[Node]:
    """The two pointwise Convs whose results a node adds, as at a shortcut, if they can be one.

    Apart, their kernels can race in TensorRT-RTX 1.4.
    """
    if node.kind != "Add" or model.dtype(node.outputs[0]) != FLOAT:
        return []
    makers = (model.producers.get(name) for name in node.inputs)
    convs = [m for m in makers if m and m.name in narrow and _is_pointwise(model, m)]
    first, second = (model.value(name).shape for name in node.inputs)
    return convs if len(convs) == 2 and first and first == second and None not in first else []


def _is_pointwise(model: Model, node: Node) -> bool:
    return node.kind == "Conv" and max(model.weights[node.inputs[1]].shape[2:]) == 1


def with_narrow_products(model: Model, narrow: Collection[str], split: Collection[str]) -> Model:
    """`narrow` are Convs in FP32, and those of them in `split` get twice the terms."""
    steps = Expansion(model, "narrow")

    def rule(node: Node) -> Node:
        convs = [node] if node.name in narrow else joined_convs(model, node, narrow)
        if not convs:
            return node
        result = steps.add("Cast", _product(steps, convs, split), to=FLOAT)
        result = _with_biases(steps, convs, result)
        if node.kind == "Conv" and not _is_pointwise(model, node):
            result = _strided(steps, node, result, FLOAT)
        return make_node("Identity", [result], node.outputs[0], node.name)

    return steps.finish(rule)


def _product(steps: Expansion, convs: Sequence[Node], split: Collection[str]) -> str:
    model, operands, kernels = steps.model, list[str](), list[Weight]()
    for conv in convs:
        source, kernel = conv.inputs[0], model.weights[conv.inputs[1]]
        kernel = mirrored(kernel) if conv.kind == "Conv" else kernel
        factors = [source, _second_factor(steps, source)] if conv.name in split else [source]
        kernels += _split_kernel(kernel) if conv.name in split else [kernel]
        for factor in factors:
            half = steps.add("Cast", factor, dtype=_HALF, to=_HALF)
            pointwise = _is_pointwise(model, conv)
            operands.append(_strided(steps, conv, half, _HALF) if pointwise else half)
    if len(operands) > 1:
        operands = [steps.add("Concat", *operands, dtype=_HALF, axis=1)]
    weights = steps.constant("kernel", Weight.stacked(kernels).cast(_HALF))
    own = {name: convs[0].attribute(name) for name in convs[0].attributes}
    attributes = as_transposed(model, convs[0]) or own
    return steps.add("ConvTranspose", operands[0], weights, dtype=_HALF, **attributes)


def _second_factor(steps: Expansion, source: str) -> str:
    head = steps.head(source, _COARSENER)
    gain = steps.constant("gain", np.array(1 / _SHARE))
    return steps.add("Add", head, steps.add("Mul", steps.add("Sub", source, head), gain))


def _split_kernel(kernel: Weight) -> list[Weight]:
    def most(values: Array) -> Array:
        return (values * (1 - _SHARE)).astype(np.float16).astype(np.float32)

    return [
        kernel.through(most, "most", kernel.shape),
        kernel.through(lambda values: values - most(values), "rest", kernel.shape),
    ]


def _with_biases(steps: Expansion, convs: Sequence[Node], result: str) -> str:
    weights = steps.model.weights
    biases = [weights[name].array() for conv in convs for name in conv.inputs[2:] if name]
    if not biases:
        return result
    places = [1] * len(weights[convs[0].inputs[1]].shape[2:])
    return steps.add("Add", result, steps.constant("bias", np.sum(biases, 0).reshape(-1, *places)))


def _strided(steps: Expansion, conv: Node, tensor: str, dtype: int) -> str:
    if max(strides := conv.attribute("strides", [1])) == 1:
        return tensor
    return steps.add(
        "Slice",
        tensor,
        steps.integers("starts", *[0] * len(strides)),
        steps.integers("ends", *[np.iinfo(np.int32).max] * len(strides)),
        steps.integers("axes", *range(2, 2 + len(strides))),
        steps.integers("steps", *strides),
        dtype=dtype,
    )
