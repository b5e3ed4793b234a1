"""The options that most runs set."""

from dataclasses import dataclass
from pathlib import Path

from precfix.options import values
from precfix.options.spec import ALL, BUILDING, SEARCHING, WRITING, option
from precfix.targets.platforms import parse_dla


# fmt: off
@dataclass(frozen=True)
class MainOptions:
    target: str = option(
        "fp16", "What to repair the model for: a precision on the GPU, or DLA in FP16 or INT8.",
        values.one_of("fp16", "bf16", "int8", "dla", "dla-int8"), "fp16|bf16|int8|dla|dla-int8",
        "Main", SEARCHING)
    output: Path = option(
        Path("precfix-out"), "The folder for the results.",
        values.path, "DIR", "Main", WRITING)
    backend: str = option(
        "auto", "What judges the result. auto takes TensorRT where it can run engines.",
        values.one_of("auto", "tensorrt", "emulator"), "auto|tensorrt|emulator", "Main", BUILDING)
    strict: bool = option(
        False, "Exit 1 unless real inputs passed on a real engine.",
        values.switch, "", "Main", BUILDING)
    io_dtype: str | None = option(
        None, "Give float inputs and outputs this type instead of the model's own.",
        values.one_of("fp16"), "fp16", "Main", ("repair",))
    new_weights: bool = option(
        False, "Accept a model in which only the weights have changed, and verify it again.",
        values.switch, "", "Main", ("apply",))
    dla: str | None = option(
        None, "Whose DLA limits apply: the board's own, or else Orin's, unless given.",
        parse_dla, "xavier|orin", "Main", ("repair",))
    max_dla_segments: int = option(
        2, "The most runs of layers on DLA. Each takes one of a core's few loadables.",
        values.whole(1), "N", "Main", ("repair",))
    reference: Path | None = option(
        None, "The right outputs, in place of the model's own: .npz files, Polygraphy's JSON, or "
        "the FP32 original of a quantized model.",
        values.path, "PATH", "Check", ALL)
    observed: Path | None = option(
        None, "The outputs that your own program got for the first sample: .npz, .npy or raw.",
        values.path, "FILE", "Main", ("verify",))
# fmt: on
