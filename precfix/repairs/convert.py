"""Apply a plan: a pure function from a full-precision model to a strongly typed one."""

import math
from collections import ChainMap
from dataclasses import dataclass, replace

import numpy as np

from precfix.model.graph.model import (
    SHAPE_READERS,
    Graph,
    Model,
    Names,
    Node,
    Value,
    is_standard,
    make_node,
)
from precfix.model.graph.operators import FIRST_WITH_CLIP_INPUTS, WITH_TF32
from precfix.model.graph.weights import DOUBLE, FLOAT, FLOATS, Weight, fits_fp16
from precfix.model.legalize.dla.limits import MOST_BOUND, clip_bounds
from precfix.model.normalize.interface import declared
from precfix.model.normalize.types import RESULT_TYPE_ATTRIBUTES
from precfix.model.onnx_io.containers import ContainerCaster, element_type
from precfix.model.precision.rtx_builder import takes_epilogue
from precfix.model.precision.scaling_rules import RELU_BEYOND
from precfix.model.precision.structure import Structure
from precfix.plan import ConstantEdit, Plan, RoundedWeight
from precfix.repairs.guards import with_guards
from precfix.repairs.int8.quantizers import stored_ranges, with_quantizers
from precfix.repairs.products import with_split_products
from precfix.repairs.references import check_references
from precfix.repairs.scaling import operand_exponents
from precfix.targets.formats import FP16
from precfix.targets.kernels import kernels_of
from precfix.targets.precision import Precision

# 2**14 and 2**-14 are the extreme powers of two whose reciprocals are normal in FP16 too.
_LONGEST_FP16_STEP = 14
_LONGEST_FP32_STEP = 126


@dataclass(frozen=True)
class _Form:
    """The type and scale in which a tensor is stored. `limit` clips its unscaled magnitude."""

    dtype: int
    exponent: int = 0
    limit: float | None = None


@dataclass(frozen=True)
class _Scope:
    """The graph being written, and the converted tensors that it can see."""

    nodes: list[Node]
    made: ChainMap[tuple[str, _Form], str]


def convert(structure: Structure, plan: Plan, *, guarded: bool = True) -> Model:
    """Apply a plan.

    The result keeps the names, order and types of the model's inputs and outputs. Only a strongly
    typed builder needs it to be `guarded`.
    """
    converter = _Converter(structure, plan)
    typed = with_quantizers(structure.model, converter.run(), plan, converter.reads)
    typed = with_split_products(structure.model, typed, plan.split_products)
    return with_guards(typed, plan) if guarded else typed


def convert_with_ranges(structure: Structure, plan: Plan) -> tuple[Model, dict[str, float]]:
    """Apply a plan without Q/DQ, and also return the INT8 ranges for a calibration cache."""
    typed = (converter := _Converter(structure, plan)).run()
    return typed, stored_ranges(structure.model, typed, plan, converter.reads)


def edited(weight: Weight, edit: ConstantEdit | RoundedWeight) -> Weight:
    """Return a weight with a plan's constant edit or rounded values applied."""
    if isinstance(edit, RoundedWeight):
        return Weight.upcast(edit.values, edit.sha256).scaled(-edit.exponent)
    values = weight.array()
    limit = values.dtype.type(edit.value)
    if edit.reason == "epsilon":
        return Weight.of(np.where(values > 0, np.maximum(values, limit), values))
    keep = np.isinf(values) & (edit.reason == "mask")  # an infinite mask is exact in every format
    return Weight.of(np.where(keep, values, np.clip(values, -limit, limit)))


class _Converter:
    def __init__(self, structure: Structure, plan: Plan) -> None:
        check_references(structure, plan)
        self._structure, self._model, self._plan = structure, structure.model, plan
        self._for_dla = plan.device == "dla" or bool(plan.platform.dla)  # also for its FP32 form
        self.reads = operand_exponents(structure, plan)
        self._edits = {(edit.node, edit.input): edit for edit in plan.constants}
        self._rounded = {(each.node, each.input): each for each in plan.weights_in_use}
        self._in_fp32 = plan.pinned | plan.int8  # Q and DQ take FP32
        self._names = Names.beside(self._model)
        self._stored: dict[str, tuple[str, _Form]] = {}
        self._values: dict[str, Value] = {}
        self._weights: dict[str, Weight] = {}
        self._weight_names: dict[object, str] = {}
        self._interface = {name: declared(self._model, name) for name in self._model.interface}
        self._containers = ContainerCaster(self._names, self._values, self._weights)

    def run(self) -> Model:
        model, scope = self._model, _Scope([], ChainMap())
        for name in model.graph.inputs:
            held = name
            if self._holds_other_type(name):
                held = self._containers.cast(name, model.value(name), scope.nodes)
            self._stored[name] = held, _Form(self._interface[name].dtype)
        for node in model.graph.nodes:
            self._node(node, scope)
        for name in dict.fromkeys(model.graph.outputs):
            self._output(name, scope)
        graph, interface = replace(model.graph, nodes=tuple(scope.nodes)), self._interface
        return Model(graph, self._weights, self._values | interface, interface, model.header)

    def _holds_other_type(self, name: str) -> bool:
        """Whether an input or output is a container whose declared elements need a cast."""
        said, found = self._interface[name], self._model.value(name)
        both = said.container is not None and found.container is not None
        return both and element_type(said) != element_type(found)

    def _output(self, name: str, scope: _Scope) -> None:
        if name in self._model.graph.inputs:
            return
        wanted, written = _Form(self._interface[name].dtype), len(scope.nodes)
        if name in self._model.weights:
            held = self._constant(name, wanted, None)
        elif self._holds_other_type(name):
            held = self._containers.cast(self._stored[name][0], self._interface[name], scope.nodes)
        else:
            held = self._read(name, wanted, scope)
        if held == name:
            return
        if len(scope.nodes) > written:
            scope.nodes[-1] = replace(scope.nodes[-1], outputs=(name,))
        else:
            scope.nodes.append(make_node("Identity", [held], name, self._names.fresh(name)))

    def _precision(self, node: Node, slot: int, tensor: str) -> int:
        dtype = self._model.dtype(tensor)
        free = self._structure.precisions.free.get(node.name)
        if free is None or not (slot in free.operands if slot >= 0 else ~slot in free.results):
            return FLOAT if dtype == DOUBLE and self._takes_any_float(node) else dtype
        return FLOAT if node.name in self._in_fp32 else self._plan.format.onnx_type

    def _takes_any_float(self, node: Node) -> bool:
        """Whether a node's FP64 tensors can become FP32.

        TensorRT has no FP64, so it is replaced wherever that changes only the rounding.
        """
        typed = all(self._model.dtype(name) for name in (*node.operands, *node.results) if name)
        return typed and not node.domain and is_standard(node.op, "") and node.op != "BitCast"

    def _node(self, node: Node, scope: _Scope) -> None:
        rule = self._structure.rules.get(node.name)
        if rule and rule.like_relu and node.outputs[0] in self._plan.exponents:
            self._scaled_activation(node, scope)
            return
        if self._leaves_dla_if_scaled(node):
            self._unscaled(node, self._plan.format.onnx_type, scope)
            return
        if node.kind in SHAPE_READERS and node.inputs[0] in self._stored:
            inputs: tuple[str, ...] = (self._stored[node.inputs[0]][0],)
        else:
            inputs = tuple(self._operand(node, i, scope) for i in range(len(node.inputs)))
        results = tuple(self._define(node, i) for i in range(len(node.results)))
        bodies, slot = {}, len(node.inputs)
        for key, body in node.bodies.items():
            bodies[key] = self._body(node, body, slot, scope)
            slot += len(body.outputs)
        made = replace(node, inputs=inputs, outputs=results[: len(node.outputs)], bodies=bodies)
        if self._sums_between_casts(node):
            self._with_fp32_sums(made, scope)
        else:
            scope.nodes.append(self._with_attributes(made))

    def _sums_between_casts(self, node: Node) -> bool:
        """Whether a GEMM gets its FP32 accumulator from Casts, and not from `with_guards`."""
        return self._plan.precision(node.name) is Precision.FP16_FP32_SUM and not (
            kernels_of(self._plan.platform).drops_casts and takes_epilogue(self._model, node)
        )

    def _with_fp32_sums(self, node: Node, scope: _Scope) -> None:
        """Put Casts to FP32 around a GEMM, as NVIDIA documents for FP32 accumulation."""
        stored, total = self._values[node.outputs[0]], self._names.fresh(f"{node.outputs[0]}/sum")
        self._values[total] = replace(stored, dtype=FLOAT)
        inputs = tuple(name and self._cast(name, FLOAT, scope) for name in node.inputs)
        scope.nodes.append(self._with_attributes(replace(node, inputs=inputs, outputs=(total,))))
        name = self._names.fresh(f"{total}/cast")
        scope.nodes.append(make_node("Cast", [total], node.outputs[0], name, to=stored.dtype))

    def _leaves_dla_if_scaled(self, node: Node) -> bool:
        """Whether this is a Clip that must run unscaled, because DLA refuses its scaled bound.

        Unscaling its input is safe, since the Clip cuts off any value that overflows.
        """
        if not self._for_dla or node.kind != "Clip" or node.name in self._in_fp32:
            return False
        low, high = clip_bounds(self._model, node) or (math.nan, math.nan)
        scaled = math.ldexp(high, -self._plan.exponents.get(node.outputs[0], 0))
        return low == 0 and 1 <= high <= MOST_BOUND and not 1 <= scaled <= MOST_BOUND

    def _unscaled(self, node: Node, dtype: int, scope: _Scope) -> None:
        """Write a node that runs on unscaled values. Only its first input may be non-constant."""
        form = _Form(dtype)
        constants = (name and self._constant(name, form, None) for name in node.inputs[1:])
        inputs = (self._read(node.inputs[0], form, scope), *constants)
        scope.nodes.append(replace(node, inputs=inputs, outputs=(self._define(node, 0, 0),)))

    def _scaled_activation(self, node: Node, scope: _Scope) -> None:
        """Write an activation whose output is scaled.

        In FP32 it runs unscaled. Otherwise it is rewritten so that the scale passes through it.
        """
        result = node.outputs[0]
        if node.name in self._plan.pinned:
            self._unscaled(node, FLOAT, scope)
            return
        scaled, held = self._operand(node, 0, scope), self._define(node, 0)
        form, value = self._stored[result][1], self._values[held]
        if node.op == "HardSwish":
            alpha = math.ldexp(1 / 6, form.exponent)
            gate = self._emit("HardSigmoid", [scaled], "gate", value, scope, alpha=alpha)
            scope.nodes.append(make_node("Mul", [scaled, gate], held, node.name))
            return
        unscaled = _Form(form.dtype, limit=RELU_BEYOND)
        clipped = self._shift(scaled, form, unscaled, scope)
        near = self._names.fresh(f"{result}/near_zero")
        scope.nodes.append(replace(node, inputs=(clipped,), outputs=(near,)))
        self._values[near] = value
        near = self._shift(near, unscaled, form, scope)
        edge = self._number(math.ldexp(RELU_BEYOND, -form.exponent), form.dtype)
        beyond = self._emit("Sub", [scaled, edge], "shifted", value, scope)
        beyond = self._emit("Relu", [beyond], "beyond", value, scope)
        scope.nodes.append(make_node("Add", [near, beyond], held, self._names.fresh(node.name)))

    def _with_attributes(self, node: Node) -> Node:
        for name in RESULT_TYPE_ATTRIBUTES if node.attributes and not node.domain else ():
            if node.attribute(name) in FLOATS and self._values[node.outputs[0]].dtype in FLOATS:
                return node.with_attributes(**{name: self._values[node.outputs[0]].dtype})
        rule = self._structure.rules.get(node.name)
        for attribute in rule.attributes if rule else ():
            if attribute.slot >= 0:
                exponent = self.reads.get((node.name, attribute.slot), 0)
            else:
                exponent = self._plan.exponents.get(self._model.nodes[node.name].outputs[0], 0)
            if exponent:
                value = node.attribute(attribute.name, attribute.default)
                scaled = math.ldexp(value, -attribute.power * exponent)
                node = node.with_attributes(**{attribute.name: scaled})
        return node

    def _body(self, owner: Node, body: Graph, first_slot: int, outer: _Scope) -> Graph:
        scope = _Scope([], outer.made.new_child())
        for node in body.nodes:
            self._node(node, scope)
        slots = range(first_slot, first_slot + len(body.outputs))
        outputs = tuple(self._operand(owner, slot, scope) for slot in slots)
        return Graph(body.name, body.inputs, outputs, tuple(scope.nodes))

    def _define(self, node: Node, index: int, exponent: int | None = None) -> str:
        if not (name := node.results[index]):
            return name
        planned = self._plan.exponents.get(name, 0)
        form = _Form(self._precision(node, ~index, name), planned if exponent is None else exponent)
        held = name
        said = self._interface.get(name)
        converted = said and (form != _Form(said.dtype) or self._holds_other_type(name))
        if converted or form.exponent != planned:
            held = self._names.fresh(f"{name}/stored")
        self._stored[name] = held, form
        self._values[held] = replace(self._model.value(name), dtype=form.dtype)
        return held

    def _operand(self, node: Node, slot: int, scope: _Scope) -> str:
        if not (name := node.operands[slot]):
            return name
        form = _Form(self._precision(node, slot, name), self.reads.get((node.name, slot), 0))
        if name in self._model.weights:
            use = node.name, slot
            edit = self._edits.get(use) or self._rounded.get(use)
            narrow = (
                self._plan.precision(node.name) is Precision.TF32 and node.kind not in WITH_TF32
            )
            return self._constant(name, form, edit, narrow=narrow and form.dtype == FLOAT)
        rule = self._structure.rules.get(node.name)
        # DLA has no such Clip, and needs none, since it saturates.
        overflows = form.dtype != FLOAT and not self._for_dla
        if rule and overflows and self._stored[name][1].exponent > form.exponent:
            form = replace(form, limit=rule.flat_beyond)
        return self._read(name, form, scope)

    def _constant(
        self,
        name: str,
        form: _Form,
        edit: ConstantEdit | RoundedWeight | None,
        *,
        narrow: bool = False,
    ) -> str:
        """Return the name of a weight's copy in this form. Each distinct use gets its own copy.

        A `narrow` weight keeps its type, but its values are rounded to FP16 if they fit.
        """
        how = (edit.reason, edit.value) if isinstance(edit, ConstantEdit) else edit
        key = name, form, how, narrow
        if key not in self._weight_names:
            weight = self._model.weights[name]
            weight = edited(weight, edit) if edit else weight
            changed = weight.scaled(form.exponent).cast(form.dtype)
            if narrow and fits_fp16(changed):
                changed = changed.cast(FP16.onnx_type).cast(FLOAT)
            is_output = name in self._model.interface
            held = self._names.fresh(name) if name in self._weights or is_output else name
            self._weights[held], self._weight_names[key] = changed, held
        return self._weight_names[key]

    def _read(self, name: str, wanted: _Form, scope: _Scope) -> str:
        held, form = self._stored[name]
        if wanted == form or not (form.dtype and wanted.dtype):
            return held
        if (name, wanted) not in scope.made:
            if wanted.exponent == form.exponent:
                made = self._cast(held, wanted.dtype, scope)
            elif wanted.dtype == form.dtype:
                made = self._shift(held, form, wanted, scope)
            else:  # shift in the wider type, where nothing can overflow on the way
                in_fp32 = self._read(name, _Form(FLOAT, form.exponent), scope)
                made = self._shift(in_fp32, _Form(FLOAT, form.exponent), wanted, scope)
                made = made if wanted.dtype == FLOAT else self._cast(made, wanted.dtype, scope)
            scope.made[name, wanted] = made
        return scope.made[name, wanted]

    def _cast(self, held: str, dtype: int, scope: _Scope) -> str:
        value = replace(self._type_of(held), dtype=dtype)
        label = "fp32" if dtype == FLOAT else "cast"
        return self._emit("Cast", [held], label, value, scope, to=dtype)

    def _shift(self, held: str, form: _Form, wanted: _Form, scope: _Scope) -> str:
        value = self._type_of(held)
        if wanted.limit is not None:
            limit = math.ldexp(wanted.limit, -form.exponent)
            if self._model.opset >= FIRST_WITH_CLIP_INPUTS:
                bounds = [self._number(bound, form.dtype) for bound in (-limit, limit)]
                held = self._emit("Clip", [held, *bounds], "clipped", value, scope)
            else:
                held = self._emit("Clip", [held], "clipped", value, scope, min=-limit, max=limit)
        longest = _LONGEST_FP16_STEP if form.dtype == FP16.onnx_type else _LONGEST_FP32_STEP
        shift = form.exponent - wanted.exponent
        while shift:
            step = max(-longest, min(longest, shift))
            factor = self._number(2.0**step, form.dtype)
            held = self._emit("Mul", [held, factor], "rescaled", value, scope)
            shift -= step
        return held

    def _number(self, value: float, dtype: int) -> str:
        if (value, dtype) not in self._weight_names:
            name = self._weight_names[value, dtype] = self._names.fresh(f"precfix/{value:g}")
            self._weights[name] = Weight.of(np.array(value, np.float32)).cast(dtype)
        return self._weight_names[value, dtype]

    def _type_of(self, held: str) -> Value:
        if weight := self._weights.get(held):
            return Value(weight.dtype, weight.shape)
        return self._values.get(held) or self._interface[held]

    def _emit(
        self, op: str, inputs: list[str], label: str, value: Value, scope: _Scope, **values: float
    ) -> str:
        name = self._names.fresh(f"{inputs[0]}/{label}")
        scope.nodes.append(make_node(op, inputs, name, name, **values))
        self._values[name] = value
        return name
