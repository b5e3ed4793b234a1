"""Warnings on what a result leaves unproven."""

from precfix.results import Accuracy
from precfix.search.budget import Budget
from precfix.search.judge import has_room
from precfix.search.problem import Proposal
from precfix.workflow.session import Session


def unreached(session: Session) -> list[str]:
    if not (nodes := session.seen.unreached):
        return []
    return [
        f"No sample reached {len(nodes)} of the nodes, such as '{nodes[0]}', so they have no "
        "ranges and are unverified. Add samples that take that branch."
    ]


def narrow_pass(accuracy: Accuracy, tolerance: float) -> list[str]:
    # An error beyond the tolerance passes only where another rule decides.
    if not accuracy.passed or has_room(accuracy, tolerance) or accuracy.error > tolerance:
        return []
    return [
        f"The error is {accuracy.error / tolerance:.0%} of the tolerance, so other inputs may "
        "exceed it. To leave room below your real limit, repair with a lower --tolerance."
    ]


def plan_cautions(session: Session, winner: Proposal, budget: Budget) -> list[str]:
    cautions, options = unreached(session), session.options
    if crowded := [name for name in winner.planner.crowded if name not in winner.pins]:
        cautions.append(
            f"The options rule out a headroom of {options.headroom:g} at {len(crowded)} of the "
            f"nodes, such as '{crowded[0]}'. Slightly larger inputs may overflow there."
        )
    if "constants" not in options.strategies:
        smallest, plan = session.structure.target.smallest, winner.candidate.plan
        for epsilon in session.sentinels.epsilons:
            node = session.structure.model.nodes[epsilon.use[0]]
            stored = epsilon.value / 2.0 ** plan.exponents.get(node.outputs[0], 0)
            if node.name not in plan.pinned and stored <= smallest / 2:
                cautions.append(
                    f"The epsilon of '{node.name}' rounds to zero, so an all-zero row will give "
                    "NaN. Allow the strategy `constants`."
                )
                break
    if budget.ended:
        cautions.append("The budget ended the search, so a faster or smaller plan may exist.")
    return cautions
