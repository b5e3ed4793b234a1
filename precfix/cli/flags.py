"""Give a command the flags that `precfix.options` defines for it."""

import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer

from precfix.options import SPECS, Options, flag
from precfix.options.spec import Spec

Command = Callable[..., None]

# Other spellings, mostly those of trtexec and Polygraphy.
_ALIASES = {
    "load_inputs": ("--loadInputs",),
    "output": ("-o",),
    **{f"{k}_shapes": (f"--{k}Shapes", f"--trt-{k}-shapes") for k in ("min", "opt", "max")},
}
_DISPLAY = {
    "json": "Print the result as JSON instead of the summary.",
    "quiet": "Print only warnings and errors.",
}
# What --verbose prints, for the commands that have no summary of a plan.
_DETAILS = {"diagnose": "every layer with a problem, and each step", "doctor": "each step"}
_FULL_SUMMARY = "the full summary (all rungs, evidence and bindings) and the reasons for each step"


def with_options(command: str) -> Callable[[Command], Command]:
    """Return a decorator that adds a command's flags to its function.

    The function receives the flags through `**options`, as text or None.
    """

    def decorate(function: Command) -> Command:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters += [
            _flag(name, spec) for name, spec in SPECS.items() if command in spec.commands
        ]
        help = "A YAML file with any of these options. Flags override it."
        config = typer.Option("--config", help=help, metavar="FILE", rich_help_panel="Main")
        parameters.append(_parameter("config", str | None, config))
        parameters += _display_flags(command)
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return function

    return decorate


def _display_flags(command: str) -> Iterator[inspect.Parameter]:
    details = _DETAILS.get(command, _FULL_SUMMARY)
    verbose = f"Print {details}. Also print the traceback of an internal error."
    for name, help in (_DISPLAY | {"verbose": verbose}).items():
        option = typer.Option(flag(name), help=help, metavar="", rich_help_panel="Display")
        yield _parameter(name, bool, option, False)


def _flag(name: str, spec: Spec) -> inspect.Parameter:
    default = getattr(Options(), name)
    shown = ", ".join(default) if isinstance(default, tuple) else str(default or "")
    option = typer.Option(
        flag(name),
        *_ALIASES.get(name, ()),
        help=spec.help + (f" Default: {shown.removesuffix('.0')}." if shown else ""),
        metavar=spec.metavar,
        show_default=False,
        rich_help_panel=spec.group,
    )
    if not spec.metavar:
        return _parameter(name, bool | None, option)
    return _parameter(name, list[str] | None if spec.repeatable else str | None, option)


def _parameter(name: str, kind: Any, option: Any, default: Any = None) -> inspect.Parameter:
    annotation = Annotated[kind, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
