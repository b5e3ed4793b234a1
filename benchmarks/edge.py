"""Edge models in FP16 on classic TensorRT: python -m benchmarks.edge --host HOST [NAME...]

precfix repairs each model under its task check. Polygraphy builds the others with trtexec's flags.
"""

import os
import shutil
import sys
from collections.abc import Collection
from functools import partial
from pathlib import Path

from benchmarks.classic import Bench, Record, Step, arguments, measure
from benchmarks.registry import EDGE, EDGE_RESULTS
from precfix.model.onnx_io.export import save
from precfix.repairs.rewrites import FASTER, applicable
from precfix.workflow.session import Session


def _bisect(bench: Bench, source: Path, folder: Path) -> Record:
    """`debug precision`, with `precfix verify` on the repair's samples as its test."""
    # The host's Python may have set these for itself.
    paths = ("PYTHONHOME", "PYTHONPATH", "LD_LIBRARY_PATH")
    check = ["env", *(f"{key}={os.environ.get(key, '')}" for key in paths)]
    check += [sys.executable, "-m", "precfix", "verify", str(bench.model.onnx)]
    check += ["polygraphy_debug.engine", "--inputs", str(bench.model.inputs), *bench.flags]
    flags = ["--fp16", "--precision-constraints", "obey", "--mode", "bisect"]
    flags += ["--artifacts", "polygraphy_debug.engine", "--artifacts-dir", "tried"]
    found = bench.polygraphy(folder, "debug", "precision", source, *flags, last=["--check", *check])
    if good := sorted(folder.glob("tried/good/*"), key=os.path.getmtime):
        shutil.copyfile(good[-1], folder / "model.engine")
    return found | {"builds": len([*folder.glob("tried/*/*")])}


def _contenders(
    bisected: Collection[str], bench: Bench, session: Session
) -> tuple[dict[str, Step], Record]:
    """`rewritten` is plain FP16 after those rewrites for speed that apply."""
    plain = bench.legal(session, bench.model.onnx)
    steps = {"fp16": bench.builder(session, plain, "--fp16"), "fp32": bench.builder(session, plain)}
    rewrites, faster = applicable(session.structure.model, FASTER, session.platform)
    if rewrites:
        source = save(faster, bench.model.folder / "faster.onnx")[-1]
        steps["rewritten"] = bench.builder(session, source, "--fp16")
    if bench.model.name in bisected:
        steps["debug-precision"] = partial(_bisect, bench, plain)
    return steps, {"rewrites": rewrites}


def main() -> None:
    parser = arguments(__doc__, EDGE)
    parser.add_argument("--bisect", action="append", default=[], metavar="NAME")
    measure(parser, EDGE, "fp16", partial(_contenders, parser.parse_args().bisect), EDGE_RESULTS)


if __name__ == "__main__":
    main()
