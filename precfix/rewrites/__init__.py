"""Other ways to compute the same function, which may be faster or safer in a narrow format.

A rewrite is a function of the model alone, so a plan needs to record only which were made, and in
which order. A tensor keeps its name if, and only if, it keeps its values.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

from precfix.errors import InputError
from precfix.graph.model import Model
from precfix.legalize.refusals import has_operator
from precfix.rewrites.affine import fold_affine
from precfix.rewrites.batch_norm import fold_batch_norms
from precfix.rewrites.channels import balance_channels
from precfix.rewrites.deep_convs import transpose_deep_convs
from precfix.rewrites.dequantize import without_quantizers
from precfix.rewrites.hard_swish import fuse_hard_swish
from precfix.rewrites.heads import pack_heads, pack_positions
from precfix.rewrites.masks import drop_empty_masks, multiply_masks
from precfix.rewrites.norms import fuse_layer_norms, fuse_rms_norms
from precfix.rewrites.patches import multiply_patches
from precfix.rewrites.pooled_stems import pool_stems
from precfix.rewrites.stable import stable_forms
from precfix.rewrites.stems import transpose_stems
from precfix.rewrites.sums import divide_sums
from precfix.targets.platforms import Platform

# Each returns the model itself where it finds nothing to do.
REWRITES: Mapping[str, Callable[[Model], Model]] = {
    "drop-quantizers": without_quantizers,
    "fold-batch-norms": fold_batch_norms,
    "pack-positions": pack_positions,
    "pack-heads": pack_heads,
    "drop-empty-masks": drop_empty_masks,
    "multiply-masks": multiply_masks,
    "multiply-patches": multiply_patches,
    "pool-stems": pool_stems,
    "transpose-stems": transpose_stems,
    "transpose-deep-convs": transpose_deep_convs,
    "divide-sums": divide_sums,
    "fuse-hard-swish": fuse_hard_swish,
    "fold-affine": fold_affine,
    "balance-channels": balance_channels,
    "stable-forms": stable_forms,
    "fuse-layer-norms": fuse_layer_norms,
    "fuse-rms-norms": fuse_rms_norms,
}
# These save time, which only an engine can show.
FASTER = (
    "fold-batch-norms",
    "pack-positions",
    "pack-heads",
    "drop-empty-masks",
    "multiply-masks",
    "multiply-patches",
    "pool-stems",
    "transpose-stems",
    "transpose-deep-convs",
    "divide-sums",
)
# These spare the narrow format a value that it would hold badly.
SAFER = (
    "fold-batch-norms",
    "fuse-hard-swish",
    "fold-affine",
    "balance-channels",
    "stable-forms",
    "fuse-layer-norms",
    "fuse-rms-norms",
)
_OPERATORS = {"fuse-layer-norms": "LayerNormalization", "fuse-rms-norms": "RMSNormalization"}


def applicable(
    model: Model, names: Iterable[str], platform: Platform, kept: Collection[str] = ()
) -> tuple[tuple[str, ...], Model]:
    """Make those rewrites that find something and need no operator that the platform may lack.

    One that would take away a node in `kept`, or change its operator, is left out.
    """
    made = []
    for name in names:
        needed = _OPERATORS.get(name)
        allowed = not needed or (platform.tensorrt and has_operator(needed, platform.release))
        if not allowed or (changed := REWRITES[name](model)) is model:
            continue
        if all(n in changed.nodes and changed.nodes[n].op == model.nodes[n].op for n in kept):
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
