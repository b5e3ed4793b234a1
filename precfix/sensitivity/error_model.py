"""Compute each rounding's share of the output error, from the gradients on a few samples.

The model is differentiated in FP32, but with the plan's scales, so that its values are those that
the engine stores. Rounding errors of activations are assumed to be independent. Errors of weights
are the same on every input, and INT8 errors include clipping, so neither kind is independent. These
are computed exactly, and are summed within each channel before they are squared.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from precfix.model.graph.model import Model, Names, Node, Sample
from precfix.model.graph.operators import COMPUTE_BOUND, CONVS, EXACT, WITH_TF32
from precfix.model.graph.plugins import is_plugin
from precfix.model.graph.weights import FLOAT, Array, Weight, fits_fp16
from precfix.model.precision.fusion import boundary, fused_groups
from precfix.model.precision.structure import Structure
from precfix.model.precision.sums import Writer, in_tf32, may_sum_in_fp16, write_fp16_sum
from precfix.model.runtime.memory import release_memory
from precfix.model.runtime.session import RuntimeFailure, as_input, cpu_count
from precfix.plan import Plan, RoundedWeight
from precfix.progress import Progress, Step
from precfix.repairs.convert import convert, convert_with_ranges
from precfix.repairs.int8.groups import channel_steps, weight_axis
from precfix.sensitivity.backward import Backward, Draws, Visit, effect, squares
from precfix.sensitivity.loops import LoopProbes
from precfix.sensitivity.shares import Rounding, Shares
from precfix.sensitivity.tape import Tape
from precfix.targets.formats import FP16, INT8_STEPS, Format
from precfix.targets.kernels import kernels_of
from precfix.targets.precision import Precision

# A sample's inputs, and the weights of those outputs whose values are not all equally important.
WeightedSample = tuple[Sample, Mapping[str, Array]]
Found = Iterator[tuple[Rounding, float]]
# A large model's gradients average out over its many values, so it takes fewer samples and draws.
_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_DRAWS, _MOST_VALUES = 16, 2, 4, 4e8
# Each thread holds several temporary copies of a weight, so very large weights limit the threads.
_MOST_THREADS, _WEIGHT_BYTES_AT_ONCE = 4, 2**27
# Each share is capped at this value, so that one overflow does not hide all the other shares.
_LARGEST_SHARE = 1e4


def take_shares(
    structure: Structure,
    plan: Plan,
    true_weights: tuple[RoundedWeight, ...],
    outputs: Collection[str],
    samples: Sequence[Callable[[], WeightedSample]],
    values: int,
    progress: Progress,
) -> Shares:
    """Model the errors of `outputs` under the plan's scales, weights and INT8 layers.

    `true_weights` are the reference's weights, if they differ from the model's. `samples` are
    functions that each load a sample, with the most informative first. `values` is the number of
    values that one run of the model computes.
    """
    passes = int(_MOST_VALUES / max(1, values))
    samples = samples[: min(_MOST_SAMPLES, max(_FEWEST_SAMPLES, passes))]
    draws = min(_MOST_DRAWS, max(1, passes // len(samples) // _MOST_DRAWS))
    model = _ErrorModel(structure, plan, true_weights, outputs)
    totals = defaultdict[Rounding, float](float), defaultdict[Rounding, float](float)

    def on_sample(index: int) -> list[tuple[bool, Rounding, float]]:
        with np.errstate(all="ignore"):
            return list(model.on(*samples[index](), draws, index))

    progress(Step("Finding each layer's share of the error", 0, len(samples)))
    largest = max((each.nbytes for each in structure.model.weights.values()), default=0)
    threads = min(_MOST_THREADS, cpu_count(), max(1, _WEIGHT_BYTES_AT_ONCE // (largest or 1)))
    with ThreadPoolExecutor(threads) as pool:
        for done, found in enumerate(pool.map(on_sample, range(len(samples)))):
            progress(Step("Finding each layer's share of the error", done, len(samples)))
            for nearest, rounding, value in found:
                totals[nearest][rounding] += min(value, _LARGEST_SHARE) / len(samples)
    release_memory()
    return Shares(*({key: value for key, value in each.items() if value > 0} for each in totals))


def _relative_variance(stored: Format) -> float:
    """Return a format's mean squared relative rounding error, averaged over all mantissas."""
    return 3 / (8 * math.log(2)) / 12 / (stored.whole_numbers / 2) ** 2


def _by_channel(draws: Draws, change: Array, node: Node) -> float:
    """Return the effect of errors that are independent between channels but not within one."""
    axes = list(range(change.ndim))
    channel = [1] if node.kind in CONVS | {"BatchNormalization"} else axes[-1:]
    change = (
        np.nan_to_num(change, posinf=0, neginf=0) if not math.isfinite(change.sum()) else change
    )
    return sum(squares(np.einsum(g, axes, change, axes, channel)) for g in draws) / len(draws)


def _quantized(values: Array, step: Array | float) -> Array:
    return np.asarray(np.rint(values / step).clip(-INT8_STEPS - 1, INT8_STEPS) * step, np.float32)


class _ErrorModel:
    def __init__(
        self,
        structure: Structure,
        plan: Plan,
        true_weights: tuple[RoundedWeight, ...],
        outputs: Collection[str],
    ) -> None:
        self._structure, self._plan, self._kernels = structure, plan, kernels_of(plan.platform)
        unpinned = replace(plan, layers=(), split_products=(), int8_ranges={})
        in_fp32 = replace(unpinned, target="fp32", rounded_weights=true_weights, constants=())
        exact, reduced = (convert(structure, each, guarded=False) for each in (in_fp32, unpinned))
        self._graph = replace(exact.graph, outputs=tuple(outputs)).pruned()
        self._exact, self._reduced, self._tape = exact, reduced, Tape(exact)
        self._compensated = {each.node for each in unpinned.weights_in_use}
        self._names, self._loops = Names.beside(exact), LoopProbes(self._tape, structure)
        self._sums = {node.name: self._fp16_sum(node) for node in exact.nodes.values()}
        self._int8, self._ranges = exact, dict[str, float]()
        if plan.int8:
            self._int8, self._ranges = convert_with_ranges(structure, replace(plan, target="fp32"))
        groups = fused_groups(structure.model, plan.int8, on_dla=bool(plan.platform.dla))
        self._entries = {(n.name, i) for each in groups for n, i in boundary(structure.model, each)}
        self._exits = {group[-1].name for group in groups if plan.int8_outputs}

    def on(
        self, sample: Sample, weights: Mapping[str, Array], draws: int, seed: int
    ) -> Iterator[tuple[bool, Rounding, float]]:
        """Yield the shares on one sample.

        Each comes with a flag that is set if it is the share that weights with compensated rounding
        would have if they were rounded to nearest.
        """
        inputs = {k: as_input(self._exact, k, sample[k]) for k in self._exact.graph.inputs}
        backward = Backward(self._tape, draws, seed, weights)
        for visit in backward.visits(self._graph, {**sample, **inputs}):
            node = visit.call.node
            yield from ((False, *each) for each in self._shares(visit))
            if node.name in self._compensated:
                own, dtype = self._constants(self._exact, node), self._structure.target.onnx_type
                nearest = {name: weight.cast(dtype).cast(FLOAT) for name, weight in own.items()}
                share = self._with_weights(visit, "nearest", nearest)
                yield True, Rounding(node.name, "weights", Precision.FP32), share

    def _shares(self, visit: Visit) -> Found:
        node = visit.call.node
        if node.name in self._structure.rules:
            yield from self._activations(visit)
            yield from self._weights(visit)
            yield from self._running_sum(visit)
            yield from self._quantization(visit) if node.name in self._plan.int8 else ()
        if node.bodies and node.kind != "If":
            yield from self._loops.shares(visit)

    def _rounded(self, draws: Draws, values: Array) -> tuple[float, float]:
        """Return the errors from rounding a tensor: that of the mantissa, and of underflow."""
        stored = self._structure.target
        digits = _relative_variance(stored) * effect(draws, values)
        floor = stored.smallest / math.sqrt(12)
        if floor**2 * squares(draws[0]) <= digits / 32:
            return digits, 0.0
        return digits, effect(draws, np.minimum(np.abs(values), floor))

    def _activations(self, visit: Visit) -> Found:
        node, tensors, model = visit.call.node, visit.call.tensors, self._structure.model
        ends_at, own = Precision.TF32, model.nodes[node.name]
        for name, draws in () if node.kind in EXACT | {"Cast"} else visit.results.items():
            digits, underflow = self._rounded(draws, tensors[name])
            excess = self._kernels.excess.get(node.kind, 1.0)
            yield Rounding(node.name, "activations", ends_at), digits * excess**2
            yield Rounding(node.name, "underflow", ends_at), underflow
        for slot, draws in visit.operands.items():
            name = own.operands[slot] if slot < len(own.operands) else ""
            maker = model.producers.get(name)
            source = maker.name if maker and maker.name in self._structure.rules else None
            values = tensors[node.operands[slot]]
            digits, underflow = self._rounded(draws, values)
            if not maker:  # an input may be exact, as pixels are
                narrow = Weight.of(values).cast(self._structure.target.onnx_type).cast(FLOAT)
                digits = min(digits, effect(draws, narrow.array() - values))
            kept = self._kept_by_tf32(node) * digits
            yield Rounding(node.name, "activations", Precision.FP32, source), kept
            yield Rounding(node.name, "activations", ends_at, source), digits - kept
            shifted = node.operands[slot] != name and maker is not None
            yield Rounding(node.name, "underflow", ends_at, None if shifted else source), underflow

    def _kept_by_tf32(self, node: Node) -> float:
        """Return the fraction of an operand's rounding variance that remains in TF32."""
        part = _relative_variance(FP16) / _relative_variance(self._structure.target)
        return part if node.kind in WITH_TF32 else 0.0

    def _weights(self, visit: Visit) -> Found:
        node = visit.call.node
        exact = self._constants(self._exact, node)
        rounded = {
            name: each.cast(FLOAT) for name, each in self._constants(self._reduced, node).items()
        }
        if not exact or rounded.keys() != exact.keys() or is_plugin(node):
            return
        share = kept = self._with_weights(visit, "rounded", rounded)
        if node.kind not in COMPUTE_BOUND:
            kept *= all(map(fits_fp16, exact.values()))
        elif not self._is_like_tf32(node, exact, rounded):
            kept = self._with_weights(visit, "tf32", {k: in_tf32(w) for k, w in exact.items()})
        yield Rounding(node.name, "weights", Precision.FP32), kept
        yield Rounding(node.name, "weights", Precision.TF32), max(0.0, share - kept)

    def _is_like_tf32(
        self, node: Node, exact: Mapping[str, Weight], rounded: Mapping[str, Weight]
    ) -> bool:
        """Whether a Conv or GEMM layer's weights in TF32 are about as exact as the rounded ones."""
        if node.name in self._compensated:
            return True
        pairs = ((self._tape.array(exact[k]), self._tape.array(rounded[k])) for k in exact)
        close = 4 * _relative_variance(FP16)
        return all(np.isfinite(b).all() and squares(b - a) <= close * squares(a) for a, b in pairs)

    def _constants(self, model: Model, node: Node) -> dict[str, Weight]:
        """Return the node's float constants in `model`, under their names in the FP32 model."""
        pairs = zip(node.inputs, model.nodes[node.name].inputs, strict=False)
        known = (
            (name, model.weights.get(other)) for name, other in pairs if self._exact.is_float(name)
        )
        return {name: weight for name, weight in known if weight and name in self._exact.weights}

    def _with_weights(self, visit: Visit, role: str, weights: Mapping[str, Weight]) -> float:
        node, tensors, array = visit.call.node, visit.call.tensors, self._tape.array
        own = self._exact.weights
        if all(np.array_equal(array(weight), array(own[name])) for name, weight in weights.items()):
            return 0.0
        try:
            found = self._tape.run((node.name, role), [node], tensors, weights)
        except RuntimeFailure:
            return _LARGEST_SHARE
        share = 0.0
        for name, draws in visit.results.items():
            if found[name].shape != tensors[name].shape:
                return _LARGEST_SHARE
            change = np.asarray(found[name] - tensors[name])
            if all(weight.size == 1 for weight in weights.values()):  # one error for all channels
                draws, change = [g.reshape(-1, 1) for g in draws], change.reshape(-1, 1)
            share += _by_channel(draws, change, node)
        return share

    def _fp16_sum(self, node: Node) -> Writer | None:
        on_dla = self._plan.device == "dla" and node.name not in self._plan.listed_on_gpu
        in_fp16 = self._structure.target == FP16 and not on_dla
        if not (in_fp16 and may_sum_in_fp16(self._exact, node, self._kernels)):
            return None
        write_fp16_sum(self._exact, node, writer := Writer(self._names), node.outputs[0])
        return writer

    def _running_sum(self, visit: Visit) -> Found:
        node, tensors = visit.call.node, visit.call.tensors
        if (writer := self._sums[node.name]) and (draws := visit.results.get(node.outputs[0])):
            run = partial(self._tape.run, (node.name, "sum"), writer.nodes, tensors, writer.weights)
            change = run(only=node.outputs)[node.outputs[0]] - tensors[node.outputs[0]]
            share = effect(draws, change) if math.isfinite(change.sum()) else _LARGEST_SHARE
            yield Rounding(node.name, "running sum", Precision.FP16_FP32_SUM), share

    def _quantization(self, visit: Visit) -> Found:
        node, tensors, ends_at = visit.call.node, visit.call.tensors, self._plan.default
        own = self._int8.nodes[node.name]

        def share(draws: Draws, values: Array, name: str) -> float:
            change = _quantized(values, self._ranges[name] / INT8_STEPS) - values
            return _by_channel(draws, change, node)

        for slot, draws in visit.operands.items():
            if (node.name, slot) in self._entries:
                maker = self._exact.producers.get(node.inputs[slot])
                source = maker.name if maker and maker.name in self._exits else None
                value = share(draws, tensors[node.inputs[slot]], own.inputs[slot])
                yield Rounding(node.name, "INT8 activations", ends_at, source, ends_at), value
        if node.name in self._exits and (draws := visit.results.get(node.outputs[0], ())):
            value = share(draws, tensors[node.outputs[0]], own.outputs[0])
            yield Rounding(node.name, "INT8 results", ends_at), value
        if (axis := weight_axis(self._int8, own)) is not None:
            weights = self._constants(self._int8, node)
            kernel = weights[node.inputs[1]]
            weights[node.inputs[1]] = kernel.through(partial(_in_int8, axis), "int8", kernel.shape)
            value = self._with_weights(visit, "int8", weights)
            yield Rounding(node.name, "INT8 weights", ends_at), value


def _in_int8(axis: int, kernel: Array) -> Array:
    steps = channel_steps(kernel, axis).reshape(-1, *[1] * (kernel.ndim - axis - 1))
    return _quantized(kernel, steps)
