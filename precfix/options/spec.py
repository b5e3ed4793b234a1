"""How an option is declared."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# The commands that take an option.
ALL = ("repair", "diagnose", "verify", "apply")
SEARCHING = ("repair", "diagnose")
WRITING = ("repair", "apply")
BUILDING = ("repair", "verify", "apply")


@dataclass(frozen=True)
class Spec:
    """`parse` takes text, or a value of the right type such as one that it has returned before.

    It raises ValueError with a phrase that says what it wants. An empty `metavar` makes a switch.
    """

    help: str
    parse: Callable[[Any], Any]
    metavar: str
    group: str
    commands: tuple[str, ...]
    repeatable: bool = False


def option(
    default: Any,
    help: str,
    parse: Callable[[Any], Any],
    metavar: str,
    group: str,
    commands: tuple[str, ...],
    *,
    repeatable: bool = False,
) -> Any:
    """A dataclass field that carries its `Spec`."""
    spec = Spec(help, parse, metavar, group, commands, repeatable)
    return field(default_factory=lambda: default, metadata={"spec": spec})
