"""Account for every candidate that was measured."""

from collections.abc import Iterator
from dataclasses import replace

from precfix.results import Trial
from precfix.search.contest import Contest
from precfix.search.emulations import Measured, describe
from precfix.search.problem import Problem, Proposal
from precfix.search.screen import Screen


def trials(
    problem: Problem, screen: Screen, contest: Contest | None, winner: Proposal
) -> Iterator[Trial]:
    """Every candidate that was measured, the emulated ones first."""
    plain, wide = problem.baseline(wide=False), problem.baseline(wide=True)
    names = {baseline.candidate.fingerprint: baseline.label for baseline in (wide, plain)}

    def trial(key: str, entry: Measured, backend: str, decides: bool) -> Trial:
        cost = entry.proposal.cost
        return Trial(
            label=names.get(key) or describe(entry.proposal),
            backend=backend,
            accuracy=entry.accuracy,
            fp32_nodes=len(entry.proposal.pins),
            inserted_nodes=cost.inserted,
            estimated_cost=cost.estimate / plain.cost.estimate if plain.cost.estimate else 1.0,
            chosen=decides and key == winner.candidate.fingerprint,
        )

    for key, entry in screen.history.items():
        yield trial(key, entry, "emulator", contest is None)
    for key, entry in contest.history.items() if contest else ():
        assert contest
        build = contest.builds.get(key)
        yield replace(
            trial(key, entry, "tensorrt", True),
            latency=contest.latencies.get(key),
            build_seconds=build.seconds if build else None,
            engine_bytes=build.bytes if build else None,
        )
