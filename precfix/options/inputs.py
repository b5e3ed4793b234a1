"""Options that say where samples come from and what shapes they have."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from precfix.options import values
from precfix.options.spec import ALL, option

Shapes = Mapping[str, tuple[int, ...]]


def _shapes(help: str) -> Any:
    return option({}, help, values.shapes, "NAME:1x3x8x8", "Inputs", ALL, repeatable=True)


# fmt: off
@dataclass(frozen=True)
class InputOptions:
    inputs: Path | Iterable[Any] | None = option(
        None, "Real samples: a folder of .npz files. Without them, random inputs are used.",
        values.samples, "PATH", "Inputs", ALL)
    input_range: tuple[float, float] | None = option(
        None, "The range of random float inputs, 0:1 unless given.",
        values.interval, "LOW:HIGH", "Inputs", ALL)
    seed: int = option(
        0, "The seed of random inputs.",
        values.whole(0), "N", "Inputs", ALL)
    shapes: Shapes = _shapes("The shape of each dynamic input.")
    min_shapes: Shapes = _shapes("The least shapes that the engine must take.")
    opt_shapes: Shapes = _shapes("The shapes to optimise and time the engine for.")
    max_shapes: Shapes = _shapes("The largest shapes that the engine must take.")
# fmt: on
