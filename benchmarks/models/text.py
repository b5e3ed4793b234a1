"""Language models, fed with right-padded text of varied length."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from transformers.modeling_outputs import BaseModelOutput

from benchmarks.models.case import Case, Network, Sample, Split, pretrained
from benchmarks.models.corpus import passages
from benchmarks.registry import Model

_TOKENS = ("input_ids", "attention_mask")
_ENCODER_LENGTH = 64


def t5_encoder(model: Model) -> Case:
    encoder = pretrained(transformers.T5EncoderModel, model.source)
    return Case(
        lambda: Network(encoder, _TOKENS, ["last_hidden_state"]),
        lambda split: _batches(model, split, [model.shape] * split.size(model)),
    )


def causal_lm(model: Model) -> Case:
    decoder = pretrained(transformers.AutoModelForCausalLM, model.source)
    return Case(
        lambda: Network(decoder, _TOKENS, ["logits"], use_cache=False),
        lambda split: _batches(model, split, [model.shape] * split.size(model)),
    )


def t5_decoder(model: Model) -> Case:
    """One step with no cache, from the encoder's states and the model's own answer so far."""
    t5 = pretrained(transformers.T5ForConditionalGeneration, model.source)
    batch, length = model.shape

    @torch.no_grad()
    def step(prompt: Sample) -> Sample:
        tensors = {name: torch.from_numpy(array) for name, array in prompt.items()}
        answer = t5.generate(**tensors, min_length=length, max_length=length, do_sample=False)
        return {
            "input_ids": answer.numpy(),
            "encoder_hidden_states": t5.encoder(**tensors).last_hidden_state.numpy(),
            "encoder_attention_mask": prompt["attention_mask"],
        }

    def samples(split: Split) -> list[Sample]:
        prompts = _batches(model, split, [(batch, _ENCODER_LENGTH)] * split.size(model))
        return [step(prompt) for prompt in prompts]

    inputs = ["input_ids", "encoder_hidden_states", "encoder_attention_mask"]
    return Case(lambda: Network(_DecoderStep(t5), inputs, ["logits"]), samples)


def sentence_encoder(model: Model) -> Case:
    """Samples for a published BERT with dynamic axes; the first has the largest shape."""

    def samples(split: Split) -> list[Sample]:
        batch, length = model.shape
        shapes = [(batch, length), (1, length // 8)] if split is Split.INPUTS else []
        generator = split.generator()
        while len(shapes) < split.size(model):
            shapes.append(tuple(generator.integers((1, length // 8), (batch, length)).tolist()))
        return [
            {**tokens, "token_type_ids": np.zeros_like(tokens["input_ids"])}
            for tokens in _batches(model, split, shapes)
        ]

    return Case(Path(hf_hub_download(model.source, "onnx/model.onnx")).read_bytes, samples)


class _DecoderStep(torch.nn.Module):
    def __init__(self, t5: torch.nn.Module) -> None:
        super().__init__()
        self.t5 = t5

    def forward(
        self,
        input_ids: torch.Tensor,
        encoder_hidden_states: torch.Tensor,
        encoder_attention_mask: torch.Tensor,
    ) -> Any:
        return self.t5(
            decoder_input_ids=input_ids,
            encoder_outputs=BaseModelOutput(last_hidden_state=encoder_hidden_states),
            attention_mask=encoder_attention_mask,
            use_cache=False,
        )


def _batches(model: Model, split: Split, shapes: Sequence[tuple[int, ...]]) -> list[Sample]:
    """Return one batch a shape. Text fills between a quarter and all of each row."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.source, padding_side="right")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    texts = passages(split)
    generator = split.generator()
    batches = []
    for batch, length in shapes:
        rows = [
            tokenizer(next(texts), truncation=True, max_length=int(used))
            for used in generator.integers(length // 4, length, size=batch, endpoint=True)
        ]
        padded = tokenizer.pad(rows, padding="max_length", max_length=length)
        batches.append({name: np.array(padded[name], dtype=np.int64) for name in _TOKENS})
    return batches
