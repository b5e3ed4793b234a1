"""Check one model, with no search."""

from precfix.backends.base import Backend, Subject
from precfix.backends.tensorrt import TensorRTBackend
from precfix.errors import BackendError
from precfix.results import Accuracy, Evidence, Latency, Verdict, Verification
from precfix.samples.shapes import usual_sample
from precfix.workflow.session import Session


def verified(
    session: Session, backend: str, accuracy: Accuracy, latency: Latency | None
) -> Verification:
    samples, checks = session.samples, session.reference.checks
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
        evidence=Evidence(accuracy.bound, count) if count and accuracy.passed else None,
    )


def measure(session: Session, subject: Subject, engines: TensorRTBackend) -> Verification:
    """On an engine, with its latency, where engines run. Otherwise on the emulator."""
    backend: Backend = engines if session.runs_engines else session.emulator
    judge, samples, options = session.judge(backend), session.samples, session.options
    session.progress("Checking on all samples")
    accuracy = judge.check(subject, range(len(samples)))
    if not accuracy.samples:
        raise BackendError(f"The candidate cannot be checked: {accuracy.failure}.")
    latency = None
    if session.runs_engines:
        (latency,) = engines.time([subject], samples, usual_sample(samples, options))
    return verified(session, backend.name, accuracy, latency)
