"""The `repair` and `diagnose` commands."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

from precfix.backends.build_config import choose_typing
from precfix.backends.emulator import Emulator
from precfix.backends.tensorrt import TensorRTBackend
from precfix.errors import BackendError, InputError
from precfix.progress import Stages, silent
from precfix.repairs.headroom import overflow_factor
from precfix.repairs.rewrites import FASTER, SAFER
from precfix.repairs.rewrites.dequantize import is_quantized
from precfix.results import Accuracy, Diagnosis, Result, Trial, Verification
from precfix.samples.shapes import timing_sample
from precfix.search.budget import Budget
from precfix.search.evaluator import EngineEvaluator, Evaluator
from precfix.search.named_nodes import check_patterns
from precfix.search.outcome import Outcome
from precfix.search.problem import Problem
from precfix.search.search import SearchSpace, search
from precfix.storage.output_folder import check_output
from precfix.targets.formats import DLA_TARGETS, INT8_TARGETS
from precfix.targets.platforms import Platform
from precfix.workflow.deliver import deliver, describe
from precfix.workflow.diagnosis import diagnosis
from precfix.workflow.dla import dla_platform, dla_problems, dla_use, placed
from precfix.workflow.equalization import int8_space
from precfix.workflow.int8 import check_int8, int8_use
from precfix.workflow.measure import confirmed_on_emulator, has_evidence, verified
from precfix.workflow.prepare import at_fixed_shapes
from precfix.workflow.quantized import unquantized
from precfix.workflow.result_warnings import dla_warnings, engine_warnings, plan_warnings, unreached
from precfix.workflow.rungs import error_sources, listed_rungs
from precfix.workflow.session import Session
from precfix.workflow.task_hint import task_hint
from precfix.workflow.tensor_errors import tensor_profiles
from precfix.workflow.variants import rewritten_problems


def repair(session: Session) -> Result:
    """Search for the fastest plan that passes, check it on all samples, and write the files."""
    options = session.options
    budget = Budget(options.max_builds, options.time_budget)
    check_output(options.output, (*session.files, *options.input_files))
    session.check_parser()
    check_patterns(session.structure.model, options)
    profile = session.profile()
    platform = session.platform
    if options.target in INT8_TARGETS:
        check_int8(session)
    if options.target in DLA_TARGETS:
        platform = dla_platform(session)
        at_fixed_shapes(
            session.structure.model, profile
        )  # refuse dynamic shapes before any long step
    backend = session.tensorrt(profile)
    engines = backend if session.runs_engines else None
    session.begin_search()
    outcome = run_search(session, budget, platform, engines)
    best, original = outcome.best, outcome.original
    session.progress(f"Checking on all samples: {best}")
    accuracy = outcome.evaluator.check(best, to_the_end=True)
    trial = outcome.evaluator.trials[best.candidate.fingerprint]
    if not accuracy.samples and trial.accuracy.samples:
        raise BackendError(f"The plan could not be checked to the end: {accuracy.failure}.")
    found = diagnosis(session, outcome)
    verification = _verification(session, outcome, trial, accuracy)
    dla = dla_use(original, best, engines.built(best.candidate) if engines else None)
    session.warnings += engine_warnings(outcome)
    session.warnings += dla_warnings(dla, None if engines else platform.dla) if dla else ()
    session.warnings += plan_warnings(session, outcome, verification, budget)
    ladder = tuple(listed_rungs(outcome, has_evidence=has_evidence(session)))
    session.progress("Tracing the error for the report")
    result = replace(
        describe(session, best.candidate, verification, profile),
        diagnosis=found,
        candidates=tuple(_trials(outcome, accuracy)),
        ladder=ladder,
        error_sources=tuple(error_sources(outcome)),
        tensors=tuple(tensor_profiles(original, best.candidate, session.emulator)),
        dla=dla,
        int8=int8_use(outcome) if options.target in INT8_TARGETS else None,
        task_hint=task_hint(session, outcome),
        builds=budget.builds,
    )
    return deliver(session, best.candidate, result, profile)


def diagnose(session: Session, platform: Platform) -> Diagnosis:
    """Find the faults of plain conversion.

    The ranges do not show rounding faults, so this runs the same search as `repair` on the
    emulator.
    """
    options = session.options
    session.begin_search()
    if options.target in INT8_TARGETS:
        raise InputError(
            "`precfix diagnose` does not support INT8. Use --target fp16, or run `precfix "
            "repair`, which finds the layers that are sensitive to INT8."
        )
    session.emulator = Emulator(platform)
    options = replace(options, strategies=("scale", "constants", "pin"))
    problem = Problem(session.stats, options, platform)
    emulator = _emulator(session, Budget(seconds=options.time_budget))
    outcome = search(SearchSpace(problem, [problem]), emulator, None, Stages(silent, (1, 1, 1)))
    found = diagnosis(session, outcome)
    assumed = [f"Assumed {session.assumed}."] if session.assumed else []
    return replace(found, warnings=(*assumed, *session.warnings, *unreached(session)))


def _emulator(session: Session, budget: Budget) -> Evaluator:
    return Evaluator(
        session.comparator(session.emulator), budget, session.progress, session.screening
    )


def run_search(
    session: Session, budget: Budget, platform: Platform, backend: TensorRTBackend | None
) -> Outcome:
    """Prepare the forms of the model and the evaluators, and search."""
    session.progress = stages = Stages(session.progress, (2, 6, 8, 1) if backend else (2, 6, 0, 1))
    weak = choose_typing(platform, session.options.typing, session.options.target) == "weak"
    original = Problem(session.stats, session.options, platform, weak=weak)
    stages.advance()
    space = _search_space(session, original, has_engines=bool(backend))
    emulator, engines = _emulator(session, budget), None
    if backend:
        timed = timing_sample(session.samples, session.options)
        comparator = session.comparator(backend)
        engines = EngineEvaluator(emulator, comparator, backend, session.cache, timed)
    return search(space, emulator, engines, stages)


def _search_space(session: Session, original: Problem, *, has_engines: bool) -> SearchSpace:
    options, platform = session.options, original.platform
    quantizes = options.target in INT8_TARGETS
    explore = has_engines and (options.explore or platform.builds_quickly) and not quantizes
    rewrites: list[Sequence[str]] = [FASTER, SAFER] if explore else [SAFER]
    original = unquantized(session, original) if quantizes else original
    forms: Iterator[Problem] = chain([original], rewritten_problems(session, original, *rewrites))
    if platform.dla:
        original = placed(original, session.profile(), lists_refused=not has_engines)
        forms = dla_problems(session, original, session.profile())
    if quantizes:
        return int8_space(session, original, next(forms))
    return SearchSpace(original, forms, explore)


def _verification(
    session: Session, outcome: Outcome, trial: Trial, accuracy: Accuracy
) -> Verification:
    best, planner = outcome.best, outcome.best.planner
    if trial.engine_types:
        accuracy = confirmed_on_emulator(session, best.candidate, accuracy)
    checked = verified(session, outcome.evaluator.name, accuracy, trial.latency, best.plan)
    if checked.evidence:
        # More samples reduce the margin that is needed, which may let a faster plan pass.
        tried = (outcome.emulator.trials | outcome.evaluator.trials).values()
        faster = (each for each in tried if each.estimated_cost < trial.estimated_cost)
        near = any(t.accuracy.passed and not t.accuracy.holds for t in (trial, *faster))
        checked = replace(checked, evidence=replace(checked.evidence, wants_samples=near))
    return replace(
        checked,
        headroom=session.options.headroom,
        overflow_factor=overflow_factor(planner.stats, best.plan, planner.reads, planner.headroom),
        input_ranges=planner.covered_ranges(best.plan.pinned),
        clips=is_quantized(best.candidate.model),
    )


def _trials(outcome: Outcome, of_best: Accuracy) -> Iterator[Trial]:
    """Yield every candidate that was tried, with the emulated ones first.

    The chosen plan and plain conversion are checked on all samples. However, plain conversion is
    scored on labelled images only if the search needed that.
    """
    plain, fp32 = outcome.original.plain, outcome.original.fp32
    if not outcome.emulator.comparator.scoring:
        outcome.emulator.measure([plain])
    names = {baseline.candidate.fingerprint: baseline.label for baseline in (fp32, plain)}
    for evaluator in dict.fromkeys((outcome.emulator, outcome.evaluator)):
        for key, trial in evaluator.trials.items():
            accuracy = trial.accuracy
            chosen = evaluator is outcome.evaluator and key == outcome.best.candidate.fingerprint
            if chosen:
                accuracy = of_best
            elif key == plain.candidate.fingerprint and accuracy.samples:
                accuracy = evaluator.check(plain, to_the_end=True)
            yield replace(
                trial, label=names.get(key, trial.label), accuracy=accuracy, chosen=chosen
            )
