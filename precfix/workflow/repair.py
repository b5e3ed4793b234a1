"""`repair` and `diagnose`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice

from precfix.backends.build_config import choose_typing
from precfix.backends.tensorrt import TensorRTBackend
from precfix.checks.outliers import needed_margin
from precfix.errors import BackendError, InputError
from precfix.repairs.headroom import overflow_factor
from precfix.results import Accuracy, Diagnosis, Evidence, Result, Trial, Verification
from precfix.rewrites import FASTER, SAFER
from precfix.samples.shapes import timing_sample
from precfix.search.budget import Budget
from precfix.search.evaluator import EngineEvaluator, Evaluator
from precfix.search.flow import Search
from precfix.search.named_nodes import check_patterns
from precfix.search.problem import Problem, Proposal
from precfix.storage.output_folder import check_output
from precfix.targets.formats import DLA_TARGETS, INT8_TARGETS
from precfix.targets.platforms import Platform
from precfix.workflow.deliver import deliver, describe
from precfix.workflow.diagnosis import diagnosis
from precfix.workflow.dla import dla_platform, dla_problems, dla_use, placed
from precfix.workflow.int8 import check_int8, for_int8, int8_use, unquantized
from precfix.workflow.measure import verified, without_luck
from precfix.workflow.prepare import at_fixed_shapes
from precfix.workflow.result_warnings import dla_warnings, engine_warnings, plan_warnings, unreached
from precfix.workflow.session import Session
from precfix.workflow.task_hint import task_hint
from precfix.workflow.tensor_errors import tensor_profiles
from precfix.workflow.variants import rewritten_problems


@dataclass(frozen=True)
class _Outcome:
    """The result of one search.

    `accuracy` is the winner's on all samples, of which `held_out` had no part in the search.
    """

    problem: Problem
    search: Search
    winner: Proposal
    accuracy: Accuracy
    held_out: int

    @property
    def trial(self) -> Trial:
        return self.search.evaluator.trials[self.winner.candidate.fingerprint]

    @property
    def evaluators(self) -> list[Evaluator]:
        return list(dict.fromkeys((self.search.emulator, self.search.evaluator)))


# Searches anew, or goes on from an outcome. None if the budget allows no measurement.
_Again = Callable[[_Outcome | None], _Outcome | None]


def repair(session: Session) -> Result:
    options = session.options
    budget = Budget(options.max_builds, options.time_budget)
    check_output(options.output, session.files)
    session.check_parser()
    check_patterns(session.structure.model, options)
    profile = session.profile()
    platform = session.platform
    if options.target in INT8_TARGETS:
        check_int8(session)
    if options.target in DLA_TARGETS:
        platform = dla_platform(session)
        at_fixed_shapes(session.structure.model, profile)  # refuses others before any long step
    backend = session.tensorrt(profile)
    engines = backend if session.runs_engines else None
    session.begin_search(hold_out=True)
    outcome = _outcome(session, budget, platform, engines)
    problem, search, winner = outcome.problem, outcome.search, outcome.winner
    if not outcome.accuracy.samples and outcome.trial.accuracy.samples:
        raise BackendError(f"The plan could not be checked to the end: {outcome.accuracy.failure}.")
    found = diagnosis(session, problem, search, winner)
    verification = _verification(session, outcome)
    dla = dla_use(problem, winner, engines.built(winner.candidate) if engines else None)
    session.warnings += engine_warnings(search, problem, winner)
    session.warnings += dla_warnings(dla, None if engines else platform.dla) if dla else ()
    session.warnings += plan_warnings(session, winner, verification, budget)
    session.progress("Tracing the error for the report")
    result = replace(
        describe(session, winner.candidate, verification, profile),
        diagnosis=found,
        candidates=tuple(_trials(session, outcome)),
        tensors=tuple(tensor_profiles(problem, winner.candidate, session.emulator)),
        dla=dla,
        int8=int8_use(search, winner) if options.target in INT8_TARGETS else None,
        task_hint=task_hint(session, search, winner),
        builds=budget.builds,
    )
    return deliver(session, winner.candidate, result, profile)


def diagnose(session: Session) -> Diagnosis:
    """Find the faults.

    Rounding faults show in no range, so this searches as `repair` does, on the emulator.
    """
    options = session.options
    session.begin_search(hold_out=False)
    if options.target in INT8_TARGETS:
        raise InputError(
            "`precfix repair` finds the layers that INT8 harms. Use it, or --target fp16."
        )
    problem = Problem(session.stats, replace(options, strategies=("scale", "constants", "pin")))
    emulator = _emulator(session, Budget(seconds=options.time_budget))
    search = Search(emulator, session.split.search)
    repaired = search.run(problem, [problem])
    assert repaired
    found = diagnosis(session, problem, search, repaired)
    return replace(found, warnings=(*session.warnings, *unreached(session)))


def _is_refuted(searched: Accuracy, validated: Accuracy) -> bool:
    return (searched.holds and not validated.holds) or (searched.passed and not validated.passed)


def _emulator(session: Session, budget: Budget) -> Evaluator:
    evaluator = session.comparator(session.emulator)
    return Evaluator(evaluator, session.split.search, budget, session.progress)


def _outcome(
    session: Session, budget: Budget, platform: Platform, backend: TensorRTBackend | None
) -> _Outcome:
    """Where builds are slow, the emulator settles all that it can before the first one."""
    search = partial(_search, session, budget, platform, backend)
    outcome = _validated(session, search(None), search)
    if not backend or outcome.search.engines:
        return outcome

    def confirmed(found: _Outcome | None) -> _Outcome | None:
        assert found  # the emulator needs no build
        engines = _engines(session, found.search.emulator, backend)
        winner = found.search.confirm(found.problem, found.winner, engines)
        return _checked(session, found.problem, found.search, winner) if winner else None

    return _validated(session, confirmed(outcome), lambda earlier: confirmed(search(earlier)))


def _validated(session: Session, outcome: _Outcome | None, again: _Again) -> _Outcome:
    assert outcome  # the first build is always granted
    return _allowing_for_rare_rows(session, _unrefuted(session, outcome, again), again)


def _unrefuted(session: Session, outcome: _Outcome, again: _Again) -> _Outcome:
    """Search `again` if the held-out samples refute the outcome: from there, if it is sound."""
    if not outcome.held_out or not _is_refuted(outcome.trial.accuracy, outcome.accuracy):
        return outcome
    why = outcome.accuracy.failure or "the held-out samples leave too little margin"
    outcome.search.evaluator.explain(f"The search repeats on all samples, since {why}")
    sound = outcome.accuracy.passed and outcome.winner.label != outcome.problem.fp32.label
    session.use_all_samples(for_ranges=not sound)
    return again(outcome if sound else None) or outcome


def _allowing_for_rare_rows(session: Session, outcome: _Outcome, again: _Again) -> _Outcome:
    """Search `again` with more margin, if rare rows may fail although the outcome holds.

    The margin is fixed first, or the search would pick a plan that is lucky on the few rows seen.
    """
    if session.reference.margin > 1 or not outcome.accuracy.holds:
        return outcome
    trials = (trial for evaluator in outcome.evaluators for trial in evaluator.trials.values())
    holding = (trial.accuracy for trial in trials if trial.accuracy.holds)
    if (margin := needed_margin(outcome.accuracy, holding)) <= 1:
        return outcome
    outcome.search.evaluator.explain("The search repeats, with a margin for rare rows")
    session.reference.margin = margin
    session.use_all_samples(for_ranges=False)
    found = again(None) or outcome  # from the start, as other scales may give the margin for free
    if found is outcome or not found.accuracy.holds or found.winner.plan.pinned:
        session.warnings.append(
            "Rare rows of an output amplify rounding, so a plan that passed every sample was not "
            "trusted with new inputs. If your task bears it, a tolerance about "
            f"{margin * outcome.accuracy.row_level:.1f} times as large lets that plan pass."
        )
    return found


def _engines(session: Session, emulator: Evaluator, backend: TensorRTBackend) -> EngineEvaluator:
    timed = timing_sample(session.samples, session.options)
    return EngineEvaluator(emulator, session.comparator(backend), backend, session.cache, timed)


def _search(
    session: Session,
    budget: Budget,
    platform: Platform,
    backend: TensorRTBackend | None,
    earlier: _Outcome | None,
) -> _Outcome | None:
    """Search, or go on from `earlier`."""
    options = session.options
    problem, emulator = Problem(session.stats, options, platform), _emulator(session, budget)
    engines, stages = None, list[Sequence[str]]([SAFER])
    quantizes = options.target in INT8_TARGETS
    if backend and (options.explore or platform.builds_quickly) and not quantizes:
        engines, stages = _engines(session, emulator, backend), [FASTER, SAFER]
    problem = unquantized(session, problem) if quantizes else problem
    problems: Iterator[Problem] = chain([problem], rewritten_problems(session, problem, *stages))
    if platform.dla:
        problem = placed(problem, session.profile(), lists_refused=not backend)
        problems = dla_problems(session, problem, session.profile())
    if quantizes:
        problems = (for_int8(session, first) for first in islice(problems, 1))
    weak = choose_typing(platform, options.typing, options.target) == "weak"
    search = Search(emulator, session.split.search, engines, weak=weak)
    if earlier:
        search.all_int8, search.sensitivity = earlier.search.all_int8, earlier.search.sensitivity
    winner = search.resume(problem, earlier.winner) if earlier else search.run(problem, problems)
    return _checked(session, problem, search, winner) if winner else None


def _checked(session: Session, problem: Problem, search: Search, winner: Proposal) -> _Outcome:
    """Check the winner on all samples, under no budget."""
    session.progress(f"Checking on all samples: {winner}")
    accuracy = search.evaluator.comparator.check(winner.candidate, range(len(session.samples)))
    return _Outcome(problem, search, winner, accuracy, len(session.split.validation))


def _verification(session: Session, outcome: _Outcome) -> Verification:
    trial, evaluator, planner = outcome.trial, outcome.search.evaluator, outcome.winner.planner
    accuracy = outcome.accuracy
    if trial.engine_types:
        accuracy = without_luck(session, outcome.winner.candidate, accuracy)
    checked = verified(session, evaluator.name, accuracy, trial.latency)
    plan, margin = outcome.winner.plan, session.reference.margin
    # A held-out sample may be worse, and a budget may have refused the search with that margin.
    bound = max(trial.accuracy.bound, outcome.accuracy.ratio, margin * outcome.accuracy.row_level)
    if checked.evidence:
        # A trial that only the margin rejected would have less need of one with more samples.
        tried = (outcome.search.emulator.trials | evaluator.trials).values()
        cheaper = (
            t
            for t in tried
            if (t.fp32_nodes, -t.int8_nodes) < (trial.fp32_nodes, -trial.int8_nodes)
        )
        near = any(t.accuracy.passed and not t.accuracy.holds for t in (trial, *cheaper))
        count = session.split.evidence(outcome.search.indices)
        checked = replace(checked, evidence=Evidence(bound, count, near))
    if checked.verdict == "passed" and not (trial.accuracy.holds and bound <= 1):
        checked = replace(checked, verdict="unproven")
    return replace(
        checked,
        headroom=session.options.headroom,
        held_out=outcome.held_out,
        minimal_on=outcome.winner.minimal_on if accuracy.passed else None,
        overflow_factor=overflow_factor(planner.stats, plan, planner.reads, planner.headroom),
        input_ranges=planner.covered_ranges(plan.pinned),
    )


def _trials(session: Session, outcome: _Outcome) -> Iterator[Trial]:
    """Every candidate, emulated ones first. The winner and plain conversion have all samples."""
    search, plain, fp32 = outcome.search, outcome.problem.plain, outcome.problem.fp32
    search.emulator.measure([plain])
    names = {baseline.candidate.fingerprint: baseline.label for baseline in (fp32, plain)}
    for evaluator in outcome.evaluators:
        for key, trial in evaluator.trials.items():
            accuracy = trial.accuracy
            chosen = evaluator is search.evaluator and key == outcome.winner.candidate.fingerprint
            if chosen:
                accuracy = outcome.accuracy
            elif key == plain.candidate.fingerprint and accuracy.samples:
                accuracy = evaluator.comparator.check(plain.candidate, range(len(session.samples)))
            yield replace(
                trial, label=names.get(key, trial.label), accuracy=accuracy, chosen=chosen
            )
