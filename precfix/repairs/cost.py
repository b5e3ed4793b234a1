"""Estimate a plan's time from its layers' precisions and the changes of type between them.

The unit of time is the memory traffic of one FP16 value. The estimates are not latencies, and only
their ratios are meaningful.
"""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import SHAPE_READERS, Node
from precfix.model.graph.operators import COMPUTE_BOUND, CONVS, MOVEMENT
from precfix.model.precision.fusion import nodes_among_convs, pointwise_fusions
from precfix.plan import Plan
from precfix.repairs.scaling import Reads
from precfix.targets.precision import Precision

_MULTIPLY_ADDS_PER_ELEMENT = 200.0
# A Conv or GEMM layer's time for memory traffic and for arithmetic, relative to FP16.
_RELATIVE_TIMES = {
    Precision.BF16: (1.0, 1.0),
    Precision.FP16: (1.0, 1.0),
    Precision.FP16_FP32_SUM: (1.05, 1.05),
    Precision.TF32: (2.0, 2.5),
    Precision.FP32: (2.5, 6.0),
}
_SPLIT = 3.0
_FUSED_SHARE = 0.25  # the part of an elementwise node's traffic that fusion usually leaves
# The relative time of an FP32 node and of a Cast. Both are higher among Convs than in the chains of
# nodes for which TensorRT generates kernels; see `nodes_among_convs`.
_WIDER_AMONG_CONVS, _WIDER_IN_CHAINS = 2.0, 1.2
_CAST_AMONG_CONVS, _CAST_IN_CHAINS = 1.5, 0.02
_FUSED_QUANTIZER = 0.3


class Change(NamedTuple):
    """A tensor's producer and one of its readers, with the time of a conversion between them.

    `narrowing` is the time of a conversion to the narrower type, and `widening` of one from it.
    """

    maker: str
    reader: str
    narrowing: float
    widening: float

    def time(self, narrow: Container[str]) -> float:
        """Return the conversion's time if just the nodes in `narrow` have the narrower type."""
        if self.maker in narrow:
            return 0.0 if self.reader in narrow else self.widening
        return self.narrowing if self.reader in narrow else 0.0


@dataclass(frozen=True)
class Int8Costs:
    """The relative costs of INT8 with one kind of builder.

    Attributes:
        layer: An INT8 layer's time, relative to FP16.
        conversion: The time of a change to or from INT8 between Convs, for each value.
        float_result: The time of a change from INT8 under Q/DQ, for each value. If no Q follows an
            INT8 layer, classic TensorRT writes its result in FP32, and then runs the activation
            and the conversion to FP16 as separate kernels.
        with_quantizers: How much longer a layer takes under Q/DQ, which forces tensor
            layouts that the builder may choose freely with a calibration cache.
    """

    layer: float
    conversion: float
    float_result: float
    with_quantizers: float = 1.0


# The first is fitted to engines of TensorRT 8.5, and serves for the GPU under every classic
# release. The second assumes that each conversion is fused into a kernel.
CLASSIC = Int8Costs(0.72, 1.0, 5.0, 1.12)
FUSED = Int8Costs(0.55, _FUSED_QUANTIZER, _FUSED_QUANTIZER)


class Costs:
    """The estimated times of one model's nodes, and of the type conversions between them."""

    def __init__(self, stats: Statistics, int8: Int8Costs = FUSED) -> None:
        self._model, self._typed, self._int8 = stats.model, stats.structure.rules, int8
        self._sizes = {name: weight.size for name, weight in self._model.weights.items()}
        self._sizes |= {name: found.size for name, found in stats.ranges.items()}
        self._work = {
            node.name: self._traffic_and_work(node) for node in self._model.nodes.values()
        }
        self.among_convs = nodes_among_convs(self._model)

    @cached_property
    def in_fp16(self) -> Mapping[str, float]:
        return {name: self.node(name, Precision.FP16) for name in self._work}

    def node(self, name: str, precision: Precision, *, split: bool = False) -> float:
        """Estimate a node's time in a precision. With `split`, a Conv or GEMM layer uses 3xTF32."""
        traffic, work = self._work[name]
        if precision is Precision.INT8:
            return max(traffic, work) * self._int8.layer
        if self._model.nodes[name].kind in COMPUTE_BOUND:
            factors = _RELATIVE_TIMES[precision]
            if split:
                factors = _SPLIT * factors[0], _SPLIT * _RELATIVE_TIMES[Precision.TF32][1]
            return max(traffic * factors[0], work * factors[1])
        if precision.stores_fp32:
            return traffic * (_WIDER_AMONG_CONVS if name in self.among_convs else _WIDER_IN_CHAINS)
        return traffic * _RELATIVE_TIMES[precision][0]

    @cached_property
    def casts(self) -> list[Change]:
        """Each node that reads another, with the time of a Cast between the two."""
        return list(self._changes({}, (_CAST_AMONG_CONVS, _CAST_AMONG_CONVS), _CAST_IN_CHAINS))

    def conversions(self, *, stores_int8: bool) -> list[Change]:
        """List each node that reads another, with the time of an INT8 conversion between the two.

        Unless INT8 layers store their outputs in INT8, a Conv's activation is part of its kernel
        and writes the next layer's type. The conversion then lies between the Conv and that layer.
        """
        return self._with_stored_results if stores_int8 else self._with_fused_activations

    @cached_property
    def _with_stored_results(self) -> list[Change]:
        each = self._int8.conversion
        return list(self._changes({}, (each, each), _FUSED_QUANTIZER))

    @cached_property
    def _with_fused_activations(self) -> list[Change]:
        heads, int8 = pointwise_fusions(self._model, self._typed), self._int8
        return list(self._changes(heads, (int8.conversion, int8.float_result), _FUSED_QUANTIZER))

    def _changes(
        self, heads: Mapping[str, str], among_convs: tuple[float, float], in_chains: float
    ) -> Iterator[Change]:
        """Yield the time of a type conversion between each producer and each of its readers.

        A tensor's readers share one conversion. The model's inputs and outputs are left out, since
        every plan converts them. `heads` maps each fused node to the node whose kernel it joins.
        """
        for tensor, maker in self._model.producers.items():
            if maker.name not in self._typed or not self._model.is_float(tensor):
                continue
            uses = (node for node, _ in self._model.uses(tensor) if node.kind not in SHAPE_READERS)
            readers = dict.fromkeys(node.name for node in uses if node.name in self._typed)
            for reader in (name for name in readers if name not in heads):
                size = self._sizes.get(tensor, 1) / len(readers)
                apart = not self.among_convs.isdisjoint((maker.name, reader))
                narrowing, widening = among_convs if apart else (in_chains, in_chains)
                first = heads.get(maker.name, maker.name)
                yield Change(first, reader, size * narrowing, size * widening)

    def of(
        self,
        precision: Callable[[str], Precision],
        split: bool,
        exponents: Mapping[str, int],
        reads: Reads,
        *,
        stores_int8: bool = False,
    ) -> float:
        """Estimate the model's time with these precisions and scales.

        With `split`, all FP32 Conv and GEMM layers use 3xTF32.
        """
        chosen = {name: precision(name) for name in self._work}
        times = {n: self.node(n, p, split=split and p is Precision.FP32) for n, p in chosen.items()}
        int8 = {name for name, each in chosen.items() if each is Precision.INT8}
        total = sum(times.values())
        if not stores_int8:
            total += (self._int8.with_quantizers - 1) * sum(times[name] for name in int8)
        reduced = {name for name, each in chosen.items() if not each.stores_fp32}
        total += sum(change.time(reduced) for change in self.casts)
        if int8:
            total += sum(change.time(int8) for change in self.conversions(stores_int8=stores_int8))
        shifted = {
            (tensor, exponent)
            for (name, slot), exponent in reads.items()
            if (tensor := self._model.nodes[name].operands[slot]) in self._model.producers
            and exponent != exponents.get(tensor, 0)
        }
        return total + sum(2 * _FUSED_SHARE * self._sizes.get(tensor, 1) for tensor, _ in shifted)

    def fp32_work(self, plan: Plan) -> float:
        """Estimate the time of the plan's FP32 layers alone."""
        return sum(max(1.0, self.node(layer.name, layer.dtype)) for layer in plan.fp32_nodes)

    def _traffic_and_work(self, node: Node) -> tuple[float, float]:
        floats = [name for name in (*node.inputs, *node.outputs) if self._model.is_float(name)]
        if not floats or node.kind in SHAPE_READERS:
            return 0.0, 0.0
        traffic, made = (
            sum(self._sizes.get(n, 1) for n in each) for each in (floats, node.outputs[:1])
        )
        if node.kind not in COMPUTE_BOUND:
            return _FUSED_SHARE * (made if node.kind in MOVEMENT else traffic), 0.0
        return traffic, self._multiply_adds(node, made) / _MULTIPLY_ADDS_PER_ELEMENT

    def _multiply_adds(self, node: Node, made: int) -> float:
        kernel = self._model.weights.get(node.inputs[-1 if len(node.inputs) < 2 else 1])
        if kernel and node.kind in CONVS:
            moved = made if node.kind == "Conv" else self._sizes.get(node.inputs[0], 1)
            return moved * kernel.size / max(1, kernel.shape[0])
        return math.sqrt(made * math.prod(self._sizes.get(name, 1) for name in node.inputs[:2]))
