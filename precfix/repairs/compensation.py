"""Round weights so that their errors cancel on inputs like the samples, as GPTQ does for integers.

The output error of a Conv or GEMM layer is e x, where e has the weights' rounding errors and x is
an input patch. Its mean square is therefore e H e', with H = E[x x']. The terms are rounded one at
a time. After each one, a least-squares step under H moves its error into the terms that are not yet
rounded. This changes only weights, and adds no node.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from precfix.model.graph.model import Model, Node, Sample
from precfix.model.graph.plugins import without_plugins
from precfix.model.graph.weights import Array, numpy_type
from precfix.model.precision.structure import Structure
from precfix.model.runtime.trace import Tracer
from precfix.plan import RoundedWeight
from precfix.progress import Progress, Step
from precfix.repairs.int8.groups import channel_steps
from precfix.repairs.scaling import Reads
from precfix.storage.weights_file import rounded_weight
from precfix.targets.formats import INT8_STEPS

_PATCHES_A_SAMPLE = 1024
# Terms compensate for each other only within a block, so the memory for H grows linearly with a
# layer's width.
_BLOCK = 256
# A fit to too few patches cancels errors on the samples but not on new inputs. The first number is
# the fewest patches for using the mean. The second is the number of patches needed for each term
# whose covariance with others is used.
_FEWEST_PATCHES, _PATCHES_A_TERM = 5, 8
_DAMPING = 0.01
_BIAS_STEP = 1 / 16  # relative to the INT8 weights' step, so a bias is rounded last and finely
_BATCH = 32  # the number of terms whose errors are propagated together


def compensated_weights(
    structure: Structure,
    reads: Reads,
    samples: Iterable[Sample],
    count: int,
    progress: Progress,
    int8: Collection[str] | None = None,
) -> tuple[RoundedWeight, ...]:
    """Round the constant weights of each Conv, Gemm and MatMul with error compensation.

    If `int8` is given, round only those layers, and round them to INT8. `count` is the number of
    samples.
    """
    model = structure.model
    nodes = [model.nodes[name] for name in structure.rules if int8 is None or name in int8]
    moments = _Moments(model, [node for node in nodes if _has_weights(model, node)])
    tracer = Tracer(without_plugins(model))
    for done, sample in enumerate(samples if moments.patches else ()):
        progress(Step("Measuring the inputs of each Conv and GEMM layer", done, count))
        tracer.run(sample, moments)
    dtype, found = numpy_type(structure.target.onnx_type), list[RoundedWeight]()
    for done, name in enumerate(moments.patches):
        progress(Step("Rounding the weights", done, len(moments.patches)))
        if moments.patches[name] >= _FEWEST_PATCHES:
            means, blocks = moments.means(name), list(moments.trusted(name))
            grid = dtype if int8 is None else np.dtype(np.int8)
            found += _rounded(model, model.nodes[name], reads, blocks, means, grid)
    return tuple(found)


def _has_weights(model: Model, node: Node) -> bool:
    weight = model.weights.get(node.inputs[1]) if node.kind in ("Conv", "Gemm", "MatMul") else None
    if weight is None or not weight.size or node.inputs[0] in model.weights:
        return False
    return node.kind == "Conv" or len(weight.shape) == 2


def _has_bias(model: Model, node: Node) -> bool:
    """Whether the node has a constant bias with one value for each output channel."""
    bias = model.weights.get(node.inputs[2]) if len(node.inputs) > 2 else None
    shape = model.weights[node.inputs[1]].shape
    results = shape[0 if node.kind == "Conv" or node.attribute("transB", 0) else 1]
    return bias is not None and bias.size == results and bias.shape[-1:] == (results,)


class _Moments:
    """Accumulates H for each layer, as an observer for `Tracer`.

    Each block of H is indexed by group, term and term.
    """

    def __init__(self, model: Model, nodes: Iterable[Node]) -> None:
        self._model, self._rng = model, np.random.default_rng(0)
        self.patches = {node.name: 0 for node in nodes}
        self._blocks: dict[str, list[Array]] = {}

    def means(self, name: str) -> Array:
        """Return the mean of each input term, indexed by group and term."""
        return np.concatenate([sums[:, 0, 1:] / sums[:, 0, :1] for sums in self._blocks[name]], 1)

    def trusted(self, name: str) -> Iterator[Array]:
        """Yield the blocks of H, without the covariances for which there are too few patches."""
        width = max(1, self.patches[name] // _PATCHES_A_TERM)
        for sums in self._blocks.pop(name):
            moments = sums / sums[:, :1, :1]
            means = moments[:, 1:, :1] * moments[:, :1, 1:]
            part = np.arange(means.shape[1]) // width
            yield np.where(part[:, None] == part, moments[:, 1:, 1:], means)

    def __call__(
        self, node: Node | None, names: tuple[str, ...], tensors: Mapping[str, Any]
    ) -> None:
        if node is None or node.name not in self.patches or not tensors[names[0]].size:
            return
        patches = self._patches(node, tensors[node.inputs[0]])
        ones = np.ones_like(patches[..., :1])
        if _has_bias(self._model, node):
            patches = np.concatenate([ones, patches], axis=-1)
        parts = np.split(patches, range(_BLOCK, patches.shape[-1], _BLOCK), axis=-1)
        # With a leading column of ones, the same multiplication also gives each term's sum.
        parts = [np.concatenate([ones, part], axis=-1) for part in parts]
        with np.errstate(all="ignore"):
            blocks = [(part.swapaxes(1, 2) @ part).astype(np.float64) for part in parts]
        earlier = self._blocks.get(node.name, [np.zeros(())] * len(blocks))
        self._blocks[node.name] = [a + b for a, b in zip(earlier, blocks, strict=True)]
        # Padding repeats the same patch many times, so only distinct patches are counted.
        self.patches[node.name] += len(np.unique(patches.sum(axis=(0, 2))))

    def _patches(self, node: Node, values: Array) -> Array:
        """Pick random input patches of a layer, indexed by group, patch and term."""
        if node.kind != "Conv":
            values = values.T if node.attribute("transA", 0) else values
            rows = values.reshape(-1, values.shape[-1])
            return rows[None, self._some(len(rows))]
        kernel = self._model.weights[node.inputs[1]].shape[2:]
        rank, groups = len(kernel), node.attribute("group", 1)
        strides, gaps = (node.attribute(key, [1] * rank) for key in ("strides", "dilations"))
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel, gaps, strict=True)]
        same = node.attribute("auto_pad", b"").startswith(b"SAME")
        pads = [span // 2 for span in spans] * 2 if same else node.attribute("pads", [0] * 2 * rank)
        if any(pads):
            values = np.pad(values, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        windows: Any = sliding_window_view(values, spans, tuple(range(2, 2 + rank)))
        windows = windows[(..., *(slice(None, None, step) for step in (*strides, *gaps)))]
        windows = np.moveaxis(windows, 1, 1 + rank)
        places = windows.shape[: 1 + rank]
        chosen: Array = windows[np.unravel_index(self._some(math.prod(places)), places)]
        return chosen.reshape(len(chosen), groups, -1).swapaxes(0, 1)

    def _some(self, count: int) -> Array:
        return np.sort(self._rng.choice(count, min(count, _PATCHES_A_SAMPLE), replace=False))


def _rounded(
    model: Model, node: Node, reads: Reads, blocks: list[Array], means: Array, dtype: np.dtype[Any]
) -> Iterator[RoundedWeight]:
    """Round one layer's weights and bias.

    The bias is treated as the weight of an extra first term that is always 1. Weights that are
    rounded to INT8 are stored in FP16.
    """
    kernel, groups = model.weights[node.inputs[1]].array(), len(blocks[0])
    by_result = node.kind == "Conv" or node.attribute("transB", 0)
    rows = kernel.reshape(len(kernel), -1) if by_result else kernel.T
    exponents = [reads.get((node.name, 1), 0)] * rows.shape[1]
    if has_bias := _has_bias(model, node):
        bias = model.weights[node.inputs[2]].array()
        rows = np.concatenate([bias.reshape(-1, 1), rows], axis=1)
        exponents.insert(0, reads.get((node.name, 2), 0))
    terms = rows.reshape(groups, -1, rows.shape[1]).swapaxes(1, 2)  # by group, term and result
    units = np.ldexp(1.0, exponents)[:, None]
    if for_int8 := dtype == np.int8:
        stored = (_in_int8(terms, blocks, means, has_bias) / units).astype(np.float16)
    else:
        stored = np.empty(terms.shape, dtype)
        for part, block in _parts(blocks):
            weights, moments = terms[:, part] / units[part], block * (units[part] * units[part].T)
            stored[:, part] = _round_block(weights, weights, moments, lambda x, _: x.astype(dtype))
    rows = stored.swapaxes(1, 2).reshape(len(rows), -1)
    if has_bias:
        values = rows[:, 0].reshape(bias.shape).copy()
        yield rounded_weight(node.name, 2, exponents[0], values, bool(for_int8))
    rows = rows[:, int(has_bias) :]
    values = (rows if by_result else rows.T).reshape(kernel.shape).copy()
    yield rounded_weight(node.name, 1, exponents[-1], values, bool(for_int8))


def _parts(blocks: list[Array]) -> Iterator[tuple[slice, Array]]:
    return ((slice(i * _BLOCK, (i + 1) * _BLOCK), block) for i, block in enumerate(blocks))


def _in_int8(terms: Array, blocks: list[Array], means: Array, has_bias: bool) -> Array:
    """Round one layer's weights to INT8.

    The largest weight of each output channel is left unchanged, because it sets the quantization
    step. The bias absorbs the mean error.
    """
    kernel = terms[:, int(has_bias) :]
    steps = np.empty(terms.shape)
    steps[:] = channel_steps(kernel.swapaxes(1, 2).reshape(-1, kernel.shape[1]), 0).reshape(
        len(terms), 1, -1
    )
    steps[:, : int(has_bias)] *= _BIAS_STEP

    def nearest(values: Array, step: Array) -> Array:
        found: Array = np.rint(values / step) * step
        return found

    stored = np.empty(terms.shape)
    for part, block in _parts(blocks):
        stored[:, part] = _round_block(terms[:, part].astype(float), steps[:, part], block, nearest)
    largest = INT8_STEPS * steps[:, -1:]
    peaks = int(has_bias) + np.abs(kernel).argmax(axis=1, keepdims=True)
    stored[:, int(has_bias) :] = stored[:, int(has_bias) :].clip(-largest, largest)
    np.put_along_axis(stored, peaks, np.take_along_axis(terms, peaks, 1), 1)
    if has_bias and np.isfinite(means).all():
        stored[:, 0] += np.einsum("gtr,gt->gr", terms - stored, means)
    return stored


def _round_block(
    weights: Array, steps: Array, moments: Array, rounding: Callable[[Array, Array], Array]
) -> Array:
    """Round one block of terms, starting with those that cause the most error.

    `weights` are indexed by group, term and output channel. A weight's rounding error is
    proportional to its entry in `steps`, which is also passed to `rounding`.
    """
    with np.errstate(all="ignore"):
        nearest = rounding(weights, steps)
    if not (np.isfinite(moments).all() and np.isfinite(nearest).all()):
        return nearest
    power, sizes = np.einsum("gii->gi", moments), np.square(steps).mean(axis=2)
    cost = power * sizes
    order = np.argsort(-cost, axis=1, kind="stable")
    group = np.arange(len(weights))[:, None]
    # A term that is near 0 on the samples may be large on other inputs. So it is damped as if it
    # had the average cost, which limits the change of its weights to about one rounding step.
    usual = np.divide(cost.mean(axis=1, keepdims=True), sizes, np.ones_like(cost), where=sizes > 0)
    damping = _DAMPING * (power + usual * _DAMPING)
    moments = moments + np.eye(power.shape[1]) * np.where(damping > 0, damping, 1)[:, None]
    moments = moments[group[..., None], order[..., None], order[:, None]]
    spread = np.sqrt(np.einsum("gii->gi", moments))
    inverse = np.linalg.inv(moments / spread[:, None] / spread[..., None])
    passed = np.linalg.cholesky(inverse) / spread[..., None]
    passed /= np.einsum("gii->gi", passed)[:, None]  # column j: each term's part of j's error
    values, errors, steps = weights[group, order], np.zeros_like(weights), steps[group, order]
    alive = values != 0  # zeros stay, since sparse kernels rely on them
    for start in range(0, values.shape[1], _BATCH):
        batch = slice(start, start + _BATCH)
        values[:, batch] -= passed[:, batch, :start] @ errors[:, :start]
        for j in range(start, min(start + _BATCH, values.shape[1])):
            wanted = values[:, j] - (passed[:, j, None, start:j] @ errors[:, start:j])[:, 0]
            with np.errstate(over="ignore"):
                values[:, j] = rounding(wanted * alive[:, j], steps[:, j])
            errors[:, j] = wanted - values[:, j]
    if not np.isfinite(values).all():
        return nearest
    nearest[group, order] = values
    return nearest
