"""Write a model's ONNX file and samples, and check the file against PyTorch."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnxruntime
import torch

from benchmarks.metrics import relative_l2
from benchmarks.models import documents, speech, text, vision
from benchmarks.models.case import Network, Sample, Split
from benchmarks.registry import Model

_LOADERS = {
    "t5-encoder": text.t5_encoder,
    "t5-decoder": text.t5_decoder,
    "causal-lm": text.causal_lm,
    "sentence-encoder": text.sentence_encoder,
    "image-encoder": vision.image_encoder,
    "resnet": vision.resnet,
    "timm": vision.timm_classifier,
    "torchvision": vision.untrained_classifier,
    "layouts": documents.layout_reader,
    "pages": documents.page_reader,
    "speech-encoder": speech.speech_encoder,
}
_TOLERANCE, _CHECKED = 1e-4, 4


def write(model: Model) -> None:
    """Fill the model's folder. `model.onnx` appears last, and only if it passed the check."""
    case = _LOADERS[model.kind](model)
    samples = {split: case.samples(split) for split in Split}
    _save(samples[Split.INPUTS], model.inputs)
    _save(samples[Split.HELD_OUT], model.held_out)
    if model.onnx.exists():
        return
    draft, network = model.onnx.with_suffix(".partial"), case.network()
    if isinstance(network, bytes):
        draft.write_bytes(network)
    else:
        _export(model, network, samples[Split.INPUTS][0], draft)
        # Samples other than the traced one expose values that tracing froze into the graph.
        _check(network, samples[Split.HELD_OUT][:_CHECKED], draft)
    draft.replace(model.onnx)


def _save(samples: list[Sample], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, sample in enumerate(samples):
        np.savez(folder / f"{index:02}.npz", **sample)


@torch.no_grad()
def _export(model: Model, network: Network, sample: Sample, path: Path) -> None:
    torch.onnx.export(
        network,
        network.arguments(sample),
        str(path),
        input_names=network.inputs,
        output_names=network.outputs,
        opset_version=model.opset,
        dynamo=model.exporter == "dynamo",
        external_data=False,
        verbose=False,
    )


@torch.no_grad()
def _check(network: Network, samples: list[Sample], path: Path) -> None:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for sample in samples:
        expected = network(*network.arguments(sample))
        actual = session.run(network.outputs, sample)
        for name, reference, result in zip(network.outputs, expected, actual, strict=True):
            error = relative_l2(reference.numpy(), result)
            if error > _TOLERANCE:
                raise ValueError(
                    f"{path}: output {name!r} differs from PyTorch by {error:.1e}; "
                    "use the versions in benchmarks/requirements.txt"
                )
