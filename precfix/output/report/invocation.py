"""The command line that the user typed, from which the summary builds the next one."""

import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from precfix.errors import InputError
from precfix.options import SPECS, flag
from precfix.storage.plan_file import read_plan
from precfix.storage.plan_options import as_flags, defaults_from


@dataclass(frozen=True)
class Invocation:
    """A precfix command. Each of the `options` is text, a list of texts, or True for a switch.

    `quoted_flags` are further flags, already quoted for the shell.
    """

    command: str
    arguments: tuple[Path, ...]
    options: Mapping[str, Any]
    quoted_flags: tuple[str, ...] = ()

    def changed(self, **options: Any) -> "Invocation":
        """Return the same command with other options. None removes an option."""
        merged = {**self.options, **options}
        return replace(self, options={k: v for k, v in merged.items() if v is not None})

    def as_command(self, command: str, *arguments: Path) -> "Invocation":
        """Return another command on the same model, with those of the options that it takes."""
        taken = {
            name: value
            for name, value in self.options.items()
            if name == "config" or command in SPECS[name].commands
        }
        return Invocation(command, (self.arguments[0], *arguments), taken)

    def as_repair(self, plan_file: Path | None) -> "Invocation":
        """Return the repair that replaces a plan, with that plan's target, checks and board."""
        repair = self.as_command("repair")
        try:
            stored = read_plan(plan_file, with_weights=False) if plan_file else None
        except InputError:
            stored = None
        if not stored:
            return repair
        plan, platform = stored.plan, stored.plan.platform
        options = {"target": plan.target, "io_dtype": plan.io_dtype}
        if platform.is_classic and self.options.keys().isdisjoint(("jetpack", "tensorrt", "host")):
            options["jetpack" if platform.jetpack else "tensorrt"] = (
                platform.jetpack or platform.tensorrt
            )
        flags = as_flags(defaults_from(stored.options, self.options))
        return replace(repair.changed(**options), quoted_flags=tuple(flags))

    def __str__(self) -> str:
        words = "precfix", self.command, *map(str, self.arguments), *self._flags()
        return " ".join((shlex.join(words), *self.quoted_flags))

    def _flags(self) -> Iterator[str]:
        for name, value in self.options.items():
            if value is True:
                yield flag(name)
                continue
            for item in value if isinstance(value, list | tuple) else (value,):
                yield from (flag(name), str(item))
