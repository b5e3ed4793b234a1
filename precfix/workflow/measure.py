"""Check one model, with no search."""

from precfix.backends.base import Backend, Subject
from precfix.backends.tensorrt import TensorRTBackend
from precfix.errors import BackendError
from precfix.results import Accuracy, Verdict, Verification
from precfix.samples.shapes import usual_sample
from precfix.workflow.session import Session


def verdict(accuracy: Accuracy, random_inputs: bool) -> Verdict:
    if not accuracy.passed:
        return "failed"
    return "unproven" if random_inputs else "passed"


def measure(session: Session, subject: Subject, engines: TensorRTBackend) -> Verification:
    """On an engine, with its latency, where engines run. Otherwise on the emulator."""
    backend: Backend = engines if session.runs_engines else session.emulator
    judge, samples, options = session.judge(backend), session.samples, session.options
    session.progress("Checking on all samples")
    accuracy = judge.check(subject, range(len(samples)), thorough=True)
    if not accuracy.samples:
        raise BackendError(f"The candidate cannot be checked: {accuracy.failure}.")
    timed = [subject] if session.runs_engines else []
    latencies = engines.time(timed, samples, usual_sample(samples, options)) if timed else [None]
    return Verification(
        verdict(accuracy, samples.random),
        backend.name,
        accuracy,
        options.tolerance,
        random_inputs=samples.random,
        latency=latencies[0],
    )
