"""Read and write plan.yaml."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import yaml

from precfix import __version__
from precfix.options import Options
from precfix.options.values import JetPack, one_of
from precfix.options.yaml_file import Section, read_yaml
from precfix.plan import Layer, Plan, grouped
from precfix.results import Accuracy, DlaUse, Result
from precfix.storage.output_folder import WEIGHTS, kept_weights
from precfix.storage.plan_options import format_1_options, read_options, written_options
from precfix.storage.plan_schema import PlanFile, validate_plan
from precfix.storage.weights_file import read_weights, weights_hash
from precfix.targets.formats import INT8_TARGETS
from precfix.targets.platforms import (
    named_platform,
)
from precfix.targets.precision import Precision

FORMAT = 2
_HEADER = """\
# A precfix plan. To rebuild from it, edited or not: precfix apply MODEL plan.yaml
# A scaled tensor is stored as its true value / 2**exponent. Inputs are counted from 0.
# Layers use the target's precision and device, unless `layers` says otherwise. As a shorthand,
# a layer in `fp32_nodes` runs in FP32, and one in `gpu_nodes` runs on the GPU instead of DLA.
"""
# The other keys are written with their innermost lists and mappings on one line.
_IN_BLOCK_STYLE = (
    *("format", "model", "platform", "target", "max_dla_segments", "io_dtype", "rewrites"),
    *("int8_outputs", "int8_ranges", "rounded_weights", "environment", "verified"),
)


class _Dumper(yaml.SafeDumper):
    """Escapes unprintable characters. In single quotes, a Unicode line break would be folded."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


@dataclass(frozen=True)
class StoredPlan:
    """A plan, together with the other information in its file.

    `shapes` maps min, opt and max to the shapes of the dynamic inputs. `options` are the options
    that the plan was checked with. Those that name a user's function are in `functions` instead.
    `plain_passed` says that the search found no fault in plain conversion.
    """

    plan: Plan
    model_sha256: str
    graph_sha256: str
    shapes: Mapping[str, Mapping[str, tuple[int, ...]]]
    options: Mapping[str, Any]
    functions: Mapping[str, str]
    failure: str | None
    plain_passed: bool


def dump_plan(result: Result, options: Options, weights_file: str = WEIGHTS) -> str:
    """Return the text of a result's plan file."""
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
        "plain_passed": result.diagnosis and result.diagnosis.passed,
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
            {
                "dtype": dtype.value,
                "device": device,
                "reason": reason,
                "nodes": [x.name for x in layers],
            }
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
        "activations": {name: asdict(each) for name, each in plan.activations.items()},
        "rounded_weights": plan.rounded_weights
        and {"file": weights_file, "sha256": weights_hash(plan.rounded_weights)},
        "fitted_to": plan.fitted_to,
        "shapes": result.shapes,
        "options": written_options(options),
        "fixed_nodes": _by_reason(result.fixed_nodes),
        "dla": result.dla and _dla(result.dla),
        "inputs": [asdict(item) for item in result.inputs],
        "outputs": [asdict(item) for item in result.outputs],
        "environment": _given({"precfix": __version__, **asdict(result.environment)}),
        "verified": _given(verified),
    }
    # An empty shorthand list is written only if the plan really has no such layers.
    always = ["layers", "scales"]
    always += [key for key in ("fp32_nodes", "gpu_nodes") if not getattr(plan, key)]
    text = _HEADER
    for key, value in document.items():
        if value or key in always:
            style = False if key in _IN_BLOCK_STYLE else None
            text += yaml.dump(
                {key: value},
                Dumper=_Dumper,
                default_flow_style=style,
                sort_keys=False,
                allow_unicode=True,
                width=100,
            )
    return text


def _figures(accuracy: Accuracy) -> dict[str, Any]:
    score = accuracy.score
    return {
        "score": score
        and {
            "name": score.name,
            "fp32": round(score.reference, 2),
            "plan": round(score.score, 2),
            "pictures": score.pictures,
        },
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


def read_plan(path: Path, *, with_weights: bool = True) -> StoredPlan:
    top = _without_empty(read_yaml(path, "a plan"))
    if "format" not in top:
        raise top.error("this is not a plan: it has no `format`. Give the plan.yaml of a repair.")
    if top["format"] not in ("1", str(FORMAT)):
        raise top.error(
            f"the plan has format {top['format']!s:.20}, and this precfix reads formats 1 to "
            f"{FORMAT}. Upgrade precfix.",
            "format",
        )
    record = top["verified"] if isinstance(top.get("verified"), Section) else Section(path, 1)
    if top["format"] == "1":
        _migrate_format_1(top, record)
    stored = validate_plan(top)
    options, functions = read_options(top.get("options", Section(path, 1)))
    failed = record.get("verdict") == "failed"
    return StoredPlan(
        _plan(stored if with_weights else replace(stored, rounded_weights=None), top),
        stored.model.sha256,
        stored.model.graph_sha256,
        {key: shapes for key, shapes in vars(stored.shapes).items() if shapes},
        options,
        functions,
        failure=str(record.get("failure", "its check failed")) if failed else None,
        plain_passed=record.get("plain_passed") == "true",
    )


def _without_empty(value: Any, *, in_lists: bool = True) -> Any:
    """Drop the keys and the list entries that were left empty.

    An empty entry in a shape or in an option's list is a mistake, so it is left for the parser
    to reject.
    """
    if isinstance(value, list) and in_lists:
        return [_without_empty(item) for item in value if item is not None]
    if isinstance(value, Section):
        kept = {
            key: _without_empty(item, in_lists=in_lists and key not in ("shapes", "options"))
            for key, item in value.items()
            if item is not None
        }
        value.clear()
        value.update(kept)
    return value


def _migrate_format_1(top: Section, record: Section) -> None:
    """Convert `narrow_products` to FP32 layers, and take the options from `verified`."""
    narrow, listed = top.pop("narrow_products", []), top.get("fp32_nodes", [])
    if not isinstance(narrow, list):
        raise top.error("`narrow_products` takes a list.", "narrow_products")
    if isinstance(listed, list):
        top["fp32_nodes"] = narrow + listed
    top["options"] = format_1_options(record)


def _plan(stored: PlanFile, top: Section) -> Plan:
    board, default, weights = stored.platform, Plan(stored.target), stored.rounded_weights
    if board.jetpack and not board.tensorrt:
        top["platform"].parsed("jetpack", JetPack, board.jetpack)
    # The other keys map directly to the plan's fields.
    alike = {name: value for name, value in vars(stored).items() if name in vars(default)}
    plan = replace(
        Plan(**alike),
        platform=replace(named_platform(board.jetpack, board.tensorrt), dla=board.dla),
        layers=_layers(stored, top, default),
        rounded_weights=(),
    )
    if len(plan.exponents) != sum(len(scale.tensors) for scale in plan.scales):
        raise top.error("a tensor is listed twice under `scales`. Keep one entry.", "scales")
    if not weights:
        return plan
    folder = top.path.parent
    path = kept_weights(folder, weights.file, weights.sha256) or folder / weights.file
    return replace(plan, rounded_weights=read_weights(path, weights.sha256, plan.format.name))


def _layers(stored: PlanFile, top: Section, default: Plan) -> tuple[Layer, ...]:
    """Collect the layers. `fp32_nodes` overrides `gpu_nodes`, which overrides `layers`."""
    found: dict[str, Layer] = {}
    offered = [default.default, Precision.FP32, Precision.TF32]
    offered += [Precision.FP16_FP32_SUM] * (default.default is Precision.FP16)
    offered += [Precision.INT8] * (default.target in INT8_TARGETS)
    for group, entry in zip(stored.layers, top.get("layers", ()), strict=True):
        dtype = Precision(_choice(entry, "dtype", [each.value for each in offered]))
        on_dla = dtype.rank <= Precision.FP16.rank
        device = _choice(entry, "device", [default.device, "gpu"] if on_dla else ["gpu"])
        for name in group.nodes:
            if name in found:
                raise entry.error(f"the layer '{name}' is listed twice. Keep one entry.", "nodes")
            found[name] = Layer(name, group.reason, dtype, device)
    for node in stored.gpu_nodes:
        dtype = found[node.name].dtype if node.name in found else default.default
        found[node.name] = Layer(node.name, node.reason, dtype)
    found |= {node.name: Layer(node.name, node.reason) for node in stored.fp32_nodes}
    return tuple(found.values())


def _choice(entry: Section, key: str, choices: list[str]) -> Any:
    """Read a key that must be one of the choices. The first choice is the default."""
    return entry.parsed(key, Annotated[str, one_of(*choices)], entry.get(key, choices[0]))
