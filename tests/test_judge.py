"""A check that ends early, and one that goes on from there."""

from types import SimpleNamespace

import numpy as np
import pytest

from precfix.analysis.metrics import Comparison, Criteria, Expected
from precfix.cache import Cache
from precfix.search.judge import Judge

ERRORS = [0.001, 0.006, 0.002, 0.008]


@pytest.fixture
def judged(tmp_path):
    """A function that checks all samples, and the list of those that have been run."""
    ran = []

    def outputs(candidate, samples, indices):
        for index in indices:
            ran.append(index)
            yield {"y": np.full(8, 1 + ERRORS[index])}

    reference = SimpleNamespace(
        samples=SimpleNamespace(labels="abcd", digests="abcd"),
        checks=SimpleNamespace(
            key="", tolerance=0.01, comparison=lambda: Comparison(Criteria(tolerance=0.01))
        ),
        expected=lambda index: Expected({"y": np.ones(8)}, {}),
    )
    backend = SimpleNamespace(key=str, outputs=outputs)
    judge = Judge(backend, reference, Cache(tmp_path), "model")
    return lambda **how: judge.check("candidate", range(4), **how), ran


def test_a_check_ends_at_the_first_error_beyond_its_limit(judged):
    check, ran = judged
    found = check(thorough=False, limit=0.005)
    assert (ran, found.samples, found.error) == ([0, 1], 2, pytest.approx(0.006))


@pytest.mark.parametrize("thorough", [False, True])
def test_a_later_check_runs_the_samples_that_it_left_out(judged, thorough):
    check, ran = judged
    check(thorough=False, limit=0.005)
    found = check(thorough=thorough)
    assert (ran, found.samples, found.error) == ([0, 1, 2, 3], 4, pytest.approx(0.008))
