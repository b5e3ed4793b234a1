"""Image models, fed with crops of scikit-image's photographs or of ImageNet's."""

from __future__ import annotations

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data
import timm
import torch
import torchvision
import transformers
from PIL import Image

from benchmarks.models.case import Case, Network, Sample, Split, pretrained
from benchmarks.registry import PICTURES, Model

_PHOTOGRAPHS = (
    "astronaut.png",
    "coffee.png",
    "chelsea.png",
    "rocket.jpg",
    "camera.png",
    "motorcycle_left.png",
    "hubble_deep_field.jpg",
    "ihc.png",
    "coins.png",
    "clock_motion.png",
    "brick.png",
    "retina.jpg",
    "grass.png",
    "page.png",
    "gravel.png",
)
# All these networks were trained with ImageNet's channel statistics.
_MEAN = np.array([0.485, 0.456, 0.406], dtype=np.float32)
_DEVIATION = np.array([0.229, 0.224, 0.225], dtype=np.float32)


def image_encoder(model: Model) -> Case:
    encoder = pretrained(transformers.AutoModel, model.source)
    return _case(model, encoder, ["last_hidden_state"])


def resnet(model: Model) -> Case:
    classifier = pretrained(transformers.ResNetForImageClassification, model.source)
    if model.altered:
        _amplify(classifier, model.gain)
    return _case(model, classifier, ["logits"])


def timm_classifier(model: Model) -> Case:
    def network() -> Network:
        classifier = timm.create_model(f"hf_hub:{model.source}", pretrained=True)
        return Network(_Logits(classifier), ["pixel_values"], ["logits"])

    return Case(network, partial(_batches, model))


def untrained_classifier(model: Model) -> Case:
    """Seeded random weights. The batch norms' statistics, and a class each, come from 64 crops.

    A random last layer would leave all classes nearly tied, unlike any trained one.
    """

    @torch.no_grad()
    def network() -> Network:
        torch.manual_seed(0)
        classifier = torchvision.models.get_model(model.source)
        for layer in classifier.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        pictures = _batches(replace(model, shape=(8, *model.shape[1:])), Split.INPUTS)
        classifier.fc = torch.nn.Identity()
        features = classifier(
            torch.from_numpy(np.concatenate([p["pixel_values"] for p in pictures]))
        )
        classifier.fc = torch.nn.Linear(*reversed(features.shape))
        classifier.fc.weight.copy_(torch.nn.functional.normalize(features - features.mean(0)))
        classifier.fc.bias.copy_(-classifier.fc.weight @ features.mean(0))
        return Network(_Logits(classifier), ["pixel_values"], ["logits"])

    return Case(network, partial(_batches, model))


class _Logits(torch.nn.Module):
    def __init__(self, classifier: torch.nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.classifier(pixel_values)}


@torch.no_grad()
def _amplify(classifier: torch.nn.Module, gain: float) -> None:
    """Make every inner activation `gain` times larger, and leave the logits as they are.

    Convolutions without bias, ReLU, pooling and sums all commute with a positive factor. So the
    first convolution brings it in, each batch norm passes it on, and the last layer takes it out.
    """
    layers = list(classifier.modules())
    next(layer for layer in layers if isinstance(layer, torch.nn.Conv2d)).weight.mul_(gain)
    for layer in layers:
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean.mul_(gain)
            layer.bias.mul_(gain)
        elif isinstance(layer, torch.nn.Linear):
            layer.weight.div_(gain)


def _case(model: Model, network: torch.nn.Module, outputs: list[str]) -> Case:
    return Case(lambda: Network(network, ["pixel_values"], outputs), partial(_batches, model))


def _batches(model: Model, split: Split) -> list[Sample]:
    batch, _, height, width = model.shape
    folder = Path(skimage.data.__file__).parent
    paths, generator = [folder / name for name in split.share(_PHOTOGRAPHS)], split.generator()
    if model.imagenet:
        paths = list(generator.permutation(split.share(sorted(PICTURES.glob("*.JPEG")))))
        if not paths:
            raise FileNotFoundError(f"Clone EliSchwartz/imagenet-sample-images to {PICTURES}")
    photographs = itertools.cycle(Image.open(path).convert("RGB") for path in paths)
    crops = (_crop(photograph, height, width, generator) for photograph in photographs)
    return [
        {"pixel_values": np.stack([next(crops) for _ in range(batch)])}
        for _ in range(split.size(model))
    ]


def _crop(
    photograph: Image.Image, height: int, width: int, generator: np.random.Generator
) -> np.ndarray:
    """Return a random large part of the photograph, normalized, with channels first."""
    zoom = generator.uniform(0.6, 1.0) * min(photograph.height / height, photograph.width / width)
    left = generator.uniform(0, photograph.width - zoom * width)
    top = generator.uniform(0, photograph.height - zoom * height)
    box = (left, top, left + zoom * width, top + zoom * height)
    pixels = np.asarray(photograph.resize((width, height), box=box), dtype=np.float32) / 255
    return np.ascontiguousarray(((pixels - _MEAN) / _DEVIATION).transpose(2, 0, 1))
