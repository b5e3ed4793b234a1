"""Export the benchmark's models with their samples: python -m benchmarks.export [NAME...]"""

from __future__ import annotations

import argparse

from benchmarks.registry import EDGE, FOR_DLA, FOR_TRANSFER, MODELS, Model, select


def export(model: Model) -> None:
    """Write the model's ONNX file and samples, unless they exist."""
    if not (model.onnx.exists() and model.held_out.exists()):
        # Imported here so that a machine that already has the files needs no PyTorch.
        from benchmarks.models.writer import write

        write(model)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: every model")
    known = MODELS | EDGE | FOR_DLA | FOR_TRANSFER
    for model in select(parser, parser.parse_args().names, known):
        export(model)
        print(f"{model.name}: {model.onnx} ({model.onnx.stat().st_size / 1e6:.0f} MB)", flush=True)


if __name__ == "__main__":
    main()
