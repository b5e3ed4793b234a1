"""Graph rewrites that compute the same function faster, or more accurately in reduced precision.

A rewrite depends only on the model, so a plan records just the names of its rewrites and their
order. A tensor keeps its name if, and only if, it keeps its values.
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
# These can reduce latency, which only timing an engine can confirm.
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
# These avoid intermediate values that overflow or lose accuracy in reduced precision.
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
    """Apply the rewrites that match, and return their names and the rewritten model.

    A rewrite is skipped if the platform may lack its operator, or if it would remove a node in
    `kept` or change that node's operator. `progress` is told why any match is refused.
    """
    made = []
    for name in names:
        needed = _OPERATORS.get(name)
        if needed and not (platform.tensorrt and has_operator(needed, platform.release)):
            continue
        changed = REWRITES[name](editor := Editor(model))
        for node, reason in editor.refusals.items():
            progress(Reason(f"The rewrite {name} skips the layer '{node}': {reason}"))
        lost = [
            n for n in kept if n not in changed.nodes or changed.nodes[n].op != model.nodes[n].op
        ]
        if lost:
            why = f"it would replace the layer '{min(lost)}', whose precision you set"
            progress(Reason(f"The rewrite {name} is skipped: {why}"))
        elif changed is not model:
            made.append(name)
            model = changed
    return tuple(made), model


def rewritten(model: Model, name: str) -> Model:
    """Apply one rewrite. If it matches nothing, the same model object is returned."""
    if name not in REWRITES:
        raise InputError(
            f"The plan asks for the rewrite '{name}', which does not exist. "
            f"Use one of: {', '.join(REWRITES)}."
        )
    return REWRITES[name](Editor(model))
