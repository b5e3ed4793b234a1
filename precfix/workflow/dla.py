"""The extra steps of a DLA repair: choose the chip, legalize the model and report its placement."""

from collections.abc import Iterator
from dataclasses import replace

from precfix.backends.base import Build
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.legalize.dla import legalize_for_dla
from precfix.model.legalize.dla.arrangement import arrange_for_dla
from precfix.model.legalize.dla.limits import CHIPS, dla_refusals
from precfix.model.legalize.rounds import Legalized
from precfix.model.precision.structure import Structure
from precfix.options import Options
from precfix.repairs.partition import Partition, total_share
from precfix.repairs.placement import OVER_LIMIT, TOO_SMALL, Placer
from precfix.repairs.rewrites import BEFORE_INT8, SAFER, applicable
from precfix.results import DlaUse, OffDla, Segment
from precfix.samples.shapes import Profile
from precfix.search.named_nodes import matching
from precfix.search.problem import Problem, Proposal
from precfix.targets.formats import INT8_TARGETS
from precfix.targets.platforms import Platform
from precfix.workflow.prepare import at_fixed_shapes
from precfix.workflow.session import Session
from precfix.workflow.variants import ARRANGE, FOR_DLA, rewritten_problems, statistics_of

_SMALL_END, _AT_END = 0.05, "This is at the end of the model, so it needs no change"
_REMEDIES = {
    OVER_LIMIT: "Replace the GPU layers around them, or raise --max-dla-segments",
    TOO_SMALL: "They do too little work to justify a transition between the GPU and DLA",
    "FP32": "With a task check or more samples, they may not need FP32",
}


def dla_platform(session: Session) -> Platform:
    """Return the platform with its DLA chip. Refuse a board or a release that has no DLA."""
    platform, found, named = session.platform, session.environment, session.options.dla
    if found.is_jetson and not found.dla_cores and not platform.tensorrt and not named:
        raise InputError(
            f"{found.board_model or 'This Jetson'} has no DLA. Use --target fp16. To write the "
            "files for another board, name its DLA with --dla."
        )
    chips = platform.dla_chips or ("orin",)  # the back end refuses a release without DLA
    if named and named not in chips:
        raise InputError(f"{platform} does not run on {named.title()}. Give --dla {chips[0]}.")
    return replace(platform, dla=named or (found.board if found.board in chips else chips[0]))


def placed(problem: Problem, profile: Profile, *, lists_refused: bool) -> Problem:
    """Add a `Placer` to the problem, which decides which layers run on DLA."""
    model, ranges = at_fixed_shapes(problem.stats.model, profile), problem.stats.ranges
    documented = dla_refusals(model, problem.platform)
    sizes = {
        name: sum(ranges[made].size for made in node.outputs if made in ranges)
        for name, node in model.nodes.items()
    }
    limit = min(problem.options.max_dla_segments, CHIPS[str(problem.platform.dla)].loadables)
    partition = Partition(model, problem.costs.in_fp16)
    placer = Placer(partition, sizes, documented, frozenset(documented), limit, lists_refused)
    return replace(problem, placer=placer)


def dla_problems(session: Session, original: Problem, profile: Profile) -> Iterator[Problem]:
    """Yield the forms of the model to search.

    That is the legalized model alone if more of it stays on DLA. Otherwise, it is the original and
    its usual rewrites.
    """
    assert original.placer
    lists_refused = original.placer.lists_refused
    if original.allows("rewrite") and (legal := _legalized(session, original, profile)):
        legal = placed(legal, profile, lists_refused=lists_refused)
        if _share(legal) > _share(original):
            yield legal
            return
    yield original
    for problem in rewritten_problems(session, original, SAFER):
        yield placed(problem, profile, lists_refused=lists_refused)


def _share(problem: Problem) -> float:
    """Return the share of the work that plain conversion would run on DLA."""
    assert problem.placer
    parts = problem.placer.segments(problem.placer.placed(problem.plain.plan))
    return sum(part.share for part in parts if part.device == "dla")


def _legalized(session: Session, original: Problem, profile: Profile) -> Problem | None:
    """Legalize the problem's model for DLA.

    Affine layers are folded first, which leaves less to legalize, and again afterwards, for the
    nodes that legalization has added.
    """
    options, stats, platform = original.options, original.stats, original.platform
    if not original.placer or not original.placer.documented:
        return None
    safer = BEFORE_INT8 if options.target in INT8_TARGETS else SAFER
    before, model = applicable(stats.model, safer, platform, original.named, session.progress)
    fixed = at_fixed_shapes(model, profile)
    if (arranged := arrange_for_dla(fixed)).model is not fixed:
        options = _naming_parts(options, model, arranged)
        before, model = (*before, ARRANGE), arranged.model
    legal = legalize_for_dla(arranged.model, platform)
    options = _naming_parts(options, model, legal)
    chosen = matching(legal.model, (*options.keep_fp32, *options.keep_fp16))
    folds = [name for name in safer if name.endswith("-affine")]
    after, model = applicable(legal.model, folds, platform, chosen)
    stats = statistics_of(session, Structure(model, stats.structure.target), stats)
    made = (*original.rewrites, *before, FOR_DLA, *after)
    return replace(original, stats=stats, options=options, rewrites=made, placer=None)


def _naming_parts(options: Options, model: Model, legal: Legalized) -> Options:
    """Make --keep-fp32 and --keep-fp16 match exactly the nodes that replace the named ones."""

    def parts(patterns: tuple[str, ...]) -> tuple[str, ...]:
        named, made = matching(model, patterns), legal.model.nodes.items()
        return tuple(n for n, node in made if legal.origins.get(n, node).name in named)

    return replace(options, keep_fp32=parts(options.keep_fp32), keep_fp16=parts(options.keep_fp16))


def dla_use(original: Problem, winner: Proposal, build: Build | None) -> DlaUse | None:
    """Describe how much of the chosen plan runs on DLA, and why the rest does not."""
    if not winner.placer or not original.placer:
        return None
    plan, on_gpu = winner.plan, build.on_gpu if build else None
    placer = winner.placer.as_built(plan, on_gpu)
    parts = placer.segments(plan)
    planned = {layer.name: layer.reason for layer in plan.gpu_nodes}
    planned |= {x.name: f"FP32, which DLA lacks ({x.reason})" for x in plan.fp32_nodes}
    reasons = {
        name: planned.get(name)
        or (placer.why_refused(name) if name in placer.refused else "wrong on DLA")
        for part in parts
        if part.device == "gpu"
        for name in part.nodes
    }
    on_dla = [part for part in parts if part.device == "dla"]
    before = original.placer.partition.on_dla(original.placer.refused)
    return DlaUse(
        share=total_share(part.share for part in on_dla),
        segments=tuple(parts),
        confirmed=on_gpu is not None or plan.device != "dla",
        reasons=reasons,
        loadables=len(on_dla) if not build or build.loadables is None else build.loadables,
        share_before=total_share(part.share for part in before),
        loadables_before=len(before),
        off_dla=_off_dla(winner.planner.stats.model, placer, reasons, parts[-1]) if parts else (),
    )


def _off_dla(
    model: Model, placer: Placer, reasons: dict[str, str], last: Segment
) -> tuple[OffDla, ...]:
    """Group the GPU layers: unsupported ones by operator, and the others by reason.

    Layers that are on the GPU only as a consequence of others come last.
    """
    groups: dict[tuple[str, str, str], list[str]] = {}
    end = set(last.nodes if last.share < _SMALL_END else ())
    for name, reason in reasons.items():
        if reason.startswith("unsupported"):
            refusal = placer.documented[name]
            key = model.nodes[name].op, refusal.what, _AT_END if name in end else refusal.remedy
        else:
            key = "", reason, _REMEDIES.get(reason.split(":")[0].split(",")[0], "")
        groups.setdefault(key, []).append(name)
    found = (
        OffDla(op, len(names), sum(placer.partition.shares[n] for n in names), reason, remedy)
        for (op, reason, remedy), names in groups.items()
    )
    return tuple(
        sorted(
            found, key=lambda each: (each.reason.startswith((OVER_LIMIT, TOO_SMALL)), -each.share)
        )
    )
