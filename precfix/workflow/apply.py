"""`apply`: rebuild from a plan, with no search."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from precfix.backends.base import Candidate
from precfix.calibration.statistics import Statistics
from precfix.errors import InputError
from precfix.model.precision.structure import Structure
from precfix.options import Options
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
from precfix.workflow.measure import measure
from precfix.workflow.refitting import fitted_to
from precfix.workflow.session import Session
from precfix.workflow.variants import as_planned, statistics_of


def options_for(stored: StoredPlan, given: Mapping[str, Any]) -> Options:
    """Complete the options from a plan.

    The plan sets the target and the bindings' types, and the shapes unless flags give others.
    """
    options = Options(**defaults_from(stored.options, given), **given)
    if has_inputs(options) and lacks_labels(stored.options, given):
        raise InputError(
            "The plan was chosen by its score on labelled pictures, so the default check would "
            "fail it. Give --labels again, or another --check or --tolerance."
        )
    options = replace(options, target=stored.plan.target, io_dtype=stored.plan.io_dtype)
    if options.shapes or options.min_shapes or options.opt_shapes or options.max_shapes:
        return options
    least, usual, largest = (stored.shapes.get(key, {}) for key in ("min", "opt", "max"))
    return replace(options, min_shapes=least, opt_shapes=usual, max_shapes=largest)


def apply(session: Session, stored: StoredPlan, plan_path: Path) -> Result:
    options, checked = session.options, has_inputs(session.options)
    _check_model(session, stored, plan_path)
    check_output(options.output, (*session.files, *options.input_files), plan_path)
    if checked:
        require_functions(stored.functions, options)
    if stored.failure and not checked:
        raise InputError(
            f"{plan_path} records a failure: {stored.failure}. Repair the model again, or give "
            "--inputs to check the plan anew."
        )
    if stored.failure:
        session.warnings.append(f"{plan_path} records a failure: {stored.failure}.")
    session.check_parser()
    made_for = stored.plan.platform
    if made_for.is_classic and made_for.release != session.platform.release:
        session.warnings.append(
            f"The plan was made for {made_for}, and is applied for {session.platform}. "
            "`precfix repair` may find a faster one there."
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
    stats = cache(partial(_statistics, session, candidate))
    if has_new_weights:
        candidate = fitted_to(session, candidate, stats(), session.reference.split.fitted)
    backend, builds = session.tensorrt(profile), 0
    if session.runs_engines:
        candidate, builds = build_with_fallback(session, candidate, backend)
    verification = Verification("unchecked")
    if checked:
        verification = measure(
            session, candidate, backend, partial(_twin, session, candidate, stats())
        )
        session.warnings += _lacking_headroom(session, candidate, stats())
    result = replace(describe(session, candidate, verification, profile), builds=builds)
    return deliver(session, candidate, result, profile, keep=plan_path)


def _check_model(session: Session, stored: StoredPlan, path: Path) -> None:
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


def _statistics(session: Session, candidate: Candidate) -> Statistics:
    """Take the planned model's ranges. If it is rewritten, that costs a pass over the samples."""
    if not candidate.plan.rewrites:
        return session.stats
    return statistics_of(session, candidate.structure, session.stats)


def _twin(session: Session, candidate: Candidate, stats: Statistics) -> Candidate | None:
    """The plan, fitted to the samples that it has not seen. Equalization cannot be fitted anew."""
    seen = session.reference.indices_of(candidate.plan.fitted_to)
    unseen = [index for index in session.split.counted if index not in seen]
    equalized = candidate.plan.channel_exponents and candidate.plan.int8
    if not seen or equalized or not session.split.wants_twin(unseen):
        return None
    return fitted_to(session, candidate, stats, unseen)


def _lacking_headroom(session: Session, candidate: Candidate, stats: Statistics) -> list[str]:
    plan, structure = candidate.plan, candidate.structure
    reads = operand_exponents(structure, plan)
    tight = (
        lacking_headroom(stats, plan.exponents, reads, session.options.headroom).keys()
        - plan.pinned
    )
    advice = "Slightly larger inputs may overflow there; `precfix repair` makes a new plan."
    return (
        [f"{len(tight)} of the nodes lack headroom, such as '{min(tight)}'. {advice}"]
        if tight
        else []
    )
