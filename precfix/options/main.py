"""The options that most runs set."""

from dataclasses import dataclass
from pathlib import Path

from precfix.options import values
from precfix.options.spec import BUILDING, SEARCHING, WRITING, option


# fmt: off
@dataclass(frozen=True)
class MainOptions:
    target: str = option(
        "fp16", "The precision to repair the model for.",
        values.one_of("fp16", "bf16"), "fp16|bf16", "Main", SEARCHING)
    output: Path = option(
        Path("precfix-out"), "The folder for the results.",
        values.path, "DIR", "Main", WRITING)
    backend: str = option(
        "auto", "What judges the result. auto takes TensorRT where it can run engines.",
        values.one_of("auto", "tensorrt", "emulator"), "auto|tensorrt|emulator", "Main", BUILDING)
    strict: bool = option(
        False, "Exit 1 unless real inputs passed on a real engine.",
        values.switch, "", "Main", BUILDING)
# fmt: on
