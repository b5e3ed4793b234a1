"""How much of each edge model stays on Orin's DLA: python -m benchmarks.dla [NAME...]

The placement is predicted, on the CPU. With --host, each plan is then built for that machine's GPU
and checked on the held-out inputs. A step that has a result is not repeated.
"""

import argparse
import json
from typing import Any

import yaml

import precfix
from benchmarks.export import export
from benchmarks.measure import accuracy_record
from benchmarks.registry import DLA_RESULTS, FOR_DLA, Model, select

Record = dict[str, Any]


def _predicted(model: Model) -> Record:
    given = {"target": "dla", "jetpack": "5.1", "dla": "orin", "check": model.check}
    plan, new = model.folder / "dla/plan.yaml", model.held_out
    result = precfix.repair(model.onnx, model.inputs, output=plan.parent, **given)
    given |= {"strategies": "scale,constants,round", "output": model.folder / "unrewritten"}
    unrewritten = precfix.repair(model.onnx, model.inputs, **given)
    checked = precfix.apply(model.onnx, plan, new, output=model.folder / "emulated").verification
    uses = {"precfix": result.dla, "unrewritten": unrewritten.dla}
    return {
        **{key: {"share": use.share, "segments": use.loadables} for key, use in uses.items()},
        "as_given": {"share": result.dla.share_before, "segments": result.dla.loadables_before},
        "verdict": result.verification.verdict,
        "fp32_nodes": len(result.plan.fp32_nodes),
        "emulated": accuracy_record(checked.accuracy),
    }


def _on_gpu(model: Model, host: str, python: str) -> Record:
    plan = yaml.safe_load((model.folder / "dla/plan.yaml").read_text())
    plan |= {"target": "fp16", "max_dla_segments": None}
    (path := model.folder / "dla/gpu.yaml").write_text(yaml.safe_dump(plan))
    given = {"host": host, "host_python": python, "output": model.folder / "gpu"}
    result = precfix.apply(model.onnx, path, model.held_out, **given)
    machine = {"gpu": result.environment.gpu, "release": result.environment.release}
    return accuracy_record(result.verification.accuracy) | machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(FOR_DLA)}")
    parser.add_argument("--host")
    parser.add_argument("--host-python", default="python3")
    given = parser.parse_args()
    DLA_RESULTS.mkdir(exist_ok=True)
    for model in select(parser, given.names, FOR_DLA):
        export(model)
        path = DLA_RESULTS / f"{model.name}.json"
        record = json.loads(path.read_text()) if path.exists() else _predicted(model)
        if given.host and "on_gpu" not in record:
            record["on_gpu"] = _on_gpu(model, given.host, given.host_python)
        path.write_text(json.dumps(record, indent=1) + "\n")
        print(model.name, record, flush=True)


if __name__ == "__main__":
    main()
