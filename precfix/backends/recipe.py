"""How a given TensorRT is to build a candidate: the graph, the typing, the pins and the devices."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from onnx import TensorProto

from precfix.backends.base import Candidate, Subject
from precfix.backends.worker.trt import typings_of, version_of
from precfix.cache import digest
from precfix.errors import InputError
from precfix.files import content_hash
from precfix.formats import BF16, FP16
from precfix.graph.export import fingerprint
from precfix.graph.model import Model, Node
from precfix.graph.weights import FLOAT
from precfix.machine import Environment
from precfix.options import Options
from precfix.repairs.convert import convert
from precfix.samples.shapes import Profile

_FLAGS = {FP16.onnx_type: "FP16", BF16.onnx_type: "BF16"}


@dataclass(frozen=True)
class Recipe:
    """`settings` are as `worker.network` describes them. Equal keys promise equal engines."""

    model: Model
    fingerprint: str
    settings: Mapping[str, Any]
    key: str

    @property
    def is_weak(self) -> bool:
        return bool(self.settings["typing"] == "weak")

    @property
    def uses_dla(self) -> bool:
        return "dla_core" in self.settings


def typings(environment: Environment) -> tuple[str, ...]:
    """The kinds of network at hand, the better one first. With no TensorRT, any may be meant."""
    if not environment.module or not environment.version:
        return ("strong", "weak")
    return typings_of(environment.module, version_of(environment.version))


def choose_typing(environment: Environment, wanted: str, target: str) -> str:
    """DLA takes strongly typed networks only from TensorRT 11."""
    if wanted != "auto":
        return wanted
    if target == "dla" and (not environment.dla_cores or "weak" in typings(environment)):
        return "weak"
    return typings(environment)[0]


def check_options(environment: Environment, options: Options) -> None:
    """Refuse what this TensorRT or this board cannot do."""
    offered, name = typings(environment), environment.release
    if options.typing not in ("auto", *offered):
        raise InputError(
            f"{name} has no {options.typing} typing. Leave --typing out; or, to write the files "
            "for another TensorRT, add --backend emulator --no-engine."
        )
    if options.target == "bf16" and offered == ("weak",) and options.backend != "emulator":
        raise InputError(f"{name} has no BF16. Use --target fp16, or TensorRT 10 or later.")
    if 0 < environment.dla_cores <= options.dla_core:
        cores = " or ".join(map(str, range(environment.dla_cores)))
        raise InputError(f"The board has no DLA core {options.dla_core}. Give --dla-core {cores}.")
    has_dla = options.target == "dla" and environment.dla_cores
    if has_dla and options.typing == "strong" and "weak" in offered:
        raise InputError(f"{name} takes no strongly typed network on DLA. Leave --typing out.")


def int32_bindings(model: Model, environment: Environment) -> list[str]:
    """The INT64 inputs and outputs that a TensorRT before 10 narrows."""
    if "strong" in typings(environment):
        return []
    return [name for name, value in model.interface.items() if value.dtype == TensorProto.INT64]


class Recipes:
    """Makes each subject's recipe once."""

    def __init__(self, environment: Environment, profile: Profile, options: Options) -> None:
        self._environment, self._options = environment, options
        self._shared = {
            "profile": {name: asdict(bounds) for name, bounds in profile.items()},
            "workspace": options.workspace and options.workspace << 20,
        }
        self._identity = digest(environment.identity, plugin_hashes(options))
        self._made: WeakKeyDictionary[Subject, Recipe] = WeakKeyDictionary()

    def of(self, subject: Subject) -> Recipe:
        if subject not in self._made:
            model, own = (
                self._plan(subject) if isinstance(subject, Candidate) else self._as_is(subject)
            )
            settings = self._shared | own
            mark = subject.fingerprint if model is subject.model else fingerprint(model)
            key = digest(self._identity, json.dumps(settings), mark)
            self._made[subject] = Recipe(model, mark, settings, key)
        return self._made[subject]

    def _plan(self, candidate: Candidate) -> tuple[Model, dict[str, Any]]:
        plan, precisions = candidate.plan, candidate.structure.precisions
        typing = choose_typing(self._environment, self._options.typing, plan.target)
        if typing == "strong" and plan.target != "dla":
            return candidate.model, {"typing": typing}
        model, wide = candidate.model, sorted(plan.pinned)
        required = [*wide]
        settings: dict[str, Any] = {"typing": typing}
        if typing == "weak":
            # Only classic TensorRT has weak typing, and its FP32 products are not rounded.
            whole = replace(plan, target="fp32", split_products=())
            model = convert(candidate.structure, whole)
            wide += [name for name, why in precisions.fixed.items() if why != "quantized"]
            wide += _wide_shifts(candidate, model, frozenset(wide))
            flags = _flags(model)
            narrow = plan.target == "dla" or not plan.pinned.issuperset(precisions.free)
            if narrow and plan.format.onnx_type in _FLAGS:
                flags.add(_FLAGS[plan.format.onnx_type])
            if not flags:  # every layer is FP32 then, with no pin
                wide, required = [], []
            settings |= {"flags": sorted(flags), "precisions": {"float32": wide}, "obey": True}
        if plan.target == "dla":
            moved = [layer.name for layer in plan.gpu_nodes]
            required += moved
            settings |= {"dla_core": self._options.dla_core, "gpu_nodes": sorted({*moved, *wide})}
        return model, settings | {"nodes": _results(model), "required": required}

    def _as_is(self, subject: Subject) -> tuple[Model, dict[str, Any]]:
        """Where there is no strong typing, each node is asked for the type that it has."""
        model = subject.model
        if "strong" in typings(self._environment):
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


def _results(model: Model) -> dict[str, list[str]]:
    return {name: list(filter(None, node.results)) for name, node in model.nodes.items()}


def _flags(model: Model) -> set[str]:
    """The builder flags without which a weak network cannot hold the model's own types."""
    flags = {_FLAGS[value.dtype] for value in model.values.values() if value.dtype in _FLAGS}
    quantized = any(node.op == "DequantizeLinear" for node in model.nodes.values())
    return flags | {"INT8"} if quantized else flags


def _wide_shifts(candidate: Candidate, scaled: Model, wide: frozenset[str]) -> Iterator[str]:
    """The inserted multiplications that a narrow type would break.

    Those are next to an FP32 node or to the model's ends, where values need not fit, or have a
    factor that does not fit itself.
    """
    target, own = candidate.plan.format, candidate.structure.model.nodes

    def is_wide(tensor: str, neighbours: list[Node]) -> bool:
        return tensor in scaled.interface or any(node.name in wide for node in neighbours)

    for node in scaled.nodes.values():
        if node.name in own or node.op != "Mul":
            continue
        source, result = node.inputs[0], node.outputs[0]
        maker = scaled.producers.get(source)
        factor = scaled.scalar(node.inputs[1]) or 1.0
        if (
            not target.smallest_normal <= factor <= target.largest
            or is_wide(source, [maker] if maker else [])
            or is_wide(result, [reader for reader, _ in scaled.uses(result)])
        ):
            yield node.name
