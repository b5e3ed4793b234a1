"""The files with which a plan is built and deployed without precfix."""

from dataclasses import replace
from pathlib import Path

from precfix.backends.base import Candidate
from precfix.graph.export import save
from precfix.options import Options
from precfix.repairs.convert import convert
from precfix.results import Result
from precfix.samples.shapes import Profile

SCALED, SCRIPT = "model.fp32.onnx", "build_engine.py"
TRTEXEC, DEEPSTREAM = "trtexec.sh", "deepstream.txt"
HANDOVER_FILES = (SCALED, f"{SCALED}.data", SCRIPT, TRTEXEC, DEEPSTREAM)


def write_handover(
    folder: Path, candidate: Candidate, result: Result, profile: Profile, options: Options
) -> list[Path]:
    if options.typing != "weak":
        return []
    return save(
        convert(candidate.structure, replace(candidate.plan, target="fp32")), folder / SCALED
    )
