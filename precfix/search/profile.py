"""Each tensor's range and error along the graph, before and after the repair."""

from collections.abc import Iterator

from precfix.backends.base import Candidate
from precfix.backends.emulator import Emulator
from precfix.graph.model import Sample
from precfix.graph.rules import OUT
from precfix.results import TensorProfile
from precfix.search.problem import Problem
from precfix.search.suspects import tensor_errors


def tensor_profiles(
    problem: Problem, repaired: Candidate, emulator: Emulator, sample: Sample
) -> Iterator[TensorProfile]:
    """`problem` holds the original model, and `sample` is the first.

    Tensors that the repair has removed are left out.
    """
    seen, plan, plain = problem.seen, repaired.plan, problem.baseline(wide=False).candidate
    before = after = tensor_errors(seen, seen.probes, repaired, emulator, sample)
    if plain.fingerprint != repaired.fingerprint:
        before = tensor_errors(seen, seen.probes, plain, emulator, sample)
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
