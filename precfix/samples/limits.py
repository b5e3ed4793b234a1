"""Limits on samples. Each is held against a header or a shape, before memory is spent."""

import math
from collections.abc import Sequence

from precfix.errors import InputError

MAX_TENSOR_BYTES = 2**31
MAX_SAMPLES = 100_000
# JSON is parsed whole, and takes a few times its size in memory.
MAX_JSON_BYTES = 2**30


def check_size(what: str, shape: Sequence[int], itemsize: int) -> None:
    # NumPy refuses huge sizes even beside a size of 0.
    if math.prod(filter(None, shape)) * itemsize > MAX_TENSOR_BYTES:
        raise InputError(
            f"{what} has shape {list(shape)}, which is over the limit of "
            f"{MAX_TENSOR_BYTES >> 30} GiB for one tensor. Use a smaller batch or size."
        )
