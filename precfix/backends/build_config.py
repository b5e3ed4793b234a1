"""Decide how TensorRT builds a candidate: graph, typing, precision constraints and devices."""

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
    """A model, and the builder settings for it.

    `worker.network` documents the keys of `settings`. Configs with equal `key` describe the same
    build. `refusal` is set if the targeted TensorRT release would reject or misread the model.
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
    """Raise InputError for options that this TensorRT release or this board does not support."""
    offered, name = platform.typings, environment.release if environment.builds else platform
    if options.typing not in ("auto", *offered):
        raise InputError(
            f"{name} does not support {options.typing} typing. Remove --typing. To write the "
            "files for another TensorRT release, name it with --jetpack or --tensorrt."
        )
    if options.target == "bf16" and offered == ("weak",):
        raise InputError(
            f"{name} does not support BF16. Use --target fp16, or TensorRT 10 or later."
        )
    if 0 < environment.dla_cores <= options.dla_core:
        cores = " or ".join(map(str, range(environment.dla_cores)))
        raise InputError(f"The board has no DLA core {options.dla_core}. Give --dla-core {cores}.")
    if options.target not in DLA_TARGETS or not platform.is_classic:
        return
    if not platform.dla_chips and not environment.dla_cores:
        raise InputError(
            f"{name} cannot use DLA. Use --target fp16, or use JetPack 6.2 or 7.2.2 on an Orin."
        )
    if options.typing == "strong" and "weak" in offered:
        raise InputError(f"{name} does not support strong typing on DLA. Remove --typing.")


def int32_bindings(model: Model, platform: Platform) -> list[str]:
    """Return the INT64 inputs and outputs that TensorRT before release 10 turns into INT32."""
    if platform.release >= (10, 0):
        return []
    return [name for name, value in model.interface.items() if value.dtype == TensorProto.INT64]


class BuildConfigs:
    """Creates the builder config of each subject, and caches it."""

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
        """Return the builder config for the platform's own TensorRT release."""
        if subject not in self._made:
            self._made[subject] = self._default(subject)
        return self._made[subject]

    def _default(self, subject: Subject) -> BuildConfig:
        platform, wanted = self._platform, self._options.typing
        if not isinstance(subject, Candidate):
            return self._config(subject, *self._with_own_types(subject), platform.release)
        may_be_weak = wanted == "auto" and "weak" in platform.typings
        if may_be_weak and subject.plan.int8_outputs:  # strong typing takes no calibration cache
            return self.typed(subject, "weak", platform.release)
        typing = choose_typing(platform, wanted, subject.plan.target)
        config = self.typed(subject, typing, platform.release)
        if may_be_weak and config.refusal and not config.is_weak:
            return self.typed(subject, "weak", platform.release)
        return config

    def typed(self, candidate: Candidate, typing: str, release: Release) -> BuildConfig:
        """Return the builder config for the given typing and TensorRT release."""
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
            if not flags:  # every layer is FP32 anyway, so no constraints are needed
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

    def _with_own_types(self, subject: Subject) -> tuple[Model, dict[str, Any]]:
        """Return the model and the settings that build it with the types that it already has.

        Without strong typing, each node's type becomes a preferred precision constraint.
        """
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
    """Return the content hash of each --plugin library."""
    try:
        return [content_hash(path) for path in options.plugin]
    except OSError as error:
        raise InputError(
            f"Cannot read the plugin library {error.filename}: {error.strerror}. Give --plugin a "
            "path on this machine. With --host, precfix copies the library to the board."
        ) from error


def _for_weak_typing(
    candidate: Candidate, release: Release
) -> tuple[Model, list[str], dict[str, float]]:
    """Return the model for a weakly typed build, the nodes to keep in FP32, and the INT8 ranges.

    The model is the rescaled one, in FP32 and legalized for `release`. Operators still need
    lowering here only if the plan was made for another release. The ranges inside a lowered
    operator were never measured, so its nodes stay in FP32 unless the rule is known to preserve the
    range.
    """
    plan, fixed = candidate.plan, candidate.structure.precisions.fixed
    # Weak typing exists only in classic TensorRT, which computes FP32 Conv and GEMM layers in true
    # FP32, so they need no splitting. It ignores Casts around such a layer, so FP32 accumulation
    # needs a precision constraint.
    summed = plan.nodes_in(Precision.FP16_FP32_SUM)
    layers = (replace(x, dtype=Precision.TF32) if x.name in summed else x for x in plan.layers)
    plan = replace(plan, layers=tuple(layers))
    in_fp32 = replace(plan, target="fp32", split_products=())
    if plan.int8_outputs:
        scaled, ranges = convert_with_ranges(candidate.structure, in_fp32)
    else:
        scaled, ranges = convert(candidate.structure, in_fp32, guarded=False), {}
    pinned = {*plan.pinned, *(name for name, why in fixed.items() if why != "quantized")}
    pinned.update(_fp32_shifts(candidate, scaled, frozenset(pinned)))
    legal = legalize(scaled, release)
    for name, origin in legal.origins.items():
        last = legal.model.nodes.get(origin.name)
        lowered = origin.op not in RANGE_KEEPING and (last is None or last.op != origin.op)
        if origin.name in pinned or (lowered and any(map(scaled.is_float, origin.outputs))):
            pinned.add(name)
    # The next two steps work around TensorRT 8.5 bugs, which their modules describe.
    model = with_skips_subtracted(legal.model)
    if ranges and plan.device != "dla":
        legal = with_silus_unfused(model, plan.int8)
        pinned.update([name for name, origin in legal.origins.items() if origin.name in pinned])
        model = legal.model
    return model, sorted(pinned.intersection(model.nodes)), ranges


def _with_loose_constants(model: Model, in_tf32: Collection[str]) -> list[str]:
    """Return the nodes of `in_tf32` whose constants the builder may keep in FP16.

    If any constant in a fused transformer block has an FP32 precision constraint, TensorRT 8.5
    skips its FP16 tactic and runs the whole block in FP32. So constants that fit in FP16 are left
    unconstrained. Nodes that need full FP32, such as those of --keep-fp32, are not in `in_tf32`,
    and their constants keep the constraint.
    """

    def fits(node: Node) -> bool:
        floats = [name for name in node.inputs if name in model.weights and model.is_float(name)]
        return bool(floats) and all(
            fits_fp16(model.weights[name], 1 / FP16.whole_numbers) for name in floats
        )

    return sorted(name for name in in_tf32 if fits(model.nodes[name]))


def _kept_from_int8(model: Model, plan: Plan, ranges: Mapping[str, float]) -> list[str]:
    """Return the nodes beside INT8 tensors that need an FP16 constraint to stay out of INT8.

    The builder might otherwise quantize the weights of a Conv or GEMM layer. TensorRT 8.5 also
    tries INT8 for a Resize that has a range on only one side, and that can crash the builder.
    """

    def is_exposed(node: Node) -> bool:
        if node.kind == "Resize":
            return node.inputs[0] in ranges or node.outputs[0] in ranges
        return node.kind in COMPUTE_BOUND and node.inputs[0] in ranges

    exposed = (node.name for node in model.nodes.values() if is_exposed(node))
    return [name for name in exposed if name not in plan.int8 and name not in plan.pinned]


def _results(model: Model) -> dict[str, list[str]]:
    return {name: list(filter(None, node.results)) for name, node in model.nodes.items()}


def _flags(model: Model) -> set[str]:
    """Return the builder flags that a weakly typed network needs for the model's own types."""
    flags = {_FLAGS[value.dtype] for value in model.values.values() if value.dtype in _FLAGS}
    quantized = any(node.op == "DequantizeLinear" for node in model.nodes.values())
    return flags | {"INT8"} if quantized else flags


def _fp32_shifts(candidate: Candidate, scaled: Model, pinned: frozenset[str]) -> Iterator[str]:
    """Yield the inserted scaling multiplications that must stay in FP32.

    Either the factor itself does not fit in the reduced format, or the multiplication is next to an
    FP32 node, an input or an output, where the unscaled values may not fit.
    """
    target, own = candidate.plan.format, candidate.structure.model.nodes

    def is_fp32(tensor: str, neighbours: list[Node]) -> bool:
        return tensor in scaled.interface or any(node.name in pinned for node in neighbours)

    for node in scaled.nodes.values():
        if node.name in own or node.op != "Mul":
            continue
        source, result = node.inputs[0], node.outputs[0]
        producer = scaled.producers.get(source)
        factor = scaled.scalar(node.inputs[1]) or 1.0
        if (
            not target.smallest_normal <= factor <= target.largest
            or is_fp32(source, [producer] if producer else [])
            or is_fp32(result, [reader for reader, _ in scaled.uses(result)])
        ):
            yield node.name
