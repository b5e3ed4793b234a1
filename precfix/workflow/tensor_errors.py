"""Each tensor's range and error along the graph, before and after the repair."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import numpy as np

from precfix.backends.base import Candidate
from precfix.backends.emulator import Emulator, as_computed
from precfix.calibration.ranges import keep_probes
from precfix.calibration.statistics import Observations
from precfix.graph.plugins import without_plugins
from precfix.graph.weights import Array
from precfix.precision.scaling_rules import OUT
from precfix.results import TensorProfile
from precfix.runtime.session import RuntimeFailure
from precfix.runtime.trace import Tracer
from precfix.search.problem import Problem


def tensor_profiles(
    problem: Problem, repaired: Candidate, emulator: Emulator
) -> Iterator[TensorProfile]:
    """`problem` holds the original model. Tensors that the repair has removed are left out."""
    seen, plan, plain = problem.seen, repaired.plan, problem.plain.candidate
    before = after = _errors(seen, repaired, emulator)
    if plain.fingerprint != repaired.fingerprint:
        before = _errors(seen, plain, emulator)
    for node in seen.model.nodes.values():
        name, demand = node.outputs[0], seen.demands.get((node.name, OUT))
        producer = repaired.structure.model.producers.get(name)
        if demand and producer and name in repaired.model.producers:
            narrow = producer.name in repaired.structure.rules and producer.name not in plan.pinned
            yield TensorProfile(
                name=name,
                node=node.name,
                op=node.op,
                peak=demand.peak,
                finest=min(demand.finest, demand.peak),
                exponent=plan.exponents.get(name, 0),
                stored_as=plan.format.name if narrow else "fp32",
                error_before=before.get(name, 0.0),
                error_after=after.get(name, 0.0),
            )


def _errors(seen: Observations, candidate: Candidate, emulator: Emulator) -> dict[str, float]:
    """Each tensor's emulated relative error on the first sample, at most 1."""
    twin, actual = emulator.prepare(as_computed(candidate)), dict[str, Array]()
    with suppress(RuntimeFailure):  # a wrong index can stop a candidate; what came before tells
        tracer = Tracer(without_plugins(twin), emulator.materialize)
        tracer.run(seen.sample, partial(keep_probes, actual))
    errors = {}
    for name, values in seen.probes.items():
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
