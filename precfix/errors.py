"""Errors that precfix raises on purpose. Each message gives the cause and the remedy."""

import signal


class PrecfixError(Exception):
    """Base of every error that precfix raises on purpose."""

    exit_status = 3


class InputError(PrecfixError):
    """A model, sample, plan or option is unusable."""

    exit_status = 2


class BackendError(PrecfixError):
    """The environment or a backend failed."""


class CandidateError(BackendError):
    """One candidate could not be built or run. The search continues with the others."""


class KilledError(CandidateError):
    """A build or run ran out of memory or time, or was killed. The plan may still be correct."""


def ending(status: int, memory_remedy: str) -> str:
    """Describe how a process ended, given its exit status."""
    try:
        name = signal.Signals(-status).name
    except ValueError:
        return f"exit status {status}"
    if name == "SIGKILL":
        return f"{name}, which usually means too little memory{memory_remedy}"
    return name


def bug_report(error: Exception, evidence: object) -> str:
    """Return the message for an unexpected exception. `evidence` is what to attach."""
    return (
        f"precfix hit an internal error ({type(error).__name__}: {first_line(error)}). "
        f"This is a bug; please report it with {evidence}."
    )


def first_line(error: BaseException, limit: int = 400) -> str:
    """Shorten another library's error so that it can be quoted in a message."""
    lines = str(error).strip().splitlines()
    return lines[0][:limit] if lines else type(error).__name__
