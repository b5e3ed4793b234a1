"""One conversion, as the child process that `benchmarks.peers` starts."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

import onnx

from benchmarks.converters.catalog import PEERS
from benchmarks.registry import MODELS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("output", type=Path)
    parser.add_argument("--per-node", action="store_true", help="AutoCast's low-memory mode")
    arguments = parser.parse_args()
    model, peer = MODELS[arguments.model], PEERS[arguments.peer]
    if arguments.per_node:
        peer = dataclasses.replace(peer, per_node=True)
    onnx.save(peer.convert(model.onnx, model.inputs), arguments.output, format="protobuf")


if __name__ == "__main__":
    main()
