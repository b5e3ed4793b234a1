"""Prepare the forms of the model for INT8, by folding layers and equalizing channels."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from precfix.calibration.ranges import Ranges
from precfix.model.graph.model import Model, Node
from precfix.plan import Plan
from precfix.repairs.int8.equalize import equalized
from precfix.repairs.int8.exponents import EqualizationOption, equalization_options
from precfix.repairs.int8.groups import gains_on_gpu, weight_axis
from precfix.repairs.int8.regions import channel_regions
from precfix.repairs.rewrites import BEFORE_INT8, applicable
from precfix.repairs.rewrites.matching import Editor
from precfix.samples.shapes import Profile
from precfix.search.added_nodes import worth_their_time
from precfix.search.choice import is_acceptable
from precfix.search.evaluator import Evaluator
from precfix.search.ladders import Ladders
from precfix.search.outcome import Finalist
from precfix.search.problem import Problem
from precfix.search.search import SearchSpace
from precfix.sensitivity.channels import channel_uses
from precfix.workflow.dla import placed
from precfix.workflow.session import Session
from precfix.workflow.variants import EQUALIZE, as_planned, with_model

_WITH_GRADIENTS = 6  # the number of fitted samples on which gradients are computed


def int8_space(session: Session, original: Problem, problem: Problem) -> SearchSpace:
    """Return the search space for INT8.

    The first form has only zero-overhead equalization. A second form, whose equalization adds
    nodes, is searched if it may be faster.
    """
    forms = _Forms(session, problem)

    def with_added_nodes(first: Finalist, ladders: Ladders, emulator: Evaluator) -> Problem | None:
        may_gain = any(len(each) > 1 for each in forms.ways.values())
        if not (may_gain and is_acceptable(first.best, emulator) and emulator.budget.grants_step()):
            return None
        if not (added := worth_their_time(forms.ways, first, ladders.of(first.start), emulator)):
            return None
        emulator.explain(
            f"Equalizing {len(added)} more regions may be faster, so that is tried too"
        )
        return forms.with_ways(added)

    return SearchSpace(original, [forms.with_ways({})], refine=with_added_nodes)


class _Forms:
    """The folded model, and the ways to equalize it. In FP16, all agree up to rounding.

    `ways` lists the options for each region. The first is the best one that costs no latency.
    """

    def __init__(self, session: Session, problem: Problem) -> None:
        self._session, self._problem = session, problem
        self._names: tuple[str, ...] = ()
        self._model, self.ways = problem.stats.model, dict[str, list[EqualizationOption]]()
        if problem.quantized or not problem.allows("rewrite"):
            return
        stage = [n for n in BEFORE_INT8 if n not in problem.rewrites and not problem.placer]
        self._names, self._model = applicable(
            self._model, stage, problem.platform, problem.named, session.progress
        )
        given = problem.stats.ranges, problem.named, bool(problem.placer)
        self.ways = dict(_ways(session, self._model, *given))

    def with_ways(self, chosen: Mapping[str, EqualizationOption]) -> Problem:
        """Return the problem with the `chosen` options. Other regions add no nodes."""
        session, problem, names, model = self._session, self._problem, self._names, self._model
        ways = {name: chosen.get(name, each[0]).exponents for name, each in self.ways.items()}
        exponents = {name: tuple(map(int, each)) for name, each in ways.items() if each.any()}
        if exponents:
            names, model = (*names, EQUALIZE), equalized(model, exponents)
        problem = replace(problem, base=replace(problem.base, channel_exponents=exponents))
        problem = with_model(session, problem, model, *names) if names else problem
        if problem.placer and chosen:
            return placed(problem, session.profile(), lists_refused=problem.placer.lists_refused)
        return problem


def with_new_exponents(session: Session, plan: Plan, profile: Profile) -> Plan:
    """Equalize a plan's regions again, for a model whose weights have changed.

    The plan refers to the nodes that equalization adds, so a region keeps its old exponents unless
    the new ones rescale the same tensors.
    """
    if EQUALIZE not in plan.rewrites:
        return plan
    earlier = replace(plan, rewrites=plan.rewrites[: plan.rewrites.index(EQUALIZE)])
    model = as_planned(session.structure.model, earlier, profile)
    named = {layer.name for layer in plan.layers if layer.reason == "user"}
    ways = dict(_ways(session, model, session.stats.ranges, named, plan.device == "dla"))
    regions, exponents = channel_regions(Editor(model)), dict(plan.channel_exponents)
    for name, old in plan.channel_exponents.items():
        tensors = regions[name].channels.values()
        for new in (way.exponents for way in reversed(ways.get(name, ()))):
            if all(new[each].any() == np.array(old)[each].any() for each in tensors):
                exponents[name] = tuple(map(int, new))
    return replace(plan, channel_exponents=exponents)


def _ways(
    session: Session, model: Model, ranges: Ranges, named: set[str], on_dla: bool
) -> Iterator[tuple[str, list[EqualizationOption]]]:
    """Measure the channels on the samples, and yield each region's equalization options."""
    if not (regions := channel_regions(Editor(model))):
        return
    session.progress("Measuring each channel")
    reference, fitted = session.reference, session.reference.split.fitted

    def may_be_int8(node: Node) -> bool:
        if weight_axis(model, node) is None or node.name in named:
            return False
        made = ranges.get(node.outputs[0])  # a rewrite may have renamed this tensor
        return on_dla or not made or gains_on_gpu(model, node, made.size)

    readers = (reader.node for region in regions.values() for _, reader in region.readers)
    products = {node.name for node in readers if may_be_int8(node)}
    samples, outputs = session.complete_samples, model.graph.outputs
    weighted = (
        (samples.get(index), reference.checks.weights(reference.outputs.get(index)))
        for index in fitted[:_WITH_GRADIENTS]
    )
    judged = [name for name in outputs if name in reference.checks.judged] or outputs
    uses = channel_uses(model, products, map(samples.get, fitted), weighted, judged)
    for name, region in regions.items():
        # DLA would store the scaled gate in INT8, although its channels have uneven ranges.
        if not (on_dla and region.excitations):
            yield name, equalization_options(model, region, uses, named)
