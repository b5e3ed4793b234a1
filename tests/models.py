"""Build small models from ONNX text, and measure a repaired one with none of precfix's code."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from tests.oracle import error_of, run, with_rounding


def as_stored(value):
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def parse(text, opset=17, **weights):
    """Parse ONNX text from its signature on: `(float[2] x) => (float[2] y) { y = Relu(x) }`."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> test {text}')
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(as_stored(value), name))
    return model


def matrix(*shape, gain=1.0, seed=0):
    """Return random weights that multiply the magnitude of their input by about `gain`."""
    fan_in = shape[0] if len(shape) == 2 else np.prod(shape[1:])
    return np.random.default_rng([seed, *shape]).normal(size=shape) * gain / np.sqrt(fan_in)


@dataclass(frozen=True)
class Example:
    text: str
    draw: Callable
    weights: dict = field(default_factory=dict)
    opset: int = 17

    def model(self):
        return parse(self.text, self.opset, **self.weights)

    def samples(self, count=8, seed=1):
        rng = np.random.default_rng(seed)
        return [{k: as_stored(v) for k, v in self.draw(rng).items()} for _ in range(count)]

    def save(self, folder):
        """Write model.onnx and inputs/, and return their paths."""
        (folder / "inputs").mkdir(parents=True)
        onnx.save(self.model(), folder / "model.onnx")
        for index, sample in enumerate(self.samples()):
            np.savez(folder / "inputs" / f"{index}.npz", **sample)
        return folder / "model.onnx", folder / "inputs"


def emulated_error(original, repaired, samples):
    """Return the largest relative L2 error over samples and outputs. NaN counts as infinite."""
    rounded = with_rounding(repaired)
    return max(error_of(run(original, sample), run(rounded, sample)) for sample in samples)
