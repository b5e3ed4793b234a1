"""See where a candidate's error begins and grows, and rank nodes by how likely they cause it."""

import heapq
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import numpy as np

from precfix.analysis.ranges import keep_probes
from precfix.analysis.reference import Observations
from precfix.analysis.trace import Tracer
from precfix.backends.base import Candidate
from precfix.backends.emulator import Emulator, as_computed
from precfix.graph.model import SHAPE_READERS, Model, Node, Sample
from precfix.graph.plugins import without_plugins
from precfix.graph.runtime import RuntimeFailure
from precfix.graph.weights import Array, Weight
from precfix.repairs.solver import HEAVY

_ONE_ROUNDING = 2.0**-12
# In the ranking, one doubling of the error outweighs this many nodes of distance.
_STEPS_PER_DOUBLING = 2.0
_HEAVY_STEPS = 3.0


def probes(
    model: Model, sample: Sample, materialize: Callable[[Weight], Array] = Weight.array
) -> dict[str, Array]:
    """Some values of every numeric tensor."""
    found: dict[str, Array] = {}
    with suppress(RuntimeFailure):  # a wrong index can stop a candidate; what came before tells
        Tracer(without_plugins(model), materialize).run(sample, partial(keep_probes, found))
    return found


def tensor_errors(
    seen: Observations,
    expected: Mapping[str, Array],
    candidate: Candidate,
    emulator: Emulator,
    sample: Sample,
) -> dict[str, float]:
    """Each tensor's emulated relative error on one sample, at most 1. `expected` are its probes."""
    actual = probes(emulator.prepare(as_computed(candidate)), sample, emulator.materialize)
    errors = {}
    for name, values in expected.items():
        if name not in actual or actual[name].shape != values.shape:
            errors[name] = 1.0
            continue
        exponent = 0 if name in seen.model.interface else candidate.plan.exponents.get(name, 0)
        want, got = values.astype(np.float64), np.ldexp(actual[name].astype(np.float64), exponent)
        data = np.abs(want) < seen.sentinels.windows.get(name, (0, math.inf))[1]
        with np.errstate(all="ignore"):
            error = np.linalg.norm((got - want)[data]) / (np.linalg.norm(want[data]) or 1.0)
        errors[name] = float(error) if error < 1 else 1.0
    return errors


def ranked(model: Model, errors: Mapping[str, float]) -> list[str]:
    """Nodes that enlarge the error come first, then those that feed them, nearest first.

    The node at which an error shows is seldom the one that made it: Cos of a large angle is wrong
    because the angle was rounded.
    """
    queue = []
    for position, node in enumerate(model.nodes.values()):
        before = max((errors.get(name, 0.0) for name in node.inputs), default=0.0)
        after = max(errors.get(name, 0.0) for name in node.outputs)
        growth = math.log2((after + _ONE_ROUNDING) / (before + _ONE_ROUNDING))
        queue.append((-_STEPS_PER_DOUBLING * growth + _handicap(node), -position, node.name))
    heapq.heapify(queue)
    order: dict[str, None] = {}
    while queue:
        distance, position, name = heapq.heappop(queue)
        node = model.nodes[name]
        if name not in order and node.kind not in SHAPE_READERS:
            order[name] = None
            for source in filter(None, map(model.producers.get, node.operands)):
                heapq.heappush(queue, (distance + 1 + _handicap(source), position, source.name))
    return list(order)


def _handicap(node: Node) -> float:
    return _HEAVY_STEPS if node.kind in HEAVY else 0.0
