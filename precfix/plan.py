"""A plan: frozen data that says how to type a model. Applying one needs no samples."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from precfix.formats import TARGET_FORMATS, Format


@dataclass(frozen=True)
class Placement:
    """A node that is kept in FP32, or moved from DLA to the GPU."""

    name: str
    reason: str


@dataclass(frozen=True)
class Scale:
    """Tensors that are stored as `true value / 2**exponent`."""

    exponent: int
    reason: str
    tensors: tuple[str, ...]


@dataclass(frozen=True)
class Rescale:
    """The exponent at which a node reads one input, where the scales leave a choice."""

    node: str
    input: int
    exponent: int


@dataclass(frozen=True)
class ConstantEdit:
    """A change to one constant input of one node. `value` is a true, unscaled magnitude.

    A mask or a bound is clamped to it, and an epsilon is raised to it.
    """

    node: str
    input: int
    reason: Literal["mask", "bound", "epsilon"]
    value: float


@dataclass(frozen=True)
class Plan:
    """Every float node computes in the target's format, unless it is listed in `fp32_nodes`.

    For DLA, both `fp32_nodes` and `gpu_nodes` run on the GPU, as does whatever DLA refuses.
    """

    target: str = "fp16"
    rewrites: tuple[str, ...] = ()
    fp32_nodes: tuple[Placement, ...] = ()
    gpu_nodes: tuple[Placement, ...] = ()
    scales: tuple[Scale, ...] = ()
    rescales: tuple[Rescale, ...] = ()
    constants: tuple[ConstantEdit, ...] = ()
    io_dtype: str | None = None  # None keeps the types that the model declares
    split_products: tuple[str, ...] = ()  # FP32 nodes that are made proof against TF32
    narrow_products: tuple[str, ...] = ()  # FP32 Convs that read FP16 operands

    @property
    def format(self) -> Format:
        return TARGET_FORMATS[self.target]

    @cached_property
    def pinned(self) -> frozenset[str]:
        return frozenset(placement.name for placement in self.fp32_nodes)

    @cached_property
    def exponents(self) -> Mapping[str, int]:
        return {name: scale.exponent for scale in self.scales for name in scale.tensors}
