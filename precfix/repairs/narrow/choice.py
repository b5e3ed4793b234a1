"""Which Convs can be narrow, and which form is fastest for each. The bounds suit a Hopper GPU."""

import math
from collections.abc import Collection, Sequence

from precfix.graph.convs import as_transposed, is_plain
from precfix.graph.model import Model, Node
from precfix.graph.opset import FIRST_WITH_PAD_INPUT
from precfix.graph.weights import FLOAT

_MOST_STRIDED_TAPS, _FEWEST_STRIDED_CHANNELS = 32, 16
_WIDENING = 4
_MOST_REPEATED_WEIGHTS = 2**16
# A kernel works on tiles of so many places and channels, and more at once are no faster.
_TILE_PLACES, _TILE_CHANNELS, _MOST_TILES = 128, 64, 80
_FEWEST_TERMS_A_PART, _ALIGNMENT = 1024, 8


def can_be_narrow(model: Model, node: Node) -> bool:
    if model.opset < FIRST_WITH_PAD_INPUT or node.kind not in ("Conv", "ConvTranspose"):
        return False
    if not is_plain(model, node):
        return False
    if not is_strided(node):
        return node.kind == "ConvTranspose" or bool(as_transposed(model, node))
    _, channels, *taps = model.weights[node.inputs[1]].shape
    count = math.prod(taps)
    return count == 1 or (count <= _MOST_STRIDED_TAPS and channels >= _FEWEST_STRIDED_CHANNELS)


def is_strided(node: Node) -> bool:
    return node.kind == "Conv" and max(node.attribute("strides", [1])) > 1


def splits_for_free(model: Model, node: Node) -> bool:
    """Whether a Conv has so few terms that its time goes into writing the result."""
    results, *terms = model.weights[node.inputs[1]].shape
    return node.kind == "Conv" and results >= _WIDENING * math.prod(terms)


def joined_convs(model: Model, node: Node, narrow: Collection[str]) -> list[Node]:
    """The two pointwise Convs whose results a node adds, as at a shortcut, if they can be one.

    Apart, their kernels can race in TensorRT-RTX 1.4.
    """
    if not adds_equal_shapes(model, node):
        return []
    makers = (model.producers.get(name) for name in node.inputs)
    convs = [m for m in makers if m and m.name in narrow and _is_pointwise(model, m)]
    return convs if len(convs) == 2 else []


def adds_equal_shapes(model: Model, node: Node) -> bool:
    if node.kind != "Add" or model.dtype(node.outputs[0]) != FLOAT:
        return False
    first, second = (model.value(name).shape or (None,) for name in node.inputs)
    return first == second and None not in first


def _is_pointwise(model: Model, node: Node) -> bool:
    return node.kind == "Conv" and max(model.weights[node.inputs[1]].shape[2:]) == 1


def is_cheap_to_repeat(model: Model, convs: Sequence[Node]) -> bool:
    """Whether computing the result twice is faster than a second pass over it."""
    return sum(model.weights[conv.inputs[1]].size for conv in convs) <= _MOST_REPEATED_WEIGHTS


def parts_for(result: Sequence[int], kernel: Sequence[int]) -> int:
    """Into how many parts to divide a long sum, so that a small result keeps the GPU busy."""
    channels, results, *taps = kernel
    places = math.prod(result) // results
    tiles = math.ceil(places / _TILE_PLACES) * math.ceil(results / _TILE_CHANNELS)
    most = min(_MOST_TILES // max(tiles, 1), channels * math.prod(taps) // _FEWEST_TERMS_A_PART)
    return next((n for n in (4, 2) if n <= most and not channels % (n * _ALIGNMENT)), 1)
