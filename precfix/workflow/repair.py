"""`repair` and `diagnose`."""

from dataclasses import replace

from precfix.repairs.dla_limits import Chip, chip_for
from precfix.repairs.rewrites import FASTER, SAFER
from precfix.results import Diagnosis, Result
from precfix.samples.shapes import Profile, usual_sample
from precfix.search.budget import Budget
from precfix.search.contest import Contest
from precfix.search.diagnose import diagnosis
from precfix.search.dla import on_dla, on_emulated_dla
from precfix.search.growth import overflow_factor
from precfix.search.problem import Problem, check_patterns
from precfix.search.profile import tensor_profiles
from precfix.search.run import Outcome, on_emulator, on_engines
from precfix.search.screen import Screen
from precfix.search.trials import trials
from precfix.workflow.cautions import narrow_pass, plan_cautions, unreached
from precfix.workflow.deliver import check_output, deliver, describe
from precfix.workflow.measure import verified
from precfix.workflow.prepare import at_fixed_shapes
from precfix.workflow.session import Session
from precfix.workflow.variants import rewritten_problems


def repair(session: Session) -> Result:
    options = session.options
    budget = Budget(options.max_builds, options.time_budget)
    check_output(options.output, session.files)
    check_patterns(session.structure.model, options)
    profile = session.profile()
    chip = _chip(session, profile) if options.target == "dla" else None
    backend = session.tensorrt(profile)
    runs_engines = session.runs_engines
    problem = Problem(session.seen, options)
    screen = _screen(session, budget)
    contest = None
    if runs_engines:
        contest = Contest(session.judge(backend), backend, session.cache, budget, session.progress)
    outcome = _search(session, problem, screen, contest, chip)
    winner = outcome.winner
    found = diagnosis(problem, session.sentinels, screen, winner, session.complete_samples)
    session.warnings += [*outcome.warnings, *plan_cautions(session, winner, budget)]
    session.warnings += narrow_pass(outcome.accuracy, session.reference.checks.tolerance)
    judged_by = backend.name if contest else session.emulator.name
    verification = replace(
        verified(session, judged_by, outcome.accuracy, outcome.latency),
        headroom=options.headroom,
        held_out=0 if contest and contest.searched else screen.held_out,
        minimal_on=winner.minimal_on if outcome.accuracy.passed else None,
    )
    if session.samples.random:
        session.progress("Finding how much larger the inputs could be")
        factor = overflow_factor(winner, session.complete_samples.get(0))
        verification = replace(verification, overflow_factor=factor)
    session.progress("Tracing the error for the report")
    tensors = tensor_profiles(
        problem, winner.candidate, session.emulator, session.complete_samples.get(0)
    )
    result = replace(
        describe(session, winner.candidate, verification, profile),
        diagnosis=found,
        candidates=tuple(trials(problem, screen, contest, winner)),
        tensors=tuple(tensors),
        dla=outcome.dla,
        builds=budget.builds,
    )
    return deliver(session, winner.candidate, result, profile)


def diagnose(session: Session) -> Diagnosis:
    """Rounding faults show in no range, so this searches as `repair` does, on the emulator."""
    problem = Problem(session.seen, session.options)
    screen = _screen(session, Budget(seconds=session.options.time_budget))
    repaired = screen.best(problem).proposal
    found = diagnosis(problem, session.sentinels, screen, repaired, session.complete_samples)
    return replace(found, warnings=(*session.warnings, *unreached(session)))


def _chip(session: Session, profile: Profile) -> Chip:
    name = session.options.dla or ("xavier" if session.environment.board == "xavier" else "orin")
    return chip_for(at_fixed_shapes(session.structure.model, profile), name)


def _search(
    session: Session, problem: Problem, screen: Screen, contest: Contest | None, chip: Chip | None
) -> Outcome:
    timed = usual_sample(session.samples, session.options)
    if chip and contest:
        return on_dla(problem, chip, screen, contest, timed)
    if chip:
        return on_emulated_dla(problem, chip, screen)
    if contest:
        problems = [problem, *rewritten_problems(session, FASTER, SAFER)]
        return on_engines(problems, screen, contest, timed)
    return on_emulator(problem, rewritten_problems(session, SAFER), screen)


def _screen(session: Session, budget: Budget) -> Screen:
    return Screen(session.judge(session.emulator), session.emulator, budget, session.progress)
