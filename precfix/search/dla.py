"""Use real engines in a search for DLA: count their segments, and compare with the GPU."""

from dataclasses import replace

from precfix.search.evaluator import EngineEvaluator
from precfix.search.problem import Proposal
from precfix.targets.formats import DLA_TARGETS, gpu_label


def within_limit(proposal: Proposal, engines: EngineEvaluator) -> Proposal:
    """Build a plan for DLA, and place it again while the engine has too many segments."""
    while placer := proposal.placer:
        engines.measure([proposal])
        build, plan = engines.backend.built(proposal.candidate), proposal.plan
        if not build or len(build.on_dla) <= placer.limit:
            break
        engines.explain(f"The engine of {proposal} has {len(build.on_dla)} segments on DLA")
        placer = placer.as_built(plan, build.on_gpu).tightened(plan, build.on_dla)
        tighter = replace(proposal, placer=placer)
        if engines.trial(tighter) or not engines.accuracy(tighter):
            return tighter if engines.trial(tighter) else proposal
        proposal = tighter
    return proposal


def on_gpu(proposal: Proposal) -> list[Proposal]:
    """Return the same plan on the GPU, which shows whether DLA or the plan causes an error."""
    if not proposal.placer:
        return []
    target = (base := proposal.planner.base).target
    planner = replace(proposal.planner, base=replace(base, target=DLA_TARGETS[target]))
    return [replace(proposal, label=gpu_label(target), planner=planner, placer=None)]
