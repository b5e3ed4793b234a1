"""Find the regions of a model whose channels can be equalized for INT8."""

from precfix.repairs.rewrites.channel_walk import ChannelWalk, Region
from precfix.repairs.rewrites.matching import Editor


def channel_regions(editor: Editor) -> dict[str, Region]:
    """Find the region around each Conv or GEMM layer's input, if any channel can be rescaled.

    Each region is listed under the name of the first layer that reads it.
    """
    model, found, done = editor.model, {}, set[str]()
    for node in model.graph.nodes:
        walk = ChannelWalk(editor, node)
        if walk.kernel(node, reads=True) and node.inputs[0] not in done:
            region = walk.whole_region(node.inputs[0])
            if done.isdisjoint(region.channels) and not region.fixed.all():
                found[node.name] = region
            done.update(region.channels)
    return found
