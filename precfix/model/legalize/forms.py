"""Rules that keep a node's operator, and write it in a form that older parsers read correctly."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from precfix.model.graph.edit import Input, NotApplicable, Steps
from precfix.model.graph.model import Model, Node, schema_of
from precfix.model.legalize.refusals import LAST_OPSET_OF_8
from precfix.model.legalize.rounds import LegalizationRule

_LAST_IR_OF_8 = 8
_IMPLIED: Mapping[str, dict[str, Any]] = {"Trilu": {"upper": 1}, "Reshape": {"allowzero": 0}}
_DEFAULTED = {"GridSample": "mode", "ScatterND": "reduction"}
# The elementwise operator that each reduction amounts to when it reduces over no axis.
_ALONE = {"ReduceL1": "Abs", "ReduceL2": "Abs", "ReduceLogSum": "Log"}


def _part_of_shape(steps: Steps) -> list[Node]:
    """Shape(x, start, end) = Shape(x)[start:end]."""
    start, end = steps.node.attribute("start", 0), steps.node.attribute("end", 2**31 - 1)
    return steps.end("Slice", steps.add("Shape", steps.x), [start], [end])


def _split_sizes(steps: Steps) -> list[Node]:
    """Give a Split explicit sizes.

    When n elements are split into k parts, each part has ceil(n / k) and the last has the rest.
    """
    others = len(steps.node.outputs) - 1
    length = steps.add(
        "Gather", steps.add("Shape", steps.x), [steps.node.attribute("axis", 0) % steps.rank]
    )
    each = steps.add("Div", steps.add("Add", length, [others]), [others + 1])
    rest = steps.add("Sub", length, steps.add("Mul", each, [others]))
    sizes = steps.add("Concat", *[each] * others, rest, axis=0)
    return steps.end_alike(steps.x, sizes, without="num_outputs")


def _every_axis(steps: Steps) -> list[Node]:
    """Rewrite a Pad or Resize that names some axes so that it covers all of them.

    The other axes get no padding, a scale of 1, or their present size.
    """
    rank, is_pad = steps.rank, steps.node.op == "Pad"
    named = [
        axis % rank
        for axis in (steps.input_integers(3) if is_pad else steps.node.attribute("axes"))
    ]

    def spread(usual: Input, given: str, parts: int = 1) -> str:
        places = [
            rank + part * len(named) + named.index(axis) if axis in named else axis
            for part in range(parts)
            for axis in range(rank)
        ]
        return steps.add("Gather", steps.add("Concat", usual, given, axis=0), places)

    if is_pad:
        return steps.end_alike(steps.x, spread([0] * rank, steps.inputs[1], 2), steps.inputs[2])
    if sizes := steps.input(3):
        sizes = spread(steps.add("Shape", steps.x), sizes)
        return steps.end_alike(steps.x, "", "", sizes, without="axes")
    scales = spread(np.ones(rank, np.float32), steps.inputs[2])
    return steps.end_alike(steps.x, "", scales, without="axes")


def _no_axes(steps: Steps) -> list[Node]:
    """Replace a reduction that has no axes.

    It reduces over all axes or, with noop_with_empty_axes, treats each element by itself.
    """
    if not steps.node.attribute("noop_with_empty_axes"):
        return steps.end_alike(steps.x)
    if steps.node.op == "ReduceSumSquare":
        return steps.end("Mul", steps.x, steps.x)
    return steps.end(_ALONE.get(steps.node.op, "Identity"), steps.x)


def _without_empty_inputs(steps: Steps) -> list[Node]:
    last = max(slot for slot, name in enumerate(steps.inputs) if name)
    return steps.end_alike(*steps.inputs[: last + 1])


def _first_axes(steps: Steps) -> list[Node]:
    """Give a Slice explicit axes. By default it slices one leading axis for each start."""
    axes = list(range(steps.shape_of(steps.inputs[1])[0]))
    return steps.end_alike(*steps.inputs[:3], axes, *steps.inputs[4:])


def _first_output(steps: Steps) -> list[Node]:
    steps.node = replace(steps.node, outputs=steps.node.outputs[:1])
    return steps.end_alike()


def _named_outputs(steps: Steps) -> list[Node]:
    """Name the omitted outputs that come before the last one in use."""
    if steps.node.bodies:
        raise NotApplicable("it has a subgraph")
    last = max(slot for slot, name in enumerate(steps.node.outputs) if name)
    outputs = tuple(name or steps.fresh("unused") for name in steps.node.outputs[: last + 1])
    steps.node = replace(steps.node, outputs=outputs)
    return steps.end_alike()


def _vector_as_row(steps: Steps) -> list[Node]:
    """v @ M = the one row of [v] @ M."""
    product = steps.add("MatMul", steps.add("Reshape", steps.x, [1, -1]), steps.inputs[1])
    return steps.end("Gather", product, np.array(0, np.int64), axis=-2)


FORMS: Mapping[str, LegalizationRule] = {
    "implied attribute": lambda steps: steps.end_alike(**_IMPLIED[steps.node.op]),
    "default attribute": lambda steps: steps.end_alike(without=_DEFAULTED[steps.node.op]),
    "part of shape": _part_of_shape,
    "implied sizes": _split_sizes,
    "some axes": _every_axis,
    "no axes": _no_axes,
    "empty inputs": _without_empty_inputs,
    "implied axes": _first_axes,
    "unused outputs": _first_output,
    "empty outputs": _named_outputs,
    "implied kernel": lambda steps: steps.end_alike(
        kernel_shape=steps.shape_of(steps.inputs[1])[2:]
    ),
    "vector": _vector_as_row,
}


def at_opset_17(model: Model) -> Model:
    """Convert a model to opset 17, which fixes every "spelling" refusal at once.

    The model must have no refusals of any other kind.
    """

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
