"""Real text that needs no download: everyday sentences and Python's language reference."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.models.case import Split

_PROSE = re.compile(r"[A-Z][\w ,;:()'\"-]{40,300}\.")


def everyday_sentences(split: Split) -> list[str]:
    """Return the split's share of the model-written prompts, news and messages."""
    text = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8")
    return split.share(text.splitlines())


def reference_sentences(split: Split) -> list[str]:
    """Return the split's share of the prose in Python's `help()` topics, in reading order."""
    sentences = (
        sentence
        for _, topic in sorted(topics.items())
        for paragraph in topic.split("\n\n")
        for sentence in re.split(r"(?<=\.) (?=[A-Z])", " ".join(paragraph.split()))
    )
    # Topics quote each other, and a repeated sentence could land in both splits.
    return split.share(list(dict.fromkeys(filter(_PROSE.fullmatch, sentences))))


def passages(split: Split) -> Iterator[str]:
    """Yield passages of a dozen sentences; every other one opens with everyday text.

    Once each sentence has begun a passage, the sentences are shuffled, so none comes twice.
    """
    everyday = itertools.cycle(everyday_sentences(split))
    reference = reference_sentences(split)
    generator = split.generator()
    while True:
        for index, start in enumerate(generator.permutation(len(reference) - 12)):
            sentences = reference[start : start + 12]
            if index % 2 == 0:
                sentences[0] = next(everyday)
            yield " ".join(sentences)
        generator.shuffle(reference)
