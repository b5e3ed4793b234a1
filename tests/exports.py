"""The example's detector, which has the metadata of an Ultralytics export."""

import runpy
from pathlib import Path

from onnx import helper

_EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "make_detector.py"))
write_pictures = _EXAMPLE["write_pictures"]
EMULATED = {"backend": "emulator", "no_engine": True}


def export(seed=0, **changed):
    model = _EXAMPLE["detector"](seed)
    given = {entry.key: entry.value for entry in model.metadata_props}
    helper.set_model_props(model, given | {key: str(value) for key, value in changed.items()})
    return model
