"""How an option is declared."""

from dataclasses import dataclass, field
from typing import Any

# The commands that take an option.
ALL = ("repair", "diagnose", "verify", "apply")
SEARCHING = ("repair", "diagnose")
WRITING = ("repair", "apply")
BUILDING = ("repair", "verify", "apply")


@dataclass(frozen=True)
class Spec:
    """How an option appears on the command line. An empty `metavar` makes a switch."""

    help: str
    metavar: str
    group: str
    commands: tuple[str, ...]
    repeatable: bool


def option(
    default: Any,
    help: str,
    metavar: str,
    group: str,
    commands: tuple[str, ...] = ALL,
    *,
    repeatable: bool = False,
) -> Any:
    """Make a dataclass field that carries its `Spec`. The field's type parses its values."""
    spec = Spec(help, metavar, group, commands, repeatable)
    return field(default_factory=lambda: default, metadata={"spec": spec})
