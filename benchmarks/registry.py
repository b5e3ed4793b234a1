"""The benchmark's models and where their files lie. Importing this needs no PyTorch."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

WORK = Path(__file__).resolve().parent / "work"


@dataclass(frozen=True)
class Model:
    """One model of the benchmark.

    Attributes:
        name: The name on command lines, and of the model's folder.
        label: The name in tables and plots.
        hub_id: The Hugging Face repository that holds the weights.
        kind: Selects the function that loads the network and makes its samples.
        exporter: The PyTorch exporter, or "published" for an ONNX file taken as it is.
        opset: The ONNX opset of the file.
        norm: The form that normalization layers have in the file.
        shape: The shape of the main input; the upper bounds where its axes are dynamic.
        gain: The factor by which inner activations are made larger than published.
    """

    name: str
    label: str
    hub_id: str
    kind: str
    exporter: Literal["torchscript", "dynamo", "published"]
    opset: int
    norm: Literal["decomposed", "fused", "folded"]
    shape: tuple[int, ...]
    gain: float = 1.0

    @property
    def altered(self) -> bool:
        """Whether the weights differ from the published ones."""
        return self.gain != 1.0

    @property
    def folder(self) -> Path:
        return WORK / self.name

    @property
    def onnx(self) -> Path:
        return self.folder / "model.onnx"

    @property
    def inputs(self) -> Path:
        """The samples that every converter may see."""
        return self.folder / "inputs"

    @property
    def held_out(self) -> Path:
        """The samples that only the final comparison sees."""
        return self.folder / "held_out"

    @property
    def peers(self) -> Path:
        return self.folder / "peers"


_MODELS = (
    Model(
        name="t5-small-1x32",
        label="flan-t5-small encoder, 1 x 32",
        hub_id="google/flan-t5-small",
        kind="t5-encoder",
        exporter="torchscript",
        opset=17,
        norm="decomposed",
        shape=(1, 32),
    ),
    Model(
        name="t5-small-16x128",
        label="flan-t5-small encoder, 16 x 128",
        hub_id="google/flan-t5-small",
        kind="t5-encoder",
        exporter="torchscript",
        opset=17,
        norm="decomposed",
        shape=(16, 128),
    ),
    Model(
        name="t5-base",
        label="flan-t5-base encoder",
        hub_id="google/flan-t5-base",
        kind="t5-encoder",
        exporter="torchscript",
        opset=17,
        norm="decomposed",
        shape=(1, 128),
    ),
    Model(
        name="t5-decoder",
        label="flan-t5-small decoder step",
        hub_id="google/flan-t5-small",
        kind="t5-decoder",
        exporter="dynamo",
        opset=18,
        norm="decomposed",
        shape=(1, 8),
    ),
    Model(
        name="smollm2",
        label="SmolLM2-135M",
        hub_id="HuggingFaceTB/SmolLM2-135M",
        kind="causal-lm",
        exporter="dynamo",
        opset=18,
        norm="decomposed",
        shape=(1, 64),
    ),
    Model(
        name="distilgpt2",
        label="distilgpt2",
        hub_id="distilbert/distilgpt2",
        kind="causal-lm",
        exporter="torchscript",
        opset=14,
        norm="decomposed",
        shape=(1, 64),
    ),
    Model(
        name="minilm",
        label="all-MiniLM-L6-v2, as published",
        hub_id="Xenova/all-MiniLM-L6-v2",
        kind="sentence-encoder",
        exporter="published",
        opset=11,
        norm="decomposed",
        shape=(8, 128),
    ),
    Model(
        name="dinov2",
        label="dinov2-small",
        hub_id="facebook/dinov2-small",
        kind="image-encoder",
        exporter="dynamo",
        opset=20,
        norm="fused",
        shape=(1, 3, 224, 224),
    ),
    Model(
        name="whisper",
        label="whisper-tiny encoder",
        hub_id="openai/whisper-tiny",
        kind="speech-encoder",
        exporter="torchscript",
        opset=17,
        norm="fused",
        shape=(1, 80, 3000),
    ),
    Model(
        name="detr",
        label="detr-resnet-50",
        hub_id="facebook/detr-resnet-50",
        kind="detector",
        exporter="dynamo",
        opset=18,
        norm="fused",
        shape=(1, 3, 480, 640),
    ),
    Model(
        name="resnet50",
        label="ResNet-50",
        hub_id="microsoft/resnet-50",
        kind="resnet",
        exporter="torchscript",
        opset=17,
        norm="folded",
        shape=(8, 3, 224, 224),
    ),
    Model(
        name="resnet50-x1500",
        label="ResNet-50, activations x 1500 (altered)",
        hub_id="microsoft/resnet-50",
        kind="resnet",
        exporter="torchscript",
        opset=17,
        norm="folded",
        shape=(8, 3, 224, 224),
        gain=1500.0,
    ),
)
MODELS = {model.name: model for model in _MODELS}


def select(parser: argparse.ArgumentParser, names: Sequence[str]) -> list[Model]:
    """Return the models named on a command line, or all of them if it names none."""
    for name in names:
        if name not in MODELS:
            parser.error(f"unknown model {name!r}; choose from {', '.join(MODELS)}")
    return [MODELS[name] for name in names or MODELS]
