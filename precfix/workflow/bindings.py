"""The types, shapes and sizes of a model's inputs and outputs."""

import math
from dataclasses import replace

from precfix.calibration.statistics import Statistics
from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.graph.weights import FLOAT, FLOATS, numpy_type, type_name
from precfix.results import Binding
from precfix.samples.shapes import Profile
from precfix.targets.formats import FP16


def binding(model: Model, name: str, profile: Profile) -> Binding:
    """Describe an input or output. Dynamic dimensions are filled in where they can be inferred."""
    declared, inferred = model.interface[name], model.value(name).shape
    largest: dict[object, int] = {
        dimension: size
        for source, bounds in profile.items()
        for dimension, size in zip(model.value(source).shape or (), bounds.shapes[2], strict=False)
        if isinstance(dimension, str)
    }
    shape = list(declared.shape or ())
    for axis, found in enumerate(inferred if inferred and len(inferred) == len(shape) else ()):
        if isinstance(found, int) or (found in largest and shape[axis] not in largest):
            shape[axis] = found
    sizes = profile[name].shapes[2] if name in profile else [largest.get(d, d) for d in shape]
    known = [size for size in sizes if isinstance(size, int)]
    size = None
    if declared.dtype and declared.shape is not None and len(known) == len(sizes):
        size = math.prod(known) * numpy_type(declared.dtype).itemsize
    return Binding(
        name, type_name(declared.dtype), tuple("?" if d is None else d for d in shape), size
    )


def with_float_interface(model: Model, io_dtype: str | None) -> Model:
    """Convert the float inputs and outputs to the type of --io-dtype, if it was given."""
    if not io_dtype:
        return model
    dtype = FP16.onnx_type if io_dtype == "fp16" else FLOAT
    interface = {
        name: replace(value, dtype=dtype) if value.dtype in FLOATS else value
        for name, value in model.interface.items()
    }
    return replace(model, interface=interface)


def check_fp16_interface(stats: Statistics, headroom: float) -> None:
    """Refuse FP16 bindings that have too little headroom.

    A binding cannot be scaled, because the user's program reads and writes it.
    """
    for name in stats.model.interface:
        if name in stats.ranges and (peak := stats.ranges[name].raw_peak) > FP16.largest / headroom:
            raise InputError(
                f"--io-dtype fp16 cannot be used for '{name}': it reaches {peak:.3g}, and the FP16 "
                f"limit is {FP16.largest / headroom:.0f} with a headroom of {headroom:g}. Keep "
                "FP32 bindings, or lower --headroom."
            )
