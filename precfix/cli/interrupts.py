"""Handle Ctrl-C, both while a command works and while it starts."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

INTERRUPTED = 130


def exit_on_interrupt() -> None:
    """Make Ctrl-C end the process immediately. This is safe while it has no files to clean up.

    A KeyboardInterrupt during an import may be swallowed, or be raised as another error.
    """
    _handle_with(lambda *_: os._exit(INTERRUPTED))


@contextmanager
def raising_on_interrupt() -> Iterator[None]:
    """Make Ctrl-C and SIGTERM raise KeyboardInterrupt, so that scratch files are removed."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    earlier = _handle_with(signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, earlier)


def _handle_with(handler: Callable[..., object]) -> Any:
    """Set the SIGINT handler, and return the previous one. A background job still ignores it."""
    ignored = signal.getsignal(signal.SIGINT) is signal.SIG_IGN
    return signal.signal(signal.SIGINT, signal.SIG_IGN if ignored else handler)
