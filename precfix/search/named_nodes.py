"""Find the nodes that a user names."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from precfix.errors import InputError
from precfix.model.graph.model import Model
from precfix.options import Options
from precfix.options.validation import nearest


def matching(model: Model, patterns: Iterable[str]) -> set[str]:
    """Return the nodes that match a name, a glob or an operator type."""
    return {
        node.name
        for pattern in patterns
        for node in model.nodes.values()
        if pattern in (node.name, node.op) or fnmatchcase(node.name, pattern)
    }


def check_patterns(model: Model, options: Options) -> None:
    for flag, patterns in (("--keep-fp32", options.keep_fp32), ("--keep-fp16", options.keep_fp16)):
        for pattern in patterns:
            if not matching(model, [pattern]):
                known = sorted({node.op for node in model.nodes.values()})
                close = nearest(pattern, [*known, *model.nodes])
                hint = (
                    close
                    if close.startswith("Did")
                    else "Give a layer's name, a glob or an operator."
                )
                raise InputError(f"{flag} '{pattern}' matches no layer. {hint}")
    if both := matching(model, options.keep_fp32) & matching(model, options.keep_fp16):
        raise InputError(
            f"Both --keep-fp32 and --keep-fp16 match the layer '{min(both)}'. Narrow one of them."
        )
