"""Give a command the flags that `precfix.options` defines for it."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from precfix.options import SPECS, Options, flag
from precfix.options.spec import Spec

Command = Callable[..., None]

# As trtexec and Polygraphy spell them.
_ALIASES = {
    "load_inputs": ("--loadInputs",),
    "output": ("-o",),
    **{f"{k}_shapes": (f"--{k}Shapes", f"--trt-{k}-shapes") for k in ("min", "opt", "max")},
}
_DISPLAY = {
    "json": "Print the result as JSON instead of the summary.",
    "quiet": "Print only warnings and errors.",
    "verbose": "Print every step, and the trace of an internal error.",
}


def with_options(command: str) -> Callable[[Command], Command]:
    """The decorated function receives the flags through `**options`, as text or None."""

    def decorate(function: Command) -> Command:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters += [
            _flag(name, spec) for name, spec in SPECS.items() if command in spec.commands
        ]
        help = "A YAML file of these options. Flags win over it."
        config = typer.Option("--config", help=help, metavar="FILE", rich_help_panel="Main")
        parameters.append(_parameter("config", str | None, config))
        parameters += _display_flags()
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__annotations__ = {
            parameter.name: parameter.annotation for parameter in parameters
        }
        return function

    return decorate


def _display_flags() -> list[inspect.Parameter]:
    return [
        _parameter(
            name, bool, typer.Option(flag(name), help=help, rich_help_panel="Display"), False
        )
        for name, help in _DISPLAY.items()
    ]


def _flag(name: str, spec: Spec) -> inspect.Parameter:
    default = getattr(Options(), name)
    shown = ",".join(default) if isinstance(default, tuple) else str(default or "")
    option = typer.Option(
        flag(name),
        *_ALIASES.get(name, ()),
        help=spec.help + (f" Default: {shown}." if shown else ""),
        metavar=spec.metavar or None,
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
