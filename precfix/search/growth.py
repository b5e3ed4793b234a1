"""How much larger the inputs could get before the repaired model overflows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from precfix.analysis.ranges import peak_of
from precfix.analysis.trace import Tracer
from precfix.graph.model import Node, Sample
from precfix.graph.plugins import without_plugins
from precfix.graph.runtime import RuntimeFailure
from precfix.search.problem import Proposal

MOST_DOUBLINGS = 24


def overflow_factor(proposal: Proposal, sample: Sample) -> float | None:
    """The least power of two that does it, found by running the model, since few are linear.

    Infinite if no factor that was tried overflows. None if there is no float input to enlarge.
    """
    seen, plan = proposal.planner.seen, proposal.candidate.plan
    model, tracer = seen.model, Tracer(without_plugins(seen.model))
    if not any(map(model.is_float, model.graph.inputs)):
        return None
    narrow = seen.structure.rules.keys() - plan.pinned
    watched = {name for node in narrow for name in model.nodes[node].outputs}
    watched |= {name for name in model.graph.inputs if not plan.scales and not plan.pinned}
    watched = set(filter(model.is_float, watched)) - seen.sentinels.windows.keys()

    def overflows(doublings: int) -> bool:
        found = False

        def look(node: Node | None, names: tuple[str, ...], tensors: Mapping[str, Any]) -> None:
            nonlocal found
            for name in watched.intersection(names):
                limit = math.ldexp(plan.format.largest, plan.exponents.get(name, 0))
                newly_infinite = name in seen.ranges and not seen.ranges[name].non_finite
                found |= peak_of(tensors[name]) > limit
                found |= newly_infinite and not np.isfinite(tensors[name]).all()

        larger = {
            name: np.ldexp(values.astype(np.float32), doublings) if model.is_float(name) else values
            for name, values in sample.items()
        }
        try:
            tracer.run(larger, look)
        except RuntimeFailure:
            return True
        return found

    safe, unsafe = 0, MOST_DOUBLINGS + 1
    while unsafe - safe > 1:
        middle = (safe + unsafe) // 2
        safe, unsafe = (safe, middle) if overflows(middle) else (middle, unsafe)
    return math.inf if unsafe > MOST_DOUBLINGS else 2.0**unsafe
