"""Time and memory of a repair on the emulator: python -m benchmarks.cpu [PART...]

Needs no GPU. Run it on an idle machine, after benchmarks.export and benchmarks.peers.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

from benchmarks.converters.conversion import attempt
from benchmarks.measure import timed_repair
from benchmarks.process import Limits
from benchmarks.registry import MODELS, RESULTS, Model

_FOLDER = RESULTS / "cpu"
_TURNS, _LIMITS = 3, Limits(seconds=300, memory_mb=13_000)
_LONG_SECONDS = 60
_BLOCK = """
    q{i} = Pow(r{i}, two)  m{i} = ReduceMean<axes=[-1]>(q{i})  e{i} = Add(m{i}, eps)
    s{i} = Sqrt(e{i})  n{i} = Div(r{i}, s{i})  a{i} = MatMul(n{i}, up{i})  g{i} = Sigmoid(a{i})
    u{i} = Mul(a{i}, g{i})  d{i} = MatMul(u{i}, down{i})  r{j} = Add(r{i}, d{i})"""
_NODES_A_BLOCK = 10

Row = tuple[str, dict[str, Any]]


def _repair(folder: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        flags = "--backend", "emulator", "--no-engine", "--cache", scratch
        record = timed_repair(folder, Path(scratch) / "out", *flags)
    del record["candidates"], record["builds"]
    return record | {"model_mb": (folder / "model.onnx").stat().st_size >> 20}


def _autocast(entry: Model) -> dict[str, Any]:
    """In the mode that benchmarks.peers found to fit in memory."""
    per_node = "per_node" in json.loads((entry.peers / "autocast.json").read_text())["detail"]
    with tempfile.TemporaryDirectory() as scratch:
        done = attempt(entry, "autocast", Path(scratch) / "model.onnx", _LIMITS, per_node=per_node)
    if done.exit_code:
        raise SystemExit(f"AutoCast failed on {entry.name}, which it had converted before.")
    memory = round(done.peak_memory_mb)
    return {"seconds": round(done.seconds, 1), "peak_memory_mb": memory, "per_node": per_node}


def _median(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    middle = sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2]
    return middle | {"all_seconds": [run["seconds"] for run in runs]}


def _models() -> Iterator[Row]:
    """Let the tools take turns, since a machine's speed drifts. A long repair gets only one."""
    for name, entry in MODELS.items():
        turns = [(_repair(entry.folder), _autocast(entry))]
        while len(turns) < _TURNS and turns[0][0]["seconds"] < _LONG_SECONDS:
            turns.append((_repair(entry.folder), _autocast(entry)))
        ours, theirs = map(_median, zip(*turns, strict=True))
        yield name, ours | {"autocast": theirs}


def _samples() -> Iterator[Row]:
    """The smallest T5 encoder, with the tokens of its samples shuffled to make more."""
    entry = MODELS["t5-small-1x32"]
    files, rng = sorted(entry.inputs.glob("*.npz")), np.random.default_rng(0)
    for count in (10, 100):
        with tempfile.TemporaryDirectory() as name:
            (Path(name) / "model.onnx").symlink_to(entry.onnx)
            (inputs := Path(name) / "inputs").mkdir()
            for index in range(count):
                sample = dict(np.load(files[index % len(files)]))
                sample["input_ids"] = rng.permutation(sample["input_ids"], axis=-1)
                np.savez(inputs / f"{index}.npz", **sample)
            yield str(count), _repair(Path(name))


def _nodes() -> Iterator[Row]:
    """A made-up residual network whose norms overflow from its second block on."""
    rng = np.random.default_rng(0)
    for nodes in (500, 1000, 2000, 5000):
        blocks = nodes // _NODES_A_BLOCK
        body = "".join(_BLOCK.format(i=i, j=i + 1) for i in range(blocks))
        signature = f"(float[16,64] r0) => (float[16,64] r{blocks})"
        header = '<ir_version: 8, opset_import: ["": 17]>'
        model = onnx.parser.parse_model(f"{header} deep {signature} {{ {body} }}")
        weights: dict[str, Any] = {"two": 2, "eps": 1e-6}
        for index in range(blocks):
            weights[f"up{index}"] = rng.normal(size=(64, 64)) / 8
            weights[f"down{index}"] = rng.normal(size=(64, 64)) * (30 if index else 3000)
        for key, values in weights.items():
            model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), key))
        with tempfile.TemporaryDirectory() as name:
            onnx.save(model, Path(name) / "model.onnx")
            (inputs := Path(name) / "inputs").mkdir()
            for index in range(8):
                np.savez(inputs / f"{index}.npz", r0=np.float32(rng.normal(size=(16, 64))))
            yield str(nodes), _repair(Path(name))


def main() -> None:
    parts = {"models": _models, "samples": _samples, "nodes": _nodes}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    chosen = parser.parse_args().parts or parts
    if unknown := set(chosen) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    _FOLDER.mkdir(parents=True, exist_ok=True)
    for part in chosen:
        rows = {}
        for key, row in parts[part]():
            rows[key] = row
            print(part, key, row, flush=True)
        (_FOLDER / f"{part}.json").write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
