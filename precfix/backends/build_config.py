"""How a given TensorRT is to build a candidate: the graph, the typing, the pins and the devices."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from onnx import TensorProto

from precfix.backends.base import Candidate, Subject
from precfix.errors import InputError
from precfix.model.graph.model import Model, Node
from precfix.model.graph.operators import COMPUTE_BOUND
from precfix.model.graph.weights import FLOAT, fits_fp16
from precfix.model.legalize import legalize, worst_refusal
from precfix.model.legalize.operators import RANGE_KEEPING
from precfix.model.legalize.refusals import Refusal
from precfix.model.legalize.silu import with_silus_unfused
from precfix.model.legalize.skips import with_skips_subtracted
from precfix.model.onnx_io.export import fingerprint
from precfix.options import Options
from precfix.plan import Plan
from precfix.repairs.convert import convert, convert_with_ranges
from precfix.repairs.placement import with_inserted
from precfix.samples.shapes import Profile
from precfix.storage.cache import digest
from precfix.storage.files import content_hash
from precfix.targets.environment import Environment
from precfix.targets.formats import BF16, DLA_TARGETS, FP16
from precfix.targets.platforms import Platform, Release
from precfix.targets.precision import Precision

_FLAGS = {FP16.onnx_type: "FP16", BF16.onnx_type: "BF16"}


@dataclass(frozen=True)
class BuildConfig:
    """A model, and how to build it.

    `settings` are as `worker.network` describes them. Equal keys promise equal engines. With a
    `refusal`, the release that it was made for would fail on it, or misread it.
    """

    model: Model
    fingerprint: str
    settings: Mapping[str, Any]
    key: str
    refusal: Refusal | None

    @property
    def is_weak(self) -> bool:
        return bool(self.settings["typing"] == "weak")

    @property
    def uses_dla(self) -> bool:
        return "dla_core" in self.settings


def choose_typing(platform: Platform, wanted: str, target: str) -> str:
    """Choose strong or weak typing. DLA takes strongly typed networks only from TensorRT 11."""
    if wanted != "auto":
        return wanted
    weak = target in DLA_TARGETS and ("weak" in platform.typings or not platform.is_classic)
    return "weak" if weak else platform.typings[0]


def check_options(platform: Platform, environment: Environment, options: Options) -> None:
    """Refuse what this TensorRT or this board cannot do."""
    offered, name = platform.typings, environment.release if environment.builds else platform
    if options.typing not in ("auto", *offered):
        raise InputError(
            f"{name} has no {options.typing} typing. Leave --typing out; or, to write the files "
            "for another TensorRT, name it with --jetpack or --tensorrt."
        )
    if options.target == "bf16" and offered == ("weak",):
        raise InputError(f"{name} has no BF16. Use --target fp16, or TensorRT 10 or later.")
    if 0 < environment.dla_cores <= options.dla_core:
        cores = " or ".join(map(str, range(environment.dla_cores)))
        raise InputError(f"The board has no DLA core {options.dla_core}. Give --dla-core {cores}.")
    if options.target not in DLA_TARGETS or not platform.is_classic:
        return
    if not platform.dla_chips and not environment.dla_cores:
        raise InputError(
            f"{name} cannot use DLA. Use --target fp16; or, on an Orin, JetPack 6.2 or 7.2.2."
        )
    if options.typing == "strong" and "weak" in offered:
        raise InputError(f"{name} takes no strongly typed network on DLA. Leave --typing out.")


def int32_bindings(model: Model, platform: Platform) -> list[str]:
    """The INT64 inputs and outputs that a TensorRT before 10 makes INT32."""
    if platform.release >= (10, 0):
        return []
    return [name for name, value in model.interface.items() if value.dtype == TensorProto.INT64]


class BuildConfigs:
    """Makes each subject's builder config once."""

    def __init__(
        self, platform: Platform, environment: Environment, profile: Profile, options: Options
    ) -> None:
        self._platform, self._options = platform, options
        self._shared = {
            "profile": {name: asdict(bounds) for name, bounds in profile.items()},
            "workspace": options.workspace and options.workspace << 20,
        }
        self._identity = digest(environment.identity, plugin_hashes(options))
        self._made: WeakKeyDictionary[Subject, BuildConfig] = WeakKeyDictionary()

    def of(self, subject: Subject) -> BuildConfig:
        """The builder config for the platform's own TensorRT."""
        if subject not in self._made:
            self._made[subject] = self._usual(subject)
        return self._made[subject]

    def _usual(self, subject: Subject) -> BuildConfig:
        platform, wanted = self._platform, self._options.typing
        if not isinstance(subject, Candidate):
            return self._config(subject, *self._as_is(subject), platform.release)
        typing = choose_typing(platform, wanted, subject.plan.target)
        config = self.typed(subject, typing, platform.release)
        if (
            config.refusal
            and not config.is_weak
            and wanted == "auto"
            and "weak" in platform.typings
        ):
            return self.typed(subject, "weak", platform.release)
        return config

    def typed(self, candidate: Candidate, typing: str, release: Release) -> BuildConfig:
        plan, model, pinned = candidate.plan, candidate.model, sorted(candidate.plan.pinned)
        required = [*pinned]
        settings: dict[str, Any] = {"typing": typing, "tf32": candidate.allows_tf32(typing)}
        if typing == "strong" and plan.device != "dla":
            return self._config(candidate, model, settings, release)
        if typing == "weak":
            model, pinned, ranges = _for_weak_typing(candidate, release)
            flags, free = _flags(model), candidate.structure.precisions.free
            reduced = plan.device == "dla" or not plan.pinned.issuperset(free)
            if reduced and plan.format.onnx_type in _FLAGS:
                flags.add(_FLAGS[plan.format.onnx_type])
            if not flags:  # every layer is FP32 then, with no pin
                pinned, required = [], []
            settings |= {"flags": sorted(flags), "precisions": {"float32": pinned}, "obey": True}
            if loose := _with_loose_constants(model, plan.nodes_in(Precision.TF32) & set(pinned)):
                settings["loose_constants"] = loose
            if ranges:
                precisions = {"float32": pinned, "float16": _kept_from_int8(model, plan, ranges)}
                settings |= {
                    "flags": [*sorted(flags), "INT8"],
                    "precisions": precisions,
                    "ranges": ranges,
                }
        if plan.device == "dla":
            moved = [layer.name for layer in plan.gpu_nodes]
            required += moved
            on_gpu = with_inserted(model, candidate.structure.model.nodes, {*moved, *pinned})
            settings |= {"dla_core": self._options.dla_core, "gpu_nodes": sorted(on_gpu)}
        required = [name for name in required if name in model.nodes]
        settings |= {"nodes": _results(model), "required": required}
        return self._config(candidate, model, settings, release)

    def _config(
        self, subject: Subject, model: Model, own: dict[str, Any], release: Release
    ) -> BuildConfig:
        settings, plugins = self._shared | own, bool(self._options.plugin)
        mark = subject.fingerprint if model is subject.model else fingerprint(model)
        key = digest(self._identity, json.dumps(settings), mark)
        refusal = worst_refusal(model, release, strong=own["typing"] == "strong", plugins=plugins)
        return BuildConfig(model, mark, settings, key, refusal)

    def _as_is(self, subject: Subject) -> tuple[Model, dict[str, Any]]:
        """Where there is no strong typing, each node is asked for the type that it has."""
        model = subject.model
        if "strong" in self._platform.typings:
            return model, {"typing": "strong"}
        flags = _flags(model)
        asked: dict[str, list[str]] = {"float32": [], "float16": []}
        for node in model.nodes.values() if flags else ():
            types = set(map(model.dtype, (*node.operands, *node.results)))
            if node.op != "Cast" and types & {FLOAT, FP16.onnx_type}:
                asked["float16" if FP16.onnx_type in types else "float32"].append(node.name)
        weak = {"typing": "weak", "flags": sorted(flags), "precisions": asked, "obey": False}
        return model, weak | {"nodes": _results(model), "required": []}


def plugin_hashes(options: Options) -> list[str]:
    try:
        return [content_hash(path) for path in options.plugin]
    except OSError as error:
        raise InputError(
            f"Cannot read the plugin library {error.filename}: {error.strerror}. Give --plugin a "
            "file on this machine; it is sent to a --host from here."
        ) from error


def _for_weak_typing(
    candidate: Candidate, release: Release
) -> tuple[Model, list[str], dict[str, float]]:
    """The scaled model in FP32, legalized; its nodes that must stay in FP32; and its INT8 ranges.

    Only a plan for another release leaves operators to lower. No sample has shown the ranges inside
    those, so they stay in FP32 unless the rule is known to keep the range.
    """
    plan, fixed = candidate.plan, candidate.structure.precisions.fixed
    # Only classic TensorRT has weak typing, and its FP32 products are not rounded.
    # It ignores Casts around a product, so there FP32 sums take a pin.
    summed = plan.nodes_in(Precision.FP16_FP32_SUM)
    layers = (replace(x, dtype=Precision.TF32) if x.name in summed else x for x in plan.layers)
    plan = replace(plan, layers=tuple(layers))
    in_fp32 = replace(plan, target="fp32", split_products=())
    if plan.int8_outputs:
        scaled, ranges = convert_with_ranges(candidate.structure, in_fp32)
    else:
        scaled, ranges = convert(candidate.structure, in_fp32), {}
    pinned = {*plan.pinned, *(name for name, why in fixed.items() if why != "quantized")}
    pinned.update(_fp32_shifts(candidate, scaled, frozenset(pinned)))
    legal = legalize(scaled, release)
    for name, origin in legal.origins.items():
        last = legal.model.nodes.get(origin.name)
        lowered = origin.op not in RANGE_KEEPING and (last is None or last.op != origin.op)
        if origin.name in pinned or (lowered and any(map(scaled.is_float, origin.outputs))):
            pinned.add(name)
    model = with_skips_subtracted(legal.model)
    if ranges and plan.device != "dla":
        legal = with_silus_unfused(model, plan.int8)
        pinned.update([name for name, origin in legal.origins.items() if origin.name in pinned])
        model = legal.model
    return model, sorted(pinned.intersection(model.nodes)), ranges


def _with_loose_constants(model: Model, in_tf32: Collection[str]) -> list[str]:
    """The pinned nodes whose constants the builder may keep in FP16.

    TensorRT 8 has no FP16 tactic for a fused transformer in which any constant is pinned, and then
    runs all of it in FP32.
    """

    def fits(node: Node) -> bool:
        floats = [name for name in node.inputs if name in model.weights and model.is_float(name)]
        return bool(floats) and all(
            fits_fp16(model.weights[name], 1 / FP16.whole_numbers) for name in floats
        )

    return sorted(name for name in in_tf32 if fits(model.nodes[name]))


def _kept_from_int8(model: Model, plan: Plan, ranges: Mapping[str, float]) -> list[str]:
    """The FP16 products that read an INT8 tensor, and whose weights the builder might quantize."""
    products = (node for node in model.nodes.values() if node.kind in COMPUTE_BOUND)
    tempting = (node.name for node in products if node.inputs[0] in ranges)
    return [name for name in tempting if name not in plan.int8 and name not in plan.pinned]


def _results(model: Model) -> dict[str, list[str]]:
    return {name: list(filter(None, node.results)) for name, node in model.nodes.items()}


def _flags(model: Model) -> set[str]:
    """The builder flags without which a weak network cannot hold the model's own types."""
    flags = {_FLAGS[value.dtype] for value in model.values.values() if value.dtype in _FLAGS}
    quantized = any(node.op == "DequantizeLinear" for node in model.nodes.values())
    return flags | {"INT8"} if quantized else flags


def _fp32_shifts(candidate: Candidate, scaled: Model, pinned: frozenset[str]) -> Iterator[str]:
    """The inserted multiplications that reduced precision would break.

    Those are next to an FP32 node or to the model's ends, where values need not fit, or have a
    factor that does not fit itself.
    """
    target, own = candidate.plan.format, candidate.structure.model.nodes

    def is_fp32(tensor: str, neighbours: list[Node]) -> bool:
        return tensor in scaled.interface or any(node.name in pinned for node in neighbours)

    for node in scaled.nodes.values():
        if node.name in own or node.op != "Mul":
            continue
        source, result = node.inputs[0], node.outputs[0]
        maker = scaled.producers.get(source)
        factor = scaled.scalar(node.inputs[1]) or 1.0
        if (
            not target.smallest_normal <= factor <= target.largest
            or is_fp32(source, [maker] if maker else [])
            or is_fp32(result, [reader for reader, _ in scaled.uses(result)])
        ):
            yield node.name
