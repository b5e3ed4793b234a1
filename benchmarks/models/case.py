"""What a loader hands to the exporter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, TypeVar

import numpy as np
import torch

from benchmarks.registry import Model

Sample = dict[str, np.ndarray]
T = TypeVar("T")


class Split(Enum):
    """A set of samples. No text, photograph or speech occurs in both."""

    INPUTS = "inputs"
    HELD_OUT = "held_out"

    def size(self, model: Model) -> int:
        """The number of samples."""
        return 8 if self is Split.INPUTS else model.new_inputs

    def share(self, items: Sequence[T]) -> list[T]:
        """Return this split's part of the items: every third one is held out."""
        held_out = self is Split.HELD_OUT
        return [item for index, item in enumerate(items) if (index % 3 == 2) == held_out]

    def generator(self) -> np.random.Generator:
        """Return a freshly seeded generator, so that every export makes the same samples."""
        return np.random.default_rng(list(Split).index(self))


class Network(torch.nn.Module):
    """A Transformers model with the positional inputs and tuple output that exporters need."""

    def __init__(
        self,
        model: torch.nn.Module,
        inputs: Sequence[str],
        outputs: Sequence[str],
        **options: Any,
    ) -> None:
        super().__init__()
        self.model = model
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.options = options
        self.eval()

    def arguments(self, sample: Sample) -> tuple[torch.Tensor, ...]:
        """Return the sample's arrays in the order that `forward` takes them."""
        return tuple(torch.from_numpy(sample[name]) for name in self.inputs)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        result = self.model(**dict(zip(self.inputs, tensors, strict=True)), **self.options)
        return tuple(result[name] for name in self.outputs)


@dataclass(frozen=True)
class Case:
    """A network and the source of its samples.

    Attributes:
        network: Loads what is to be exported, or the ONNX file where one is published.
        samples: Makes the samples of a split.
    """

    network: Callable[[], Network | bytes]
    samples: Callable[[Split], list[Sample]]


def pretrained(model_class: Any, source: str) -> Any:
    """Load a model in FP32, with attention spelled out as MatMul and Softmax."""
    return model_class.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
