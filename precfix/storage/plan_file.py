"""Read and write plan.yaml."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import yaml

from precfix import __version__
from precfix.options import Options, nearest, values
from precfix.options.yaml_file import Section, read_yaml
from precfix.plan import ConstantEdit, Layer, Plan, Rescale, RoundedWeight, Scale, grouped
from precfix.results import Accuracy, DlaUse, Result
from precfix.storage.output_folder import WEIGHTS
from precfix.storage.plan_options import format_1_options, read_options, written_options
from precfix.storage.weights_file import read_weights, weights_hash
from precfix.targets.formats import FP32, INT8_TARGETS, TARGET_FORMATS
from precfix.targets.platforms import (
    Platform,
    named_platform,
    parse_dla,
    parse_jetpack,
    parse_tensorrt,
)

FORMAT = 2
_HEADER = """\
# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Nodes have the target's type and device, unless `layers` gives others. For short, a name
# in `fp32_nodes` gets FP32, and one in `gpu_nodes` leaves DLA.
"""
# What follows the plan itself is a record. `apply` reads only whether it has failed.
_RECORDS = ("fixed_nodes", "dla", "inputs", "outputs", "environment", "verified")
_SHORTHANDS = ("fp32_nodes", "gpu_nodes")
_PLAN_LISTS = ("layers", *_SHORTHANDS, "split_products", "scales", "rescales", "constants")
_FOR_INT8 = ("int8_outputs", "int8_ranges", "channel_exponents")
_SETTINGS = (
    *("format", "model", "platform", "target", "io_dtype", "rewrites", "rounded_weights"),
    *("max_dla_segments", "shapes", "options"),
)
_KEYS = (*_SETTINGS, *_PLAN_LISTS, *_FOR_INT8, *_RECORDS)
# These are written with their innermost lists and mappings on one line.
_COMPACT = {
    *_PLAN_LISTS,
    "channel_exponents",
    "shapes",
    "options",
    "fixed_nodes",
    "dla",
    "inputs",
    "outputs",
}
_LARGEST_EXPONENT = 126

T = TypeVar("T")


@dataclass(frozen=True)
class StoredPlan:
    """`shapes` maps min, opt and max to the shapes of the dynamic inputs.

    `options` are those that it was checked with, apart from the user's `functions`.
    """

    plan: Plan
    model_sha256: str
    graph_sha256: str
    shapes: Mapping[str, Mapping[str, tuple[int, ...]]]
    options: Mapping[str, Any]
    functions: Mapping[str, str]
    failure: str | None


def dump_plan(result: Result, options: Options) -> str:
    plan, checked = result.plan, result.verification
    verified = {
        "verdict": checked.verdict,
        "backend": checked.backend,
        "emulated": checked.backend and checked.backend == "emulator",
        "inputs": checked.backend and ("random" if checked.random_inputs else "real"),
        "samples": checked.accuracy and checked.accuracy.samples,
        "derived": checked.derived or None,
        "held_out": checked.held_out or None,
        "sequences": checked.sequences or None,
        **(_figures(checked.accuracy) if checked.accuracy else {}),
        "bound": checked.evidence and float(f"{checked.evidence.bound:.3g}"),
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
        "platform": _given(asdict(plan.platform)),
        "target": plan.target,
        "max_dla_segments": plan.max_dla_segments,
        "io_dtype": plan.io_dtype,
        "rewrites": plan.rewrites,
        "layers": [
            {"dtype": dtype, "device": device, "reason": reason, "nodes": [x.name for x in layers]}
            for (dtype, device, reason), layers in grouped(plan.layers).items()
        ],
        "fp32_nodes": [],
        "gpu_nodes": [],
        "split_products": plan.split_products,
        "scales": [asdict(item) for item in plan.scales],
        "rescales": [asdict(item) for item in plan.rescales],
        "constants": [asdict(item) for item in plan.constants],
        "int8_outputs": plan.int8_outputs,
        "int8_ranges": dict(plan.int8_ranges),
        "channel_exponents": dict(plan.channel_exponents),
        "rounded_weights": plan.rounded_weights
        and {"file": WEIGHTS, "sha256": weights_hash(plan.rounded_weights)},
        "shapes": result.shapes,
        "options": written_options(options),
        "fixed_nodes": _by_reason(result.fixed_nodes),
        "dla": result.dla and _dla(result.dla),
        "inputs": [asdict(item) for item in result.inputs],
        "outputs": [asdict(item) for item in result.outputs],
        "environment": _given({"precfix": __version__, **asdict(result.environment)}),
        "verified": _given(verified),
    }
    # A shorthand is offered only where its empty list is also the truth.
    always = ["layers", "scales"]
    always += [key for key in _SHORTHANDS if not getattr(plan, key)]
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


def _figures(accuracy: Accuracy) -> dict[str, Any]:
    return {
        "error": accuracy.error and float(f"{accuracy.error:.3g}"),
        "metric": accuracy.metric and asdict(accuracy.metric),
        "rule": accuracy.rule,
        "failure": accuracy.failure,
    }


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
    return "not shown" if searched else None


def read_plan(path: Path) -> StoredPlan:
    top = read_yaml(path, "a plan")
    if top.get("format") is None:
        raise top.error("this is not a plan: it has no `format`. Give the plan.yaml of a repair.")
    if top["format"] == "1":
        _migrate_format_1(top)
    elif top["format"] != str(FORMAT):
        raise top.error(
            f"the plan has format {top['format']!s:.20}, and this precfix reads formats 1 to "
            f"{FORMAT}. Upgrade precfix.",
            "format",
        )
    _known_keys(top, _KEYS)
    default = Plan(_field(top, "target", values.one_of(*TARGET_FORMATS)))
    plan = replace(
        default,
        platform=_platform(_field(top, "platform", _section, Section(path, 1))),
        max_dla_segments=_field(top, "max_dla_segments", values.whole(1), 0) or None,
        io_dtype=_field(top, "io_dtype", values.one_of("fp16"), "") or None,
        rewrites=_field(top, "rewrites", _texts, ()),
        layers=_layers(top, default),
        int8_outputs=_field(top, "int8_outputs", values.switch, False),
        int8_ranges=_by_name(top, "int8_ranges", values.number(above=0, most=FP32.largest)),
        channel_exponents=_by_name(top, "channel_exponents", _exponents),
        split_products=_field(top, "split_products", _texts, ()),
        rounded_weights=_rounded_weights(top, default),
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
    hashes = _field(model, "sha256", _text), _field(model, "graph_sha256", _text, "")
    options, functions = read_options(_field(top, "options", _section, Section(path, 1)))
    record = _record(top)
    failed = record.get("verdict") == "failed"
    failure = str(record.get("failure") or "its check failed") if failed else None
    return StoredPlan(plan, *hashes, shapes, options, functions, failure)


def _platform(entry: Section) -> Platform:
    _known_keys(entry, ("jetpack", "tensorrt", "dla"))
    tensorrt = _field(entry, "tensorrt", parse_tensorrt, "")
    jetpack = _field(entry, "jetpack", _text if tensorrt else parse_jetpack, "")
    named = named_platform(jetpack or None, tensorrt or None)
    return replace(named, dla=_field(entry, "dla", parse_dla, "") or None)


def _record(top: Section) -> Section:
    return found if isinstance(found := top.get("verified"), Section) else Section(top.path, 1)


def _migrate_format_1(top: Section) -> None:
    """Its `fp32_nodes` and `gpu_nodes` are format 2's shorthands. Narrow products become FP32."""
    narrow = _field(top, "narrow_products", _texts, tuple[str, ...]())
    top["fp32_nodes"] = [*narrow, *_field(top, "fp32_nodes", _list, list[Any]())]
    top.pop("narrow_products", None)
    top["options"] = format_1_options(_record(top))


def _layers(top: Section, default: Plan) -> tuple[Layer, ...]:
    """A shorthand wins over `layers`, and FP32 over a mere move to the GPU."""
    found: dict[str, Layer] = {}
    dtypes = dict.fromkeys(
        (default.format.name, "fp32", *["int8"] * (default.target in INT8_TARGETS))
    )
    for entry in _entries(top, "layers", ("dtype", "device", "reason", "nodes")):
        dtype = _field(entry, "dtype", values.one_of(*dtypes), default.format.name)
        devices = ("gpu",) if dtype == "fp32" else tuple(dict.fromkeys((default.device, "gpu")))
        device: Any = _field(entry, "device", values.one_of(*devices), str(devices[0]))
        for name in _field(entry, "nodes", _texts):
            if name in found:
                raise entry.error(f"the node '{name}' is listed twice. Keep one entry.", "nodes")
            found[name] = Layer(name, _field(entry, "reason", _text, "user"), dtype, device)
    for name, reason in _shorthand(top, "gpu_nodes"):
        dtype = found[name].dtype if name in found else default.format.name
        found[name] = Layer(name, reason, dtype)
    found |= {name: Layer(name, reason) for name, reason in _shorthand(top, "fp32_nodes")}
    return tuple(found.values())


def _rounded_weights(top: Section, default: Plan) -> tuple[RoundedWeight, ...]:
    if top.get("rounded_weights") is None:
        return ()
    entry = _field(top, "rounded_weights", _section)
    _known_keys(entry, ("file", "sha256"))
    path = top.path.parent / _field(entry, "file", _text)
    return read_weights(path, _field(entry, "sha256", _text), default.format.name)


def _field(section: Section, key: str, parse: Callable[[Any], T], default: T | None = None) -> T:
    if (value := section.get(key)) is None:
        if default is None:
            raise section.error(f"`{key}` is missing. Add it.", key)
        return default
    try:
        return parse(value)
    except ValueError as error:
        raise section.error(f"`{key}` cannot be {value!r:.60}: give {error}.", key) from error


def _by_name(top: Section, key: str, parse: Callable[[Any], T]) -> dict[str, T]:
    section = _field(top, key, _section, Section(top.path, 1))
    return {name: _field(section, name, parse) for name in section}


def _exponents(value: Any) -> tuple[int, ...]:
    return tuple(map(_exponent, _list(value)))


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


def _shorthand(top: Section, key: str) -> Iterator[tuple[str, str]]:
    """Each node's name and reason. A bare name is enough."""
    for entry in _field(top, key, _list, list[Any]()):
        if isinstance(entry, Section):
            _known_keys(entry, ("name", "reason"))
            yield _field(entry, "name", _text), _field(entry, "reason", _text, "user")
        elif isinstance(entry, str):
            yield entry, "user"
        else:
            raise top.error(f"each entry of `{key}` is a node's name, or has the key name.", key)


def _operand(entry: Section) -> tuple[str, int]:
    return _field(entry, "node", _text), _field(entry, "input", values.whole(0))


def _edit(entry: Section) -> ConstantEdit:
    reason: Any = _field(entry, "reason", values.one_of("mask", "bound", "epsilon"))
    value = _field(entry, "value", values.number(above=0, most=FP32.largest))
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
