"""Cast the tensors inside a sequence or an optional. ONNX needs a Loop or an If for this."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from precfix.model.graph.model import Graph, Names, Node, Value, make_node
from precfix.model.graph.weights import Weight
from precfix.model.onnx_io.parse import read_value

# Loop carries sequences from opset 13 on, and If returns optionals from 16 on.
FIRST_OPSETS = {"sequence_type": 13, "optional_type": 16}


def content(value: Value) -> Value | None:
    """Return the type that a sequence or an optional contains, or None for any other value."""
    kind = value.container.WhichOneof("value") if value.container else None
    return read_value(getattr(value.container, kind).elem_type) if kind in FIRST_OPSETS else None


def element_type(value: Value) -> int:
    """Return the type of a tensor, or of the tensors inside a sequence or an optional."""
    inner = content(value)
    return value.dtype if inner is None else element_type(inner)


def type_proto(value: Value) -> onnx.TypeProto:
    return value.container or helper.make_tensor_type_proto(value.dtype, value.shape)


def with_elements(value: Value, dtype: int) -> Value:
    """Return the value with the element type `dtype`, also inside a sequence or an optional."""
    if (inner := content(value)) is None:
        return replace(value, dtype=dtype)
    held = type_proto(with_elements(inner, dtype))
    if type_proto(value).HasField("sequence_type"):
        return Value(container=helper.make_sequence_type_proto(held))
    return Value(container=helper.make_optional_type_proto(held))


@dataclass
class ContainerCaster:
    """Writes the nodes that cast a container.

    `values` and `weights` collect the tensors and the constants that the new nodes define.
    """

    names: Names
    values: dict[str, Value] = field(default_factory=dict)
    weights: dict[str, Weight] = field(default_factory=dict)

    def cast(self, source: str, wanted: Value, nodes: list[Node]) -> str:
        """Append the nodes that give `source` the type `wanted`, and return their result."""
        result, inner = self._name(source, "cast", wanted), content(wanted)
        if inner is None:
            nodes.append(make_node("Cast", [source], result, to=wanted.dtype))
        elif type_proto(wanted).HasField("sequence_type"):
            self._sequence(source, result, inner, nodes)
        else:
            self._optional(source, result, inner, nodes)
        return result

    def _name(self, source: str, label: str, value: Value) -> str:
        name = self.names.fresh(f"{source}/{label}")
        self.values[name] = value
        return name

    def _sequence(self, source: str, result: str, inner: Value, nodes: list[Node]) -> None:
        wanted = self.values[result]
        number, flag = Value(TensorProto.INT64, ()), Value(TensorProto.BOOL, ())
        length, trip = (self._name(source, label, number) for label in ("length", "trip"))
        always, going, still = (self._name(source, "going", flag) for _ in range(3))
        empty, before, after = (self._name(source, "items", wanted) for _ in range(3))
        self.weights[always] = Weight.of(np.array(True))
        item = self.names.fresh(f"{source}/item")
        body = [
            make_node("Identity", [going], still),
            make_node("SequenceAt", [source, trip], item),
        ]
        body.append(make_node("SequenceInsert", [before, self.cast(item, inner, body)], after))
        bodies = {"body": Graph(result, (trip, going, before), (still, after), tuple(body))}
        nodes += [
            make_node("SequenceLength", [source], length),
            make_node("SequenceEmpty", [], empty, dtype=inner.dtype),
            Node(result, "Loop", (length, always, empty), (result,), bodies=bodies),
        ]

    def _optional(self, source: str, result: str, inner: Value, nodes: list[Node]) -> None:
        present = self._name(source, "present", Value(TensorProto.BOOL, ()))
        full, empty = (self._name(source, "held", self.values[result]) for _ in range(2))
        item = self.names.fresh(f"{source}/item")
        taken = [make_node("OptionalGetElement", [source], item)]
        taken.append(make_node("Optional", [self.cast(item, inner, taken)], full))
        absent = make_node("Optional", [], empty, type=type_proto(inner))
        bodies = {
            "then_branch": Graph(full, (), (full,), tuple(taken)),
            "else_branch": Graph(empty, (), (empty,), (absent,)),
        }
        nodes.append(make_node("OptionalHasElement", [source], present))
        nodes.append(Node(result, "If", (present,), (result,), bodies=bodies))
