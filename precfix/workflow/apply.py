"""`apply`: rebuild from a plan, with no search."""

from dataclasses import replace
from pathlib import Path

from precfix.backends.base import Backend, Candidate
from precfix.errors import BackendError, InputError
from precfix.graph.structure import Structure
from precfix.options import Options
from precfix.plan_file import StoredPlan
from precfix.repairs.rewrites import rewritten
from precfix.results import Result, Verification
from precfix.samples.shapes import check_flags, usual_sample
from precfix.workflow.deliver import check_output, deliver, describe
from precfix.workflow.repair import verdict
from precfix.workflow.session import Session


def options_for(stored: StoredPlan, options: Options) -> Options:
    """The plan sets the target, and the shapes unless flags give others."""
    options = replace(options, target=stored.plan.target)
    if options.shapes or options.min_shapes or options.opt_shapes or options.max_shapes:
        return options
    least, usual, largest = (stored.shapes.get(key, {}) for key in ("min", "opt", "max"))
    return replace(options, min_shapes=least, opt_shapes=usual, max_shapes=largest)


def apply(session: Session, stored: StoredPlan, plan_path: Path) -> Result:
    options = session.options
    if stored.model_sha256 != session.sha256:
        raise InputError(
            f"{plan_path} was made for another model than {session.name}: their hashes differ. "
            "Give the original model, or run `precfix repair` on this one."
        )
    check_output(options.output, session.files)
    check_flags(session.structure.model, options)
    model = rewritten(session.structure.model, stored.plan.rewrites)
    candidate = Candidate(Structure(model, session.structure.target), stored.plan)
    _ = candidate.model  # a plan that does not fit is refused before any long step
    profile = session.profile(sampled=options.inputs is not None)
    backend, builds = session.tensorrt(profile), 0
    verification = Verification("unchecked")
    if session.runs_engines and not backend.built(candidate):
        session.progress("Building the engine")
        backend.build(candidate)
        builds = 1
    if options.inputs is not None:
        judging: Backend = backend if session.runs_engines else session.emulator
        judge, everything = session.judge(judging), range(len(session.samples))
        session.progress("Checking on all samples")
        accuracy = judge.check(candidate, everything, thorough=True)
        if not accuracy.samples:
            raise BackendError(f"The plan's model cannot be checked: {accuracy.failure}.")
        verification = Verification(
            verdict(accuracy, False), judging.name, accuracy, options.tolerance
        )
        if session.runs_engines:
            (latency,) = backend.time(
                [candidate], session.samples, usual_sample(session.samples, options)
            )
            verification = replace(verification, latency=latency)
    result = replace(describe(session, candidate, verification, profile), builds=builds)
    return deliver(session, candidate, result, backend, keep=plan_path)
