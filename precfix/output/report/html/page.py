"""Fill an HTML template. Text from a model or a job file is always escaped."""

import base64
import functools
import hashlib
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup

from precfix import __version__


def printable(text: str) -> str:
    """Spell out characters that are invalid in XML or UTF-8, or that reorder nearby text."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def fill(template: str, **values: Any) -> str:
    """Render the template of this name with these values."""
    return _environment().get_template(template).render(values)


def _shown(value: object) -> object:
    return printable(value) if type(value) is str else value


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    folder = resources.files(__package__) / "templates"
    style, script = ((folder / name).read_text("utf-8") for name in ("page.css", "page.js"))
    environment.globals.update(
        version=__version__,
        style=Markup(style),
        script=Markup(script),
        # The page's security policy lets this script run, and no other.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return environment
