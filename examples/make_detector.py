"""Write a small detector in the form of an Ultralytics export, with images and labels for it.

It finds red, green and blue squares. `retrained.onnx` is the same graph with other weights.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import Image

SIDE, STRIDE, CHANNELS, PICTURES = 64, 8, 32, 160
CELLS = SIDE // STRIDE
NAMES = {0: "red", 1: "green", 2: "blue"}


def detector(seed: int = 0) -> onnx.ModelProto:
    """Build the model. It spreads each cell's mean colour over many channels, then scores it."""
    rng = np.random.default_rng(seed)
    spread = rng.uniform(0, 1, (CHANNELS, 3)) ** 3
    mixing = np.eye(CHANNELS) + rng.uniform(0, 0.05, (CHANNELS, CHANNELS))
    colours = np.linalg.pinv(mixing @ spread)
    head = np.vstack(
        [0.02 * colours.sum(axis=0) * np.ones((4, 1)), 12 * (2 * colours - colours.sum(axis=0))]
    )
    rows, columns = (np.indices((CELLS, CELLS)).reshape(2, -1) + 0.5) * STRIDE
    sizes = np.full(CELLS**2, STRIDE)
    weights = {
        "stem.weight": np.tile(spread[..., None, None] / STRIDE**2, (1, 1, STRIDE, STRIDE)),
        "body.weight": mixing[..., None, None],
        "head.weight": head[..., None, None],
        "head.bias": np.array([0, 0, 0, 0, -5, -5, -5]),
        "anchors": np.stack([columns, rows, sizes, sizes])[None],
    }
    constants = [numpy_helper.from_array(v.astype(np.float32), k) for k, v in weights.items()]
    constants.append(numpy_helper.from_array(np.array([1, 7, -1]), "rows"))
    constants.append(numpy_helper.from_array(np.array([4, 3]), "parts"))
    steps = [
        ("Conv", "images stem.weight", "stem", {"strides": [STRIDE] * 2}),
        ("Relu", "stem", "stem_relu", {}),
        ("Conv", "stem_relu body.weight", "body", {}),
        ("Relu", "body", "body_relu", {}),
        ("Conv", "body_relu head.weight head.bias", "head", {}),
        ("Reshape", "head rows", "table", {}),
        ("Split", "table parts", "shifts logits", {"axis": 1}),
        ("Add", "shifts anchors", "boxes", {}),
        ("Sigmoid", "logits", "scores", {}),
        ("Concat", "boxes scores", "output0", {"axis": 1}),
    ]
    nodes = [
        helper.make_node(op, inputs.split(), outputs.split(), outputs.split()[0], **attributes)
        for op, inputs, outputs, attributes in steps
    ]
    picture = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, [1, 3, SIDE, SIDE])
    table = helper.make_tensor_value_info("output0", onnx.TensorProto.FLOAT, [1, 7, CELLS**2])
    graph = helper.make_graph(nodes, "squares", [picture], [table], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"task": "detect", "imgsz": str([SIDE] * 2), "names": str(NAMES)})
    return model


def write_pictures(folder: Path, count: int = PICTURES) -> None:
    """Write `images` at twice the model's size, and `labels` in YOLO's format."""
    rng, cell = np.random.default_rng(0), 2 * STRIDE
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        pixels, lines = rng.integers(0, 60, (2 * SIDE, 2 * SIDE, 3)), []
        for place in rng.choice(CELLS**2, 5, replace=False):
            (row, column), label = divmod(place, CELLS), rng.integers(len(NAMES))
            square = pixels[row * cell :, column * cell :][:cell, :cell]
            square[..., label] += rng.integers(150, 195)
            x, y = (column + 0.5) / CELLS, (row + 0.5) / CELLS
            lines.append(f"{label} {x} {y} {1 / CELLS} {1 / CELLS}\n")
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"images/{number:03}.png")
        (folder / f"labels/{number:03}.txt").write_text("".join(lines))


if __name__ == "__main__":
    write_pictures(target := Path(__file__).parent / "detector")
    onnx.save(detector(), target / "yolo.onnx")
    onnx.save(detector(seed=1), target / "retrained.onnx")
