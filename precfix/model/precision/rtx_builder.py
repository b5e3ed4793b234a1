"""Predict where TensorRT-RTX does not give a Conv or GEMM layer the precision that its types state.

The builder removes Casts to FP32 around a layer, and then runs it with FP16 weights. Release 1.4
accumulates FP16 operands in FP32 only in two kinds of kernel: flash attention, and a GEMM that is
fused with a following FP32 operator. It cannot load a kernel that has an FP32 GEMM and a Cast.
These rules follow the layers that releases 1.4 and 1.7 build. They assume the worse kernel where
the two differ, or where a pattern is unknown.
"""

import heapq
from collections.abc import Collection, Iterator

from precfix.model.graph.model import SHAPE_READERS, Model, Node
from precfix.model.graph.operators import COMPUTE_BOUND, CONVS, MATRIX_PRODUCTS, MOVEMENT, NORMS
from precfix.model.graph.weights import FLOAT, REDUCED
from precfix.model.precision.fusion import POINTWISE, attention_pairs

_COPIES = frozenset({"Identity", "Cast"})
# The builder moves Casts past these operators, and removes those that cancel out.
_VIEWS = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"})
_ON_SCORES = _COPIES | {"Add", "Sub", "Mul", "Div", "Where"}
_LARGEST_HEAD = 256
_NEVER_IN_EPILOGUES = COMPUTE_BOUND.union(
    NORMS,
    ("Softmax", "LogSoftmax", "Sin", "Cos", "Atan"),
    ("Resize", "Concat", "Split", "Slice", "Gather"),
)


def demoted_layers(model: Model) -> set[str]:
    """Find the FP32 layers between two Casts, which the builder runs in the narrower type."""
    found = {node.name for node in _fp32_layers(model) if _is_between_casts(model, node)}
    return found - in_flash_attention(model) if found else found


def fused_casts(model: Model) -> dict[str, Node]:
    """Map FP32 layers to the first node that may bring a change of type into their kernels.

    That node is a Cast to a narrower type, or reads a Cast from one.
    """
    nodes = [*model.nodes.values()]
    positions = {node.name: index for index, node in enumerate(nodes)}

    def first_cast(layer: Node) -> Node | None:
        """Follow the layer's result in graph order. A kernel has only one output."""
        pending, seen = [positions[layer.name]], set[str]()
        while pending:
            node = nodes[heapq.heappop(pending)]
            if node is not layer and _has_cast(model, node):
                return node
            readers = [each for name in node.outputs for each in _readers(model, name, ())]
            if node.outputs[0] in model.interface or not all(map(_may_be_in_epilogue, readers)):
                return None
            for name in {reader.name for reader in readers} - seen:
                seen.add(name)
                heapq.heappush(pending, positions[name])
        return None

    found = {layer.name: node for layer in _fp32_layers(model) if (node := first_cast(layer))}
    in_flash = _in_fp16_attention(model) if found else ()
    return {name: node for name, node in found.items() if name not in in_flash}


def _fp32_layers(model: Model) -> Iterator[Node]:
    """Yield the FP32 Conv and GEMM layers. One whose input is dequantized runs in INT8."""
    for node in model.nodes.values():
        if node.kind in CONVS | MATRIX_PRODUCTS and model.dtype(node.outputs[0]) == FLOAT:
            operand = model.origin(node.inputs[computed_operand(model, node)], _VIEWS)
            if not (maker := model.producers.get(operand)) or maker.kind != "DequantizeLinear":
                yield node


def _in_fp16_attention(model: Model) -> set[str]:
    """Find the FP32 MatMuls whose Casts only ask flash attention for FP32 accumulators.

    That kernel does not load if only the second MatMul asks.
    """

    def asks(node: Node) -> bool:
        return _is_between_casts(model, node) and _is_widened(model, node.inputs[1])

    flash, found = in_flash_attention(model), set[str]()
    for names in attention_pairs(model).items():
        second, first = map(model.nodes.__getitem__, names)
        is_narrow = model.dtype(second.outputs[0]) in REDUCED
        if first.name in flash and asks(first) and (is_narrow or asks(second)):
            found.update(names)
    return found


def _is_between_casts(model: Model, node: Node) -> bool:
    widened = _is_widened(model, node.inputs[computed_operand(model, node)])
    readers = [*_readers(model, node.outputs[0], _VIEWS)]
    return bool(widened and readers) and all(
        reader.kind == "Cast" and model.dtype(reader.outputs[0]) in REDUCED for reader in readers
    )


def _may_be_in_epilogue(node: Node) -> bool:
    reduces = node.kind.startswith("Reduce") or node.kind.endswith("Pool")
    return not reduces and node.kind not in _NEVER_IN_EPILOGUES


def _has_cast(model: Model, node: Node) -> bool:
    """Whether a node changes its result to a narrower type, or reads a tensor that has one."""
    narrows = model.dtype(node.outputs[0]) in REDUCED
    return narrows or any(_is_widened(model, name) for name in node.inputs)


def _is_widened(model: Model, tensor: str) -> bool:
    source = model.producers.get(model.origin(tensor, _VIEWS))
    return bool(source and source.kind == "Cast" and model.dtype(source.inputs[0]) in REDUCED)


def computed_operand(model: Model, node: Node) -> int:
    """Return the index of a layer's first input that is not a constant, or a Cast of one."""
    return int(model.origin(node.inputs[0], _COPIES) in model.weights and len(node.inputs) > 1)


def in_flash_attention(model: Model) -> set[str]:
    """Find the MatMuls of the attention blocks whose fused kernel can accumulate in FP32."""
    found: set[str] = set()
    for names in attention_pairs(model).items():
        second, first = map(model.nodes.__getitem__, names)
        softmax = model.producers.get(model.origin(second.inputs[0], _COPIES))
        is_plain = [softmax] == [*_readers(model, first.outputs[0], _ON_SCORES)]
        is_plain &= all(n.kind in _VIEWS for n in _readers(model, second.outputs[0], _COPIES))
        shapes = (model.value(name).shape or () for name in (first.inputs[0], second.inputs[1]))
        heads = (shape[-1] if len(shape) > 3 else None for shape in shapes)
        if is_plain and all(isinstance(size, int) and size <= _LARGEST_HEAD for size in heads):
            found.update(names)
    return found


def takes_epilogue(model: Model, node: Node) -> bool:
    """Whether a node is a GEMM that can be fused with the pointwise nodes after it.

    The builder reshapes an input that has more axes or a dynamic batch, which prevents that. It
    also takes over a Reshape that only joins rows.
    """
    shape = model.value(node.inputs[0]).shape or ()
    before = model.value(model.origin(node.inputs[0], _COPIES | {"Reshape", "Flatten"})).shape
    if len(shape) == 2 and (not before or before[-1] == shape[-1]):
        shape = before or ()
    has_plain_rows = len(shape) == 2 or (len(shape) == 3 and isinstance(shape[0], int))
    return has_plain_rows and _has_matrix(model, node)


def may_be_merged(model: Model, node: Node) -> bool:
    """Whether another GEMM reads the same tensor. The builder merges such GEMMs instead."""
    shared = model.origin(node.inputs[0], _VIEWS | _COPIES)
    readers = _readers(model, shared, _VIEWS | _COPIES)
    return any(each.name != node.name and _has_matrix(model, each) for each in readers)


def may_lose_epilogue(model: Model, node: Node) -> bool:
    """Whether the pointwise nodes after a GEMM lead to a reduction, whose kernel can take them.

    A kernel takes no nodes from before a change of rank.
    """
    rank = len(model.value(node.outputs[0]).shape or ())
    pending, seen = [node], set[str]()
    while pending:
        for reader in _readers(model, pending.pop().outputs[0], _VIEWS | _COPIES):
            shape = model.value(reader.inputs[0]).shape
            if reader.kind in POINTWISE:
                shape = model.value(reader.outputs[0]).shape
            if reader.name in seen or (rank and shape is not None and len(shape) != rank):
                continue
            seen.add(reader.name)
            if reader.kind in POINTWISE | {"Where"}:
                pending.append(reader)
            elif reader.kind not in COMPUTE_BOUND | MOVEMENT:
                return True
    return False


def _has_matrix(model: Model, node: Node) -> bool:
    kernel = model.weights.get(node.inputs[1]) if node.kind in ("MatMul", "Gemm") else None
    return kernel is not None and len(kernel.shape) == 2


def _readers(model: Model, tensor: str, through: Collection[str]) -> Iterator[Node]:
    """Yield the nodes that read a tensor's values, directly or through the given operators."""
    for node in dict.fromkeys(node for node, _ in model.uses(tensor)):
        if node.kind in through:
            yield from _readers(model, node.outputs[0], through)
        elif node.kind not in SHAPE_READERS:
            yield node
