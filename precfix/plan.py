"""The plan: immutable data that sets precisions and scales. Applying one needs no samples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from precfix.targets.formats import DLA_TARGETS, FP32, TARGET_FORMATS, Format
from precfix.targets.platforms import Platform
from precfix.targets.precision import Precision

if TYPE_CHECKING:
    from numpy.typing import NDArray

Exponent = Annotated[int, Field(ge=-126, le=126)]
Magnitude = Annotated[float, Field(gt=0, le=FP32.largest)]
Input = Annotated[int, Field(ge=0)]


@dataclass(frozen=True)
class Layer:
    """A node whose precision or device is not the target's default."""

    name: str
    reason: str
    dtype: Precision = Precision.FP32
    device: Literal["gpu", "dla"] = "gpu"


@dataclass(frozen=True)
class Scale:
    """Tensors that are stored as `true value / 2**exponent`."""

    exponent: Exponent
    reason: str = "user"
    tensors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Rescale:
    """The exponent at which a node reads one input, where the scales leave a choice."""

    node: str
    input: Input
    exponent: Exponent


@dataclass(frozen=True)
class ConstantEdit:
    """A change to one constant input of one node. `value` is a true, unscaled magnitude.

    A mask or a bound is clamped to it, and an epsilon is raised to it.
    """

    node: str
    input: Input
    reason: Literal["mask", "bound", "epsilon"]
    value: Magnitude


@dataclass(frozen=True)
class Bounds:
    """The values at which an activation clips. None leaves that side open."""

    min: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class RoundedWeight:
    """A constant input of one node after compensated rounding. It is `values * 2**exponent`.

    With `for_int8` it is used only while the node is INT8, and otherwise only while it is not.
    """

    node: str
    input: int
    exponent: int
    sha256: str
    values: NDArray[Any] = field(compare=False, repr=False)
    for_int8: bool = False


@dataclass(frozen=True)
class Plan:
    """Everything that is needed to rebuild a repaired model from the original.

    Every float node has the target's precision and device, unless it is in `layers`. Nodes that DLA
    does not support also run on the GPU. Names refer to the model after it is legalized for the
    `platform` and rewritten. INT8 targets default to FP16, and list their INT8 nodes in `layers`.
    """

    target: str = "fp16"
    rewrites: tuple[str, ...] = ()
    layers: tuple[Layer, ...] = ()
    scales: tuple[Scale, ...] = ()
    rescales: tuple[Rescale, ...] = ()
    constants: tuple[ConstantEdit, ...] = ()
    io_dtype: str | None = None  # None keeps the types that the model declares
    split_products: tuple[str, ...] = ()  # FP32 nodes that are computed as 3xTF32
    rounded_weights: tuple[RoundedWeight, ...] = ()  # FP32 layers keep their own weights
    platform: Platform = field(default_factory=Platform)
    max_dla_segments: int | None = None  # an engine with more has failed
    int8_ranges: Mapping[str, float] = field(default_factory=dict)  # the true value of 127 steps
    int8_outputs: bool = False  # whether INT8 layers store INT8 too, as with a calibration cache
    channel_exponents: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    # For an already quantized model: the Relus and Clips that its Q/DQ implied, by tensor.
    activations: Mapping[str, Bounds] = field(default_factory=dict)
    # Hashes of the samples that the ranges and weights were fitted to. These cannot validate it.
    fitted_to: tuple[str, ...] = ()

    @property
    def format(self) -> Format:
        return TARGET_FORMATS[self.target]

    @property
    def default(self) -> Precision:
        """The precision of the nodes that are not among the `layers`."""
        return Precision(self.format.name)

    @cached_property
    def _precisions(self) -> Mapping[str, Precision]:
        return {layer.name: layer.dtype for layer in self.layers}

    def precision(self, node: str) -> Precision:
        return self._precisions.get(node) or self.default

    def nodes_in(self, precision: Precision) -> frozenset[str]:
        """Return the names of the listed layers that have this precision."""
        return frozenset(layer.name for layer in self.layers if layer.dtype is precision)

    @property
    def device(self) -> Literal["gpu", "dla"]:
        return "dla" if self.target in DLA_TARGETS else "gpu"

    @cached_property
    def fp32_nodes(self) -> tuple[Layer, ...]:
        """The layers whose tensors are FP32, which includes those in TF32."""
        return tuple(layer for layer in self.layers if layer.dtype.stores_fp32)

    @cached_property
    def gpu_nodes(self) -> tuple[Layer, ...]:
        """The layers that run on the GPU instead of DLA, but stay in reduced precision."""
        moved = (layer for layer in self.layers if layer.device != self.device)
        return tuple(layer for layer in moved if not layer.dtype.stores_fp32)

    @cached_property
    def pinned(self) -> frozenset[str]:
        """The names of the layers that are kept in FP32 or TF32."""
        return frozenset(layer.name for layer in self.fp32_nodes)

    @cached_property
    def int8(self) -> frozenset[str]:
        return self.nodes_in(Precision.INT8)

    @cached_property
    def weights_in_use(self) -> tuple[RoundedWeight, ...]:
        """The rounded weights that match their layers' precisions."""
        exact = self.nodes_in(Precision.FP32)
        reduced = (each for each in self.rounded_weights if each.node not in exact)
        return tuple(each for each in reduced if each.for_int8 == (each.node in self.int8))

    @cached_property
    def listed_on_gpu(self) -> frozenset[str]:
        return frozenset(layer.name for layer in self.layers if layer.device == "gpu")

    @cached_property
    def exponents(self) -> Mapping[str, int]:
        return {name: scale.exponent for scale in self.scales for name in scale.tensors}


def grouped(layers: Iterable[Layer]) -> dict[tuple[Precision, str, str], list[Layer]]:
    """Group the layers by precision, device and reason, as a plan file lists them."""
    groups: dict[tuple[Precision, str, str], list[Layer]] = {}
    for layer in layers:
        groups.setdefault((layer.dtype, layer.device, layer.reason), []).append(layer)
    return groups
