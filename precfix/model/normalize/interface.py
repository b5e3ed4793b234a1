"""Compare the outputs that a file declares with those that its graph computes, and correct them."""

from collections.abc import Iterator
from dataclasses import replace

from precfix.model.graph.model import Dimension, Model, Shape, Value
from precfix.model.graph.weights import FLOATS, type_name


def declared(model: Model, name: str) -> Value:
    """Return an input or output as declared, except for shapes that the graph contradicts."""
    said, found = model.interface[name], model.value(name)
    if not said.dtype and said.container is None:
        return found
    if name in model.graph.inputs or found.shape is None:
        return said
    if said.shape is None or len(said.shape) != len(found.shape):
        return replace(said, shape=found.shape)
    free = {size for tensor in model.graph.inputs for size in model.value(tensor).shape or ()}

    def size(claimed: Dimension, inferred: Dimension) -> Dimension:
        certain = isinstance(inferred, int) or (inferred is not None and inferred in free)
        return inferred if isinstance(claimed, int) and certain else claimed

    return replace(said, shape=tuple(map(size, said.shape, found.shape)))


def corrected(model: Model) -> Model:
    """Correct the declared types and shapes of the outputs.

    A float output keeps its declared float type, because a Cast can produce that. In any other
    conflict, the inferred type or shape is used.
    """
    interface = dict(model.interface)
    for name in model.graph.outputs:
        value, found = declared(model, name), model.value(name)
        if found.dtype and not {value.dtype, found.dtype} <= FLOATS:
            value = Value(found.dtype, value.shape)
        interface[name] = value
    return replace(model, interface=interface)


def corrections(before: Model, after: Model) -> Iterator[str]:
    """Yield a warning for each output whose declaration was corrected."""
    for name in dict.fromkeys(before.graph.outputs):
        said, found = before.interface[name], after.interface[name]
        if said.dtype and (said.dtype != found.dtype or said.shape not in (None, found.shape)):
            yield (
                f"The output '{name}' is declared as {_show(said.dtype, said.shape)}, but the "
                f"graph gives {_show(found.dtype, found.shape)}. The written model declares the "
                "latter."
            )


def _show(dtype: int, shape: Shape | None) -> str:
    sizes = ", ".join("?" if size is None else str(size) for size in shape or ())
    return type_name(dtype) if shape is None else f"{type_name(dtype)} [{sizes}]"
