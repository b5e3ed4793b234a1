"""The options that most runs set."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from precfix.options.spec import BUILDING, SEARCHING, WRITING, option
from precfix.options.values import (
    Chip,
    Count,
    FilePath,
    one_of,
)


# fmt: off
@dataclass(frozen=True)
class MainOptions:
    target: Annotated[str, one_of("fp16", "bf16", "int8", "dla", "dla-int8")] = option(
        "fp16", "What to repair the model for: a precision on the GPU, or DLA in FP16 or INT8.",
        "fp16|bf16|int8|dla|dla-int8", "Main", SEARCHING)
    output: FilePath = option(
        Path("precfix-out"), "The folder for the results.", "DIR", "Main", WRITING)
    backend: Annotated[str, one_of("auto", "tensorrt", "emulator")] = option(
        "auto", "What checks the result. auto takes TensorRT where it can run engines.",
        "auto|tensorrt|emulator", "Main", BUILDING)
    strict: bool = option(
        False, "Exit 1 unless real inputs passed on a real engine.", "", "Main", BUILDING)
    io_dtype: Annotated[str, one_of("fp16", "fp32")] | None = option(
        None, "Give float inputs and outputs this type instead of the model's own.",
        "fp16|fp32", "Main", ("repair",))
    new_weights: bool = option(
        False, "Accept a model in which only the weights have changed, and verify it again.",
        "", "Main", ("apply",))
    dla: Chip | None = option(
        None, "Whose DLA limits apply: the board's own, or else Orin's, unless given.",
        "xavier|orin", "Main", ("repair",))
    max_dla_segments: Count = option(
        2, "The most runs of layers on DLA. Each takes one of a core's few loadables.",
        "N", "Main", ("repair",))
    reference: FilePath | None = option(
        None, "The right outputs, in place of the model's own: .npz files, Polygraphy's JSON, or "
        "the FP32 original of a quantized model.", "PATH", "Check")
    observed: FilePath | None = option(
        None, "The outputs that your own program got for the first sample: .npz, .npy or raw.",
        "FILE", "Main", ("verify",))
# fmt: on
