"""Convert the exported models with the peers: python -m benchmarks.peers [NAME...]

A conversion that has a record is not repeated. Delete its JSON file to run it again.
"""

from __future__ import annotations

import argparse

from benchmarks.converters.catalog import PEERS
from benchmarks.converters.conversion import convert
from benchmarks.process import Limits
from benchmarks.registry import select


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model")
    parser.add_argument("--peer", action="append", choices=PEERS, help="default: every peer")
    parser.add_argument("--time-limit", type=float, default=300, metavar="SECONDS")
    parser.add_argument("--memory-limit", type=float, default=12_000, metavar="MB")
    arguments = parser.parse_args()
    models = select(parser, arguments.names)
    if missing := [model.name for model in models if not model.onnx.exists()]:
        parser.error(f"export first: python -m benchmarks.export {' '.join(missing)}")

    limits = Limits(arguments.time_limit, arguments.memory_limit)
    for peer in arguments.peer or PEERS:
        for model in models:
            record = convert(model, peer, limits)
            remark = f"same as {record['same_as']}" if "same_as" in record else ""
            print(
                f"{model.name:16} {peer:15} {record['status']:8} {record['seconds']:6.1f} s",
                f"{record['peak_memory_mb']:6} MB",
                *filter(None, [remark, record["detail"]]),
                flush=True,
            )


if __name__ == "__main__":
    main()
