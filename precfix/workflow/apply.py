"""The `apply` command, which rebuilds the output files from a stored plan without a search."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from precfix.backends.base import Candidate
from precfix.calibration.statistics import Statistics
from precfix.errors import InputError
from precfix.model.precision.structure import Structure
from precfix.options import Options
from precfix.output.report.words import count
from precfix.repairs.headroom import lacking_headroom
from precfix.repairs.scaling import operand_exponents
from precfix.results import Result, Verification
from precfix.samples.read import has_inputs
from precfix.samples.shapes import check_flags
from precfix.storage.output_folder import check_output
from precfix.storage.plan_file import StoredPlan
from precfix.storage.plan_options import defaults_from, lacks_labels, require_functions
from precfix.workflow.deliver import build_with_fallback, deliver, describe
from precfix.workflow.equalization import with_new_exponents
from precfix.workflow.int8_or_fp16 import fp16_rival
from precfix.workflow.measure import measure
from precfix.workflow.refitting import fitted_to
from precfix.workflow.session import Session
from precfix.workflow.variants import as_planned, statistics_of


def options_for(stored: StoredPlan, given: Mapping[str, Any]) -> Options:
    """Combine the options that the user has `given` with those that the plan stores.

    The plan always sets the target and the types of the bindings. It also sets the shapes, unless
    flags give others.
    """
    options = Options(**defaults_from(stored.options, given), **given)
    if has_inputs(options) and lacks_labels(stored.options, given):
        raise InputError(
            "The plan was chosen by its score on labelled images, so the default check would "
            "fail it. Give --labels again, or another --check or --tolerance."
        )
    options = replace(options, target=stored.plan.target, io_dtype=stored.plan.io_dtype)
    if options.shapes or options.min_shapes or options.opt_shapes or options.max_shapes:
        return options
    least, usual, largest = (stored.shapes.get(key, {}) for key in ("min", "opt", "max"))
    return replace(options, min_shapes=least, opt_shapes=usual, max_shapes=largest)


def apply(session: Session, stored: StoredPlan, plan_path: Path) -> Result:
    """Apply a stored plan to the model, check it if there are samples, and write the files."""
    options, checked = session.options, has_inputs(session.options)
    _check_model(session, stored, plan_path)
    check_output(options.output, (*session.files, *options.input_files), plan_path)
    if checked:
        require_functions(stored.functions, options)
    if stored.failure and not checked:
        raise InputError(
            f"{plan_path} records a failure: {stored.failure}. Repair the model again, or give "
            "--inputs to check the plan again."
        )
    if stored.failure:
        session.warnings.append(f"{plan_path} records a failure: {stored.failure}.")
    session.check_parser()
    made_for = stored.plan.platform
    if made_for.is_classic and made_for.release != session.platform.release:
        session.warnings.append(
            f"The plan was made for {made_for}, but is being applied for {session.platform}. "
            "`precfix repair` may find a faster plan for that release."
        )
    check_flags(session.structure.model, options)
    profile = session.profile(sampled=checked)
    model = as_planned(session.structure.model, stored.plan, profile)
    candidate = Candidate(Structure(model, session.structure.target), stored.plan)
    _ = candidate.model  # a plan that does not fit is refused before any long step
    if has_new_weights := stored.model_sha256 != session.sha256:
        plan = with_new_exponents(session, stored.plan, profile)
        if plan.channel_exponents != stored.plan.channel_exponents:
            model = as_planned(session.structure.model, plan, profile)
            candidate = Candidate(Structure(model, session.structure.target), plan)
    stats = _statistics(session, candidate.structure)
    if has_new_weights:
        candidate = fitted_to(session, candidate, stats(candidate), session.reference.split.fitted)
    backend, builds, rival = session.tensorrt(profile), 0, None
    if session.runs_engines:
        candidate, builds = build_with_fallback(session, candidate, backend)
        rival = fp16_rival(session, stored, candidate, backend)
        builds += rival.builds if rival else 0

    def check(subject: Candidate) -> Verification:
        if not checked:
            return Verification("unchecked")
        return measure(session, subject, backend, partial(_twin, session, subject, stats(subject)))

    if rival and rival.ratio and (verification := check(rival.candidate)).verdict != "failed":
        candidate = rival.candidate
        session.warnings.append(rival.warning)
    else:
        verification = check(candidate)
    if checked:
        session.warnings += _lacking_headroom(session, candidate, stats(candidate))
    result = replace(describe(session, candidate, verification, profile), builds=builds)
    return deliver(session, candidate, result, profile, keep=plan_path)


def _check_model(session: Session, stored: StoredPlan, path: Path) -> None:
    """Refuse a plan that was made for another model, unless --new-weights allows it."""
    if stored.model_sha256 == session.sha256:
        return
    if stored.graph_sha256 != session.graph_sha256:
        raise InputError(
            f"{path} was made for another model than {session.name}. "
            "Give the original model, or run `precfix repair` on this one."
        )
    if not session.options.new_weights:
        raise InputError(
            f"{path} was made for another file than {session.name}, with the same graph. If only "
            "the weights have changed, add --new-weights and --inputs to verify the plan again."
        )
    if not has_inputs(session.options):
        raise InputError("With --new-weights the plan must be verified again. Give --inputs.")


def _statistics(session: Session, planned: Structure) -> Callable[[Candidate], Statistics]:
    """Return a function that gives a candidate's ranges. Rewrites need the samples run again."""
    rewritten = cache(lambda: statistics_of(session, planned, session.stats))
    return lambda candidate: rewritten() if candidate.plan.rewrites else session.stats


def _twin(session: Session, candidate: Candidate, stats: Statistics) -> Candidate | None:
    """Fit the plan to its held-out samples instead, for cross-fitting.

    Return None if that is not needed, or if the plan's equalization would have to be fitted again.
    """
    seen = session.reference.indices_of(candidate.plan.fitted_to)
    unseen = [index for index in session.split.counted if index not in seen]
    equalized = candidate.plan.channel_exponents and candidate.plan.int8
    if not seen or equalized or not session.split.wants_twin(unseen):
        return None
    return fitted_to(session, candidate, stats, unseen)


def _lacking_headroom(session: Session, candidate: Candidate, stats: Statistics) -> list[str]:
    """Return a warning if the samples leave some layers with less headroom than was asked for."""
    plan, structure = candidate.plan, candidate.structure
    reads = operand_exponents(structure, plan)
    tight = (
        lacking_headroom(stats, plan.exponents, reads, session.options.headroom).keys()
        - plan.pinned
    )
    if not tight:
        return []
    return [
        f"These samples leave too little headroom in {count(len(tight), 'layer')}, such as "
        f"'{min(tight)}', so slightly larger inputs may overflow. Run `precfix repair` to make a "
        "new plan."
    ]
