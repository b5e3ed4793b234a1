"""Read and write the file of rounded weights that is stored next to a plan."""

import hashlib
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from precfix.errors import InputError, first_line
from precfix.plan import RoundedWeight

_TYPES = {"fp16": np.float16, "bf16": ml_dtypes.bfloat16}
_DAMAGE = (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error)


def rounded_weight(
    node: str, index: int, exponent: int, values: NDArray[Any], for_int8: bool = False
) -> RoundedWeight:
    digest = hashlib.sha256(repr((node, index, exponent, values.shape, for_int8)).encode())
    digest.update(values.tobytes())
    return RoundedWeight(node, index, exponent, digest.hexdigest(), values, for_int8)


def weights_hash(weights: Iterable[RoundedWeight]) -> str:
    return hashlib.sha256("".join(weight.sha256 for weight in weights).encode()).hexdigest()


def write_weights(path: Path, weights: Sequence[RoundedWeight]) -> None:
    """Write the rounded weights. Values are stored as their bits, since .npy has no BF16."""
    arrays: dict[str, Any] = {str(i): w.values.view(np.uint16) for i, w in enumerate(weights)}
    np.savez(
        path,
        nodes=[weight.node for weight in weights],
        inputs=[weight.input for weight in weights],
        exponents=[weight.exponent for weight in weights],
        for_int8=[weight.for_int8 for weight in weights],
        **arrays,
    )


def read_weights(path: Path, sha256: str, dtype: str) -> tuple[RoundedWeight, ...]:
    remedy = (
        "Copy it from the repair's folder, beside the plan; or remove `rounded_weights` from the "
        "plan, and check the result with --inputs."
    )
    if not path.is_file():
        raise InputError(f"The plan's rounded weights {path} are missing. {remedy}")
    try:
        weights = _read(path, _TYPES[dtype])
    except _DAMAGE as error:
        raise InputError(f"{path} is damaged: {first_line(error)}. {remedy}") from error
    if weights_hash(weights) != sha256:
        raise InputError(
            f"{path} contains other weights than those that the plan was made with. {remedy}"
        )
    return weights


def stored_hash(path: Path) -> str | None:
    """Return the hash by which plans refer to a weights file, or None if it is unreadable."""
    try:
        return weights_hash(_read(path, np.uint16))
    except _DAMAGE:
        return None


def _read(path: Path, dtype: Any) -> tuple[RoundedWeight, ...]:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream) as stored:
        columns = (stored[key].tolist() for key in ("nodes", "inputs", "exponents", "for_int8"))
        return tuple(
            rounded_weight(node, index, exponent, stored[str(i)].view(dtype), int8)
            for i, (node, index, exponent, int8) in enumerate(zip(*columns, strict=True))
        )
