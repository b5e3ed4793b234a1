"""The keys of plan.yaml, with their types."""

from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass
from typing import Annotated, Any, get_args, get_type_hints

from pydantic import BeforeValidator, ConfigDict, ValidationError, with_config

from precfix.errors import InputError
from precfix.options.validation import adapter, nearest, wanted
from precfix.options.values import Chip, Count, Release, Shapes, one_of
from precfix.options.yaml_file import Section
from precfix.plan import Bounds, ConstantEdit, Exponent, Magnitude, Rescale, Scale
from precfix.targets.formats import TARGET_FORMATS


@with_config(ConfigDict(extra="ignore"))
@dataclass
class ModelHashes:
    sha256: str
    graph_sha256: str = ""


@dataclass
class Board:
    jetpack: str | None = None
    tensorrt: Release | None = None
    dla: Chip | None = None


@dataclass
class Layers:
    """An entry of `layers`. The allowed and default types and devices depend on the target."""

    nodes: tuple[str, ...]
    dtype: str | None = None
    device: str | None = None
    reason: str = "user"


@dataclass
class NamedNode:
    name: str
    reason: str = "user"


@dataclass
class WeightsFile:
    file: str
    sha256: str


@dataclass
class ProfileShapes:
    min: Shapes = field(default_factory=dict)
    opt: Shapes = field(default_factory=dict)
    max: Shapes = field(default_factory=dict)


_NameOrEntry = Annotated[
    NamedNode, BeforeValidator(lambda given: {"name": given} if isinstance(given, str) else given)
]


@with_config(ConfigDict(extra="forbid"))
@dataclass
class PlanFile:
    format: int
    model: ModelHashes
    target: Annotated[str, one_of(*TARGET_FORMATS)]
    platform: Board = field(default_factory=Board)
    max_dla_segments: Count | None = None
    io_dtype: Annotated[str, one_of("fp16", "fp32")] | None = None
    rewrites: tuple[str, ...] = ()
    layers: tuple[Layers, ...] = ()
    fp32_nodes: tuple[_NameOrEntry, ...] = ()
    gpu_nodes: tuple[_NameOrEntry, ...] = ()
    split_products: tuple[str, ...] = ()
    scales: tuple[Scale, ...] = ()
    rescales: tuple[Rescale, ...] = ()
    constants: tuple[ConstantEdit, ...] = ()
    int8_outputs: bool = False
    int8_ranges: dict[str, Magnitude] = field(default_factory=dict)
    channel_exponents: dict[str, tuple[Exponent, ...]] = field(default_factory=dict)
    activations: dict[str, Bounds] = field(default_factory=dict)
    rounded_weights: WeightsFile | None = None
    fitted_to: tuple[str, ...] = ()
    shapes: ProfileShapes = field(default_factory=ProfileShapes)
    options: dict[str, Any] = field(default_factory=dict)
    # The other keys are for information. `apply` reads only whether the check failed.
    fixed_nodes: Any = None
    dla: Any = None
    inputs: Any = None
    outputs: Any = None
    environment: Any = None
    verified: Any = None


def validate_plan(top: Section) -> PlanFile:
    try:
        plan: PlanFile = adapter(PlanFile).validate_python(top)
    except ValidationError as error:
        raise _explained(top, error) from error
    return plan


def _explained(top: Section, error: ValidationError) -> InputError:
    """Explain the first mistake. An unknown key comes first: it may be a misspelled missing one."""
    unknown = [each for each in error.errors() if each["type"] == "unexpected_keyword_argument"]
    mistake = (unknown or error.errors())[0]
    *_, (section, key, kind) = _keys_along(top, mistake["loc"])
    if unknown:
        hint = nearest(key, get_type_hints(kind))
        return section.error(f"a plan has no key '{key}' here. {hint}", key)
    if mistake["type"] == "missing":
        return section.error(f"`{key}` is missing. Add it.", key)
    return section.error(f"`{key}` cannot be {mistake['input']!r:.60}: give {wanted(error)}.", key)


def _keys_along(top: Section, path: tuple[str | int, ...]) -> Iterator[tuple[Section, str, Any]]:
    """Yield each key of the path, with its section and that section's type."""
    value: Any = top
    kind: Any = PlanFile
    for step in path:
        if isinstance(step, int):
            value = value[step]
        else:
            yield value, step, kind
            hint = get_type_hints(kind).get(step) if kind else None
            kind = next(filter(is_dataclass, (hint, *get_args(hint))), None)
            value = value.get(step)
