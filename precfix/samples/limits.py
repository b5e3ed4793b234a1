"""Size limits for samples, which are checked on a header or a shape before memory is allocated."""

import math
from collections.abc import Sequence

from precfix.errors import InputError

MAX_TENSOR_BYTES = 2**31
MAX_SAMPLES = 100_000
# A JSON file is parsed all at once, which takes several times its size in memory.
MAX_JSON_BYTES = 2**30


def check_size(what: str, shape: Sequence[int], itemsize: int) -> None:
    # Sizes of 0 are skipped, because NumPy rejects a huge shape even if the array is empty.
    if math.prod(filter(None, shape)) * itemsize > MAX_TENSOR_BYTES:
        raise InputError(
            f"{what} has shape {list(shape)}, which is over the limit of "
            f"{MAX_TENSOR_BYTES >> 30} GiB for one tensor. Use a smaller batch or size."
        )
