"""Fit a stored plan's INT8 ranges and rounded weights again, in the same way as `repair`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from precfix.backends.base import Candidate
from precfix.calibration.statistics import Statistics
from precfix.model.graph.model import Sample
from precfix.model.legalize.dla.limits import dla_refusals
from precfix.plan import RoundedWeight
from precfix.repairs.compensation import compensated_weights
from precfix.repairs.int8.given import Quantized, quantization_of, unrounded_weights
from precfix.repairs.int8.ranges import activation_ranges
from precfix.repairs.scaling import operand_exponents
from precfix.search.int8 import eligible_groups
from precfix.workflow.session import Session
from precfix.workflow.variants import UNQUANTIZE


def fitted_to(
    session: Session, candidate: Candidate, stats: Statistics, indices: Sequence[int]
) -> Candidate:
    """Return the candidate with its rounded weights and INT8 ranges fitted to these samples."""
    structure, plan = candidate.structure, candidate.plan
    given = quantization_of(session.structure.model) if UNQUANTIZE in plan.rewrites else None
    eligible = _eligible(candidate, stats, given) if plan.int8 else []

    def samples() -> Iterator[Sample]:
        return map(session.complete_samples.get, indices)

    def weights_for(for_int8: bool) -> Sequence[RoundedWeight]:
        if given and session.original and not for_int8:
            return tuple(unrounded_weights(structure.model, session.original))
        reads, int8 = operand_exponents(structure, plan), set(eligible) if for_int8 else None
        return compensated_weights(
            structure, reads, samples(), len(indices), session.progress, int8
        )

    rounded = {(each.node, each.for_int8) for each in plan.rounded_weights}
    kinds = dict.fromkeys(each.for_int8 for each in plan.weights_in_use)
    weights = [w for kind in kinds for w in weights_for(kind) if (w.node, w.for_int8) in rounded]
    if eligible:
        how = {"on_dla": plan.device == "dla", "for_score": session.reference.split.scored}
        ranges = activation_ranges(structure.model, eligible, samples(), **how)
        ranges |= given.ranges if given else {}
        nodes = map(structure.model.nodes.__getitem__, plan.int8)
        used = {name for node in nodes for name in (*node.inputs, *node.outputs)}
        plan = replace(plan, int8_ranges={k: v for k, v in ranges.items() if k in used})
    marks = tuple(map(session.samples.mark, indices)) if weights or eligible else ()
    return Candidate(structure, replace(plan, rounded_weights=tuple(weights), fitted_to=marks))


def _eligible(candidate: Candidate, stats: Statistics, given: Quantized | None) -> list[str]:
    """List the layers that could be INT8.

    They may share ranges, so `repair` fits all of them together before it chooses among them.
    """
    structure, plan = candidate.structure, candidate.plan
    barred = plan.listed_on_gpu - plan.int8
    if plan.device == "dla":
        barred |= set(dla_refusals(structure.model, plan.platform))
    names = {node.name for group in eligible_groups(stats, plan, barred, given) for node in group}
    names |= plan.int8 | {each.node for each in plan.rounded_weights if each.for_int8}
    return [name for name in structure.model.nodes if name in names]
