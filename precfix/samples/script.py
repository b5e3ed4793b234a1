"""Load and call the user's Python functions, and report their exceptions as input errors."""

import sys
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from types import ModuleType
from typing import Any

from precfix.errors import InputError, PrecfixError, first_line
from precfix.options.sources import Function, Script


def name_of(function: Function) -> str:
    return str(getattr(function, "__name__", function))


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Run the user's code, and turn an exception into an InputError that names `what`.

    Anything that the code prints goes to stderr, because stdout may be used for JSON.
    """
    try:
        with redirect_stdout(sys.stderr):
            yield
    except PrecfixError:
        raise
    except (Exception, SystemExit) as error:
        # The first two frames are this one and the caller's.
        frames = traceback.extract_tb(error.__traceback__)[2:]
        where = f" at {frames[0].filename}, line {frames[0].lineno}" if frames else ""
        raise InputError(
            f"{what} failed{where} ({type(error).__name__}: {first_line(error)}). Fix that code."
        ) from error


def load_function(function: Function) -> Callable[..., Any]:
    """Import a user's function from a script, or return it if it is already a function.

    The script may import modules from its own folder, and may have the name of an installed module.
    """
    if not isinstance(function, Script):
        return function
    try:
        source = function.path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read the script {function.path}: {error.strerror}. Check the path."
        ) from error
    module = ModuleType(f"precfix_script_{uuid.uuid4().hex}")
    module.__file__ = str(function.path.absolute())
    sys.modules[module.__name__] = module
    sys.path.insert(0, folder := str(function.path.absolute().parent))
    try:
        with users_code(f"The script {function.path}"):
            exec(compile(source, function.path, "exec", dont_inherit=True), vars(module))
    finally:
        # Move the folder to the end of the path. Imports inside the script's functions still find
        # it there, and it cannot shadow an installed module.
        sys.path[:] = [*(entry for entry in sys.path if entry != folder), folder]
    found: Callable[..., Any] | None = getattr(module, function.name, None)
    if not callable(found):
        raise InputError(
            f"{function.path} has no function '{function.name}'. Define it, or name another "
            f"as {function.path.name}:NAME."
        )
    return found
