"""Time and memory of a repair on the emulator: python -m benchmarks.search_time [PART...]

It needs no GPU. Run it on an idle machine.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser

from benchmarks.export import export
from benchmarks.measure import timed_repair
from benchmarks.registry import FOR_SEARCH_TIME, RESULTS

_FOLDER = RESULTS / "cpu"
_BLOCK = """
    q{i} = Pow(r{i}, two)  m{i} = ReduceMean<axes=[-1]>(q{i})  e{i} = Add(m{i}, eps)
    s{i} = Sqrt(e{i})  n{i} = Div(r{i}, s{i})  a{i} = MatMul(n{i}, up{i})  g{i} = Sigmoid(a{i})
    u{i} = Mul(a{i}, g{i})  d{i} = MatMul(u{i}, down{i})  r{j} = Add(r{i}, d{i})"""
_NODES_A_BLOCK = 10

Row = tuple[str, dict[str, Any]]


def _repair(folder: Path) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        flags = "--backend", "emulator", "--no-engine", "--jetpack", "6.2", "--cache", scratch
        record = timed_repair(folder, Path(scratch) / "out", *flags)
    return record | {"model_mb": (folder / "model.onnx").stat().st_size >> 20}


def _models() -> Iterator[Row]:
    for name, model in FOR_SEARCH_TIME.items():
        export(model)
        yield name, _repair(model.folder)


def _nodes() -> Iterator[Row]:
    """Repair synthetic residual networks whose norms overflow from the second block on."""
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
    parts = {"models": _models, "nodes": _nodes}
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
