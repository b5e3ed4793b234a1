"""`repair` and `diagnose`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from precfix.backends.tensorrt import TensorRTBackend
from precfix.errors import BackendError
from precfix.graph.patterns import check_patterns
from precfix.output_folder import check_output
from precfix.repairs.dla_limits import Chip, chip_for
from precfix.repairs.headroom import overflow_factor
from precfix.repairs.placement import Placer
from precfix.repairs.rewrites import FASTER, SAFER
from precfix.results import Accuracy, Diagnosis, DlaUse, Result, Trial, Verification
from precfix.samples.shapes import Profile, usual_sample
from precfix.search.budget import Budget
from precfix.search.evaluator import EngineEvaluator, Evaluator
from precfix.search.flow import Search
from precfix.search.problem import Problem, Proposal
from precfix.workflow.cautions import dla_cautions, engine_cautions, plan_cautions, unreached
from precfix.workflow.deliver import deliver, describe
from precfix.workflow.diagnosis import diagnosis
from precfix.workflow.measure import verified
from precfix.workflow.prepare import at_fixed_shapes
from precfix.workflow.profile import tensor_profiles
from precfix.workflow.session import Session
from precfix.workflow.task_hint import task_hint
from precfix.workflow.variants import rewritten_problems


@dataclass(frozen=True)
class _Outcome:
    """`accuracy` is the winner's on all samples, of which `held_out` had no part in the search."""

    problem: Problem
    search: Search
    winner: Proposal
    accuracy: Accuracy
    held_out: int

    @property
    def trial(self) -> Trial:
        return self.search.judge.trials[self.winner.candidate.fingerprint]


def repair(session: Session) -> Result:
    options = session.options
    budget = Budget(options.max_builds, options.time_budget)
    check_output(options.output, session.files)
    check_patterns(session.structure.model, options)
    profile = session.profile()
    chip = _chip(session, profile) if options.target == "dla" else None
    backend = session.tensorrt(profile)
    engines = backend if session.runs_engines else None
    session.begin_search(hold_out=True)
    outcome = _search(session, budget, chip, engines)
    assert outcome  # the first build is always granted
    if outcome.held_out and _is_refuted(outcome.trial.accuracy, outcome.accuracy):
        why = outcome.accuracy.failure or "the held-out samples leave too little margin"
        outcome.search.judge.explain(f"The search repeats on all samples, since {why}")
        sound = outcome.accuracy.passed and outcome.winner.label != outcome.problem.wide.label
        session.use_all_samples(for_ranges=not sound)
        outcome = _search(session, budget, chip, engines, outcome if sound else None) or outcome
    problem, search, winner = outcome.problem, outcome.search, outcome.winner
    if not outcome.accuracy.samples and outcome.trial.accuracy.samples:
        raise BackendError(f"The plan could not be checked to the end: {outcome.accuracy.failure}.")
    found = diagnosis(session, problem, search, winner)
    verification, dla = _verification(session, outcome), _dla_use(outcome)
    session.warnings += engine_cautions(search, problem, winner)
    session.warnings += dla_cautions(dla, chip if engines is None else None) if dla else ()
    session.warnings += plan_cautions(session, winner, verification, budget)
    session.progress("Tracing the error for the report")
    result = replace(
        describe(session, winner.candidate, verification, profile),
        diagnosis=found,
        candidates=tuple(_trials(session, outcome)),
        tensors=tuple(tensor_profiles(problem, winner.candidate, session.emulator)),
        dla=dla,
        task_hint=task_hint(session, search, winner),
        builds=budget.builds,
    )
    return deliver(session, winner.candidate, result, profile)


def diagnose(session: Session) -> Diagnosis:
    """Rounding faults show in no range, so this searches as `repair` does, on the emulator."""
    options = session.options
    session.begin_search(hold_out=False)
    problem = Problem(session.seen, replace(options, strategies=("scale", "constants", "pin")))
    emulator = _emulator(session, Budget(seconds=options.time_budget))
    search = Search(emulator, session.split.search)
    repaired = search.run([problem])
    assert repaired
    found = diagnosis(session, problem, search, repaired)
    return replace(found, warnings=(*session.warnings, *unreached(session)))


def _is_refuted(searched: Accuracy, validated: Accuracy) -> bool:
    return (searched.holds and not validated.holds) or (searched.passed and not validated.passed)


def _chip(session: Session, profile: Profile) -> Chip:
    name = session.options.dla or ("xavier" if session.environment.board == "xavier" else "orin")
    return chip_for(at_fixed_shapes(session.structure.model, profile), name)


def _emulator(session: Session, budget: Budget) -> Evaluator:
    judge = session.judge(session.emulator)
    return Evaluator(judge, session.split.search, budget, session.progress)


def _search(
    session: Session,
    budget: Budget,
    chip: Chip | None,
    backend: TensorRTBackend | None,
    earlier: _Outcome | None = None,
) -> _Outcome | None:
    """Search, or go on from `earlier`. Then check the winner on all samples, under no budget."""
    problem, emulator = Problem(session.seen, session.options), _emulator(session, budget)
    engines, stages = None, list[Sequence[str]]([SAFER])
    if backend:
        timed, stages = usual_sample(session.samples, session.options), [FASTER, SAFER]
        engines = EngineEvaluator(emulator, session.judge(backend), backend, session.cache, timed)
    if chip:
        work, refused = problem.plain.cost.by_node, frozenset(chip.unsupported)
        placer = Placer(problem.seen.model, chip, work, refused, lists_refused=not backend)
        problem, stages = replace(problem, placer=placer), []
    search = Search(emulator, session.split.search, engines, session.environment.forces_tf32)
    if earlier:
        winner = search.resume(problem, earlier.winner)
    else:
        winner = search.run(chain([problem], rewritten_problems(session, *stages)))
    if not winner:
        return None
    session.progress(f"Checking on all samples: {winner}")
    accuracy = search.judge.judge.check(winner.candidate, range(len(session.samples)))
    return _Outcome(problem, search, winner, accuracy, len(session.split.validation))


def _verification(session: Session, outcome: _Outcome) -> Verification:
    trial, judge, planner = outcome.trial, outcome.search.judge, outcome.winner.planner
    checked = verified(session, judge.name, outcome.accuracy, trial.latency)
    plan = outcome.winner.plan
    if checked.evidence:
        # A trial that only the margin rejected would have less need of one with more samples.
        cheaper = (t for t in judge.trials.values() if t.fp32_nodes < trial.fp32_nodes)
        near = any(t.accuracy.passed and not t.accuracy.holds for t in (trial, *cheaper))
        count = session.split.evidence(outcome.search.indices)
        evidence = replace(checked.evidence, bound=trial.accuracy.bound, samples=count)
        checked = replace(checked, evidence=replace(evidence, wants_samples=near))
    if checked.verdict == "passed" and not trial.accuracy.holds:
        checked = replace(checked, verdict="unproven")
    return replace(
        checked,
        headroom=session.options.headroom,
        held_out=outcome.held_out,
        minimal_on=outcome.winner.minimal_on if outcome.accuracy.passed else None,
        overflow_factor=overflow_factor(planner.seen, plan, planner.reads, planner.headroom),
        input_ranges=planner.covered_ranges(plan.pinned),
    )


def _dla_use(outcome: _Outcome) -> DlaUse | None:
    placer, plan, engines = outcome.winner.placer, outcome.winner.plan, outcome.search.engines
    build = engines and engines.backend.built(outcome.winner.candidate)
    on_gpu = build.on_gpu if build else None
    confirmed = on_gpu is not None or plan.target != "dla"
    return placer.as_built(plan, on_gpu).use(plan, confirmed=confirmed) if placer else None


def _trials(session: Session, outcome: _Outcome) -> Iterator[Trial]:
    """Every candidate, emulated ones first. The winner and plain conversion have all samples."""
    search, plain, wide = outcome.search, outcome.problem.plain, outcome.problem.wide
    search.emulator.measure([plain])
    names = {baseline.candidate.fingerprint: baseline.label for baseline in (wide, plain)}
    for evaluator in dict.fromkeys((search.emulator, search.judge)):
        for key, trial in evaluator.trials.items():
            accuracy = trial.accuracy
            chosen = evaluator is search.judge and key == outcome.winner.candidate.fingerprint
            if chosen:
                accuracy = outcome.accuracy
            elif key == plain.candidate.fingerprint and accuracy.samples:
                accuracy = evaluator.judge.check(plain.candidate, range(len(session.samples)))
            yield replace(
                trial, label=names.get(key, trial.label), accuracy=accuracy, chosen=chosen
            )
