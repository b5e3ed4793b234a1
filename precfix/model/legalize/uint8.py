"""Confine uint8 to a model's inputs and outputs, the only place where TensorRT supports it.

Even there it can only be cast from or to a float. Each uint8 tensor inside the model therefore gets
a float twin with the same integer values, which are exact in FP16 too, and the nodes are rewritten
to work on the twins.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from precfix.model.graph.edit import Edit, NotApplicable, Steps, require
from precfix.model.graph.model import SHAPE_READERS, Model, Node
from precfix.model.graph.operators import COMPARISONS, MOVEMENT
from precfix.model.graph.weights import FLOAT, numpy_type
from precfix.model.legalize.quantizers import QUANTIZERS
from precfix.model.legalize.refusals import NEVER, Refusal
from precfix.model.legalize.rounds import Legalized, settled

_UINT8, _INT32 = TensorProto.UINT8, TensorProto.INT32
# These give the same result for floats, since they only pick among their operands or compare them.
_PICKING = MOVEMENT | COMPARISONS | SHAPE_READERS | frozenset(
    {"Abs", "Sign", "Max", "Min", "Clip", "Pad", "MaxPool", "ReduceMax", "ReduceMin", "ArgMax"}
    | {"ArgMin", "TopK", "NonZero", "ScatterND", "ScatterElements", "Resize"}
)  # fmt: skip
_WRAPPING = frozenset({"Add", "Sub", "Mul", "Div", "Mod"})


def uint8_refusals(model: Model, node: Node) -> Iterator[Refusal]:
    if _misplaces_uint8(model, node) and node.op not in QUANTIZERS:
        what = "it supports uint8 only as an input or an output that is cast from or to a float"
        remedy = "Cast the input to float32 first, and the output to uint8 last"
        yield Refusal(node, "uint8", NEVER, what, remedy)


def _misplaces_uint8(model: Model, node: Node) -> bool:
    if node.domain or _UINT8 not in map(model.dtype, (*node.inputs, *node.outputs)):
        return False
    if node.op != "Cast":
        return True
    (source,), (result,) = node.inputs, node.outputs
    if model.is_float(result):
        return source not in model.graph.inputs
    return not model.is_float(source) or result not in model.graph.outputs


def with_uint8_at_the_ends(model: Model) -> Legalized:
    """Rewrite each uint8 node that has an exact equivalent in floats. Other nodes stay refused."""
    twins, origins = _Twins(model), dict[str, Node]()

    def replacement(node: Node) -> list[Node] | None:
        read = node.kind == "Cast" and model.dtype(node.outputs[0]) == _UINT8
        if not _misplaces_uint8(model, node) and not (read and model.uses(node.outputs[0])):
            return None
        try:
            made = twins.nodes_for(node)
        except NotApplicable:
            return None
        origins.update({each.name: node for each in made})
        return made

    changed = twins.edit.finish(replacement)
    return Legalized(model if changed is model else settled(model, changed), origins)


class _Twins:
    """Rewrites nodes to use float twins. A Cast restores each uint8 output, in case it is read."""

    def __init__(self, model: Model) -> None:
        self.edit, self._model, self._twins = Edit(model), model, dict[str, str]()

    def nodes_for(self, node: Node) -> list[Node]:
        steps = Steps(self.edit, node)
        if node.op in QUANTIZERS:
            return self._quantizer(steps)
        if node.op == "Cast":
            return self._cast(steps)
        if node.op in _WRAPPING:
            operands = (steps.add("Cast", self._read(steps, n), to=_INT32) for n in node.inputs)
            return self._wrapped(steps, self._in_place(steps, node.op, *operands))
        interpolates = node.op == "Resize" and node.attribute("mode", b"nearest") != b"nearest"
        combines = node.attribute("reduction") in (b"add", b"mul")
        require(node.op in _PICKING and not interpolates and not combines, "floats would differ")
        inputs = tuple(self._read(steps, name) for name in node.inputs)
        results = [name for name in node.outputs if self._model.dtype(name) == _UINT8]
        twins = {name: self.edit.names.fresh(f"{name}/float") for name in results}
        outputs = tuple(twins.get(name, name) for name in node.outputs)
        steps.nodes.append(replace(node, inputs=inputs, outputs=outputs))
        for name, twin in twins.items():
            self._write(steps, name, twin)
        return steps.nodes

    def _read(self, steps: Steps, tensor: str) -> str:
        if self._model.dtype(tensor) != _UINT8:
            return tensor
        return self._twins.get(tensor) or steps.add("Cast", tensor, to=FLOAT)

    def _write(self, steps: Steps, tensor: str, twin: str) -> list[Node]:
        self._twins[tensor] = twin
        steps.add("Cast", twin, to=_UINT8)
        steps.nodes[-1] = replace(steps.nodes[-1], outputs=(tensor,))
        return steps.nodes

    def _in_place(self, steps: Steps, op: str, *inputs: str, **attributes: object) -> str:
        """Add the node that takes over the name of the one that is replaced."""
        result = steps.add(op, *inputs, **attributes)
        steps.nodes[-1] = replace(steps.nodes[-1], name=steps.node.name)
        return result

    def _wrapped(self, steps: Steps, whole: str, dtype: int = _INT32) -> list[Node]:
        """End with the low byte of an integer, which is how uint8 arithmetic wraps around."""
        require(self._model.opset >= 10, "this opset has no Mod")
        byte = steps.add("Mod", whole, steps.constant("byte", np.array(256, numpy_type(dtype))))
        return self._write(steps, steps.node.outputs[0], steps.add("Cast", byte, to=FLOAT))

    def _cast(self, steps: Steps) -> list[Node]:
        (source,), (result,) = steps.node.inputs, steps.node.outputs
        before, after = self._model.dtype(source), self._model.dtype(result)
        if after != _UINT8:
            return steps.end("Cast", self._read(steps, source), to=after)
        if before in (_UINT8, TensorProto.BOOL):
            twin = self._in_place(steps, "Cast", self._twins.get(source, source), to=FLOAT)
            return self._write(steps, result, twin)
        whole = TensorProto.INT64 if before == TensorProto.INT64 else _INT32
        return self._wrapped(steps, self._in_place(steps, "Cast", source, to=whole), whole)

    def _quantizer(self, steps: Steps) -> list[Node]:
        """Write out the arithmetic of an unpaired Q or DQ, such as one on an input or output."""
        model, node = self._model, steps.node
        scale, zero = (model.scalar(name) if name else 0 for name in (*node.inputs, "")[1:3])
        if not scale or zero is None or node.inputs[0] in model.weights:
            raise NotApplicable("it has no single scale, or belongs to a constant")
        step, offset, low, high = (
            steps.constant("constant", np.array(value, np.float32))
            for value in (scale, zero, 0, 255)
        )
        if node.op == "DequantizeLinear":
            given = node.inputs[0] in self._twins or node.inputs[0] in model.graph.inputs
            require(given, "it is one of a pair")
            centred = steps.add("Sub", self._read(steps, node.inputs[0]), offset)
            return steps.end("Mul", centred, step)
        readers = {reader.kind for reader, _ in model.uses(node.outputs[0])}
        require(readers != {"DequantizeLinear"} and model.opset >= 11, "it is one of a pair")
        whole = steps.add("Add", steps.add("Round", steps.add("Div", node.inputs[0], step)), offset)
        return self._write(steps, node.outputs[0], self._in_place(steps, "Clip", whole, low, high))
