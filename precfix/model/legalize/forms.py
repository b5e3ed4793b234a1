"""Rules that keep a node's operator, and write it in a form that an older parser reads rightly."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from precfix.model.graph.edit import NotApplicable
from precfix.model.graph.model import Model, Node, schema_of
from precfix.model.legalize.refusals import LAST_OPSET_OF_8
from precfix.model.legalize.surgery import LegalizationRule, Surgery, Tensor

_LAST_IR_OF_8 = 8
_IMPLIED: Mapping[str, dict[str, Any]] = {"Trilu": {"upper": 1}, "Reshape": {"allowzero": 0}}
_DEFAULTED = {"GridSample": "mode", "ScatterND": "reduction"}
# What each reduction does to the elements before it combines them, and to the result afterwards.
_ALONE = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}


def _part_of_shape(cut: Surgery) -> Model:
    """Shape(x, start, end) = Shape(x)[start:end]."""
    start, end = cut.node.attribute("start", 0), cut.node.attribute("end", 2**31 - 1)
    return cut.end("Slice", cut.add("Shape", cut.x), [start], [end])


def _split_sizes(cut: Surgery) -> Model:
    """Spell out a Split's sizes.

    Of k parts of n elements, each has ceil(n / k), and the last has the rest.
    """
    others = len(cut.node.outputs) - 1
    length = cut.add("Gather", cut.add("Shape", cut.x), [cut.node.attribute("axis", 0) % cut.rank])
    each = cut.add("Div", cut.add("Add", length, [others]), [others + 1])
    rest = cut.add("Sub", length, cut.add("Mul", each, [others]))
    sizes = cut.add("Concat", *[each] * others, rest, axis=0)
    return cut.end_alike(cut.x, sizes, without="num_outputs")


def _every_axis(cut: Surgery) -> Model:
    """The axes that are not named get no padding, a scale of 1, or the size that they have."""
    rank, is_pad = cut.rank, cut.node.op == "Pad"
    named = [axis % rank for axis in (cut.constant(3) if is_pad else cut.node.attribute("axes"))]

    def spread(usual: Tensor, given: Tensor, parts: int = 1) -> Tensor:
        places = [
            rank + part * len(named) + named.index(axis) if axis in named else axis
            for part in range(parts)
            for axis in range(rank)
        ]
        return cut.add("Gather", cut.add("Concat", usual, given, axis=0), places)

    if is_pad:
        return cut.end_alike(cut.x, spread([0] * rank, cut.inputs[1], 2), cut.inputs[2])
    if (sizes := cut.input(3)) is not None:
        sizes = spread(cut.add("Shape", cut.x), sizes)
        return cut.end_alike(cut.x, None, None, sizes, without="axes")
    scales = spread(np.ones(rank, np.float32), cut.inputs[2])
    return cut.end_alike(cut.x, None, scales, without="axes")


def _no_axes(cut: Surgery) -> Model:
    """Spell out a reduction's axes.

    No axes mean all of them or, with noop_with_empty_axes, that each element stays alone.
    """
    if not cut.node.attribute("noop_with_empty_axes"):
        return cut.end_alike(cut.x)
    if cut.node.op == "ReduceSumSquare":
        return cut.end("Mul", cut.x, cut.x)
    return cut.end(_ALONE.get(cut.node.op, "Identity"), cut.x)


def _without_empty_inputs(cut: Surgery) -> Model:
    last = max(slot for slot, name in enumerate(cut.node.inputs) if name)
    return cut.end_alike(*cut.inputs[: last + 1])


def _first_axes(cut: Surgery) -> Model:
    """A Slice with no axes cuts as many leading ones as it has starts."""
    axes = list(range(cut.shape_of(cut.node.inputs[1])[0]))
    return cut.end_alike(*cut.inputs[:3], axes, *cut.inputs[4:])


def _first_output(cut: Surgery) -> Model:
    cut.node = replace(cut.node, outputs=cut.node.outputs[:1])
    return cut.end_alike()


def _named_outputs(cut: Surgery) -> Model:
    """Name the outputs that are left out before the last one in use."""
    if cut.node.bodies:
        raise NotApplicable("it has a body")
    last = max(slot for slot, name in enumerate(cut.node.outputs) if name)
    outputs = tuple(name or cut.fresh("unused") for name in cut.node.outputs[: last + 1])
    cut.node = replace(cut.node, outputs=outputs)
    return cut.end_alike()


def _vector_as_row(cut: Surgery) -> Model:
    """v @ M = the one row of [v] @ M."""
    product = cut.add("MatMul", cut.add("Reshape", cut.x, [1, -1]), cut.inputs[1])
    return cut.end("Gather", product, np.array(0, np.int64), axis=-2)


FORMS: Mapping[str, LegalizationRule] = {
    "implied attribute": lambda cut: cut.end_alike(**_IMPLIED[cut.node.op]),
    "default attribute": lambda cut: cut.end_alike(without=_DEFAULTED[cut.node.op]),
    "part of shape": _part_of_shape,
    "implied sizes": _split_sizes,
    "some axes": _every_axis,
    "no axes": _no_axes,
    "empty inputs": _without_empty_inputs,
    "implied axes": _first_axes,
    "unused outputs": _first_output,
    "empty outputs": _named_outputs,
    "implied kernel": lambda cut: cut.end_alike(kernel_shape=cut.shape_of(cut.node.inputs[1])[2:]),
    "vector": _vector_as_row,
}


def at_opset_17(model: Model) -> Model:
    """Answer every refusal of a "spelling" at once. No other may be left."""

    def respelled(node: Node) -> Iterator[Node]:
        if node.domain or not (schema := schema_of(node.op, LAST_OPSET_OF_8)):
            yield node
            return
        if node.op.startswith("Reduce") and "axes" in schema.attributes:
            if any(node.inputs[1:]):
                node = node.with_attributes(axes=model.weights[node.inputs[1]].array().tolist())
        elif node.op == "GridSample" and node.attribute("mode") == b"cubic":
            node = node.with_attributes(mode="bicubic")
        known = {name: a for name, a in node.attributes.items() if name in schema.attributes}
        yield replace(node, inputs=node.inputs[: schema.max_input], attributes=known)

    header = onnx.ModelProto()
    header.CopyFrom(model.header)
    header.ir_version = _LAST_IR_OF_8
    for imported in header.opset_import:
        imported.version = imported.version if imported.domain else LAST_OPSET_OF_8
    return replace(model, graph=model.graph.expand(respelled), header=header).pruned()
