"""Other ways to compute the same function, which may be faster or safer in a narrow format.

A rewrite keeps the name of every tensor that remains, and is a function of the model alone, so a
plan needs to record only which rewrites were made.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

from precfix.errors import InputError
from precfix.graph.model import Model
from precfix.repairs.rewrites.batch_norm import fold_batch_norms
from precfix.repairs.rewrites.norms import fuse_layer_norms, fuse_rms_norms
from precfix.repairs.rewrites.stable import stable_forms

# Each returns the model itself where it finds nothing to do.
REWRITES: Mapping[str, Callable[[Model], Model]] = {
    "fold-batch-norms": fold_batch_norms,
    "stable-forms": stable_forms,
    "fuse-layer-norms": fuse_layer_norms,
    "fuse-rms-norms": fuse_rms_norms,
}
_OPERATORS = {"fuse-layer-norms": "LayerNormalization", "fuse-rms-norms": "RMSNormalization"}


def applicable(model: Model, operators: Collection[str]) -> tuple[tuple[str, ...], Model]:
    """Make every rewrite that finds something and needs no operator outside `operators`."""
    made = []
    for name, rewrite in REWRITES.items():
        allowed = name not in _OPERATORS or _OPERATORS[name] in operators
        if allowed and (changed := rewrite(model)) is not model:
            made.append(name)
            model = changed
    return tuple(made), model


def rewritten(model: Model, names: Iterable[str]) -> Model:
    for name in names:
        if name not in REWRITES:
            raise InputError(
                f"The plan asks for the rewrite '{name}'. Use one of: {', '.join(REWRITES)}."
            )
        model = REWRITES[name](model)
    return model
