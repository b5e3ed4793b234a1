"""Check the accuracy and latency of one model without a search, and give the verdict."""

from collections.abc import Callable
from dataclasses import replace

from precfix.backends.base import Backend, Candidate, Subject
from precfix.backends.cross_fit import cross_fitted
from precfix.backends.tensorrt import TensorRTBackend
from precfix.checks.risk import prior_applies
from precfix.errors import BackendError
from precfix.plan import Plan
from precfix.results import FEWEST_PICTURES, Accuracy, Evidence, Latency, Verdict, Verification
from precfix.samples.shapes import timing_sample
from precfix.workflow.session import Session

_ITSELF = (
    "the quantized model itself, so its INT8 error was not measured. Give its FP32 original with "
    "--reference"
)


def has_evidence(session: Session) -> bool:
    """Whether the samples and the checks allow any conclusion about new inputs."""
    checks = session.reference.checks
    blind = session.samples.random or checks.only_spread or checks.unexercised
    flawed = session.split.only_short or _is_against_itself(session)
    return bool(session.split.counted) and not blind and not flawed


def _is_against_itself(session: Session) -> bool:
    """Whether a quantized model is its own reference."""
    return session.is_quantized and not session.options.reference


def verified(
    session: Session,
    backend: str,
    accuracy: Accuracy,
    latency: Latency | None,
    plan: Plan | None = None,
) -> Verification:
    """Give the verdict. A pass without enough margin for new inputs is only `unproven`."""
    samples, checks = session.samples, session.reference.checks
    if backend != session.emulator.name and accuracy.samples and not latency:
        session.warnings.append(
            "The engine could not be timed, although it ran. The board may be out of memory."
        )
    count = session.split.evidence(each.index for each in accuracy.errors)
    enough = not accuracy.score or accuracy.score.pictures >= FEWEST_PICTURES
    shown, by_labels = (
        has_evidence(session) and accuracy.passed and enough,
        session.reference.split.scored,
    )
    holds = accuracy.holds and (by_labels or prior_applies(accuracy.errors))
    passed: Verdict = "passed" if shown and holds else "unproven"
    seen = session.reference.indices_of(plan.fitted_to) if plan else frozenset()
    given = session.options.reference
    return Verification(
        verdict=passed if accuracy.passed else "failed",
        held_out=len(session.split.counted.keys() - seen) if seen else 0,
        backend=backend,
        accuracy=accuracy,
        tolerance=checks.tolerance,
        random_inputs=samples.random,
        latency=latency,
        derived=samples.derived,
        checks=checks.described,
        only_spread=checks.only_spread,
        nothing_found=bool(checks.unexercised),
        sequences=len(samples.sequences) - samples.derived if samples.state else 0,
        longest_sequence=max(map(len, samples.sequences)) if samples.state else 0,
        too_short=session.split.only_short,
        reference=given.name if given else _ITSELF if _is_against_itself(session) else None,
        against_itself=_is_against_itself(session),
        evidence=Evidence(accuracy.bound, count) if shown and not by_labels else None,
        by_labels=by_labels,
    )


def confirmed_on_emulator(session: Session, candidate: Candidate, on_engine: Accuracy) -> Accuracy:
    """Fail a weakly typed engine's result if its plan is broken on the emulator.

    Such an engine may pass only because the builder chose FP32 for some layers, which the next
    build may not do.
    """
    if not on_engine.passed:
        return on_engine
    emulated = session.comparator(session.emulator).check(candidate)
    if not emulated.samples or not emulated.broken:
        return on_engine
    why = "the engine passes only because this build chose FP32 for unconstrained layers"
    return replace(on_engine, failure=f"{why}; as planned, {emulated.failure} (emulated)")


def measure(
    session: Session,
    subject: Subject,
    engines: TensorRTBackend,
    twin: Callable[[], Candidate | None] = lambda: None,
) -> Verification:
    """Check a model on an engine and time it, or check it on the emulator if no engines run.

    If a plan was fitted to some samples and the held-out ones are too few to prove it, `twin`
    supplies the same plan fitted to the held-out samples, for cross-fitting.
    """
    backend: Backend = engines if session.runs_engines else session.emulator
    comparator, samples, options = session.comparator(backend), session.samples, session.options
    session.progress("Checking on all samples")
    plan = subject.plan if isinstance(subject, Candidate) else None
    accuracy = comparator.check(subject)
    if isinstance(subject, Candidate) and subject.plan.fitted_to and accuracy.passed:
        emulator = session.comparator(session.emulator)
        accuracy = cross_fitted(comparator, emulator, subject, None, to_the_end=True)
        if not accuracy.holds and (other := twin()):
            accuracy = cross_fitted(comparator, emulator, subject, other, to_the_end=True)
    accuracy = comparator.scored(subject, accuracy, session.progress, to_the_end=True)
    if not accuracy.samples:
        raise BackendError(f"The candidate cannot be checked: {accuracy.failure}.")
    latency = None
    if session.runs_engines:
        (latency,) = engines.time([subject], samples, timing_sample(samples, options))
        if isinstance(subject, Candidate) and engines.build(subject).types:
            accuracy = confirmed_on_emulator(session, subject, accuracy)
    return verified(session, backend.name, accuracy, latency, plan)
