"""Check one model, with no search."""

from dataclasses import replace

from precfix.backends.base import Backend, Candidate, Subject
from precfix.backends.tensorrt import TensorRTBackend
from precfix.errors import BackendError
from precfix.results import Accuracy, Evidence, Latency, Verdict, Verification
from precfix.samples.shapes import timing_sample
from precfix.workflow.session import Session

_ITSELF = (
    "the quantized model itself, which hides the error of its INT8. Give --reference its original"
)


def verified(
    session: Session, backend: str, accuracy: Accuracy, latency: Latency | None
) -> Verification:
    samples, checks = session.samples, session.reference.checks
    if backend != session.emulator.name and accuracy.samples and not latency:
        session.warnings.append(
            "The engine could not be timed, although it ran. The board may have lacked memory."
        )
    blind = samples.random or checks.only_spread or checks.unexercised
    count = 0 if blind else session.split.evidence(range(len(samples)))
    passed: Verdict = "passed" if count else "unproven"
    return Verification(
        verdict=passed if accuracy.passed else "failed",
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
        reference=given.name
        if (given := session.options.reference)
        else _ITSELF
        if session.is_quantized
        else None,
        evidence=Evidence(accuracy.bound, count) if count and accuracy.passed else None,
    )


def without_luck(session: Session, candidate: Candidate, on_engine: Accuracy) -> Accuracy:
    """Check a weakly typed plan on the emulator too.

    A weakly typed engine may owe its pass to FP32 layers that the next build does not have.
    """
    if not on_engine.passed:
        return on_engine
    emulated = session.comparator(session.emulator).check(candidate, range(len(session.samples)))
    if not emulated.samples or not emulated.broken:
        return on_engine
    why = "the engine is right only because this build chose FP32 for layers that are not pinned"
    return replace(on_engine, failure=f"{why}; as planned, {emulated.failure} (emulated)")


def measure(session: Session, subject: Subject, engines: TensorRTBackend) -> Verification:
    """Check a model on an engine, with its latency, where engines run.

    Otherwise on the emulator.
    """
    backend: Backend = engines if session.runs_engines else session.emulator
    comparator, samples, options = session.comparator(backend), session.samples, session.options
    session.progress("Checking on all samples")
    accuracy = comparator.check(subject, range(len(samples)))
    if not accuracy.samples:
        raise BackendError(f"The candidate cannot be checked: {accuracy.failure}.")
    latency = None
    if session.runs_engines:
        (latency,) = engines.time([subject], samples, timing_sample(samples, options))
        if isinstance(subject, Candidate) and engines.build(subject).types:
            accuracy = without_luck(session, subject, accuracy)
    return verified(session, backend.name, accuracy, latency)
