"""The least, usual and largest shape of each input, from flags or else from the samples."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from precfix.errors import InputError
from precfix.graph.model import Model, Shape
from precfix.options import Options
from precfix.samples.store import SampleSet, Shapes

Sizes = tuple[int, ...]
# An integer input this small may be a shape, for which TensorRT wants the range of its values.
_LONGEST_SHAPE = 8


@dataclass(frozen=True)
class Bounds:
    """Each is the least, the usual and the largest."""

    shapes: tuple[Sizes, Sizes, Sizes]
    values: tuple[Sizes, Sizes, Sizes] | None = None


Profile = Mapping[str, Bounds]


def show(shape: Shape | None) -> str:
    if shape is None:
        return "[...]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def fits(sizes: Sizes, declared: Shape | None) -> bool:
    if declared is None:
        return True
    fixed = (a == b for a, b in zip(sizes, declared, strict=False) if isinstance(b, int))
    return len(sizes) == len(declared) and all(fixed)


def check_flags(model: Model, options: Options) -> None:
    flags = {
        "--shapes": options.shapes,
        "--min-shapes": options.min_shapes,
        "--opt-shapes": options.opt_shapes,
        "--max-shapes": options.max_shapes,
    }
    for flag, shapes in flags.items():
        for name, sizes in shapes.items():
            if name not in model.graph.inputs:
                raise InputError(
                    f"{flag} names '{name}', but the model's inputs are "
                    f"{', '.join(model.graph.inputs)}. Correct the name."
                )
            if not fits(sizes, declared := model.interface[name].shape):
                raise InputError(
                    f"{flag} gives '{name}' the shape {show(sizes)}, but the model declares "
                    f"{show(declared)}. Only its dynamic dimensions can be set."
                )


def usual_shapes(model: Model, options: Options) -> Shapes:
    """The shapes to use where there are no samples. An open first axis is a batch of 1."""
    given = {**options.min_shapes, **options.max_shapes, **options.shapes, **options.opt_shapes}
    named = {
        dimension: size
        for name, sizes in given.items()
        for dimension, size in zip(model.interface[name].shape or (), sizes, strict=False)
        if isinstance(dimension, str)
    }
    return {name: given.get(name) or _resolve(model, name, named) for name in model.graph.inputs}


def _resolve(model: Model, name: str, named: Mapping[str, int]) -> Sizes:
    declared = model.interface[name].shape
    sizes = [named.get(d) if isinstance(d, str) else d for d in declared or ()]
    if sizes and sizes[0] is None:
        sizes[0] = 1
    if declared is None or None in sizes:
        axis = sizes.index(None) if declared else None
        what = "its rank" if axis is None else f"the size of axis {axis}"
        example = "x".join(str(size or "SIZE") for size in sizes) or "1x3x224x224"
        raise InputError(
            f"The input '{name}' has shape {show(declared)}, which leaves {what} open. "
            f"Give samples with --inputs, or set it with --shapes {name}:{example}."
        )
    return tuple(size or 0 for size in sizes)


def usual_sample(samples: SampleSet, options: Options) -> int:
    """The sample to time on: one of the shape that was asked for, or else of the commonest."""
    asked = {**options.shapes, **options.opt_shapes}
    counts = Counter(tuple(shapes.items()) for shapes in samples.shapes)

    def merit(index: int) -> tuple[bool, int, int]:
        shapes = samples.shapes[index]
        size = sum(int(np.prod(sizes)) for sizes in shapes.values())
        return asked.items() <= shapes.items(), counts[tuple(shapes.items())], size

    return max(range(len(samples)), key=merit)


def find_profile(model: Model, options: Options, samples: SampleSet | None) -> Profile:
    usual = (
        samples.shapes[usual_sample(samples, options)] if samples else usual_shapes(model, options)
    )
    profile = {}
    for name, sizes in usual.items():
        best = options.opt_shapes.get(name) or options.shapes.get(name) or sizes
        seen = [best, *(shapes[name] for shapes in samples.shapes)] if samples else [best]
        if len({len(shape) for shape in seen}) > 1:
            raise InputError(
                f"The samples give '{name}' different ranks. An engine takes only one."
            )
        least = options.min_shapes.get(name) or tuple(map(min, zip(*seen, strict=True)))
        largest = options.max_shapes.get(name) or tuple(map(max, zip(*seen, strict=True)))
        for shape in seen:
            if not all(a <= b <= c for a, b, c in zip(least, shape, largest, strict=True)):
                raise InputError(
                    f"The shape {show(shape)} of '{name}' lies outside {show(least)} to "
                    f"{show(largest)}. Widen --min-shapes or --max-shapes."
                )
        values = _value_bounds(model, name, largest, samples) if samples else None
        profile[name] = Bounds((least, best, largest), values)
    return profile


def _value_bounds(
    model: Model, name: str, shape: Sizes, samples: SampleSet
) -> tuple[Sizes, Sizes, Sizes] | None:
    small = len(shape) <= 1 and sum(shape) <= _LONGEST_SHAPE
    if not small or model.is_float(name) or any(s[name] != shape for s in samples.shapes):
        return None
    rows = np.array([samples.get(i)[name].reshape(-1) for i in range(len(samples))])
    if rows.dtype.kind not in "iu":
        return None
    return tuple(rows.min(0).tolist()), tuple(rows[0].tolist()), tuple(rows.max(0).tolist())
