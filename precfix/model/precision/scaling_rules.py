"""The rules by which a power-of-two scale passes through each operator.

A tensor with exponent `e` is stored as `true / 2**e`. A rule is a set of linear equations over the
exponents of a node's inputs and outputs. As long as they are satisfied, the node computes the same
function. An input or output that appears in no equation, and that is not in `free`, has exponent 0.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise

from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import COMPARISONS, MOVEMENT, NORMS, power_of

# Slot i >= 0 is operand i. Slot ~j is result j.
OUT = ~0
Equation = Mapping[int, float]  # the sum of coefficient * exponent is 0
RELU_BEYOND = 20.0


@dataclass(frozen=True)
class Attribute:
    """An attribute that is divided by `2**(power * exponent of slot)`."""

    name: str
    slot: int
    power: int
    default: float


@dataclass(frozen=True)
class ScalingRule:
    """The equations that one node's exponents must satisfy. The `free` slots take any exponent."""

    equations: tuple[Equation, ...] = ()
    free: frozenset[int] = field(default_factory=frozenset)
    attributes: tuple[Attribute, ...] = ()
    # The function is constant, to FP32 precision, beyond this magnitude of its input.
    flat_beyond: float | None = None
    # The function is flat to the left and has slope 1 to the right of `RELU_BEYOND`.
    like_relu: bool = False


def rule_for(model: Model, node: Node, *, scalable: bool = True) -> ScalingRule:
    """Return a node's rule, with an equation that sets each unmentioned float slot to 0."""
    present = {slot for slot in slots(node) if model.is_float(tensor_at(node, slot))}
    build = _RULES.get(node.kind)
    rule = build(model, node) if build and scalable else ScalingRule()
    equations = [
        equation
        for equation in rule.equations
        if all(slot in present for slot in equation)  # an optional operand may be absent
    ]
    named = rule.free.union(*equations)
    equations += [{slot: 1.0} for slot in sorted(present - named)]
    return replace(rule, equations=tuple(equations), free=rule.free & present)


def slots(node: Node) -> list[int]:
    """List a node's slots: `i` for operand i, and `~j` for result j."""
    return [*range(len(node.operands)), *(~index for index in range(len(node.results)))]


def tensor_at(node: Node, slot: int) -> str:
    return node.operands[slot] if slot >= 0 else node.results[~slot]


def _same(first: int, others: Iterable[int]) -> tuple[Equation, ...]:
    return tuple({first: 1.0, other: -1.0} for other in others)


def _all_equal(model: Model, node: Node) -> ScalingRule:
    """f(cx, cy) = c f(x, y) for c > 0."""
    floats = [slot for slot in slots(node) if model.is_float(tensor_at(node, slot))]
    if OUT not in floats or len(floats) == 1:
        return ScalingRule()
    return ScalingRule(_same(OUT, (slot for slot in floats if slot != OUT)))


def _first_equal(model: Model, node: Node) -> ScalingRule:
    """Like `_all_equal`, but only for the first input. The others are settings or slopes."""
    return ScalingRule(_same(OUT, [0]))


def _with_limits(*limits: tuple[str, float]) -> Callable[[Model, Node], ScalingRule]:
    """Like `_all_equal`, but also scale the attributes that have the same units as the data."""

    def build(model: Model, node: Node) -> ScalingRule:
        given = (
            Attribute(name, OUT, 1, value) for name, value in limits if name in node.attributes
        )
        return ScalingRule(_all_equal(model, node).equations, attributes=tuple(given))

    return build


def _thresholded_relu(model: Model, node: Node) -> ScalingRule:
    return ScalingRule(_same(OUT, [0]), attributes=(Attribute("alpha", OUT, 1, 1.0),))


def _scatter(model: Model, node: Node) -> ScalingRule:
    return ScalingRule() if node.attribute("reduction") == b"mul" else _all_equal(model, node)


def _order_only(model: Model, node: Node) -> ScalingRule:
    """The result depends on signs and order alone."""
    data = [i for i, name in enumerate(node.operands) if model.is_float(name)]
    return ScalingRule(tuple({a: 1.0, b: -1.0} for a, b in pairwise(data)), frozenset(data))


def _product(model: Model, node: Node) -> ScalingRule:
    """(ax)(by) + ab z = ab (xy + z), where z is an optional bias."""
    return ScalingRule(({0: 1.0, 1: 1.0, OUT: -1.0}, *_same(OUT, [2])))


def _einsum(model: Model, node: Node) -> ScalingRule:
    return ScalingRule(({**dict.fromkeys(range(len(node.inputs)), 1.0), OUT: -1.0},))


def _quotient(model: Model, node: Node) -> ScalingRule:
    return ScalingRule(({0: 1.0, 1: -1.0, OUT: -1.0},))


def _power(model: Model, node: Node) -> ScalingRule:
    """(cx)^p = c^p x^p. Exponents must be whole, which only simple powers allow."""
    power = 2.0 if node.op == "ReduceSumSquare" else power_of(model, node)
    if not power or abs(power) > 8 or not (4 * power).is_integer():
        return ScalingRule()
    return ScalingRule(({0: power, OUT: -1.0},))


def _norm(model: Model, node: Node) -> ScalingRule:
    """Return the rule of a normalization layer.

    cx / sqrt(c^2 variance + c^2 epsilon) does not depend on c, so the input may have any exponent.
    The output has the exponent of the gain and the bias.
    """
    if len([name for name in node.outputs if name]) > 1:
        return ScalingRule()
    return ScalingRule(_same(OUT, [1, 2]), frozenset({0}), (Attribute("epsilon", 0, 2, 1e-5),))


def _batch_norm(model: Model, node: Node) -> ScalingRule:
    if len([name for name in node.outputs if name]) > 1:
        return ScalingRule()
    equations = (*_same(OUT, [1, 2]), *_same(0, [3]), {0: 2.0, 4: -1.0})
    return ScalingRule(equations, attributes=(Attribute("epsilon", 0, 2, 1e-5),))


def _scale_free(model: Model, node: Node) -> ScalingRule:
    return ScalingRule(free=frozenset({0}))


def _hard_sigmoid(model: Model, node: Node) -> ScalingRule:
    return ScalingRule(free=frozenset({0}), attributes=(Attribute("alpha", 0, -1, 0.2),))


def _gate(flat_beyond: float) -> Callable[[Model, Node], ScalingRule]:
    return lambda model, node: ScalingRule(flat_beyond=flat_beyond)


def _like_relu(model: Model, node: Node) -> ScalingRule:
    """f(x) = f(clip(x, -L, L)) + relu(x - L), of which only the first term must be unscaled."""
    return ScalingRule(_same(OUT, [0]), like_relu=True)


def _control_flow(model: Model, node: Node) -> ScalingRule:
    """Return the rule of If, Loop or Scan.

    A value keeps its exponent when it enters a body, from one iteration to the next, and when it
    leaves the body.
    """
    returned, given = len(node.inputs), len(node.outputs)  # where the bodies' slots begin
    pairs: list[tuple[int, int]] = []
    if node.op == "If":
        pairs = [(~j, returned + branch * given + j) for branch in (0, 1) for j in range(given)]
    elif node.op == "Loop":  # the trip count and the condition come first
        pairs = [(i, ~(given + i)) for i in range(2, returned)]
        pairs += [(i, ~(i - 2)) for i in range(2, returned)]
        pairs += [(~j, returned + 1 + j) for j in range(given)]
    elif model.opset >= 9:  # Scan
        pairs = [(i, ~(given + i)) for i in range(returned)]
        pairs += [(i, ~i) for i in range(returned - node.attribute("num_scan_inputs"))]
        pairs += [(~j, returned + j) for j in range(given)]
    return ScalingRule(tuple({a: 1.0, b: -1.0} for a, b in pairs))


_HOMOGENEOUS = MOVEMENT | frozenset(
    """Cast Add Sub Sum Mean Min Max Neg Abs Relu LeakyRelu CumSum TopK ReduceSum ReduceMean
    ReduceMax ReduceMin ReduceL1 ReduceL2 MaxPool AveragePool LpPool GlobalMaxPool
    GlobalAveragePool GlobalLpPool MaxUnpool Col2Im""".split()  # noqa: SIM905
)

_RULES: dict[str, Callable[[Model, Node], ScalingRule]] = {
    **dict.fromkeys(_HOMOGENEOUS, _all_equal),
    **dict.fromkeys(("PRelu", "Dropout", "GridSample", "RoiAlign", "Upsample"), _first_equal),
    **dict.fromkeys(("ScatterND", "ScatterElements"), _scatter),
    **dict.fromkeys((*COMPARISONS, "ArgMax", "ArgMin", "Hardmax", "Sign"), _order_only),
    **dict.fromkeys(("NonZero", "IsNaN", "IsInf"), _order_only),
    **dict.fromkeys(("Mul", "MatMul", "Gemm", "Conv", "ConvTranspose"), _product),
    **dict.fromkeys(("Pow", "Sqrt", "Reciprocal", "ReduceSumSquare"), _power),
    **dict.fromkeys(NORMS, _norm),
    **dict.fromkeys(("If", "Loop", "Scan"), _control_flow),
    **dict.fromkeys(("HardSwish", "Gelu", "Mish", "Elu", "Softplus"), _like_relu),
    "Resize": lambda model, node: ScalingRule(
        _same(OUT, [0]) if not node.attribute("extrapolation_value") else ()
    ),
    "Clip": _with_limits(("min", 0.0), ("max", 0.0)),
    "Pad": _with_limits(("value", 0.0)),
    "ThresholdedRelu": _thresholded_relu,
    "Einsum": _einsum,
    "Div": _quotient,
    "BatchNormalization": _batch_norm,
    "LpNormalization": _scale_free,
    "HardSigmoid": _hard_sigmoid,
    "Sigmoid": _gate(104.0),
    "Tanh": _gate(16.0),
    "Erf": _gate(8.0),
}
