"""Checks that stop early, and later checks that continue from there."""

from types import SimpleNamespace

import numpy as np
import pytest

from precfix.backends.comparator import Comparator
from precfix.checks.comparison import Comparison, Criteria, Expected
from precfix.storage.cache import Cache


class Samples(list):
    whole, state = list, {}
    labels = digests = property(list)


def comparator_for(errors, folder):
    """Return a comparator, and the list of the samples that it has run."""
    ran = []

    def outputs(candidate, samples, indices):
        for index in indices:
            ran.append(index)
            yield {"y": np.full((256, 2), 1 + errors[index])}

    labels = [str(index) for index in range(len(errors))]
    reference = SimpleNamespace(
        samples=Samples(labels),
        split=SimpleNamespace(counted={index: index for index in range(len(labels))}),
        checks=SimpleNamespace(key="", tolerance=0.01),
        comparison=lambda: Comparison(Criteria(tolerance=0.01)),
        expected=lambda index: Expected({"y": np.ones((256, 2))}, {}),
    )
    backend = SimpleNamespace(key=str, outputs=outputs)
    return Comparator(backend, reference, Cache(folder), "model"), ran


@pytest.mark.parametrize("seed", range(30))
def test_ending_early_never_changes_the_outcome(seed, tmp_path):
    rng = np.random.default_rng(seed)
    errors = 0.004 * np.exp(rng.normal(0, 0.3, 16) + rng.normal(0, 0.5))
    early, whole = (
        comparator_for(errors, tmp_path)[0].check("it", to_the_end=end) for end in (False, True)
    )
    assert early.holds == whole.holds and whole.samples == 16


def test_a_check_ends_once_its_candidate_is_broken_and_can_be_finished_later(tmp_path):
    comparator, ran = comparator_for([0.001, 0.5, 0.001, 0.002], tmp_path)
    assert comparator.check("it", to_the_end=False).broken and ran == [0, 1]
    assert comparator.check("it").samples == 4 and ran == [0, 1, 2, 3]


def test_a_later_check_runs_only_the_samples_that_it_left_out(tmp_path):
    comparator, ran = comparator_for([0.001, 0.001, 0.001, 0.008], tmp_path)
    assert comparator.check("it", range(3)).holds
    found = comparator.check("it")
    assert (ran, found.samples, found.error) == ([0, 1, 2, 3], 4, pytest.approx(0.008))
