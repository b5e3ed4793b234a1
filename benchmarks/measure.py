"""Time a repair, and summarize an accuracy, for the results files."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from precfix.results import Accuracy

# A child's peak memory starts at its parent's, so a small process starts it and reports.
_LAUNCHER = """
import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(status, usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
"""


def timed_repair(folder: Path, output: Path, *flags: str) -> dict[str, Any]:
    """Run the real command. Peak memory is that of its largest process."""
    command = [sys.executable, "-m", "precfix", "repair", str(folder / "model.onnx")]
    command += ["--inputs", str(folder / "inputs"), "--output", str(output), "--quiet", *flags]
    started = time.monotonic()
    launcher = [sys.executable, "-c", _LAUNCHER, *command]
    printed = subprocess.check_output(launcher, text=True)
    status, cpu_seconds, peak_kib = map(float, printed.split())
    if status not in (0, 1):
        raise SystemExit(f"The repair of {folder} exited with status {status:g}.")
    report = json.loads((output / "report.json").read_text())
    return {
        "seconds": round(time.monotonic() - started, 1),
        "cpu_seconds": round(cpu_seconds, 1),
        "peak_memory_mb": int(peak_kib) // 1024,
        "verdict": report["verification"]["verdict"],
        "fp32_layers": len(report["plan"]["fp32_nodes"]),
        "ladder": [
            {key: rung[key] for key in ("label", "time", "chosen")} for rung in report["ladder"]
        ],
    }


def accuracy_record(accuracy: Accuracy) -> dict[str, Any]:
    return {
        "error": None if accuracy.error == np.inf else accuracy.error,
        "passed": accuracy.passed,
        "failure": accuracy.failure,
        "failed": max((each.failed for each in accuracy.outputs.values()), default=None),
    }
