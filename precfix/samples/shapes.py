"""Find the min, opt and max shape of each input, from the flags or else from the samples."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from precfix.errors import InputError
from precfix.model.graph.model import Dimension, Model, Shape
from precfix.model.graph.weights import numpy_type
from precfix.options import Options
from precfix.samples.limits import check_size
from precfix.samples.store import SampleSet, Shapes

Sizes = tuple[int, ...]
# An integer input this small may be a shape tensor, for which TensorRT needs a range of values.
_LONGEST_SHAPE = 8
# Some exporters give every dynamic dimension one of these names, so they imply no equal sizes.
_NAMELESS = ("", "?", "-1", "None")


@dataclass(frozen=True)
class Bounds:
    """One input's entry in the optimization profile.

    `shapes` are its min, opt and max shape. `values` are the same for the values of a shape tensor.
    """

    shapes: tuple[Sizes, Sizes, Sizes]
    values: tuple[Sizes, Sizes, Sizes] | None = None


Profile = Mapping[str, Bounds]


def show(shape: Shape | None) -> str:
    """Format a shape for a message."""
    if shape is None:
        return "[...]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


def fits(sizes: Sizes, declared: Shape | None) -> bool:
    """Whether `sizes` has the rank and the static dimensions of the declared shape."""
    if declared is None:
        return True
    fixed = (a == b for a, b in zip(sizes, declared, strict=False) if isinstance(b, int))
    return len(sizes) == len(declared) and all(fixed)


def check_flags(model: Model, options: Options) -> None:
    """Raise InputError if a shape flag names an unknown input or contradicts the model."""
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
            dtype = model.interface[name].dtype
            check_size(f"'{name}' in {flag}", sizes, numpy_type(dtype).itemsize if dtype else 1)


def with_flags(model: Model, shapes: Shapes, given: Shapes) -> Shapes:
    """Return `shapes` with the `given` ones applied. A named dimension changes in every input."""
    named = _named_sizes(model, given)

    def follow(name: str, sizes: Sizes) -> Sizes:
        declared = model.interface[name].shape or (None,) * len(sizes)
        return tuple(named.get(d, size) for d, size in zip(declared, sizes, strict=True))

    return {name: given.get(name) or follow(name, sizes) for name, sizes in shapes.items()}


def _named_sizes(model: Model, given: Shapes) -> Mapping[Dimension, int]:
    return {
        dimension: size
        for name, sizes in given.items()
        for dimension, size in zip(model.interface[name].shape or (), sizes, strict=False)
        if isinstance(dimension, str) and dimension not in _NAMELESS
    }


def opt_shapes(model: Model, options: Options) -> Shapes:
    """Return the shape of each input for a run without samples."""
    return {name: opt_shape(model, options, name) for name in model.graph.inputs}


def opt_shape(model: Model, options: Options, name: str) -> Sizes:
    """Return one input's opt shape from the flags. A dynamic first axis defaults to 1.

    --opt-shapes takes precedence, followed by --shapes, --max-shapes and --min-shapes.
    """
    declared = model.interface[name].shape
    sizes: list[int | None] = [None] * len(declared or ())
    for given in (options.min_shapes, options.max_shapes, options.shapes, options.opt_shapes):
        named = _named_sizes(model, given)
        if name in given:
            sizes, declared = list(given[name]), declared or (None,) * len(given[name])
        else:
            sizes = [named.get(d, size) for d, size in zip(declared or (), sizes, strict=True)]
    sizes = [d if isinstance(d, int) else s for d, s in zip(declared or (), sizes, strict=True)]
    if sizes and sizes[0] is None:
        sizes[0] = 1
    if declared is None or None in sizes:
        what = "its rank"
        if declared:
            dimension = declared[axis := sizes.index(None)]
            what = f"the size of axis {axis}" + (f", '{dimension}'," if dimension else "")
        example = "x".join(str(size or "SIZE") for size in sizes) or "1x3x224x224"
        raise InputError(
            f"The input '{name}' has shape {show(declared)}, so {what} is unknown. Set it with "
            f"--shapes {name}:{example}, or give .npz samples with --inputs."
        )
    return tuple(size or 0 for size in sizes)


def timing_sample(samples: SampleSet, options: Options) -> int:
    """Choose the sample to time on: one with the requested shape, or else the most common shape."""
    asked = {**options.shapes, **options.opt_shapes}
    counts = Counter(tuple(shapes.items()) for shapes in samples.shapes)

    def merit(index: int) -> tuple[bool, int, int]:
        shapes = samples.shapes[index]
        size = sum(int(np.prod(sizes)) for sizes in shapes.values())
        return asked.items() <= shapes.items(), counts[tuple(shapes.items())], size

    return max(range(len(samples)), key=merit)


def find_profile(model: Model, options: Options, samples: SampleSet | None) -> Profile:
    """Build the optimization profile from the flags and the samples' shapes."""
    opt = samples.shapes[timing_sample(samples, options)] if samples else opt_shapes(model, options)
    opt = with_flags(model, opt, {**options.shapes, **options.opt_shapes})
    seen = {name: _seen_shapes(name, sizes, samples) for name, sizes in opt.items()}

    def extreme(pick: Callable[[Sizes], int], given: Shapes) -> Shapes:
        found = {name: tuple(map(pick, zip(*shapes, strict=True))) for name, shapes in seen.items()}
        return with_flags(model, found, given)

    least, largest = extreme(min, options.min_shapes), extreme(max, options.max_shapes)
    profile = {}
    for name, best in opt.items():
        low, high = least[name], largest[name]
        for shape, source in seen[name].items():
            if not len(low) == len(shape) == len(high) or not all(
                a <= b <= c for a, b, c in zip(low, shape, high, strict=True)
            ):
                raise InputError(
                    f"The shape {show(shape)} of '{name}' {source} lies outside the profile, "
                    f"which is {show(low)} to {show(high)}. Widen --min-shapes or --max-shapes."
                )
        values = _value_bounds(model, name, high, samples) if samples else None
        profile[name] = Bounds((low, best, high), values)
    return profile


def _seen_shapes(name: str, opt: Sizes, samples: SampleSet | None) -> Mapping[Sizes, str]:
    """Map each shape that the input has to a phrase that says where it comes from."""
    found = {opt: "for timing"}
    for label, shapes in zip(samples.labels, samples.shapes, strict=True) if samples else ():
        if len(shape := shapes.get(name, opt)) != len(opt):
            raise InputError(
                f"Sample {label} gives '{name}' the shape {show(shape)}, whose rank differs from "
                f"that of {show(opt)}. An engine accepts only one rank, so reshape the sample."
            )
        found[shape] = f"in sample {label}"
    return found


def _value_bounds(
    model: Model, name: str, shape: Sizes, samples: SampleSet
) -> tuple[Sizes, Sizes, Sizes] | None:
    small = len(shape) <= 1 and sum(shape) <= _LONGEST_SHAPE
    if not small or model.is_float(name) or any(s.get(name) != shape for s in samples.shapes):
        return None
    rows = np.array([samples.get(i)[name].reshape(-1) for i in range(len(samples))])
    if rows.dtype.kind not in "iu":
        return None
    return tuple(rows.min(0).tolist()), tuple(rows[0].tolist()), tuple(rows.max(0).tolist())
