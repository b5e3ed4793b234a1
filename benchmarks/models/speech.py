"""Whisper's encoder, fed with speech that espeak-ng synthesizes."""

from __future__ import annotations

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import scipy.io.wavfile
import scipy.signal
import transformers

from benchmarks.models.case import Case, Network, Sample, Split, pretrained
from benchmarks.models.corpus import passages
from benchmarks.registry import Model

_VOICES = ("en-us", "en-gb+f3", "en-us+f2", "en-gb-scotland", "en-us+m3", "en-gb+m5")


def speech_encoder(model: Model) -> Case:
    if shutil.which("espeak-ng") is None:
        raise FileNotFoundError("espeak-ng makes the speech samples: apt-get install espeak-ng")
    encoder = pretrained(transformers.WhisperModel, model.source).encoder
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(model.source)
    rate = extractor.sampling_rate

    def samples(split: Split) -> list[Sample]:
        texts, voices, generator = passages(split), split.share(_VOICES), split.generator()
        clips = []
        for index in range(split.size(model)):
            words = next(texts).split()[: generator.integers(10, 80)]
            clips.append(_speak(" ".join(words), voices[index % len(voices)], rate))
        features = extractor(clips, sampling_rate=rate, return_tensors="np").input_features
        return [{"input_features": spectrogram[np.newaxis]} for spectrogram in features]

    return Case(lambda: Network(encoder, ["input_features"], ["last_hidden_state"]), samples)


def _speak(text: str, voice: str, rate: int) -> np.ndarray:
    """Return the text as a waveform in -1..1, at `rate` samples a second."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "speech.wav"
        subprocess.run(["espeak-ng", "-v", voice, "-w", path], input=text.encode(), check=True)
        native_rate, waveform = scipy.io.wavfile.read(path)
    return scipy.signal.resample_poly(waveform / 32768, rate, native_rate).astype(np.float32)
