"""The options that are stored in a plan: the accuracy check, preprocessing and state."""

import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from precfix.errors import InputError
from precfix.options import SPECS, Options, flag, parse_option
from precfix.options.checks import RequestedCheck
from precfix.options.validation import nearest
from precfix.options.yaml_file import Section

IMAGE_OPTIONS = tuple(name for name in SPECS if name.startswith("image_"))
REMEMBERED = (
    "tolerance",
    "check",
    "box_layout",
    "max_drop",
    "metric",
    "metric_drop",
    "state",
    *IMAGE_OPTIONS,
)
# The prefix of a user's function in a plan. precfix never runs code that only a plan names.
_CODE = "function "


def written_options(options: Options) -> dict[str, Any]:
    """Return the options to store, in the form that a config file uses.

    Defaults are left out, except for the tolerance or, with --labels, the accuracy budget.
    """
    rules: dict[str, list[str]] = {}
    for check in options.check:
        rules.setdefault(check.output, []).append(_CODE * bool(check.function) + str(check))
    metric = options.metric and f"{_CODE}{RequestedCheck('function', function=options.metric)}"
    special, usual = {"check": rules, "metric": metric}, Options()
    if options.labels:
        options = replace(options, max_drop=options.effective_max_drop)
    else:
        options = replace(options, max_drop=None, tolerance=options.effective_tolerance)
    chosen = (name for name in REMEMBERED if getattr(options, name) != getattr(usual, name))
    return {name: special.get(name, getattr(options, name)) for name in chosen}


def defaults_from(stored: Mapping[str, Any], given: Collection[str]) -> dict[str, Any]:
    """Return the options of a plan that still apply, next to those that the user has `given`.

    An accuracy budget applies only with labels, and then replaces the plan's tolerance.
    """
    unwanted = set(given) if "labels" in given else {*given, "max_drop"}
    unwanted |= {"tolerance"} if "labels" in given and "max_drop" not in stored else set()
    return {name: value for name, value in stored.items() if name not in unwanted}


def has_preprocessing(stored: Collection[str]) -> bool:
    """Whether a plan records any preprocessing. If so, the other image options are defaults."""
    return not set(IMAGE_OPTIONS).isdisjoint(stored)


def lacks_labels(stored: Mapping[str, Any], given: Collection[str]) -> bool:
    """Whether a plan was chosen by its score, and the user gives nothing else to check it by."""
    return "max_drop" in stored and {"labels", "tolerance", "check", "metric"}.isdisjoint(given)


def read_options(section: Section) -> tuple[dict[str, Any], dict[str, str]]:
    """Return a plan's parsed options and, separately, those that name a user's function."""
    parsed, code = {}, {}
    for key, given in section.items():
        if (name := key.replace("-", "_")) not in REMEMBERED:
            raise section.error(f"a plan has no option '{key}'. {nearest(name, REMEMBERED)}", key)
        if given is None:
            continue
        if function := given if name == "metric" else name == "check" and _function_in(given):
            code[name] = str(function).removeprefix(_CODE)
            continue
        try:
            parsed[name] = parse_option(name, given)[1]
        except InputError as error:
            raise section.error(str(error), key) from error
    return parsed, code


def as_flags(options: Mapping[str, Any]) -> Iterator[str]:
    """Convert each of a plan's parsed options to the equivalent command-line flag."""
    for name, value in options.items():
        items = value if isinstance(value, tuple) else (value,)
        if name == "check":
            items = tuple(f"{each.output}={each}".removeprefix("=") for each in items)
        text = ("x" if name == "image_size" else ",").join(map(str, items))
        yield f"{flag(name)} {shlex.quote(text)}"


def format_1_options(verified: Section) -> Section:
    """Rebuild the options of an old plan.

    Format 1 stores the tolerance and each output's rules only under `verified`.
    """

    def marked(rule: str) -> str:
        try:
            parse_option("check", rule)
        except InputError:  # the name of a function that was given in Python
            return _CODE + rule
        return rule

    options, checks = Section(verified.path, verified.line), verified.get("checks")
    options["tolerance"] = verified.get("tolerance")
    if isinstance(checks, Mapping):
        options["check"] = {k: [*map(marked, str(v).split(", "))] for k, v in checks.items()}
    return options


def _function_in(rules: object) -> str | None:
    if isinstance(rules, Mapping | list):
        items = rules.values() if isinstance(rules, Mapping) else rules
        return next(filter(None, map(_function_in, items)), None)
    text = str(rules)
    return text if text.startswith(_CODE) or ".py" in text else None


def require_functions(code: Mapping[str, str], options: Options) -> None:
    """Raise an error unless the user has again given each function that the plan names."""
    for name, function in code.items():
        if not getattr(options, name):
            raise InputError(
                f"The plan was checked with your function {function}, and precfix runs no code "
                f"that only a plan names. Give {flag(name)} again."
            )
