"""Read and write plan.yaml."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml

from precfix import __version__
from precfix.formats import TARGET_FORMATS
from precfix.options import nearest, values
from precfix.plan import ConstantEdit, Placement, Plan, Rescale, Scale
from precfix.results import DlaUse, Result
from precfix.yaml_file import Section, read_yaml

FORMAT = 1
_HEADER = """\
# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
"""
# What follows the plan itself is a record for people. It has no effect on `apply`.
_RECORDS = ("fixed_nodes", "dla", "inputs", "outputs", "environment", "verified")
_PRODUCT_LISTS = ("split_products", "narrow_products")
_PLAN_LISTS = ("fp32_nodes", *_PRODUCT_LISTS, "gpu_nodes", "scales", "rescales", "constants")
_KEYS = ("format", "model", "target", "io_dtype", "rewrites", *_PLAN_LISTS, "shapes", *_RECORDS)
# These are written with their innermost lists and mappings on one line.
_COMPACT = {*_PLAN_LISTS, "shapes", "fixed_nodes", "dla", "inputs", "outputs"}
_LARGEST_EXPONENT = 126

T = TypeVar("T")


@dataclass(frozen=True)
class StoredPlan:
    """`shapes` maps min, opt and max to the shapes of the dynamic inputs."""

    plan: Plan
    model_sha256: str
    graph_sha256: str
    shapes: Mapping[str, Mapping[str, tuple[int, ...]]]


def dump_plan(result: Result) -> str:
    plan, checked = result.plan, result.verification
    verified = {
        "verdict": checked.verdict,
        "backend": checked.backend,
        "emulated": checked.backend and checked.backend == "emulator",
        "inputs": checked.backend and ("random" if checked.random_inputs else "real"),
        "samples": checked.accuracy and checked.accuracy.samples,
        "derived": checked.derived or None,
        "held_out": checked.held_out or None,
        "error": checked.accuracy and float(f"{checked.accuracy.error:.3g}"),
        "failure": checked.accuracy and checked.accuracy.failure,
        "tolerance": checked.tolerance,
        "checks": dict(checked.checks) or None,
        "headroom": checked.headroom,
        "minimal": _minimality(result),
        "latency_ms": checked.latency and float(f"{checked.latency.median_ms:.4g}"),
        "engine": checked.engine,
    }
    document = {
        "format": FORMAT,
        "model": {
            "name": result.model_name,
            "sha256": result.model_sha256,
            "graph_sha256": result.graph_sha256,
        },
        "target": plan.target,
        "io_dtype": plan.io_dtype,
        "rewrites": plan.rewrites,
        "fp32_nodes": [asdict(item) for item in plan.fp32_nodes],
        "split_products": plan.split_products,
        "narrow_products": plan.narrow_products,
        "gpu_nodes": [asdict(item) for item in plan.gpu_nodes],
        "scales": [asdict(item) for item in plan.scales],
        "rescales": [asdict(item) for item in plan.rescales],
        "constants": [asdict(item) for item in plan.constants],
        "shapes": result.shapes,
        "fixed_nodes": _by_reason(result.fixed_nodes),
        "dla": result.dla and _dla(result.dla),
        "inputs": [asdict(item) for item in result.inputs],
        "outputs": [asdict(item) for item in result.outputs],
        "environment": _given({"precfix": __version__, **asdict(result.environment)}),
        "verified": _given(verified),
    }
    always = ("fp32_nodes", "gpu_nodes", "scales")
    text = _HEADER
    for key, value in document.items():
        if value or key in always:
            style = None if key in _COMPACT else False
            text += yaml.safe_dump(
                {key: value},
                default_flow_style=style,
                sort_keys=False,
                allow_unicode=True,
                width=100,
            )
    return text


def _dla(use: DlaUse) -> dict[str, Any]:
    return {
        "share": round(use.share, 3),
        "confirmed": use.confirmed,
        "on_gpu": _by_reason(use.reasons),
    }


def _by_reason(reasons: Mapping[str, str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        groups.setdefault(reason, []).append(name)
    return groups


def _given(record: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value is not None}


def _minimality(result: Result) -> str | None:
    if backend := result.verification.minimal_on:
        return f"shown on {backend}"
    searched = result.diagnosis is not None and result.verification.verdict != "failed"
    return "not shown: the budget ended first" if searched else None


def read_plan(path: Path) -> StoredPlan:
    top = read_yaml(path, "a plan")
    if top.get("format") is None:
        raise top.error("this is not a plan: it has no `format`. Give the plan.yaml of a repair.")
    if top["format"] != str(FORMAT):
        raise top.error(
            f"the plan has format {top['format']!s:.20}, and this precfix reads format {FORMAT}. "
            "Upgrade precfix.",
            "format",
        )
    _known_keys(top, _KEYS)
    plan = Plan(
        target=_field(top, "target", values.one_of(*TARGET_FORMATS)),
        io_dtype=_field(top, "io_dtype", values.one_of("fp16"), "") or None,
        rewrites=_field(top, "rewrites", _texts, ()),
        fp32_nodes=tuple(_placements(top, "fp32_nodes")),
        split_products=_field(top, "split_products", _texts, ()),
        narrow_products=_field(top, "narrow_products", _texts, ()),
        gpu_nodes=tuple(_placements(top, "gpu_nodes")),
        scales=tuple(
            Scale(
                _field(e, "exponent", _exponent),
                _field(e, "reason", _text, "user"),
                _field(e, "tensors", _texts, ()),
            )
            for e in _entries(top, "scales", ("exponent", "reason", "tensors"))
        ),
        rescales=tuple(
            Rescale(*_operand(entry), _field(entry, "exponent", _exponent))
            for entry in _entries(top, "rescales", ("node", "input", "exponent"))
        ),
        constants=tuple(
            map(_edit, _entries(top, "constants", ("node", "input", "reason", "value")))
        ),
    )
    if len(plan.exponents) != sum(len(scale.tensors) for scale in plan.scales):
        raise top.error("a tensor is listed twice under `scales`. Keep one entry.", "scales")
    bounds = _field(top, "shapes", _section, Section(path, 1))
    _known_keys(bounds, ("min", "opt", "max"))
    shapes = {key: _field(bounds, key, values.shapes) for key in bounds if bounds[key]}
    model = _field(top, "model", _section)
    return StoredPlan(
        plan, _field(model, "sha256", _text), _field(model, "graph_sha256", _text, ""), shapes
    )


def _field(section: Section, key: str, parse: Callable[[Any], T], default: T | None = None) -> T:
    if (value := section.get(key)) is None:
        if default is None:
            raise section.error(f"`{key}` is missing. Add it.", key)
        return default
    try:
        return parse(value)
    except ValueError as error:
        raise section.error(f"`{key}` cannot be {value!r:.60}: give {error}.", key) from error


def _known_keys(section: Section, known: tuple[str, ...]) -> None:
    for key in section:
        if key not in known:
            raise section.error(f"a plan has no key '{key}' here. {nearest(key, known)}", key)


def _entries(top: Section, key: str, known: tuple[str, ...]) -> Iterator[Section]:
    for entry in _field(top, key, _list, list[Any]()):
        if not isinstance(entry, Section):
            raise top.error(f"each entry of `{key}` needs the keys {', '.join(known)}.", key)
        _known_keys(entry, known)
        yield entry


def _placements(top: Section, key: str) -> Iterator[Placement]:
    """A bare name is enough."""
    for entry in _field(top, key, _list, list[Any]()):
        if isinstance(entry, Section):
            _known_keys(entry, ("name", "reason"))
            yield Placement(_field(entry, "name", _text), _field(entry, "reason", _text, "user"))
        elif isinstance(entry, str):
            yield Placement(entry, "user")
        else:
            raise top.error(f"each entry of `{key}` is a node's name, or has the key name.", key)


def _operand(entry: Section) -> tuple[str, int]:
    return _field(entry, "node", _text), _field(entry, "input", values.whole(0))


def _edit(entry: Section) -> ConstantEdit:
    reason: Any = _field(entry, "reason", values.one_of("mask", "bound", "epsilon"))
    value = _field(entry, "value", values.number(above=0, most=TARGET_FORMATS["fp32"].largest))
    return ConstantEdit(*_operand(entry), reason, value)


def _exponent(value: Any) -> int:
    if (exponent := values.whole(-_LARGEST_EXPONENT)(value)) > _LARGEST_EXPONENT:
        raise ValueError(f"a whole number of at most {_LARGEST_EXPONENT}")
    return exponent


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("text")
    return value


def _list(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError("a list")
    return [item for item in value if item is not None]


def _texts(value: Any) -> tuple[str, ...]:
    return tuple(map(_text, _list(value)))


def _section(value: Any) -> Section:
    if not isinstance(value, Section):
        raise ValueError("`key: value` pairs")
    return value
