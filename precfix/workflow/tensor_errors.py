"""Each tensor's range and error along the graph, before and after the repair."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from precfix.backends.base import Candidate
from precfix.backends.emulator import Emulator
from precfix.calibration.ranges import keep_subsamples
from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import Node
from precfix.model.graph.plugins import without_plugins
from precfix.model.graph.weights import Array
from precfix.model.precision.scaling_rules import OUT
from precfix.model.runtime.session import RuntimeFailure
from precfix.model.runtime.trace import Tracer
from precfix.results import TensorProfile
from precfix.search.problem import Problem


def tensor_profiles(
    problem: Problem, repaired: Candidate, emulator: Emulator
) -> Iterator[TensorProfile]:
    """Yield each tensor's range and errors.

    `problem` has the original model. Tensors that the repair has removed are left out.
    """
    stats, plan, plain = problem.stats, repaired.plan, problem.plain.candidate
    before = after = _errors(stats, repaired, emulator)
    if plain.fingerprint != repaired.fingerprint:
        before = _errors(stats, plain, emulator)
    for node in stats.model.nodes.values():
        name, requirement = node.outputs[0], stats.requirements.get((node.name, OUT))
        producer = repaired.structure.model.producers.get(name)
        if requirement and producer and name in repaired.model.producers:
            reduced = producer.name in repaired.structure.rules and producer.name not in plan.pinned
            yield TensorProfile(
                name=name,
                node=node.name,
                op=node.op,
                peak=requirement.peak,
                finest=min(requirement.finest, requirement.peak),
                exponent=plan.exponents.get(name, 0),
                stored_as=plan.format.name if reduced else "fp32",
                error_before=before.get(name, 0.0),
                error_after=after.get(name, 0.0),
            )


def _errors(stats: Statistics, candidate: Candidate, emulator: Emulator) -> dict[str, float]:
    """Return each tensor's emulated relative error on the first sample, capped at 1."""
    simulated, actual = emulator.prepare(candidate), dict[str, Array]()

    def observe(node: Node | None, names: tuple[str, ...], tensors: Mapping[str, Any]) -> None:
        keep_subsamples(
            actual, node, tuple(name for name in names if name in stats.subsamples), tensors
        )

    with suppress(RuntimeFailure):  # a wrong index can stop the run; keep the tensors up to there
        tracer = Tracer(without_plugins(simulated), emulator.materialize)
        tracer.run(stats.sample, observe)
    errors = {}
    for name, values in stats.subsamples.items():
        if name not in actual or actual[name].shape != values.shape:
            errors[name] = 1.0
            continue
        exponent = 0 if name in stats.model.interface else candidate.plan.exponents.get(name, 0)
        want, got = values.astype(np.float64), np.ldexp(actual[name].astype(np.float64), exponent)
        data = np.abs(want) < stats.specials.windows.get(name, (0, math.inf))[1]
        with np.errstate(all="ignore"):
            error = np.linalg.norm((got - want)[data]) / (np.linalg.norm(want[data]) or 1.0)
        errors[name] = float(error) if error < 1 else 1.0
    return errors
