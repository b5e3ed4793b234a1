"""Find the integer and boolean outputs that hang on a near-tie.

The reference is run again with noise, well within the tolerance, on the floats that are compared
or ranked. Whatever changes then is no fault of a candidate's.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from precfix.analysis.ranges import Ranges
from precfix.graph.model import SHAPE_READERS, Model, Names, Node, Sample, make_node
from precfix.graph.rules import COMPARISONS
from precfix.graph.runtime import Session
from precfix.graph.weights import FLOAT, Array

_DECISIONS = (COMPARISONS - {"Equal"}) | {"ArgMax", "ArgMin", "TopK"}
_RUNS = 8
# Noise that changes most of an output shows exact ties, such as a mask's, not near ones.
_MOST_EXCUSED = 0.5


class TieFinder:
    def __init__(self, model: Model, ranges: Ranges, tolerance: float) -> None:
        self._outputs = [
            name for name in model.graph.outputs if model.dtype(name) and not model.is_float(name)
        ]
        deciding = {node.name for node in _deciding_nodes(model, self._outputs)}
        names = Names.beside(model)

        def with_noise(node: Node) -> Iterator[Node]:
            data = next((name for name in node.inputs if name in ranges), None)
            if node.name in deciding and data and math.isfinite(ranges[data].typical):
                size, noise = tolerance / 2 * ranges[data].typical, names.fresh("noise")
                if model.dtype(data) == FLOAT:
                    noisy = names.fresh("noisy")
                    yield make_node(
                        "RandomUniformLike", [data], noise, low=-size, high=size, seed=1.0
                    )
                    yield make_node("Add", [data, noise], noisy)
                    node = replace(
                        node, inputs=tuple(noisy if n == data else n for n in node.inputs)
                    )
            yield node

        graph = replace(model.graph.expand(with_noise), outputs=tuple(self._outputs))
        self._session = Session(replace(model, graph=graph).pruned()) if deciding else None

    @property
    def needed(self) -> bool:
        return self._session is not None

    def ties(self, sample: Sample, reference: Mapping[str, Any]) -> dict[str, Array]:
        found = {name: np.zeros(reference[name].shape, bool) for name in self._outputs}
        for _ in range(_RUNS) if self._session else ():
            assert self._session
            for name, values in self._session.run(sample).items():
                if values.shape == found[name].shape:
                    found[name] |= values != reference[name]
        return {
            name: tied
            for name, tied in found.items()
            if np.count_nonzero(tied) <= max(2, _MOST_EXCUSED * tied.size)
        }


def _deciding_nodes(model: Model, outputs: list[str]) -> Iterator[Node]:
    """The comparisons and rankings of floats from which the outputs come without further floats."""
    seen, pending = set(), list(outputs)
    while pending:
        node = model.producers.get(pending.pop())
        if node is None or node.name in seen or node.kind in SHAPE_READERS:
            continue
        seen.add(node.name)
        if node.kind in _DECISIONS and model.is_float(node.inputs[0]):
            yield node
        pending.extend(name for name in node.operands if not model.is_float(name))
