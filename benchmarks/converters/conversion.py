"""Convert one model with one peer, and record how it went."""

from __future__ import annotations

import filecmp
import importlib.metadata
import json
import sys
from pathlib import Path
from typing import Any

from benchmarks import process
from benchmarks.converters.catalog import PEERS, AutoCast
from benchmarks.registry import Model


def convert(model: Model, peer_name: str, limits: process.Limits) -> dict[str, Any]:
    """Return the peer's record for the model, converting it first if there is none.

    The model's `peers` folder gets `<peer>.json` and `<peer>.log`, and `<peer>.onnx` unless the
    conversion failed or the record's `same_as` names a peer that wrote the very same file.
    """
    record_path = model.peers / f"{peer_name}.json"
    if record_path.exists():
        return json.loads(record_path.read_text())

    peer = PEERS[peer_name]
    version = importlib.metadata.version(peer.distribution)
    model.peers.mkdir(exist_ok=True)
    record_path.with_suffix(".onnx").unlink(missing_ok=True)
    draft, log = record_path.with_suffix(".partial"), record_path.with_suffix(".log")
    outcome = attempt(model, peer_name, draft, limits)
    notes = []
    if outcome.exceeded == "memory" and isinstance(peer, AutoCast):
        notes.append(
            f"calibrate_per_node=True, as the default needs over {limits.memory_mb:.0f} MB"
        )
        outcome = attempt(model, peer_name, draft, limits, per_node=True)
    status, problem = _verdict(outcome, limits, log)

    record: dict[str, Any] = {
        "status": status,
        "detail": "; ".join(filter(None, [problem, *notes])),
        "seconds": round(outcome.seconds, 1),
        "cpu_seconds": round(outcome.cpu_seconds, 1),
        "peak_memory_mb": round(outcome.peak_memory_mb),
        "version": version,
        "samples": len(peer.samples(model.inputs)),
    }
    if status == "ok":
        if twin := _twin(draft):
            record["same_as"] = twin
        else:
            draft.replace(draft.with_suffix(".onnx"))
    draft.unlink(missing_ok=True)
    record_path.write_text(json.dumps(record, indent=2) + "\n")
    return record


def attempt(
    model: Model, peer_name: str, draft: Path, limits: process.Limits, *, per_node: bool = False
) -> process.Outcome:
    """Convert once, into `draft`. The log is written beside it."""
    command = [sys.executable, "-m", "benchmarks.converters.child", model.name, peer_name]
    command += [str(draft), *["--per-node"] * per_node]
    # With one hash seed, equal graphs are written in the same order and compare equal as bytes.
    return process.run(command, draft.with_suffix(".log"), limits, {"PYTHONHASHSEED": "0"})


def _verdict(outcome: process.Outcome, limits: process.Limits, log: Path) -> tuple[str, str]:
    """Return the status, and what went wrong."""
    if outcome.exceeded == "time":
        return "timeout", f"no result after {limits.seconds:.0f} s"
    if outcome.exceeded == "memory":
        return "failed", f"needs over {limits.memory_mb:.0f} MB"
    if outcome.exit_code < 0:
        return "failed", f"ended by signal {-outcome.exit_code}"
    if outcome.exit_code > 0:
        return "failed", _exception(log.read_text(errors="replace"))
    return "ok", ""


def _exception(output: str) -> str:
    """Return the message of the last traceback, which is its first line with no indent."""
    lines = output.rpartition("Traceback (most recent call last):\n")[2].splitlines()
    return next((line for line in lines if line[:1].strip()), "no message")[:400]


def _twin(draft: Path) -> str | None:
    """Return the name of another peer whose file has the same content."""
    for other in sorted(draft.parent.glob("*.onnx")):
        if other.stem != draft.stem and filecmp.cmp(draft, other, shallow=False):
            return other.stem
    return None
