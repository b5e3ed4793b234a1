"""Constant tensors. Scaled and cast variants share their source and are computed on demand."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper

Array = NDArray[Any]

FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
REDUCED = frozenset({TensorProto.FLOAT16, TensorProto.BFLOAT16})
FLOATS = REDUCED | {FLOAT, DOUBLE}


def numpy_type(dtype: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(dtype))


def onnx_type(array: Array) -> int:
    return int(helper.np_dtype_to_tensor_dtype(array.dtype))


def type_name(dtype: int) -> str:
    """Name an ONNX element type as NumPy does."""
    return numpy_type(dtype).name if dtype else "unknown"


def array_digest(array: Array) -> str:
    digest = hashlib.sha256(f"{array.dtype.name}{array.shape}".encode())
    if array.dtype.kind in "OU":
        digest.update(repr(array.tolist()).encode())
    else:
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


class _Source:
    def __init__(self, array: Array) -> None:
        self.array, self.shape = array, tuple(array.shape)

    @property
    def dtype(self) -> int:
        return onnx_type(self.array)

    @cached_property
    def digest(self) -> str:
        return array_digest(self.array)


@dataclass(frozen=True)
class _Computed:
    compute: Callable[[], Array] = field(compare=False)
    shape: tuple[int, ...]
    dtype: int
    digest: str

    @property
    def array(self) -> Array:
        return self.compute()


@dataclass(frozen=True)
class Weight:
    """A constant: `source / 2**exponent`, cast to each of `types` in turn.

    Equal weights have equal hashes, so a weight can be used as a cache key.
    """

    source: _Source | _Computed
    exponent: int = 0
    types: tuple[int, ...] = ()

    @classmethod
    def of(cls, array: Array) -> Weight:
        return cls(_Source(np.asarray(array)))

    @classmethod
    def upcast(cls, array: Array, digest: str) -> Weight:
        """Make a weight that is cast to FP32 on demand. Weights with one digest are equal."""
        return cls(_Computed(lambda: array.astype(np.float32), array.shape, FLOAT, digest))

    @property
    def dtype(self) -> int:
        return self.types[-1] if self.types else self.source.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.source.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * numpy_type(self.dtype).itemsize

    @property
    def digest(self) -> str:
        steps = f"{self.source.digest}{self.exponent}{self.types}"
        return hashlib.sha256(steps.encode()).hexdigest()

    def scaled(self, exponent: int) -> Weight:
        """Divide by `2**exponent`, which is exact apart from underflow."""
        if not exponent:
            return self
        base = Weight.of(self.array()) if self.types else self
        return replace(base, exponent=base.exponent + exponent)

    def cast(self, dtype: int) -> Weight:
        return self if dtype == self.dtype else replace(self, types=(*self.types, dtype))

    def through(
        self, function: Callable[[Array], Array], name: str, shape: tuple[int, ...]
    ) -> Weight:
        """Return a weight that is computed from this one on demand.

        `function` must keep the type and return an array of `shape`. `name` goes into the digest,
        so different functions need different names.
        """
        digest = f"{name}({self.digest})"
        return Weight(_Computed(lambda: function(self.array()), shape, self.dtype, digest))

    def array(self) -> Array:
        values = self.source.array
        with np.errstate(over="ignore", under="ignore", invalid="ignore"):
            if self.exponent:
                values = np.ldexp(values, -self.exponent)
            for dtype in self.types:
                values = values.astype(numpy_type(dtype))
        return np.asarray(values)


def fits_fp16(weight: Weight, loss: float = 1 / 16) -> bool:
    """Whether rounding to FP16 changes a constant by at most this fraction of its norm.

    The default accepts an epsilon of 1e-6, which is subnormal in FP16. It rejects a constant that
    overflows or underflows to zero.
    """
    exact = weight.array().astype(np.float64)
    finite = np.isfinite(exact)
    lost = weight.cast(TensorProto.FLOAT16).array()[finite] - exact[finite]
    return bool(np.linalg.norm(lost) <= loss * np.linalg.norm(exact[finite]))
