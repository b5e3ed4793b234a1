"""A back end that stands in for a GPU, so that the search on engines can be tested anywhere."""

import numpy as np

from precfix.backends.base import Build
from precfix.backends.emulator import Emulator
from precfix.errors import CandidateError
from precfix.results import Environment, Latency
from precfix.workflow.session import Session

FAKE_GPU = Environment(
    machine="x86_64",
    module="tensorrt",
    version="10.3.0",
    gpu_present=True,
    gpu="Stand-in",
    operators=("LayerNormalization", "RMSNormalization"),
    builds=True,
    runs=True,
)


class FakeEngines:
    """Computes as the emulator does, apart from what a test injects.

    `broken(plan)` spoils a plan's outputs, `unbuildable(plan)` fails its build, and
    `milliseconds(plan)` is its latency.
    """

    name = "tensorrt"
    parallel_builds = 1

    def __init__(self, folder, broken=None, unbuildable=None, milliseconds=None):
        self.plans = []
        self.timings = 0
        self._folder = folder
        self._broken = broken or (lambda plan: False)
        self._unbuildable = unbuildable or (lambda plan: False)
        self._milliseconds = milliseconds or (lambda plan: 1 + 0.05 * len(plan.fp32_nodes))

    def install(self, monkeypatch, environment=FAKE_GPU):
        monkeypatch.setattr(Session, "environment", environment)
        monkeypatch.setattr(Session, "tensorrt", lambda session, profile: self)
        return self

    def key(self, candidate):
        return f"fake-{candidate.fingerprint}"

    def engine_file(self, candidate):
        return self._folder / f"{self.key(candidate)}.engine"

    def built(self, candidate):
        return Build(1.0, 64) if self.engine_file(candidate).exists() else None

    def build(self, candidate):
        if not self.built(candidate):
            self.plans.append(candidate.plan)
            if self._unbuildable(candidate.plan):
                raise CandidateError("the builder crashed")
            self.engine_file(candidate).write_text(repr(candidate.plan))
        return self.built(candidate)

    def outputs(self, candidate, samples, indices):
        self.build(candidate)
        for outputs in Emulator().outputs(candidate, samples, indices):
            spoiled = self._broken(candidate.plan)
            yield {k: np.zeros_like(v) if spoiled else v for k, v in outputs.items()}

    def time(self, candidates, samples, index):
        self.timings += 1
        return [Latency(self._milliseconds(candidate.plan), 0.001) for candidate in candidates]
