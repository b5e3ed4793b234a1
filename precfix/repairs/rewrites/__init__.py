"""Other ways to compute the same function, which may be faster or safer in reduced precision.

A rewrite is a function of the model alone, so a plan needs to record only which were made, and in
which order. A tensor keeps its name if, and only if, it keeps its values.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.model.legalize.refusals import has_operator
from precfix.progress import Progress, Reason, silent
from precfix.repairs.rewrites.affine import fold_affine, fold_batch_norms
from precfix.repairs.rewrites.channels import balance_channels
from precfix.repairs.rewrites.deep_convs import transpose_deep_convs
from precfix.repairs.rewrites.dequantize import clipping_quantizers
from precfix.repairs.rewrites.hard_swish import fuse_hard_swish
from precfix.repairs.rewrites.heads import pack_heads, pack_positions
from precfix.repairs.rewrites.masks import drop_empty_masks, multiply_masks
from precfix.repairs.rewrites.matching import Editor
from precfix.repairs.rewrites.norms import fuse_layer_norms, fuse_rms_norms
from precfix.repairs.rewrites.patches import multiply_patches
from precfix.repairs.rewrites.pooled_stems import pool_stems
from precfix.repairs.rewrites.stable import stable_forms
from precfix.repairs.rewrites.stems import transpose_stems
from precfix.repairs.rewrites.sums import divide_sums
from precfix.targets.platforms import Platform

REWRITES: Mapping[str, Callable[[Editor], Model]] = {
    "drop-quantizers": clipping_quantizers,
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
    "fold-even-affine": partial(fold_affine, keeps_smoothing=True),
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
# These spare reduced precision a value that it would hold badly.
SAFER = (
    "fold-batch-norms",
    "fuse-hard-swish",
    "fold-affine",
    "balance-channels",
    "stable-forms",
    "fuse-layer-norms",
    "fuse-rms-norms",
)
BEFORE_INT8 = tuple("fold-even-affine" if name == "fold-affine" else name for name in SAFER)
_OPERATORS = {"fuse-layer-norms": "LayerNormalization", "fuse-rms-norms": "RMSNormalization"}


def applicable(
    model: Model,
    names: Iterable[str],
    platform: Platform,
    kept: Collection[str] = (),
    progress: Progress = silent,
) -> tuple[tuple[str, ...], Model]:
    """Make those rewrites that find something, and tell `progress` why any match is refused.

    A rewrite is left out if the platform may lack its operator, or if it would take away a node in
    `kept` or change its operator.
    """
    made = []
    for name in names:
        needed = _OPERATORS.get(name)
        if needed and not (platform.tensorrt and has_operator(needed, platform.release)):
            continue
        changed = REWRITES[name](editor := Editor(model))
        for node, reason in editor.refusals.items():
            progress(Reason(f"{name} leaves '{node}' alone: {reason}"))
        lost = [
            n for n in kept if n not in changed.nodes or changed.nodes[n].op != model.nodes[n].op
        ]
        if lost:
            progress(Reason(f"{name} is left out: it would replace '{min(lost)}', which you named"))
        elif changed is not model:
            made.append(name)
            model = changed
    return tuple(made), model


def rewritten(model: Model, name: str) -> Model:
    """Make one rewrite. Where it finds nothing, the result is the very same model."""
    if name not in REWRITES:
        raise InputError(
            f"The plan asks for the rewrite '{name}'. Use one of: {', '.join(REWRITES)}."
        )
    return REWRITES[name](Editor(model))
