"""Divide queries, keys and values into attention heads in one step instead of three.

    heads(x Wq), heads(x Wk), heads(x Wv) = split(heads(x [Wq Wk Wv]))

`heads` reshapes [batch, tokens, heads * depth] and swaps the middle axes. TensorRT fuses the
three MatMuls by itself, but runs a separate kernel for each `heads`, which this rewrite avoids.

Where queries and keys are made from x + p, with constant positions p, and values from x alone, p
moves into the bias: (x + p) W = x W + p W.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from precfix.model.graph.edit import Steps
from precfix.model.graph.model import SHAPE_READERS, Model, Node, make_node
from precfix.model.graph.weights import Array
from precfix.repairs.rewrites.matching import Editor
from precfix.repairs.rewrites.sizes import Size, SizeOf, sizes_of, with_ranks

_HEADS_FIRST, _KEYS = [0, 2, 1, 3], [0, 2, 3, 1]
_FIRST_OPSET_WITH_SPLIT_INPUT = 13
# A bias with a row for each token is read in every run, so it must not far exceed the weights.
_MOST_TOKENS_A_CHANNEL = 8


@dataclass(frozen=True)
class _Heads:
    count: int
    depth: int
    transpose: Node


@dataclass(frozen=True)
class _Projection:
    """The value `(source @ kernel + bias) * factor`, which ends in `heads`."""

    source: str
    product: Node
    bias: Array | None
    factor: float
    heads: _Heads


def pack_heads(editor: Editor) -> Model:
    """Merge the projections of each attention, so that the heads are split off only once."""
    model = editor.model
    editor = editor.on(with_ranks(model), overlooked=SHAPE_READERS)
    changes = _packed(editor, _groups(_projections(editor)))
    for node in model.graph.nodes:
        if node.kind == "Split" and (parts := _parts(editor, node)):
            changes |= _divide(Steps(editor, node), node.inputs[0], parts)
    return editor.finish(lambda node: changes.get(node.name)) if changes else model


def pack_positions(editor: Editor) -> Model:
    """Pack the projections whose inputs differ only by constant position embeddings."""
    model = editor.model
    editor = editor.on(with_ranks(model), overlooked=SHAPE_READERS)
    groups = _groups(_before_positions(editor, found) for found in _projections(editor))
    mixed = (group for group in groups if len({p.product.inputs[0] for p in group}) > 1)
    changes = _packed(editor, mixed)
    return editor.finish(lambda node: changes.get(node.name)) if changes else model


def _packed(editor: Editor, groups: Iterable[list[_Projection]]) -> dict[str, list[Node]]:
    changes: dict[str, list[Node]] = {}
    for group in groups:
        steps = Steps(editor, group[0].product)
        changes |= _divide(steps, _joined(steps, group), [member.heads for member in group])
    return changes


def _groups(projections: Iterable[_Projection]) -> list[list[_Projection]]:
    groups: dict[tuple[str, int], list[_Projection]] = {}
    for found in projections:
        groups.setdefault((found.source, found.heads.depth), []).append(found)
    return [group for group in groups.values() if len(group) > 1]


def _projections(editor: Editor) -> Iterator[_Projection]:
    products = (node for node in editor.model.graph.nodes if node.kind == "MatMul")
    return filter(None, (_projection(editor, node) for node in products))


def _before_positions(editor: Editor, found: _Projection) -> _Projection:
    """If a constant was added to the projection's input, move it into the bias."""
    if (added := editor.with_constant(editor.made_by(found.source, "Add"))) is None:
        return found
    (source, positions), kernel = added, editor.array(found.product.inputs[1])
    shape = editor.model.value(source).shape or ()
    fits = len(shape) == 3 and positions.shape in (shape, shape[1:], (1, *shape[1:]))
    if not fits or positions.size > _MOST_TOKENS_A_CHANNEL * len(kernel) ** 2:
        return found
    bias = positions.astype(np.float64) @ kernel + (0 if found.bias is None else found.bias)
    return replace(found, source=source, bias=bias.astype(np.float32))


def _projection(editor: Editor, product: Node) -> _Projection | None:
    kernel = editor.model.weights.get(product.inputs[1])
    if kernel is None or len(kernel.shape) != 2 or not editor.is_fp32(product):
        return None
    chain, bias, factor = [product.inputs[0], product.outputs[0]], None, 1.0
    adder = editor.sole_reader(chain[-1], "Add")
    if adder and (added := editor.with_constant(adder)) and added[1].shape == kernel.shape[1:]:
        chain, bias = [*chain, adder.outputs[0]], added[1]
    scaler = editor.sole_reader(chain[-1], "Mul")
    if scaler and (by := editor.with_constant(scaler)) and by[1].shape in ((), (1,)):
        chain, factor = [*chain, scaler.outputs[0]], by[1].item()
    heads = _heads(editor, chain, kernel.shape[1])
    return _Projection(product.inputs[0], product, bias, factor, heads) if heads else None


def _parts(editor: Editor, split: Node) -> list[_Heads]:
    """Return the heads of each part, where one MatMul's output is split along its last axis."""
    if split.attribute("axis", 0) not in (-1, 2) or not editor.is_fp32(split):
        return []
    parts = []
    for name in split.outputs:
        width = (editor.model.value(name).shape or (None,))[-1]
        if isinstance(width, int) and (heads := _heads(editor, [split.inputs[0], name], width)):
            parts.append(heads)
    alike = len(parts) == len(split.outputs) > 1 and len({part.depth for part in parts}) == 1
    return parts if alike else []


def _heads(editor: Editor, chain: Sequence[str], width: int) -> _Heads | None:
    """Match a Reshape and a Transpose into heads.

    `chain` are tensors that share batch and tokens. The last has `width` channels.
    """
    reshape = editor.sole_reader(chain[-1], "Reshape")
    transpose = editor.sole_reader(reshape.outputs[0], "Transpose") if reshape else None
    if not (reshape and transpose and transpose.attribute("perm") in (_HEADS_FIRST, _KEYS)):
        return None
    sizes = sizes_of(editor.model, reshape.inputs[1])
    if sizes is None or len(sizes) != 4 or editor.rank(chain[-1]) != 3:
        editor.refusals[reshape.name] = "its target shape cannot be determined"
        return None
    kept = [_is_kept(editor, chain, reshape, axis, sizes[axis]) for axis in (0, 1)]
    count, depth = (size if isinstance(size, int) else 0 for size in sizes[2:])
    if all(kept) and min(count, depth) == -1 and max(count, depth) > 0:
        count, depth = (width // depth, depth) if count == -1 else (count, width // count)
    # The number of elements is the same, so if three axes match, the fourth does too.
    if any(kept) and count > 0 and count * depth == width:
        return _Heads(count, depth, transpose)
    editor.refusals[reshape.name] = "it may change the batch or token axis"
    return None


def _is_kept(editor: Editor, chain: Sequence[str], reshape: Node, axis: int, size: Size) -> bool:
    own = (editor.model.value(chain[-1]).shape or ())[axis]
    if isinstance(size, SizeOf):
        same_name = size.name is not None and size.name == own
        return same_name or (size.axis == axis and size.tensor in chain)
    if size == 0:
        return not reshape.attribute("allowzero", 0)
    return size == own


def _joined(steps: Steps, group: Sequence[_Projection]) -> str:
    weights = steps.model.weights
    kernels = [weights[p.product.inputs[1]].array() * np.float32(p.factor) for p in group]
    kernel = steps.constant("kernel", np.concatenate(kernels, axis=1))
    flat = steps.add("MatMul", group[0].source, kernel)
    if all(member.bias is None for member in group):
        return flat
    biases = [
        np.zeros_like(own[0]) if member.bias is None else member.bias * np.float32(member.factor)
        for member, own in zip(group, kernels, strict=True)
    ]
    rows = np.broadcast_shapes(*(bias.shape[:-1] for bias in biases))
    joined = np.concatenate([np.broadcast_to(b, (*rows, b.shape[-1])) for b in biases], axis=-1)
    return steps.add("Add", flat, steps.constant("bias", joined))


def _divide(steps: Steps, flat: str, parts: Sequence[_Heads]) -> dict[str, list[Node]]:
    """Split the packed tensor into its heads.

    The replaced node is kept for nodes that read only its shape, and dropped if there are none.
    """
    counts, names = [part.count for part in parts], steps.editor.names
    packed = steps.reshape(flat, 0, 0, sum(counts), parts[0].depth)
    packed = steps.add("Transpose", packed, perm=_HEADS_FIRST)
    changes: dict[str, list[Node]] = {}
    outputs = []
    for last in (part.transpose for part in parts):
        if last.attribute("perm") == _KEYS:
            outputs.append(keys := names.fresh(f"{last.name}/heads"))
            swap = make_node("Transpose", [keys], last.outputs[0], last.name, perm=[0, 1, 3, 2])
            changes[last.name] = [swap]
        else:
            outputs.append(last.outputs[0])
            changes[last.name] = []
    inputs, attributes = [packed], dict[str, object](axis=1)
    if steps.model.opset >= _FIRST_OPSET_WITH_SPLIT_INPUT:
        inputs.append(steps.integers("split", *counts))
    else:
        attributes["split"] = counts
    split = Node(names.fresh(f"{steps.node.name}/Split"), "Split", tuple(inputs), tuple(outputs))
    return changes | {
        steps.node.name: [*steps.nodes, split.with_attributes(**attributes), steps.node]
    }
