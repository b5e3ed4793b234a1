"""Emulate a Conv or GEMM layer that accumulates in FP16, at the cost of running it twice.

A kernel rounds its accumulator n times, and each rounding error is proportional to the partial sum
at that point. The mean square of a partial sum is roughly quadratic in its number of terms. Radau's
rule integrates a quadratic exactly from two points: one third of the way, with weight 3/4, and the
end, with weight 1/4. So only those two sums are rounded, and their errors are scaled up to
represent all n roundings.
"""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from precfix.model.graph.model import Model, Names, Node, make_node
from precfix.model.graph.operators import CONVS, MATRIX_PRODUCTS
from precfix.model.graph.weights import FLOAT, Array, Weight
from precfix.targets.formats import FP16
from precfix.targets.kernels import TERMS_A_STEP, Kernels, SumKind


def sum_kind(model: Model, node: Node) -> SumKind | None:
    """Classify a Conv or GEMM layer by the kind of kernel that runs it. Others give None."""
    if node.kind in MATRIX_PRODUCTS:
        return "MatMul" if len(node.inputs) > 1 else None
    if node.kind != "Conv":
        return "ConvTranspose" if node.kind in CONVS else None
    shape = model.value(node.inputs[1]).shape or ()
    depthwise = node.attribute("group", 1) > 1 and shape[1:2] == (1,)
    return "depthwise Conv" if depthwise else "dense Conv"


def may_sum_in_fp16(model: Model, node: Node, kernels: Kernels) -> bool:
    """Whether the node's FP16 kernel may round its accumulator to FP16 more than once."""
    if sum_kind(model, node) not in kernels.fp16_sums:
        return False
    found = _terms(model, node)
    return found.steps > 1 if found else node.kind in ("MatMul", "Gemm")


@dataclass(frozen=True)
class _Terms:
    """The number of `steps` after which a kernel rounds its accumulator.

    Multiplying the input with index `operand` by `mask` keeps the first third of the terms.
    """

    steps: float
    operand: int = 0
    mask: Array | None = None


def _terms(model: Model, node: Node) -> _Terms | None:
    """Describe how a node accumulates. Return None if the number of terms is not static."""
    left, right = (model.value(name).shape or () for name in node.inputs[:2])
    if node.kind in CONVS:
        kernel = model.value(node.inputs[1]).static_shape
        return _conv_terms(node, kernel) if kernel else None
    if node.kind == "Einsum":
        given, _, made = node.attribute("equation").decode().replace(" ", "").partition("->")
        sizes = zip(given.split(",")[0].replace(".", "")[::-1], left[::-1], strict=False)
        summed = (size for letter, size in sizes if letter not in made and isinstance(size, int))
        return _Terms(math.prod(summed) / TERMS_A_STEP)
    first, second = node.attribute("transA", 0), node.attribute("transB", 0)
    lengths = (*left[-1 - first :][:1], *right[second - 2 :][:1])
    if not (length := next((size for size in lengths if isinstance(size, int)), 0)):
        return None
    mask = _first_third(length).reshape(-1, *[1] * first)
    return _Terms(math.ceil(length / TERMS_A_STEP), 0, mask)


def _conv_terms(node: Node, kernel: tuple[int, ...]) -> _Terms:
    """Describe how a Conv accumulates: position by position, over all channels at each one."""
    positions, groups = math.prod(kernel[2:]), node.attribute("group", 1)
    if node.kind == "Conv":
        mask = _first_third(positions * kernel[1]).reshape(*kernel[2:], kernel[1])
        steps = positions * math.ceil(kernel[1] / TERMS_A_STEP)
        return _Terms(steps, 1, np.moveaxis(mask, -1, 0).copy())
    channels, strides = kernel[0] // groups, math.prod(node.attribute("strides", [1]))
    steps = math.ceil(positions / strides) * math.ceil(channels / TERMS_A_STEP)
    mask = np.tile(_first_third(channels), groups).reshape(-1, *[1] * (len(kernel) - 1))
    return _Terms(steps, 1, mask)


def _first_third(length: int) -> Array:
    return (np.arange(length) < max(1, round(length / 3))).astype(np.float32)


def in_tf32(weight: Weight) -> Weight:
    """Round a weight to the 11 significant bits of TF32."""

    def to_11_bits(values: Array) -> Array:
        fraction, exponent = np.frexp(values)
        return np.asarray(np.ldexp(np.rint(fraction * 2048), exponent - 11))

    return weight.through(to_11_bits, "tf32", weight.shape)


@dataclass
class Writer:
    """Collects the FP32 nodes and the constants that emulate reduced precision."""

    names: Names
    weights: dict[str, Weight] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)

    def add(self, op: str, *inputs: str | float | Array, result: str = "", **values: int) -> str:
        given = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = self.names.fresh(f"emulated/{op}")
        self.nodes.append(make_node(op, given, result or name, name, **values))
        return result or name

    def constant(self, values: float | Array) -> str:
        name = self.names.fresh("emulated/constant")
        dtype = np.float32 if isinstance(values, float) else None
        self.weights[name] = Weight.of(np.asarray(values, dtype))
        return name

    def copy(self, node: Node, *inputs: str) -> str:
        name = self.names.fresh(f"{node.name}/emulated")
        self.nodes.append(replace(node, name=name, inputs=inputs, outputs=(name,)))
        return name

    def rounded(self, tensor: str, dtype: int = FP16.onnx_type, result: str = "") -> str:
        return self.add("Cast", self.add("Cast", tensor, to=dtype), result=result, to=FLOAT)

    def rounding_error(self, tensor: str, times: str | float) -> str:
        return self.add("Mul", self.add("Sub", self.rounded(tensor), tensor), times)

    def take(self) -> list[Node]:
        nodes, self.nodes = self.nodes, []
        return nodes


def write_fp16_sum(model: Model, node: Node, writer: Writer, result: str) -> None:
    """Write nodes that compute the layer with an FP16 accumulator, into the tensor `result`.

    The bias is added after the accumulation, and `result` itself is not rounded.
    """
    operands, bias = node.inputs[:2], node.inputs[2] if node.inputs[2:] else ""
    rest: tuple[str, ...] = (writer.constant(0.0),) if node.kind == "Gemm" else ()
    if node.kind == "Einsum":
        rest, bias = node.inputs[2:], ""
    total, terms = writer.copy(node, *operands, *rest), _terms(model, node)
    errors = []
    if terms and terms.mask is not None:
        masked = list(operands)
        masked[terms.operand] = writer.add("Mul", operands[terms.operand], terms.mask)
        early = writer.copy(node, *masked, *rest)
        errors.append(writer.rounding_error(early, math.sqrt(0.75 * terms.steps)))
        times: str | float = math.sqrt(max(0.0, terms.steps / 4 - 0.5))
    elif terms:
        times = math.sqrt(terms.steps / 2)
    else:
        axis = np.array(-1 - node.attribute("transA", 0))
        length = writer.add("Gather", writer.add("Shape", operands[0]), axis)
        times = writer.add("Div", writer.add("Cast", length, to=FLOAT), 2.0 * TERMS_A_STEP)
        times = writer.add("Sqrt", times)
    errors.append(writer.rounding_error(total, times))
    if bias and node.kind == "Gemm":
        errors.append(writer.add("Mul", bias, float(node.attribute("beta", 1.0))))
    elif bias:
        rank = len(model.value(operands[1]).shape or ())
        errors.append(writer.add("Reshape", bias, np.array([-1, *[1] * (rank - 2)])))
    for error in errors[:-1]:
        total = writer.add("Add", total, error)
    writer.add("Add", total, errors[-1], result=result)
