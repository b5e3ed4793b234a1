"""Write a small CNN that is correct in FP32 and overflows in FP16, with eight sample images."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser

GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
overflow (float[1,3,32,32] image) => (float[1,10] logits) {
    [stem]   a = Conv<pads=[1,1,1,1]>(image, stem_w)
    [relu1]  b = Relu(a)
    [block1] c = Conv<pads=[1,1,1,1], strides=[2,2]>(b, block1_w)
    [relu2]  d = Relu(c)
    [block2] e = Conv<pads=[1,1,1,1]>(d, block2_w)
    [skip]   f = Add(d, e)
    [relu3]  g = Relu(f)
    [pool]   h = GlobalAveragePool(g)
    [flat]   i = Flatten(h)
    [head]   logits = MatMul(i, head_w)
}
"""
# Each weight's shape, and the approximate gain of its layer.
WEIGHTS = {
    "stem_w": ((16, 3, 3, 3), 3.0),
    "block1_w": ((32, 16, 3, 3), 6.0),
    "block2_w": ((32, 32, 3, 3), 50.0),
    "head_w": ((32, 10), 1e-4),
}


def main() -> None:
    folder, rng = Path(__file__).parent / "overflow", np.random.default_rng(0)
    (folder / "inputs").mkdir(parents=True, exist_ok=True)
    model = onnx.parser.parse_model(GRAPH)
    for name, (shape, gain) in WEIGHTS.items():
        values = rng.normal(size=shape) * gain / np.sqrt(np.prod(shape[1:]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    onnx.save(model, folder / "model.onnx")
    for index in range(8):
        image = rng.integers(0, 256, (1, 3, 32, 32)).astype(np.float32)
        np.savez_compressed(folder / "inputs" / f"{index}.npz", image=image)


if __name__ == "__main__":
    main()
