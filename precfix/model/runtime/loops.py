"""Turn an endless Loop into an error.

An FP16 counter stops increasing at 2048, so a converted model may loop forever.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from precfix.model.graph.model import Model, Names, Node, make_node
from precfix.model.graph.weights import Weight
from precfix.model.onnx_io.limits import MAX_TRIPS

_MARK = "precfix/trip-limit/"


def with_trip_limit(model: Model) -> Model:
    """Make every Loop fail after MAX_TRIPS iterations.

    Each body looks up `trip // MAX_TRIPS` in a table with one entry, which is then out of bounds.
    """
    if not any(node.kind == "Loop" for node in model.nodes.values()):
        return model
    names = Names.beside(model)
    limit, table = names.fresh("precfix/limit"), names.fresh("precfix/table")

    def guarded(node: Node) -> Iterator[Node]:
        if node.kind == "Loop":
            body, index = node.bodies["body"], names.fresh(f"{node.name}/index")
            check = (
                make_node("Div", [body.inputs[0], limit], index),
                make_node("Gather", [table, index], names.fresh(f"{_MARK}{node.name}")),
            )
            node = replace(node, bodies={"body": replace(body, nodes=(*check, *body.nodes))})
        yield node

    added = {limit: np.array(MAX_TRIPS, np.int64), table: np.zeros(1, np.int64)}
    weights = {**model.weights, **{name: Weight.of(value) for name, value in added.items()}}
    return replace(model, graph=model.graph.expand(guarded), weights=weights)


def trip_failure(error: BaseException) -> str | None:
    """Return a plain message if the iteration limit caused this error, and otherwise None."""
    _, found, rest = str(error).partition(_MARK)
    name = rest.partition("' Status")[0]
    return f"the Loop '{name}' exceeds the limit of {MAX_TRIPS:,} iterations" if found else None
