"""A check that ends early, and one that goes on from there."""

from types import SimpleNamespace

import numpy as np
import pytest

from precfix.backends.comparator import Comparator
from precfix.checks.comparison import Comparison, Criteria, Expected
from precfix.storage.cache import Cache


def judge_of(errors, folder, margin=1.0):
    """A judge, and the list of the samples that it has run."""
    ran = []

    def outputs(candidate, samples, indices):
        for index in indices:
            ran.append(index)
            yield {"y": np.full((256, 2), 1 + errors[index])}

    labels = [str(index) for index in range(len(errors))]
    reference = SimpleNamespace(
        samples=SimpleNamespace(labels=labels, digests=labels, whole=list, state={}),
        margin=margin,
        units={label: index for index, label in enumerate(labels)},
        checks=SimpleNamespace(key="", tolerance=0.01),
        comparison=lambda: Comparison(Criteria(tolerance=0.01)),
        expected=lambda index: Expected({"y": np.ones((256, 2))}, {}),
    )
    backend = SimpleNamespace(key=str, outputs=outputs)
    return Comparator(backend, reference, Cache(folder), "model"), ran


@pytest.mark.parametrize("margin", [1.0, 10.0])
@pytest.mark.parametrize("seed", range(30))
def test_ending_early_never_changes_the_outcome(seed, margin, tmp_path):
    rng = np.random.default_rng(seed)
    errors = 0.004 * np.exp(rng.normal(0, 0.3, 8) + rng.normal(0, 0.5))
    judges = (judge_of(errors, tmp_path, margin)[0] for _ in range(2))
    early, whole = (
        j.check("it", range(8), u) for j, u in zip(judges, ("rejected", "end"), strict=True)
    )
    assert early.holds == whole.holds and whole.samples == 8


def test_a_check_ends_once_its_candidate_cannot_be_accepted(tmp_path):
    judge, ran = judge_of([0.001, 0.009, 0.001, 0.009, 0.002, 0.002, 0.002], tmp_path)
    found = judge.check("it", range(7), "rejected")
    assert found.passed and not found.holds and len(ran) < 7


def test_a_later_check_runs_only_the_samples_that_it_left_out(tmp_path):
    judge, ran = judge_of([0.001, 0.001, 0.001, 0.008], tmp_path)
    assert judge.check("it", range(3), "rejected").holds
    found = judge.check("it", range(4))
    assert (ran, found.samples, found.error) == ([0, 1, 2, 3], 4, pytest.approx(0.008))
