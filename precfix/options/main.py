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
        "fp16", "The engine to repair the model for: fp16, bf16 or int8 on the GPU, dla for FP16 "
        "on DLA, or dla-int8.", "TARGET", "Main", SEARCHING)
    output: FilePath = option(
        Path("precfix-out"), "The folder to write the results to.", "DIR", "Main", WRITING)
    backend: Annotated[str, one_of("auto", "tensorrt", "emulator")] = option(
        "auto", "What checks the result: tensorrt runs real engines, emulator simulates them on "
        "the CPU, and auto uses TensorRT if it can run engines.", "BACKEND", "Main", BUILDING)
    strict: bool = option(
        False, "Exit with status 1 unless real samples passed on a real TensorRT engine.",
        "", "Main", BUILDING)
    io_dtype: Annotated[str, one_of("fp16", "fp32")] | None = option(
        None, "The type of the engine's float inputs and outputs. By default they keep the types "
        "that the model declares.", "fp16|fp32", "Main", ("repair",))
    new_weights: bool = option(
        False, "Accept a retrained model, in which only the weights have changed. It is checked "
        "again, so it needs samples.", "", "Main", ("apply",))
    dla: Chip | None = option(
        None, "The chip whose DLA limits apply. Default: the board's own chip, or else Orin "
        "(Xavier on JetPack 4).", "xavier|orin", "Main", ("repair",))
    max_dla_segments: Count = option(
        2, "The maximum number of separate subgraphs on DLA. Each uses one of the DLA core's few "
        "loadables.", "N", "Main", ("repair",))
    reference: FilePath | None = option(
        None, "Compare with these outputs instead of the model's own: .npz files, Polygraphy's "
        "JSON, or the FP32 original of a quantized model.", "PATH", "Check")
    observed: FilePath | None = option(
        None, "Also check the outputs that your own program got for the first sample: an .npz, "
        ".npy or raw file.", "FILE", "Main", ("verify",))
# fmt: on
